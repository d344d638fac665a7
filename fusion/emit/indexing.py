"""Axis maps to index arithmetic on the kernel's `rows` and `columns`."""

from collections.abc import Collection

from fusion.match.axes import COLUMN, ROW, Digit, Digits
from fusion.match.region import Region
from fusion.schedule.schedule import Kind, Schedule

_VARIABLES = {ROW: "rows", COLUMN: "columns"}


class Indexing:
    def __init__(self, region: Region, schedule: Schedule) -> None:
        self._space, self._wide = region.space, schedule.wide_offsets
        rows = max(tile.rows for tile in schedule.tiles) * schedule.row_steps
        columns = schedule.chunk if schedule.kind is Kind.SPLIT else max(tile.columns for tile in schedule.tiles)
        remainders = {ROW: region.summed_rows.size % rows, COLUMN: region.space.columns % columns}
        self.padded = {axis for axis, remainder in remainders.items() if remainder}

    def mask(self, axes: Collection[str]) -> str:
        """The lanes of a tile over `axes` that are not padding; empty if none can be."""
        return " & ".join(f"in_{_VARIABLES[axis]}" for axis in (ROW, COLUMN) if axis in axes and axis in self.padded)

    def index(self, digits: Digits, row: str = "rows", column: str = "columns") -> str:
        """The number that these digits spell, at the given row and column."""
        terms, weight = [], 1
        for digit in reversed(digits):
            variable = row if digit.axis == ROW else column
            term = self._digit(digit, variable, needs_64_bits=self._wide and digit.size * weight >= 2**31)
            terms.append(term if weight == 1 else f"{term} * {weight}")
            weight *= digit.size
        return " + ".join(reversed(terms))

    def _digit(self, digit: Digit, variable: str, needs_64_bits: bool) -> str:
        term = variable
        if needs_64_bits and digit.axis == COLUMN:  # rows are as wide as the offsets from the start
            term += ".to(tl.int64)"
        if digit.stride > 1:
            term += f" // {digit.stride}"
        if digit.stride * digit.size < self._space.length(digit.axis):
            term += f" % {digit.size}"
        return term
