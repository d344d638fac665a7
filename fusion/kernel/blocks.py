"""A program's rows, and one block of their columns."""

import copy
from collections.abc import Iterable
from typing import Self

from fusion.hlo import dtypes
from fusion.hlo.ir import Instruction, past_views, post_order
from fusion.hlo.reducers import combiner_of
from fusion.kernel.expressions import (
    COLUMNS,
    LANES,
    ROWS,
    Buffer,
    Expression,
    Operand,
    Size,
    Transpose,
    apply,
    arange,
    broadcast,
    constant,
    convert,
    dot,
    lifted,
    reduce_tile,
    reshape,
    select,
)
from fusion.kernel.frame import Context, Frame, Side, identity, side_of
from fusion.kernel.grid import Place
from fusion.kernel.windows import Windows
from fusion.region.axes import COLUMN, ROW, Digits
from fusion.schedule.contractions import Contraction
from fusion.schedule.pipelining import repeats_in_each_block
from fusion.schedule.product_tiles import padded, summed_at_once


class Rows(Frame):
    """The frame of a program's tile of rows. It holds what the loops over the columns do not change."""

    def __init__(self, context: Context, place: Place, step: Operand = 0) -> None:
        gemm = context.schedule.windows
        self.windows = Windows(context, gemm, place) if gemm else None
        super().__init__(context, {ROW: self.windows.rows if self.windows else place.rows(step)})
        self.held: dict[Contraction, Expression] = {}  # the left operand of each inner contraction

    @property
    def lanes(self) -> Size:
        """How many running totals each row keeps during a loop."""
        return LANES if self.schedule.tiles[0].lanes else 1

    def nested(self) -> Self:
        """The same rows, for a branch whose values must not be seen outside it."""
        inner = copy.copy(self)
        inner.values, inner.held = self.values.new_child(), dict(self.held)
        return inner

    def head_size(self, axis: str) -> Size:
        return self.windows.features.size if self.windows else padded(self.region.axes.get(axis, 1))

    def head(self, axis: str, position: int, start: Expression | int = 0, size: int = 0) -> Side:
        """The side along an axis that a contraction sums over or leaves: all of it, or `size` indices from `start`."""
        if self.windows:
            return self.windows.features
        length = self.region.axes.get(axis, 1)
        size = size or padded(length)
        return side_of(self.writer, axis, start, size, position, length if length % size else None)

    def along(self, axis: str | None) -> Frame:
        """The frame of the rows by a head, in which a contraction's result lies."""
        return Frame(self.context, {**self.sides, axis: self.head(axis, 1)}, self) if axis else self

    def hoist(self, values: Iterable[Instruction]) -> None:
        """Compute the part of these values that a loop over the columns need not repeat."""
        loops = self.schedule.loops
        if self.windows:  # its operands are read through the windows
            return
        cone = list(post_order(values, lambda value: loops.dependencies(value) if loops.has_columns(value) else ()))
        self.compute_all(value for value in cone if not loops.has_columns(value))
        for contraction in (loops.contractions[v] for v in cone if v in loops.contractions and loops.has_columns(v)):
            depth = self.region.axes.get(contraction.summed, 1)
            if contraction not in self.held and depth <= summed_at_once(contraction, depth, self.schedule.device):
                sides = {**self.sides, contraction.summed: self.head(contraction.summed, 1)}
                self.held[contraction] = self.operand(contraction, contraction.lhs, sides)

    def operand(self, contraction: Contraction, value: Instruction, sides: dict[str, Side]) -> Expression:
        """A whole tile of an operand that is not made from the block's own values, with zeros for the sum's padding."""
        frame = Frame(self.context, sides, self, pads_with_zeros=True)
        tile = frame.compute(value)
        if _merely_loaded(value) is None or contraction.summed not in self.schedule.loops.spans[value]:
            tile = select(sides[contraction.summed].loaded, tile, 0.0)
        return self.writer.define(value.name, rounded(broadcast(tile, frame.shape), contraction.compute_type))

    def _expression(self, value: Instruction) -> Expression:
        if value.opcode != "reduce" or self.region.is_partial(value):
            return super()._expression(value)
        (axis,) = {digit.axis for digit in self.region.removed_digits(value)}  # a head, which the tile holds whole
        frame = self.along(axis)
        terms = select(frame.sides[axis].loaded, frame.compute(value.operands[0]), identity(value))
        return reduce_tile(combiner_of(value), broadcast(terms, frame.shape), 1)


class Block(Frame):
    """The frame of one step of a loop: the program's rows, by `size` columns from `start`."""

    def __init__(
        self, rows: Rows, start: Operand, is_ragged: bool, size: Size = COLUMNS, is_rare: bool = False
    ) -> None:
        """`is_ragged` says whether the block may reach past the last column."""
        self.rows, self.start, self._limit = rows, lifted(start), rows.schedule.length if is_ragged else None
        self.is_rare = is_rare  # whether it lies on a path that has to be exact, not fast
        self.columns = side_of(rows.writer, "columns", self.start, size, 1, self._limit)
        super().__init__(rows.context, {**rows.sides, COLUMN: self.columns}, rows)
        self._right_operands: dict[tuple[Instruction | None, str], Expression] = {}  # of inner contractions

    def nested(self) -> Self:
        """The same block, in which some values can be replaced."""
        inner = copy.copy(self)
        inner.values = self.values.new_child()
        return inner

    def load(
        self, buffer: Buffer, digits: Digits, padding: Expression | None = None, is_full: bool = False
    ) -> Expression:
        schedule, size = self.schedule, self.columns.size
        if schedule.loops.contractions or not repeats_in_each_block(digits, schedule.length, schedule.narrowest_block):
            return super().load(buffer, digits, padding, is_full)
        first_block = Frame(self.context, {**self.sides, COLUMN: Side(arange(size, 1), size)})
        return first_block.load(buffer, digits, padding)  # which leaves the loop

    def padded_with(self, padding: Operand, tile: Expression) -> Expression:
        return select(self.columns.loaded, tile, padding)

    def reduce_to_lanes(self, combiner: str, tile: Expression) -> Expression:
        """Reduce the columns that each lane has. With a lane for each thread, that needs no barrier."""
        tile = broadcast(tile, self.shape)
        if self.rows.lanes == 1:
            return reduce_tile(combiner, tile, 1)
        adjacent = reduce_tile(
            combiner, self.writer.define("by_lane", reshape(tile, self._by_lane)), 3, keeps_axis=False
        )
        return reduce_tile(combiner, adjacent, 1, keeps_axis=False)

    def columns_of_a_lane(self, dtype: str) -> Expression:
        """How many columns each lane has, without the padding."""
        if self._limit is None:
            return convert(lifted(self.columns.size) // self.rows.lanes, dtype)
        return self.reduce_to_lanes("add", self.padded_with(0.0, constant(1.0, dtype)))

    def from_lanes(self, per_lane: Expression) -> Expression:
        """A value of each lane, in all the columns that the lane has."""
        if self.rows.lanes == 1:
            return per_lane
        by_lane = self.writer.define("by_lane", broadcast(reshape(per_lane, (ROWS, 1, LANES, 1)), self._by_lane))
        return reshape(by_lane, self.shape)

    def add_product(self, contraction: Contraction, lhs: Expression, total: Expression) -> Expression:
        """`total` plus this block's share of an outer contraction, given its left operand with zeros for padding."""
        computed, columns = contraction.compute_type, self._columns_down()
        lhs = self.writer.define("weights", rounded(broadcast(lhs, self.shape), computed))
        if windows := self.rows.windows:
            shape = (self.columns.size, windows.features.size)
            rhs = self.writer.define("filters", rounded(broadcast(windows.weights(columns), shape), computed))
        elif (loaded := self._right_operands.get((_merely_loaded(contraction.rhs), computed))) is not None:
            rhs = Transpose(loaded.dtype, loaded.shape[::-1], (loaded,))
        else:
            sides = {COLUMN: columns, contraction.free: self.rows.head(contraction.free, 1)}
            rhs = self.rows.operand(contraction, contraction.rhs, sides)
        return dot(lhs, rhs, computed, total)

    @property
    def _by_lane(self) -> tuple[Size, ...]:
        vector = self.schedule.tiling.vector
        return ROWS, self.columns.size // (LANES * vector), LANES, vector

    def _columns_down(self) -> Side:
        return side_of(self.writer, "terms", self.start, self.columns.size, 0, self._limit)

    def _expression(self, value: Instruction) -> Expression:
        contraction = self.schedule.loops.contractions.get(value)
        return (
            convert(self._inner_product(contraction), value.shape.dtype) if contraction else super()._expression(value)
        )

    def _inner_product(self, contraction: Contraction) -> Expression:
        rows, axis, computed = self.rows, contraction.summed, contraction.compute_type
        if contraction in rows.held:
            rhs = rows.operand(contraction, contraction.rhs, {axis: rows.head(axis, 0), COLUMN: self.columns})
            if (loaded := _merely_loaded(contraction.rhs)) is not None:  # its padding columns are zeros too
                self._right_operands[loaded, computed] = rhs
            return dot(rows.held[contraction], rhs, computed)
        depth = self.region.axes[axis]
        step = summed_at_once(contraction, depth, self.schedule.device)
        total = self.writer.variable("scores", broadcast(constant(0.0, "f32"), self.shape))
        with self.writer.loop("step", 0, depth, step) as start:
            lhs = rows.operand(contraction, contraction.lhs, {**rows.sides, axis: rows.head(axis, 1, start, step)})
            sides = {axis: rows.head(axis, 0, start, step), COLUMN: self.columns}
            self.writer.assign(total, dot(lhs, rows.operand(contraction, contraction.rhs, sides), computed, total))
        return total


def _merely_loaded(value: Instruction) -> Instruction | None:
    """The parameter, or the slice of one, that a value only rearranges or widens."""
    value = past_views(value)
    if value.opcode == "convert" and dtypes.widens_exactly(value.operands[0].shape.dtype, value.shape.dtype):
        value = past_views(value.operands[0])
    is_window = value.opcode in ("dynamic-slice", "slice") and past_views(value.operands[0]).opcode == "parameter"
    return value if value.opcode == "parameter" or is_window else None


def rounded(tile: Expression, compute_type: str) -> Expression:
    """An operand of a dot. The matrix units truncate f32 to TF32, which would bias every sum, so we round first."""
    if compute_type != "tf32":
        return convert(tile, compute_type)
    return apply("round-tf32", tile) if tile.dtype == "f32" else convert(tile, "f32")  # 16 bits fit into TF32
