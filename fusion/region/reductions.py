"""Reductions that a kernel starts and a later launch finishes, such as a norm's weight gradient."""

from collections.abc import Sequence
from typing import NamedTuple

from fusion.region.axes import COLUMN, ROW, AxisMap, Digit, Digits, Space, flatten

_WIDEST_INTERLEAVE = 64  # kept columns between two reduced ones; a tile must hold them all
_LEAST_SEGMENT = 8  # shorter ones would leave about as many partials as there were elements


class ReducedDigits(NamedTuple):
    """The digits of the row index and of the column index that a `reduce` removes."""

    rows: Digits
    columns: Digits

    @staticmethod
    def of(operand_map: AxisMap, axes: Sequence[int]) -> "ReducedDigits":
        digits = sorted((digit for axis in axes for digit in operand_map[axis]), key=lambda digit: -digit.stride)
        return ReducedDigits(*(flatten([tuple(d for d in digits if d.axis == axis)]) for axis in (ROW, COLUMN)))

    def has_partials(self, space: Space, summed_rows: Digit) -> bool:
        """Whether a program can reduce enough of it that few partial results remain for the next launch.

        `summed_rows` is the digit along which the rows of one program already run.
        """
        if self.columns == (Digit(COLUMN, space.columns),):  # each row gives one partial
            return True
        if not self.columns:  # each program gives one row of partials
            all_rows = Digit(ROW, space.rows)
            return len(self.rows) == 1 and (summed_rows == all_rows or self.rows[0] in (all_rows, summed_rows))
        digit = self.columns[0]  # each segment of a tile gives one; tiles come in powers of two
        is_aligned = digit.stride.bit_count() == 1 and digit.stride <= _WIDEST_INTERLEAVE
        return len(self.columns) == 1 and is_aligned and digit.size % _LEAST_SEGMENT == 0
