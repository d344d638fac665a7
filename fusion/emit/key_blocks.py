"""One step of attention's loop: a block of scores, added into each fold of a sweep."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fusion.emit.accumulators import PER_ROW, masked, neutral
from fusion.emit.body import Body
from fusion.emit.code import number
from fusion.emit.dots import Multiplier, padding_of
from fusion.emit.frame import Frame, Lanes, lanes_of
from fusion.emit.operations import constant, fold
from fusion.emit.scores import Scores
from fusion.hlo.ir import Instruction, post_order
from fusion.hlo.reducers import combiner_of
from fusion.region.axes import COLUMN, ROW, WIDTH
from fusion.schedule.key_sweeps import KeySweeps, Relative
from fusion.schedule.product_tiles import padded
from fusion.target.products import compute_type

Running = dict[Instruction, str]  # by fold: the variable that carries it through a loop


class Block(NamedTuple):
    is_ragged: bool  # whether it may reach past the last key
    start: str = "start"
    size: str = "COLUMNS"


class KeyBlocks:
    """Expects `rows` and `first_row` in the function."""

    def __init__(self, body: Body, plan: KeySweeps) -> None:
        self._body, self._code, self._plan, self._heads = body, body.code, plan, plan.heads
        heads, device, width = plan.heads, body.setting.operations.device, padded(plan.heads.width)
        self.multiplier = Multiplier(device, compute_type(heads.contraction, device))
        self._rows, limit = Lanes("rows", "ROWS"), heads.width if heads.width < width else None
        self._width = lanes_of(self._code, "width", "", str(width), "[None, :]", limit)
        self._scores = Scores(body, plan, self._rows)
        self.per_row = self._frame({ROW: self._rows, COLUMN: Lanes("", "1")})

    def _frame(self, lanes: Mapping[str, Lanes], known: Mapping[Instruction, str] | None = None) -> Frame:
        return Frame(self._body, lanes, self._heads.is_shared, known)

    def outputs(self) -> Frame:
        return self._frame({ROW: self._rows, WIDTH: self._width}, self.per_row.variables)

    def empty(self, folded: Instruction) -> str:
        """A fold's value before the first block."""
        if folded is self._heads.contraction:
            return constant(0.0, "f32", f"(ROWS, {self._width.size})")
        return neutral(folded, PER_ROW)

    def hoist(self, folds: Iterable[Instruction], latest_level: float = math.inf) -> None:
        """Compute what a loop for these folds need not repeat."""
        plan = self._plan

        def in_loop(value: Instruction) -> tuple[Instruction, ...]:
            return value.operands if plan.has_columns(value) and value is not self._heads.scores else ()

        read = post_order(map(plan.summand, folds), in_loop)
        self.per_row.compute([v for v in read if not plan.has_columns(v) and plan.level[v] <= latest_level])

    def start(self, sweep: int) -> Running:
        folds = self._plan.sweeps[sweep]
        self.hoist(folds, latest_level=sweep)
        return {folded: self._code.define(folded.name, self.empty(folded), "_running") for folded in folds}

    def step(self, running: Running, block: Block, known: Mapping[Instruction, str] | None = None) -> None:
        """Add a block of keys. Without the pivot among them, folds are computed as written."""
        plan, heads, code = self._plan, self._heads, self._code
        columns = self._keys("key_columns", block, "[None, :]")
        tile = self._frame({ROW: self._rows, COLUMN: columns}, {**self.per_row.variables, **(known or {})})
        tile.variables[heads.scores] = self._scores.of(columns)
        earlier, masks = dict(running), dict.fromkeys(running, columns.mask)
        if plan.pivot in running:
            moved, peak = self.rebased(running, self._folded(plan.pivot, tile, running[plan.pivot], columns.mask))
            earlier |= moved
            for folded, relative in plan.relative.items():
                self._shift_by(peak, relative, tile)
                masks[folded] *= relative.is_weighted  # padding has the exponent -inf
        for folded, variable in running.items():
            if folded is heads.contraction:
                weights = self.multiplier.operand(
                    "weights", tile, heads.weights, plan.spans[heads.weights], masks[folded]
                )
                code.line(f"{variable} = {self.multiplier.product(weights, self._values(block), earlier[folded])}")
            elif folded is not plan.pivot:
                code.line(f"{variable} = {self._folded(folded, tile, earlier[folded], masks[folded])}")
        if plan.pivot in running:
            code.line(f"{running[plan.pivot]} = {earlier[plan.pivot]}")

    def rebased(self, running: Running, new_max: str) -> tuple[Running, str]:
        """The pivot and the relative sums once the max has grown, and the peak that they are then relative to."""
        pivot, code = self._plan.pivot, self._code
        assert pivot
        moved, decays = {pivot: code.named("new_max", new_max)}, dict[str, str]()
        peak = code.define("peak", f"_finite_peak({moved[pivot]})")
        for folded, relative in self._plan.relative.items():
            if (decay := self.exponential(relative, f"_finite_peak({running[pivot]}) - {peak}")) not in decays:
                decays[decay] = code.define("decay", decay)
            moved[folded] = f"{running[folded]} * {decays[decay]}"
        return moved, peak

    def exponential(self, relative: Relative, difference: str) -> str:
        opcode, scale = relative.exponential.opcode, relative.exponent.scale
        if self.multiplier.compute_type != "f32":  # the result is about to lose more than the product's rounding does
            return f"tl.exp2(({difference}) * {number(scale * (1 if opcode == 'exp2' else math.log2(math.e)))})"
        scaled = difference if scale == 1 else f"({difference}) * {number(scale)}"
        return self._body.setting.operations.apply(opcode, "f32", scaled)

    def _shift_by(self, peak: str, relative: Relative, tile: Frame) -> None:
        if relative.exponential not in tile.variables:
            values = masked(tile[relative.exponent.values], tile.lanes[COLUMN].mask, constant(-math.inf, "f32"))
            shifted = self.exponential(relative, f"{values} - {peak}")
            tile.variables[relative.exponential] = self._code.define(relative.exponential.name, shifted)
        for step, scaled in relative.deferred:
            tile.variables[step] = tile[scaled]

    def _folded(self, reduce: Instruction, tile: Frame, earlier: str, mask: str) -> str:
        combiner, dtype, operand = combiner_of(reduce), reduce.shape.dtype, reduce.operands[0]
        real = masked(tile[operand], mask, neutral(reduce))
        whole = real if self._plan.spans[operand] == {ROW, COLUMN} else f"tl.broadcast_to({real}, {tile.shape})"
        return self._body.setting.operations.apply(combiner, dtype, earlier, fold(combiner, dtype, whole))

    def _values(self, block: Block) -> str:
        value, frame = (
            self._heads.value,
            self._frame({COLUMN: self._keys("value_rows", block, "[:, None]"), WIDTH: self._width}),
        )
        spans = self._plan.spans[value]
        return self.multiplier.operand("values", frame, value, spans, padding_of(frame, value, spans, COLUMN))

    def _keys(self, name: str, block: Block, orientation: str) -> Lanes:
        limit = self._heads.region.space.columns if block.is_ragged else None
        return lanes_of(self._code, name, block.start, block.size, orientation, limit)
