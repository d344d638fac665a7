"""What one kernel computes."""

from collections.abc import Mapping
from dataclasses import dataclass

from fusion.hlo.ir import Computation, Instruction
from fusion.match.axes import COLUMN, ROW, AxisMap, Space, extent


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    """A computation of elementwise operations, views and reductions over one iteration space."""

    space: Space
    body: Computation
    maps: Mapping[str, AxisMap]  # by instruction name; a root tuple has none

    def map_of(self, instruction: Instruction) -> AxisMap:
        return self.maps[instruction.name]

    def crosses_rows(self, instruction: Instruction) -> bool:
        """Whether it is a reduction over the parallel axes, such as a norm's weight gradient."""
        return instruction.opcode == "reduce" and extent(self.map_of(instruction), ROW) != self.space.rows

    def keeps_columns(self, instruction: Instruction) -> bool:
        return extent(self.map_of(instruction), COLUMN) > 1


@dataclass(frozen=True, slots=True, eq=False)
class Match:
    """A region, and where it lies in the computation that it was cut from."""

    region: Region
    operands: tuple[str, ...]  # one for each parameter of the body
    results: tuple[str, ...]  # the instructions whose values the body returns
    covered: tuple[Instruction, ...]
    reductions: tuple[Instruction, ...]
