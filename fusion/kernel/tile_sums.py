"""A kernel whose results have a value for each row and column, such as the gradient of attention's bias."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from fusion.hlo.ir import Instruction
from fusion.hlo.reducers import combiner_of
from fusion.kernel.blocks import Block, Rows
from fusion.kernel.bounds import Bounds
from fusion.kernel.expressions import COLUMNS, ROWS, anywhere, apply, arange, broadcast, constant
from fusion.kernel.frame import Context, all_of, identity
from fusion.kernel.grid import Place
from fusion.region.axes import STEP, storage_digits


def write_tiles(context: Context, place: Place, results: Sequence[Instruction]) -> None:
    """For each block of the program's columns, add up the steps in registers, and store the tile once."""
    schedule = context.schedule
    writer = context.writer
    (sweep,) = schedule.loops.sweeps
    steps = schedule.region.axes.get(STEP, 1)
    is_ragged = schedule.length % schedule.widest_block > 0
    empty = {reduce: identity(reduce) for reduce in sweep.tile_sums}
    empty |= {value: constant(0, value.shape.dtype) for value in sweep.stores}  # what a mask leaves of a gradient
    with (
        writer.phase("Each block of columns is a tile of results."),
        writer.loop("start", *place.columns(), COLUMNS) as start,
    ):
        totals = {value: writer.variable(value.name, broadcast(zero, (ROWS, COLUMNS))) for value, zero in empty.items()}
        with writer.loop("step", *place.steps()) if steps > 1 else nullcontext(context.step) as step:
            rows = Rows(replace(context, step=step), place)
            hidden = Bounds(rows).decide(start + arange(1, 0, rank=1))[0] if schedule.masks else None
            with nullcontext() if hidden is None else writer.when(anywhere(~hidden)):
                rows.hoist(sweep.inputs)
                block = Block(rows, start, is_ragged)
                for value, total in totals.items():
                    if value in sweep.stores:
                        writer.assign(total, block.compute(value))
                    else:
                        writer.assign(total, apply(combiner_of(value), total, block.compute(value.operands[0])))
        block = Block(Rows(context, place), start, is_ragged)
        block.values.update(totals)
        for result in results:
            if schedule.tiling.divides_steps:  # a further launch adds up the parts
                digits = storage_digits(result.shape, schedule.region.map_of(result))
                offset = place.part * result.shape.size + block.linear_index(digits)
                is_real = all_of(side.stored for side in block.sides.values())
                writer.store(context.buffers[result], offset, totals[result], is_real)
            else:
                block.store_result(result)
