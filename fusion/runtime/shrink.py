"""The same region over fewer rows."""

import math
from dataclasses import replace
from itertools import pairwise

from fusion.hlo.ir import Computation, Instruction
from fusion.hlo.shape import Shape
from fusion.match.axes import ROW, AxisMap, Digit, Space
from fusion.match.region import Region


def shrink_rows(region: Region, most_rows: int) -> Region:
    """Shorten the parallel axes to about `most_rows` rows in all. Each stays an axis, so none can be confused."""
    rows = region.space.rows
    if rows <= most_rows:
        return region
    digits = {d for axis_map in region.maps.values() for dim in axis_map for d in dim if d.axis == ROW}
    edges = {1, rows} | {digit.stride for digit in digits} | {digit.stride * digit.size for digit in digits}
    # Where one value splits the rows as 6x4 and another as 4x6, that stretch has to keep its size.
    shared = sorted(edge for edge in edges if all(edge % other == 0 or other % edge == 0 for other in edges))
    sizes = {low: high // low for low, high in pairwise(shared)}
    free = [low for low, high in pairwise(shared) if not any(low < edge < high for edge in edges)]
    while math.prod(sizes.values()) > most_rows and free and sizes[longest := max(free, key=sizes.__getitem__)] > 3:
        sizes[longest] = sizes[longest] // 2 | 1  # odd, so that the last tile is ragged

    def moved(edge: int) -> int:
        below = [(low, high) for low, high in pairwise(shared) if high <= edge]
        return math.prod(sizes[low] for low, _ in below) * edge // (below[-1][1] if below else 1)

    def shrunk(digit: Digit) -> Digit:
        if digit.axis != ROW:
            return digit
        return Digit(ROW, moved(digit.stride * digit.size) // moved(digit.stride), moved(digit.stride))

    maps = {name: tuple(tuple(map(shrunk, dim)) for dim in axis_map) for name, axis_map in region.maps.items()}
    return Region(Space(moved(rows), region.space.columns), _resized(region, maps), maps)


def _resized(region: Region, maps: dict[str, AxisMap]) -> Computation:
    new: dict[Instruction, Instruction] = {}
    for instruction in region.body.instructions:
        copy = new[instruction] = instruction.rewired(new)
        if copy.opcode == "tuple":
            copy.shape = Shape.tuple_of(operand.shape for operand in copy.operands)
        else:
            copy.shape = replace(copy.shape, dims=tuple(math.prod(d.size for d in dim) for dim in maps[copy.name]))
    return replace(region.body, instructions=list(new.values()), root=new[region.body.root])
