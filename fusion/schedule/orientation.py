"""Choosing which axes of a region are parallel, and which one a program loops over.

The rest of the compiler sees the outcome as names: programs divide `row` among themselves, and loop over `column`.
The gradients of attention's keys have the same scores as its output, with the two roles exchanged.
"""

import math
from itertools import pairwise

from fusion.hlo.ir import Instruction, post_order
from fusion.region.axes import COLUMN, ROW, WIDTH, Digit, Digits, flatten
from fusion.region.copies import with_digits
from fusion.region.region import Region


def oriented(region: Region) -> Region:
    """The region with its axes regrouped, so that `column` is what its leading reduction removes."""
    if region.windowed:  # the loop runs over the window, and the output features are the tile's other side
        return with_digits(region, lambda d: (d._replace(axis=WIDTH) if d.axis == COLUMN else d,))
    if (leader := _leading_reduction(region)) is None:
        return region
    removed = region.removed_digits(leader)
    spanned = dict.fromkeys(digit.axis for digits in region.map_of(tile_operand(region, leader)) for digit in digits)
    removes_the_columns = {d.axis for d in removed} <= {COLUMN} and _size(removed) == region.space.columns
    if removes_the_columns and spanned.keys() <= {ROW, COLUMN}:
        return region
    places: dict[Digit, Digit] = {}  # of each stretch of the old axes
    sizes = {ROW: 1, COLUMN: 1}
    for axis in sorted(spanned, key=lambda axis: axis != ROW)[::-1]:
        edges = {edge for d in removed if d.axis == axis for edge in (d.stride, d.stride * d.size)}
        for low, high in pairwise(sorted({1, region.axes[axis], *edges})):
            is_removed = any(d.axis == axis and d.stride <= low < d.stride * d.size for d in removed)
            role = COLUMN if is_removed else ROW
            places[Digit(axis, high // low, low)] = Digit(role, high // low, sizes[role])
            sizes[role] *= high // low
    return with_digits(region, lambda digit: _moved(digit, places) if digit.axis in spanned else (digit,))


def tile_operand(region: Region, reduction: Instruction) -> Instruction:
    """The operand that runs along both rows and columns. Of a dot's two, it is the one that another dot feeds."""

    def rank(operand: Instruction) -> tuple[bool, int]:
        return any(each.opcode == "dot" for each in post_order([operand], lambda v: v.operands)), operand.shape.size

    return max(reduction.operands, key=rank) if reduction.opcode == "dot" else reduction.operands[0]


def _leading_reduction(region: Region) -> Instruction | None:
    """The last dot, else the first `reduce` that the region goes on computing with, else the first `reduce`."""
    if region.contractions:
        return region.contractions[-1]
    users = region.body.users()

    def is_final(value: Instruction) -> bool:
        return all(user.opcode == "tuple" or (user.implied_rounding and is_final(user)) for user in users[value])

    return min((value for value in region.body.instructions if value.opcode == "reduce"), key=is_final, default=None)


def _moved(digit: Digit, places: dict[Digit, Digit]) -> Digits:
    pieces = []
    for old, new in places.items():
        low, high = max(old.stride, digit.stride), min(old.stride * old.size, digit.stride * digit.size)
        if old.axis == digit.axis and low < high:
            pieces.append(Digit(new.axis, high // low, new.stride * low // old.stride))
    assert _size(tuple(pieces)) == digit.size, "the matcher checks that every value can be cut at these edges"
    return flatten([tuple(reversed(pieces))])


def _size(digits: Digits) -> int:
    return math.prod(digit.size for digit in digits)
