"""Axis maps to index arithmetic on the kernel's `rows` and `columns`."""

from collections.abc import Collection

from fusion.match.axes import COLUMN, ROW, Digit, Digits, Space
from fusion.schedule.schedule import Kind, Schedule

_VARIABLES = {ROW: "rows", COLUMN: "columns"}


class Indexing:
    def __init__(self, space: Space, schedule: Schedule) -> None:
        self._space, self._wide = space, schedule.wide_offsets
        rows = max(tile.rows for tile in schedule.tiles) * schedule.row_steps
        columns = schedule.chunk if schedule.kind is Kind.SPLIT else max(tile.columns for tile in schedule.tiles)
        self.padded = {axis for axis, step in ((ROW, rows), (COLUMN, columns)) if space.length(axis) % step}

    def mask(self, axes: Collection[str]) -> str:
        """The lanes of a tile over `axes` that are not padding; empty if none can be."""
        return " & ".join(f"in_{_VARIABLES[axis]}" for axis in (ROW, COLUMN) if axis in axes and axis in self.padded)

    def index(self, digits: Digits) -> str:
        """The number that these digits spell."""
        terms, weight = [], 1
        for digit in reversed(digits):
            term = self._digit(digit, needs_64_bits=self._wide and digit.size * weight >= 2**31)
            terms.append(term if weight == 1 else f"{term} * {weight}")
            weight *= digit.size
        return " + ".join(reversed(terms))

    def _digit(self, digit: Digit, needs_64_bits: bool) -> str:
        term = _VARIABLES[digit.axis]
        if needs_64_bits and digit.axis == COLUMN:  # rows are as wide as the offsets from the start
            term += ".to(tl.int64)"
        if digit.stride > 1:
            term += f" // {digit.stride}"
        if digit.stride * digit.size < self._space.length(digit.axis):
            term += f" % {digit.size}"
        return term
