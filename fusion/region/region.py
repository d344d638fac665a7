"""What one kernel computes."""

from collections.abc import Mapping
from dataclasses import dataclass

from fusion.hlo import opcodes
from fusion.hlo.ir import Computation, Instruction
from fusion.region.axes import COLUMN, ROW, AxisMap, Digit, Space, extent
from fusion.region.reductions import ReducedDigits


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    """A computation of elementwise operations, views and reductions over one iteration space.

    Its rows may come from a convolution, or from a dot and then be contracted by a second dot.
    """

    space: Space
    body: Computation
    maps: Mapping[str, AxisMap]  # by instruction name; a root tuple has none

    def map_of(self, instruction: Instruction) -> AxisMap:
        return self.maps[instruction.name]

    @property
    def contractions(self) -> list[Instruction]:
        """None, a convolution, or attention's two dots in order."""
        return [instruction for instruction in self.body.instructions if instruction.opcode in opcodes.PRODUCTS]

    @property
    def convolution(self) -> Instruction | None:
        return next((product for product in self.contractions if product.opcode == "convolution"), None)

    @property
    def lengths(self) -> dict[str, int]:
        """Of the rows, the columns, and each other axis that is longer than 1."""
        lengths = {ROW: self.space.rows, COLUMN: self.space.columns}
        for digit in {digit for axis_map in self.maps.values() for digits in axis_map for digit in digits}:
            lengths[digit.axis] = max(lengths.get(digit.axis, 1), digit.stride * digit.size)
        return lengths

    def is_partial(self, instruction: Instruction) -> bool:
        """Whether it is a reduction other than along the row, which a later launch finishes."""
        return instruction.opcode == "reduce" and not self.space.is_per_row(self.map_of(instruction))

    def reduced_digits(self, reduce: Instruction) -> ReducedDigits:
        return ReducedDigits.of(self.map_of(reduce.operands[0]), reduce.dimensions)

    def is_column_sum(self, instruction: Instruction) -> bool:
        """Whether it is a reduction over rows alone."""
        return self.is_partial(instruction) and not self.reduced_digits(instruction).columns

    @property
    def summed_rows(self) -> Digit:
        """The digit of the row index that every column sum removes. One program's rows differ only there."""
        sums = [
            self.reduced_digits(i).rows or (Digit(ROW, 1),) for i in self.body.instructions if self.is_column_sum(i)
        ]
        return min((rows[0] for rows in sums), key=lambda digit: digit.size, default=Digit(ROW, self.space.rows))

    def keeps_columns(self, instruction: Instruction) -> bool:
        return extent(self.map_of(instruction), COLUMN) > 1
