"""Storing the partial results of a reduction that a later launch finishes.

The buffer is [partials, result], with the result in its own layout. No atomics, so results repeat bit for bit.
"""

from fusion.emit.function import Function
from fusion.emit.operations import fold
from fusion.hlo.ir import Instruction
from fusion.hlo.reducers import combiner_of
from fusion.region.axes import COLUMN, ROW, Digit, extent, flatten, storage_digits


def store_column_sum(function: Function, reduce: Instruction, tile: str) -> None:
    """One row of partials for this program's rows, which differ only in the region's `summed_rows`."""
    setting, region = function.setting, function.setting.region
    summed, rows = region.summed_rows, region.space.rows
    digits = storage_digits(reduce.shape, region.map_of(reduce))
    if extent([region.reduced_digits(reduce).rows], ROW) > summed.size:  # it removes the other digits too
        above = summed.stride * summed.size
        digits = flatten([(Digit(ROW, rows // above, above), Digit(ROW, summed.stride)), digits])
    group = "program" if summed.size == rows else "chunk"
    width = extent([digits], ROW) * region.space.columns
    offset = f"{group} * {width} + {function.indexing.index(digits, row='first_row')}"
    total = fold(combiner_of(reduce), reduce.shape.dtype, tile, axis=0)
    function.body.store(setting.results[reduce], offset, total, function.indexing.mask({COLUMN}))


def store_segment_sum(function: Function, reduce: Instruction, first_column: str) -> None:
    """Folds a digit of the column index as far as it lies within a tile: GroupNorm's weight gradient."""
    setting, region, code = function.setting, function.setting.region, function.code
    folded_rows, (digit,) = region.reduced_digits(reduce)
    size, stride = setting.schedule.segment(digit), digit.stride
    segments = f"tl.reshape({function.real_lanes(reduce)}, (ROWS, COLUMNS // {size * stride}, {size}, {stride}))"
    totals = f"tl.reshape({fold(combiner_of(reduce), reduce.shape.dtype, segments, axis=2)}, (ROWS, COLUMNS // {size}))"
    cells = code.define(reduce.name, f"tl.arange(0, COLUMNS // {size})[None, :]", "_cells")
    start = " + ".join(filter(None, [first_column, f"{cells} // {stride} * {size * stride} + {cells} % {stride}"]))
    columns = code.define(reduce.name, start, "_columns")
    unfolded = Digit(COLUMN, digit.size // size, size * stride)
    digits = flatten([folded_rows, (unfolded,), storage_digits(reduce.shape, region.map_of(reduce))])
    # A segment divides the row, so it is all padding or none.
    mask = " & ".join(filter(None, [function.indexing.mask({ROW}), f"({columns} < {region.space.columns})"]))
    function.body.store(setting.results[reduce], function.indexing.index(digits, column=columns), totals, mask)
