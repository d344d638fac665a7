"""A region's sweeps as Triton functions, under each schedule."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

from fusion.emit.accumulators import TILE, Accumulator, Context, accumulator_for, neutral
from fusion.emit.body import Body, Setting
from fusion.emit.function import Function
from fusion.emit.indexing import Indexing
from fusion.emit.kernel import Buffer, Config, Launch
from fusion.emit.operations import fold
from fusion.emit.partials import store_column_sum, store_segment_sum
from fusion.hlo.reducers import combiner_of
from fusion.hlo.shape import Shape
from fusion.region.axes import COLUMN, ROW
from fusion.schedule.online import Fold
from fusion.schedule.schedule import Kind, ceil_div, power_of_two_above
from fusion.schedule.sweeps import Sweep, Sweeps

Stored = TypeVar("Stored")


def _latest_first(values: Iterable[Stored]) -> list[Stored]:
    """The order for storing per-row values.

    Triton 3.6 fails with "operand does not dominate this use" if one is stored before another computed from it.
    """
    return list(values)[::-1]


class Loops:
    def __init__(self, name: str, setting: Setting, plan: Sweeps) -> None:
        self._name, self._setting = name, setting
        self._plan, self._schedule, self._indexing = plan, setting.schedule, Indexing(setting.region, setting.schedule)
        self._region, self._space = setting.region, setting.region.space
        self._summed_rows = self._region.summed_rows
        in_order = (value for value in self._region.body.instructions if value in setting.results)
        self._row_results = _latest_first(value for value in in_order if not self._region.keeps_columns(value))

    def functions(self) -> list[tuple[Launch, list[str]]]:
        """Each launch, with the lines of its function's body."""
        if self._schedule.kind is Kind.SPLIT:
            return self._split()
        function = Function(Body(self._name, self._setting), self._plan, self._indexing)
        self._start(function, parts=1)
        (self._resident if self._schedule.kind is Kind.RESIDENT else self._streamed)(function)
        return [self._finished(function, parts=1)]

    def _resident(self, function: Function) -> None:
        code, steps = function.code, self._schedule.row_steps
        self._define_columns(function, "")
        column_sums = [reduce for sweep in self._plan.sweeps for reduce in sweep.column_sums]
        running = {reduce: code.define(reduce.name, neutral(reduce, TILE), "_running") for reduce in column_sums}
        with code.block(f"for step in range({steps})") if steps > 1 else nullcontext():
            self._define_rows(function)
            for sweep in self._plan.sweeps:
                for result in sweep.stores:
                    function.store_result(result)
                for reduce in sweep.column_sums:
                    tile = function.real_lanes(reduce, ROW)
                    combined = self._setting.operations.apply(
                        combiner_of(reduce), reduce.shape.dtype, running[reduce], tile
                    )
                    code.line(f"{running[reduce]} = {combined}")
                for reduce in sweep.segment_sums:
                    store_segment_sum(function, reduce, first_column="")
                for planned in sweep.folds:
                    reduce = planned.reduce
                    folded = fold(combiner_of(reduce), reduce.shape.dtype, function.real_lanes(reduce, COLUMN))
                    function.finishers[reduce] = partial(str, folded)
                    if self._plan.level[reduce.operands[1]] == 0:  # at once, to free the tile's registers
                        function.compute([reduce])
            for result in self._row_results:
                function.store_result(result)
        for reduce, tile in running.items():
            store_column_sum(function, reduce, tile)

    def _streamed(self, function: Function) -> None:
        self._define_rows(function)
        for sweep in self._plan.sweeps:
            # Finishing a sum may read the row again, so do it before this sweep's stores can replace the row.
            function.compute(filter(function.can_compute, self._row_results))
            for planned, accumulator in self._loop(function, sweep, "start", self._space.columns):
                function.finishers[planned.reduce] = partial(self._finish, function, planned, accumulator.collapse())
        for result in self._row_results:
            function.store_result(result)

    def _split(self) -> list[tuple[Launch, list[str]]]:
        """A launch per sweep. Each program leaves its state in scratch, and the next launch merges them."""
        parts, chunk, sweeps = self._schedule.splits(self._space), self._schedule.chunk, self._plan.sweeps
        states: dict[Fold, list[Buffer]] = {}
        functions = []
        for sweep in sweeps:
            function = self._resume(states, parts)
            for planned, accumulator in self._loop(function, sweep, f"part * {chunk} + start", chunk):
                shape = Shape(planned.reduce.shape.dtype, (self._space.rows, parts))
                names = (
                    self._setting.globals.fresh(planned.reduce.name, f"_{role}_ptr") for role in accumulator.empty_state
                )
                states[planned] = [Buffer(name, shape) for name in names]
                for buffer, value in _latest_first(zip(states[planned], accumulator.collapse(), strict=True)):
                    function.body.store(buffer, f"rows * {parts} + part", value, self._indexing.mask({ROW}))
            if sweep is sweeps[-1] and not sweep.folds:
                for result in self._row_results:
                    function.store_result(result, "(part == 0)")
            functions.append(self._finished(function, parts))
        if sweeps[-1].folds:
            function = self._resume(states, parts=1)
            for result in self._row_results:
                function.store_result(result)
            functions.append(self._finished(function, parts=1))
        return functions

    def _resume(self, states: dict[Fold, list[Buffer]], parts: int) -> Function:
        """A function with `parts` programs per row, that can finish the reductions of earlier launches."""
        function = Function(Body(self._name, self._setting), self._plan, self._indexing)
        self._start(function, parts)
        self._define_rows(function)
        count = self._schedule.splits(self._space)
        if states:
            function.code.line(f"parts = tl.arange(0, {power_of_two_above(count)})[None, :]")
        mask = " & ".join(filter(None, [self._indexing.mask({ROW}), f"(parts < {count})"]))

        def finish(planned: Fold, buffers: Sequence[Buffer]) -> str:
            accumulator = self._accumulator(function, planned)
            state = [
                function.code.define(
                    planned.reduce.name,
                    function.body.load(buffer, f"rows * {count} + parts", mask, empty),
                    f"_{role}",
                )
                for buffer, (role, empty) in zip(buffers, accumulator.empty_state.items(), strict=True)
            ]
            return self._finish(function, planned, accumulator.merge(state))

        function.finishers |= {planned.reduce: partial(finish, planned, buffers) for planned, buffers in states.items()}
        return function

    def _loop(
        self, function: Function, sweep: Sweep, first_column: str, length: int
    ) -> Iterable[tuple[Fold, Accumulator]]:
        function.compute_per_row(sweep.inputs)
        accumulators = {planned: self._accumulator(function, planned) for planned in sweep.folds}
        for accumulator in accumulators.values():
            accumulator.start()
        # Ask the cache to keep what the next sweep reads again.
        is_last = sweep is self._plan.sweeps[-1]
        function.eviction = "" if len(self._plan.sweeps) == 1 else "evict_first" if is_last else "evict_last"
        with function.code.block(f"for start in range(0, {length}, COLUMNS)"):
            self._define_columns(function, first_column)
            function.compute(sweep.inputs)
            for result in sweep.stores:
                function.store_result(result)
            for reduce in sweep.column_sums:
                store_column_sum(function, reduce, function.real_lanes(reduce, ROW))
            for reduce in sweep.segment_sums:
                store_segment_sum(function, reduce, first_column)
            for accumulator in accumulators.values():
                accumulator.update()
        function.forget_columns()
        return accumulators.items()

    def _finish(self, function: Function, planned: Fold, state: Sequence[str]) -> str:
        """The reduction's value. An online sum holds only where it is finite: other rows are summed as written."""
        value = self._accumulator(function, planned).finish(state)
        if not planned.statistics:
            return value
        reduce, code = planned.reduce, function.code
        total = code.define(reduce.name, value)
        function.compute_per_row([reduce.operands[0]])
        conditions = [self._indexing.mask({ROW}), f'((tl.abs({total}) < float("inf")) == 0)']
        special = code.define(reduce.name, " & ".join(filter(None, conditions)), "_is_special")
        with code.block(f"if tl.sum({special}.to(tl.int32)) > 0"):
            as_written = self._accumulator(function, Fold(reduce, reduce.operands[0]))
            as_written.start()
            with code.block(f"for start in range(0, {self._space.columns}, COLUMNS)"):
                self._define_columns(function, "start")
                function.compute([reduce.operands[0]])
                as_written.update()
            function.forget_columns()
            code.line(f"{total} = tl.where({special}, {as_written.collapse()[0]}, {total})")
        return total

    def _accumulator(self, function: Function, planned: Fold) -> Accumulator:
        lanes = self._indexing.mask({COLUMN})
        return accumulator_for(Context(function.code, self._setting.operations, function.variables, lanes), planned)

    def _start(self, function: Function, parts: int) -> None:
        """Which rows, and which of their `parts`, this program has."""
        code, summed = function.code, self._summed_rows
        program_id = "tl.program_id(0)" + (".to(tl.int64)" if self._schedule.wide_offsets else "")
        code.line(f"program = {program_id}" + (f" // {parts}" if parts > 1 else ""))
        if parts > 1:
            code.line(f"part = {program_id} % {parts}")
        if summed.size < self._space.rows:
            chunks = ceil_div(summed.size, self._schedule.tiles[0].rows * self._schedule.row_steps)
            outer = f"program // {summed.stride * chunks} * {summed.size * summed.stride}"
            code.line(f"first_row = {outer} + program % {summed.stride}")
            code.line(f"chunk = program // {summed.stride} % {chunks}")

    def _define_rows(self, function: Function) -> None:
        code, summed, steps = function.code, self._summed_rows, self._schedule.row_steps
        group, position = ("program", "rows") if summed.size == self._space.rows else ("chunk", "position")
        tile = f"({group} * {steps} + step)" if steps > 1 else group
        code.line(f"{position} = {tile} * ROWS + tl.arange(0, ROWS)[:, None]")
        if position != "rows":
            code.line(f"rows = first_row + position * {summed.stride}")
        if ROW in self._indexing.padded:
            code.line(f"in_rows = {position} < {summed.size}")

    def _define_columns(self, function: Function, first: str) -> None:
        function.code.line(f"columns = {f'{first} + ' if first else ''}tl.arange(0, COLUMNS)[None, :]")
        if COLUMN in self._indexing.padded:
            function.code.line(f"in_columns = columns < {self._space.columns}")

    def _finished(self, function: Function, parts: int) -> tuple[Launch, list[str]]:
        # A launch that only merges states has no loop to tune.
        tiles = self._schedule.tiles if parts == self._schedule.splits(self._space) else self._schedule.tiles[:1]
        configs = (Config(tile, self._schedule.row_groups(self._region, tile) * parts) for tile in tiles)
        return function.body.finished(configs)
