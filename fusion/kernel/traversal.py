"""The loops that take a program through its columns: all of them, or only the blocks that no mask hides."""

from collections.abc import Callable

from fusion.kernel.blocks import Block, Rows
from fusion.kernel.bounds import Bounds
from fusion.kernel.expressions import (
    COLUMNS,
    FALSE,
    Expression,
    Operand,
    Variable,
    anywhere,
    apply,
    arange,
    constant,
    lifted,
    reduce_tile,
    select,
)
from fusion.kernel.grid import Place, aligned_up
from fusion.schedule.tiling import power_of_two_above

Visit = Callable[[Block], None]

_COLUMNS_DECIDED_AT_ONCE = 4096


def visit_blocks(rows: Rows, place: Place, visit: Visit, needs_hidden: Expression = FALSE) -> None:
    """Write the loops over the program's part of the columns. `visit` writes the code for one block.

    If `needs_hidden` holds for some row once the visible blocks are done, the hidden ones are visited too.
    """
    schedule, (first, last) = rows.schedule, place.columns()
    length, is_ragged = schedule.length, schedule.length % schedule.widest_block > 0
    if schedule.masks:
        _visit_unless_hidden(rows, first, last, visit, needs_hidden)
    elif is_ragged and schedule.tiling.peels_tail and place.parts == 1 and length > schedule.widest_block:
        _loop(rows, 0, length // COLUMNS * COLUMNS, False, visit)
        _visit_tail(rows, visit)
    else:
        _loop(rows, first, last, is_ragged, visit)


def visit_backwards(rows: Rows, visit: Visit) -> None:
    """Every block of the row, from the last to the first."""
    writer, whole = rows.writer, rows.schedule.length // COLUMNS * COLUMNS
    if rows.schedule.length % rows.schedule.widest_block:
        _visit_tail(rows, visit)
    with writer.phase("From the end, which the cache saw last."), writer.loop("done", 0, whole, COLUMNS) as done:
        visit(Block(rows, whole - COLUMNS - done, is_ragged=False))


def visit_all_blocks(rows: Rows, visit: Visit) -> None:
    """For a rare path: every column of the row, in a loop that is not pipelined."""
    schedule, size = rows.schedule, rows.schedule.tiling.rare_columns
    with rows.writer.loop("start", 0, schedule.length, size or COLUMNS, stages=1) as start:
        visit(Block(rows, start, schedule.length % (size or schedule.widest_block) > 0, size or COLUMNS, is_rare=True))


def _loop(rows: Rows, first: Operand, last: Operand, is_ragged: bool, visit: Visit) -> None:
    with rows.writer.loop("start", first, last, COLUMNS) as start:
        visit(Block(rows, start, is_ragged))


def _visit_tail(rows: Rows, visit: Visit) -> None:
    writer, length = rows.writer, rows.schedule.length
    with writer.phase("The last block is ragged, so only it needs masks."), writer.when(length % COLUMNS > 0):
        visit(Block(rows, length // COLUMNS * COLUMNS, is_ragged=True))


def _visit_unless_hidden(
    rows: Rows, first: Expression, last: Expression, visit: Visit, needs_hidden: Expression
) -> None:
    """Each round takes a run of unmasked blocks, then a run of partly masked ones, then passes the hidden ones."""
    schedule, writer, bounds = rows.schedule, rows.writer, Bounds(rows)
    reach = max(min(_COLUMNS_DECIDED_AT_ONCE, power_of_two_above(schedule.length)), schedule.widest_block)
    cursor = writer.variable("cursor", first)
    takes_hidden = FALSE if needs_hidden == FALSE else writer.variable("takes_hidden", FALSE)

    def visit_unmasked(block: Block) -> None:
        block.values.update({mask.condition: constant(not mask.hides_when, "pred") for mask in schedule.masks})
        visit(block)

    with writer.loop_while(cursor < last):
        with writer.phase("Decide the masks for the next blocks, and find the runs among them."):
            starts = writer.define("starts", cursor + arange(lifted(reach) // COLUMNS, 0, rank=1) * COLUMNS)
            hidden, unmasked = bounds.decide(starts)
            due = writer.define("due", select(takes_hidden, hidden, ~hidden) & (starts < last))
            whole = writer.define("whole", unmasked & due & (starts + COLUMNS <= schedule.length))
            limit = writer.define("limit", apply("minimum", cursor + reach, last))

            def earliest(name: str, condition: Expression, since: Expression) -> Expression:
                return writer.define(
                    name, reduce_tile("minimum", select((starts >= since) & condition, starts, limit), None)
                )

            begin = earliest("whole_start", due, cursor)
            middle = earliest("masked_start", ~whole, begin)
            end = earliest("masked_end", whole | ~due, middle)
            following = earliest("following", due, end)
        with writer.phase("Blocks that no mask touches."):
            _loop(rows, aligned_up(begin), middle, False, visit_unmasked)
        with writer.phase("Blocks that are partly masked, or ragged."):
            _loop(rows, aligned_up(middle), end, schedule.length % schedule.widest_block > 0, visit)
        writer.assign(cursor, following)
        if isinstance(takes_hidden, Variable):
            with writer.phase("A row with no visible key has weight on the hidden ones, so go through those too."):
                again = writer.define("again", (cursor >= last) & ~takes_hidden & anywhere(needs_hidden))
                writer.assign(cursor, select(again, first, cursor))
                writer.assign(takes_hidden, takes_hidden | again)
