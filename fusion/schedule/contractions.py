"""The dots and convolutions of an oriented region, as products of two tiles."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fusion.hlo.ir import Instruction, past_views
from fusion.region.axes import COLUMN, ROW, STEP, WIDTH, Digit, Digits, partition
from fusion.region.region import Region
from fusion.schedule.orientation import tile_operand
from fusion.target.devices import Device
from fusion.target.products import compute_type

UNIT = "unit"  # stands in for a head of one element, which has no digits and so no axis


@dataclass(frozen=True, slots=True)
class Contraction:
    """`lhs[row, summed] @ rhs[summed, free]`, whichever way round the instruction has its operands.

    An inner contraction gives a value for each row and column, as attention's scores do: `free` is the column axis.
    An outer one sums over the columns, as attention's second dot and a convolution do.
    """

    instruction: Instruction
    lhs: Instruction
    rhs: Instruction
    summed: str
    free: str
    compute_type: str  # what the operands are rounded to

    @property
    def is_inner(self) -> bool:
        return self.free == COLUMN


class RowDigits(NamedTuple):
    """The digits of the row index in which the rows of one tile differ, and those that they share.

    The queries of a tile share a batch and a key head, so that they all read the same keys.
    """

    tiled: Digits
    shared: Digits

    @property
    def groups(self) -> int:
        return math.prod(digit.size for digit in self.shared)

    def is_shared(self, digit: Digit) -> bool:
        return digit.axis == ROW and any(
            digit.stride % s.stride == 0 and s.stride * s.size % (digit.stride * digit.size) == 0 for s in self.shared
        )


def contractions_of(region: Region, device: Device) -> dict[Instruction, Contraction]:
    return {instruction: _contraction(region, instruction, device) for instruction in region.contractions}


def row_digits(region: Region, contractions: dict[Instruction, Contraction]) -> RowDigits:
    """A tile's rows must agree in the right-hand side of each contraction, and in what a column sum keeps."""
    rows, summed = region.space.rows, region.summed_rows
    above = summed.stride * summed.size
    read = {Digit(ROW, rows // above, above), Digit(ROW, summed.stride)}
    shared, tiled = partition(
        (Digit(ROW, rows),), read | region.digits_behind(each.rhs for each in contractions.values())
    )
    return RowDigits(tiled, shared)


def _contraction(region: Region, instruction: Instruction, device: Device) -> Contraction:
    lhs, rhs = instruction.operands
    computed = compute_type(instruction, device)
    if instruction is region.windowed:
        return Contraction(instruction, lhs, rhs, COLUMN, WIDTH, computed)
    if instruction not in region.inner_dots:
        lhs, rhs = (lhs, rhs) if tile_operand(region, instruction) is lhs else (rhs, lhs)
        return Contraction(instruction, lhs, rhs, COLUMN, _head_axis(region, rhs), computed)
    lhs, rhs = sorted(
        instruction.operands, key=lambda operand: any(d.axis == COLUMN for d in region.digits_behind([operand]))
    )
    if region.keeps_columns(lhs) and not region.keeps_columns(rhs):  # the keys are a constant
        lhs, rhs = rhs, lhs
    narrow = [value.operands[0] for value in map(past_views, (lhs, rhs)) if value.opcode == "convert"]
    if computed == "tf32" and [value.shape.dtype for value in narrow] in (["f16"] * 2, ["bf16"] * 2):
        computed, (lhs, rhs) = narrow[0].shape.dtype, narrow  # the same products, twice as fast
    return Contraction(instruction, lhs, rhs, _head_axis(region, instruction.operands[0]), COLUMN, computed)


def _head_axis(region: Region, operand: Instruction) -> str:
    axes = (digit.axis for digits in region.map_of(operand) for digit in digits)
    return next((axis for axis in axes if axis not in (ROW, COLUMN, STEP)), UNIT)
