"""Axis maps to index arithmetic on the kernel's `rows` and `columns`."""

from collections.abc import Callable, Collection, Mapping

from fusion.region.axes import COLUMN, ROW, Digit, Digits
from fusion.region.region import Region
from fusion.schedule.schedule import Kind, Schedule

_VARIABLES = {ROW: "rows", COLUMN: "columns"}


class Indexing:
    def __init__(self, region: Region, schedule: Schedule) -> None:
        self._lengths, self._wide = region.lengths, schedule.wide_offsets
        rows = max(tile.rows for tile in schedule.tiles) * schedule.row_steps
        columns = schedule.chunk if schedule.kind is Kind.SPLIT else max(tile.columns for tile in schedule.tiles)
        remainders = {ROW: region.summed_rows.size % rows, COLUMN: region.space.columns % columns}
        self.padded = {axis for axis, remainder in remainders.items() if remainder}

    def mask(self, axes: Collection[str]) -> str:
        """The lanes of a tile over `axes` that are not padding; empty if none can be."""
        return " & ".join(f"in_{_VARIABLES[axis]}" for axis in (ROW, COLUMN) if axis in axes and axis in self.padded)

    def index(self, digits: Digits, row: str = "rows", column: str = "columns") -> str:
        """The number that these digits spell, at the given row and column."""

        def variable(digit: Digit, reach: int) -> str:
            # Rows are as wide as the offsets from the start.
            return row if digit.axis == ROW else column + ".to(tl.int64)" * (self._wide and reach >= 2**31)

        return spell(digits, variable, self._lengths)


def spell(digits: Digits, variable: Callable[[Digit, int], str], lengths: Mapping[str, int]) -> str:
    """`variable` gives the index along a digit's axis. It is told how large the digit's term can get."""
    terms, weight = [], 1
    for digit in reversed(digits):
        term = variable(digit, digit.size * weight)
        if digit.stride > 1:
            term += f" // {digit.stride}"
        if digit.stride * digit.size < lengths[digit.axis]:
            term += f" % {digit.size}"
        terms.append(term if weight == 1 else f"{term} * {weight}")
        weight *= digit.size
    return " + ".join(reversed(terms))
