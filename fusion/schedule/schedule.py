"""How a region's iteration space is divided among programs."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from fusion.hlo.ir import Instruction
from fusion.region.axes import ROW, Digit, Space, extent
from fusion.region.region import Region

MOST_TILES = 4  # for the autotuner


class Kind(StrEnum):
    RESIDENT = "resident"  # whole rows stay in registers
    STREAMED = "streamed"  # a program loops over its rows' columns, once per sweep
    SPLIT = "split"  # several programs share a row, in one launch per sweep


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1  # of the pipeline that loads a dot's next operands
    depth: int = 0  # of one step of a convolution's sum


@dataclass(frozen=True, slots=True)
class Schedule:
    kind: Kind
    tiles: tuple[Tile, ...]  # to autotune over; the first is the model's choice
    row_steps: int = 1  # tiles of rows that one resident program adds into its column sums
    chunk: int = 0  # columns of one program, when split
    wide_offsets: bool = False
    parts: int = 1  # programs that share the sum of a matrix product
    bundle: int = 1  # groups of a convolution that one program takes together

    def row_groups(self, region: Region, tile: Tile) -> int:
        """The sets of rows that different programs take."""
        summed = region.summed_rows.size
        return region.space.rows // summed * ceil_div(summed, tile.rows * self.row_steps)

    def segment(self, digit: Digit) -> int:
        """How much of a digit of the column index every tile can fold."""
        return min(digit.size & -digit.size, min(tile.columns for tile in self.tiles) // digit.stride)

    def partials(self, region: Region, reduce: Instruction) -> int:
        """How many partial results the kernel leaves for each element of a reduction."""
        rows, columns = region.reduced_digits(reduce)
        count = extent([rows], ROW)
        if not columns:
            return self.row_groups(region, self.tiles[0]) * count // region.space.rows
        return count * columns[0].size // self.segment(columns[0]) if region.keeps_columns(reduce) else count

    def splits(self, space: Space) -> int:
        return ceil_div(space.columns, self.chunk) if self.kind is Kind.SPLIT else 1


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two_above(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << max(value - 1, 0).bit_length()


def power_of_two_below(value: float) -> int:
    """The greatest power of two that is at most `value`, and at least 1."""
    return 1 << max(int(value).bit_length() - 1, 0)
