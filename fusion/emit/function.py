"""One Triton function over rows: its values, loads and stores. `loops` decides what it computes when."""

from collections.abc import Callable, Iterable

from fusion.emit.accumulators import TILE, masked, neutral
from fusion.emit.body import Body
from fusion.emit.indexing import Indexing
from fusion.emit.values import Values
from fusion.hlo.ir import Instruction
from fusion.region.axes import COLUMN, ROW, Digits, flatten, storage_digits
from fusion.schedule.sweeps import Sweeps


class Function(Values):
    def __init__(self, body: Body, plan: Sweeps, indexing: Indexing) -> None:
        super().__init__(body)
        self._plan, self.indexing = plan, indexing
        # For each reduction whose sweep is over: gives its value, once its statistics have variables.
        self.finishers: dict[Instruction, Callable[[], str]] = {}
        self.eviction = ""  # the cache's policy for the full-size loads that come next

    def can_compute(self, value: Instruction) -> bool:
        """Whether the sweeps of all the reductions behind it are over."""
        return all(needed in self.finishers for needed in self.missing([value]) if needed.opcode == "reduce")

    def compute_per_row(self, values: Iterable[Instruction]) -> None:
        """Compute the part of `values` that a loop over the columns need not repeat."""
        self.compute([value for value in self.missing(values) if not self._plan.has_columns(value)])

    def forget_columns(self) -> None:
        """A loop has ended, and its tiles with it."""
        self.eviction = ""
        for value in [value for value in self.variables if self._plan.has_columns(value)]:
            del self.variables[value]

    def store_result(self, result: Instruction, condition: str = "") -> None:
        value, digits = self[result], storage_digits(result.shape, self._region.map_of(result))
        if self._region.is_partial(result):  # a later launch adds up the rows' shares
            digits = flatten([self._region.reduced_digits(result).rows, digits])
        offset = self.index(digits) or "rows"  # a lone row is 0, in the rank of the value
        axes = {ROW, COLUMN} if self._region.keeps_columns(result) else {ROW}
        mask = " & ".join(filter(None, [self.indexing.mask(axes), condition]))
        self.body.store(self.setting.results[result], offset, value, mask)

    def real_lanes(self, reduce: Instruction, *padded_axes: str) -> str:
        """The operand of a reduction as a whole tile, with the padding along these axes made neutral."""
        operand = reduce.operands[0]
        tile = masked(self[operand], self.indexing.mask(padded_axes), neutral(reduce))
        return tile if self._plan.spans[operand] == {ROW, COLUMN} else f"tl.broadcast_to({tile}, {TILE})"

    def index(self, digits: Digits) -> str:
        return self.indexing.index(digits)

    def _dependencies(self, value: Instruction) -> tuple[Instruction, ...]:
        return self._plan.dependencies(value)

    def _load(self, parameter: Instruction) -> str:
        axis_map = self._region.map_of(parameter)
        hint = f'eviction_policy="{self.eviction}"' if self.eviction and self._region.space.is_full(axis_map) else ""
        offset, mask = self.index(storage_digits(parameter.shape, axis_map)), self._plan.spans[parameter]
        return self.body.load(self.setting.operands[parameter], offset, self.indexing.mask(mask), hint)

    def _is_block(self, value: Instruction) -> bool:
        return self._plan.has_columns(value) and all(tile.columns > 1 for tile in self.setting.schedule.tiles)

    def _expression(self, value: Instruction) -> str:
        if value.opcode == "reduce":
            return self.with_initial_value(value, self.finishers[value]())
        return super()._expression(value)
