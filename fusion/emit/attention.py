"""Attention as Triton functions: the loops over the keys, and what finishes their sums."""

import math
from collections.abc import Sequence

from fusion.emit.accumulators import masked
from fusion.emit.body import Body, Setting
from fusion.emit.bounds import Bounds
from fusion.emit.code import number
from fusion.emit.frame import Frame
from fusion.emit.kernel import Buffer, Config, Launch
from fusion.emit.key_blocks import Block, KeyBlocks, Running
from fusion.emit.operations import constant, convert
from fusion.hlo import reducers
from fusion.hlo.ir import Instruction
from fusion.hlo.shape import Shape
from fusion.region.axes import ROW, WIDTH, Digit, Digits, flatten
from fusion.schedule.heads import Heads
from fusion.schedule.key_sweeps import KeySweeps, Relative
from fusion.schedule.masks import HIGHEST_FILL, find_masks
from fusion.schedule.schedule import ceil_div, power_of_two_above

_KEYS_DECIDED_AT_ONCE = 4096
_RARE_BLOCK = 32
# A larger final factor means that the running sum was far smaller than the true one, and may have underflowed.
_LARGEST_FACTOR, _LARGEST_FACTOR_IN_F16 = 2.0**30, 4.0


def attention_functions(name: str, setting: Setting) -> list[tuple[Launch, list[str]]]:
    """Each launch, with the lines of its function's body."""
    plan, parts = KeySweeps(Heads(setting.region)), setting.schedule.parts
    function = _Function(name, setting, plan, parts)
    running = function.first_sweep()
    if parts == 1:
        return [function.finish(running)]
    states = function.save(running)
    merger = _Function(name, setting, plan, parts=1)
    return [function.launch(), merger.finish(merger.merge(states))]


class _Function:
    def __init__(self, name: str, setting: Setting, plan: KeySweeps, parts: int) -> None:
        self._body, self._setting, self._plan, self._parts = Body(name, setting), setting, plan, parts
        self._code, self._heads, self._masks = self._body.code, plan.heads, find_masks(plan)
        self._keys = setting.region.space.columns
        self._widest = max(tile.columns for tile in setting.schedule.tiles)
        self._block = Block(is_ragged=self._keys % self._widest > 0)
        self._in_rows = self._define_rows()
        self._blocks = KeyBlocks(self._body, plan)
        self._unfinished: dict[Instruction, Running] = {}  # by fold: the state of its sweep

    def first_sweep(self) -> Running:
        running, code = self._blocks.start(0), self._code
        first, last = "0", str(self._keys)
        if self._parts > 1:
            chunk = ceil_div(self._keys, self._parts * self._widest) * self._widest
            first = code.define("first", f"part * {chunk}")
            last = code.define("last", f"tl.minimum({first} + {chunk}, {self._keys})")
        if self._masks:
            self._skipping_loops(running, first, last)
        elif self._block.is_ragged and self._parts == 1 and self._keys > self._widest:
            whole = f"{self._keys} // COLUMNS * COLUMNS"
            self._loop(running, f"range(0, {whole}, COLUMNS)", Block(is_ragged=False))
            self._blocks.step(running, self._block._replace(start=whole))
        else:
            self._loop(running, f"range({first}, {last}, COLUMNS)", self._block)
        return running

    def save(self, running: Running) -> dict[Instruction, Buffer]:
        """Leave this part's state in scratch."""
        states = {}
        for folded in reversed(running):  # see `_latest_first` in loops.py
            frame, digits, size = self._state_layout(folded)
            dtype = "f32" if folded is self._heads.contraction else folded.shape.dtype
            states[folded] = Buffer(
                self._setting.globals.fresh(folded.name, "_parts_ptr"), Shape(dtype, (self._parts, size))
            )
            frame.store(states[folded], digits, running[folded], self._in_rows, f"part * {size}")
        return states

    def merge(self, states: dict[Instruction, Buffer]) -> Running:
        blocks, pivot, operations = self._blocks, self._plan.pivot, self._setting.operations
        running = blocks.start(0)
        with self._code.block(f"for part in range({self._setting.schedule.parts})"):
            saved, earlier = {}, dict(running)
            for folded, buffer in states.items():
                frame, digits, size = self._state_layout(folded)
                saved[folded] = self._code.define(folded.name, frame.load(buffer, digits, f"part * {size}"), "_part")
            if pivot:
                earlier |= blocks.rebased(running, f"_maximum({running[pivot]}, {saved[pivot]})")[0]
                saved |= blocks.rebased(saved, earlier[pivot])[0]
            for folded, buffer in states.items():
                combiner = "add" if folded is self._heads.contraction else reducers.combiner_of(folded)
                combined = operations.apply(combiner, buffer.shape.dtype, earlier[folded], saved[folded])
                self._code.line(f"{running[folded]} = {combined}")
        return running

    def finish(self, running: Running) -> tuple[Launch, list[str]]:
        if any(mask.fill > -math.inf for mask in self._masks):
            self._repeat_if_starved(running)
        self._unfinished = dict.fromkeys(running, running)
        for index in range(1, len(self._plan.sweeps)):
            self._finish_folds(index)
            running = self._blocks.start(index)
            self._loop(running, f"range(0, {self._keys}, COLUMNS)", self._block)
            self._unfinished |= dict.fromkeys(running, running)
        self._finish_folds(len(self._plan.sweeps))
        outputs = self._blocks.outputs()
        for result in reversed(self._setting.region.body.results):
            frame = outputs if WIDTH in self._plan.spans[result] else self._blocks.per_row
            frame.store_result(result, self._in_rows)
        return self.launch()

    def launch(self) -> tuple[Launch, list[str]]:
        schedule, heads = self._setting.schedule, self._heads
        tiles = schedule.tiles if self._parts == schedule.parts else schedule.tiles[:1]
        return self._body.finished(
            Config(t, heads.count * ceil_div(heads.queries, t.rows) * self._parts) for t in tiles
        )

    def _define_rows(self) -> str:
        """Returns the mask of the rows to store. Padding repeats the last row, so nothing else needs one."""
        code, heads, schedule = self._code, self._heads, self._setting.schedule
        program_id = "tl.program_id(0)" + (".to(tl.int64)" if schedule.wide_offsets else "")
        code.line(f"program = {program_id}" + (f" // {self._parts}" if self._parts > 1 else ""))
        if self._parts > 1:
            code.line(f"part = tl.program_id(0) % {self._parts}")
        tiles = code.define("tiles", f"({heads.queries} + ROWS - 1) // ROWS")
        head = code.define("head", f"program // {tiles}")
        # Late queries see the most keys under a causal mask, so they start first.
        code.line(f"position = ({tiles} - 1 - program % {tiles}) * ROWS + tl.arange(0, ROWS)[:, None]")
        is_padded = heads.queries % max(tile.rows for tile in schedule.tiles) > 0
        if is_padded:
            code.line(f"in_rows = position < {heads.queries}")
            code.line(f"position = tl.minimum(position, {heads.queries - 1})")
        code.line(f"first_row = {_spread(head, heads.shared) or head}")
        code.line(f"rows = first_row + {_spread('position', heads.tiled) or 'position'}")
        return "in_rows" if is_padded else ""

    def _loop(self, running: Running, starts: str, block: Block, known: dict[Instruction, str] | None = None) -> None:
        with self._code.block(f"for start in {starts}"):
            self._blocks.step(running, block, known)

    def _rare_loop(self, running: Running) -> None:
        """Over all keys, in small blocks and not pipelined, so that it costs the usual path no registers."""
        size = min(_RARE_BLOCK, *(tile.columns for tile in self._setting.schedule.tiles))
        block = Block(self._keys % size > 0, size=str(size))
        self._loop(running, f"tl.range(0, {self._keys}, {size}, num_stages=1)", block)

    def _skipping_loops(self, running: Running, first: str, last: str) -> None:
        """Each round takes a run of whole blocks, then a run of partly masked ones, then passes the hidden ones."""
        code = self._code
        reach = max(min(_KEYS_DECIDED_AT_ONCE, power_of_two_above(self._keys)), self._widest)
        bounds = Bounds(self._masks, self._plan, self._blocks.per_row)
        cursor = code.define("cursor", f"tl.full((), 0, tl.int32) + {first}")
        with code.block(f"while {cursor} < {last}"):
            starts = code.define("starts", f"{cursor} + tl.arange(0, {reach} // COLUMNS) * COLUMNS")
            hidden, whole = bounds.decide(starts)
            due = code.define("due", f"({hidden} == 0) & ({starts} < {last})")
            code.line(f"{whole} = {whole} & {due} & ({starts} + COLUMNS <= {self._keys})")
            limit = code.define("limit", f"tl.minimum({cursor} + {reach}, {last})")

            def earliest(name: str, condition: str, since: str) -> str:
                found = f"tl.min(tl.where(({starts} >= {since}) & {condition}, {starts}, {limit}))"
                return code.define(name, found)

            begin = earliest("whole_start", due, cursor)
            middle = earliest("masked_start", f"({whole} == 0)", begin)
            end = earliest("masked_end", f"({whole} | ({due} == 0))", middle)
            following = earliest("following", due, end)
            visible = {mask.condition: constant(not mask.hides_when, "pred") for mask in self._masks}
            self._loop(running, _aligned_range(begin, middle), Block(is_ragged=False), visible)
            self._loop(running, _aligned_range(middle, end), self._block)
            code.line(f"{cursor} = {following}")

    def _repeat_if_starved(self, running: Running) -> None:
        """A row that has seen nothing far above the fill needs the hidden keys too."""
        assert self._plan.pivot
        threshold = max(HIGHEST_FILL, *(mask.fill for mask in self._masks)) / 2
        with self._code.block(f"if tl.min({running[self._plan.pivot]}) < {number(threshold)}"):
            for folded, variable in running.items():
                self._code.line(f"{variable} = {self._blocks.empty(folded)}")
            self._rare_loop(running)

    def _finish_folds(self, sweeps_over: int) -> None:
        per_row = self._blocks.per_row
        for folded in self._setting.region.body.instructions:
            if folded in self._unfinished and self._plan.level[folded] <= sweeps_over:
                running = self._unfinished.pop(folded)
                total = self._settled(folded, running) if folded in self._plan.relative else running[folded]
                if folded is self._heads.contraction:
                    total = convert(total, "f32", folded.shape.dtype)
                else:
                    total = per_row.with_initial_value(folded, total)
                per_row.variables[folded] = self._code.named(folded.name, total)

    def _settled(self, folded: Instruction, running: Running) -> str:
        """A relative sum as the HLO has it. That holds where it is finite; otherwise it is summed again as written."""
        code, blocks, relative = self._code, self._blocks, self._plan.relative[folded]
        assert self._plan.pivot
        factor = code.define(folded.name, self._factor(relative, running[self._plan.pivot]), "_factor")
        total = code.define(folded.name, f"{running[folded]} * {factor}")
        if folded is not self._heads.contraction and relative.is_plain:  # then NaN is right too
            return total
        in_f16 = relative.rounds_to_f16 or blocks.multiplier.compute_type == "f16"
        limit = _LARGEST_FACTOR_IN_F16 if in_f16 else _LARGEST_FACTOR
        holds = code.define(folded.name, f'(tl.abs({total}) < float("inf")) & (tl.abs({factor}) <= {limit})', "_holds")
        blocks.hoist([folded])
        with code.block(f"if tl.min({holds}.to(tl.int32)) == 0"):
            code.line(f"{total} = {blocks.empty(folded)}")
            self._rare_loop({folded: total})
        return total

    def _factor(self, relative: Relative, maximum: str) -> str:
        """What the loop left out: the true shift, and the steps that need a statistic."""
        per_row, blocks = self._blocks.per_row, self._blocks
        shifts = [per_row[shift] for shift in relative.exponent.shifts]
        factor = blocks.exponential(relative, " - ".join([f"_finite_peak({maximum})", *shifts]))
        for step, scaled in relative.deferred:
            statistic = per_row[next(operand for operand in step.operands if operand is not scaled)]
            if step.opcode == "select":
                keeps = statistic if step.operands[1] is scaled else f"({statistic} == 0)"
                factor = masked(factor, keeps, "0.0")
            else:
                factor = self._setting.operations.apply(step.opcode, "f32", factor, statistic)
        return factor

    def _state_layout(self, folded: Instruction) -> tuple[Frame, Digits, int]:
        """A fold's frame, the digits of its place in one part's scratch, and the size of that."""
        rows, width = self._setting.region.space.rows, self._heads.width if folded is self._heads.contraction else 1
        frame = self._blocks.outputs() if folded is self._heads.contraction else self._blocks.per_row
        return frame, flatten([(Digit(ROW, rows), Digit(WIDTH, width))]), rows * width


def _spread(index: str, digits: Sequence[Digit]) -> str:
    """The row index that has `index` in these digits, and zero in the others."""
    terms, below = [], 1
    for position, digit in reversed(list(enumerate(digits))):
        term = index + (f" // {below}" if below > 1 else "") + (f" % {digit.size}" if position else "")
        terms.append(term + (f" * {digit.stride}" if digit.stride > 1 else ""))
        below *= digit.size
    return " + ".join(reversed(terms))


def _aligned_range(first: str, last: str) -> str:
    """Says that a block starts at a multiple of its size, so that loads along the keys are vectorised.

    An empty run may start at the ragged end of the keys.
    """
    return f"range(({first} + COLUMNS - 1) // COLUMNS * COLUMNS, {last}, COLUMNS)"
