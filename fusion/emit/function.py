"""One Triton function: its values, loads and stores. `loops` decides what it computes when."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from fusion.emit import operations
from fusion.emit.accumulators import TILE, masked, neutral
from fusion.emit.code import Code, Identifiers
from fusion.emit.indexing import Indexing
from fusion.emit.kernel import Buffer, Config, Launch
from fusion.emit.operations import Operations
from fusion.hlo import opcodes, reducers
from fusion.hlo.ir import Instruction, post_order
from fusion.hlo.literals import uniform_value
from fusion.hlo.reducers import combiner_of
from fusion.match.axes import COLUMN, ROW, flatten, storage_digits
from fusion.schedule.schedule import Schedule
from fusion.schedule.sweeps import Sweeps


@dataclass(frozen=True, slots=True)
class Setting:
    """What the functions of one region share."""

    plan: Sweeps
    schedule: Schedule
    operations: Operations
    indexing: Indexing
    operands: Mapping[Instruction, Buffer]  # by parameter
    results: Mapping[Instruction, Buffer]  # for a partial reduction, by the reduce: the buffer of its partials
    globals: Identifiers  # of functions and buffers


class Function:
    def __init__(self, name: str, setting: Setting) -> None:
        self.name = setting.globals.fresh(name, "_kernel")
        self.setting, self._plan, self._region = setting, setting.plan, setting.plan.region
        self.code = Code(Identifiers())
        self.variables: dict[Instruction, str] = {}
        # For each reduction whose sweep is over: gives its value, once its statistics have variables.
        self.finishers: dict[Instruction, Callable[[], str]] = {}
        self._inputs: dict[Buffer, None] = {}
        self._outputs: dict[Buffer, None] = {}

    def compute(self, values: Iterable[Instruction], eviction: str = "") -> None:
        """Give each value a variable, and what it needs too, unless it has one."""
        for value in self._missing(values):
            if value not in self.variables:  # a finisher may have computed it meanwhile
                self.variables[value] = self._define(value, eviction)

    def can_compute(self, value: Instruction) -> bool:
        """Whether the sweeps of all the reductions behind it are over."""
        return all(needed in self.finishers for needed in self._missing([value]) if needed.opcode == "reduce")

    def compute_per_row(self, values: Iterable[Instruction]) -> None:
        """Compute the part of `values` that a loop over the columns need not repeat."""
        self.compute([value for value in self._missing(values) if not self._plan.has_columns(value)])

    def forget_columns(self) -> None:
        """A loop has ended, and its tiles with it."""
        for value in [value for value in self.variables if self._plan.has_columns(value)]:
            del self.variables[value]

    def load(self, buffer: Buffer, offset: str, *options: str) -> str:
        self._inputs[buffer] = None
        return f"tl.load({', '.join(filter(None, [_address(buffer, offset), *options]))})"

    def store(self, buffer: Buffer, offset: str, value: str, mask: str) -> None:
        self._outputs[buffer] = None
        self.code.line(f"tl.store({', '.join(filter(None, [_address(buffer, offset), value, mask]))})")

    def store_result(self, result: Instruction, condition: str = "", eviction: str = "") -> None:
        self.compute([result], eviction)
        digits = storage_digits(result.shape, self._region.map_of(result))
        if self._region.is_partial(result):  # a later launch adds up the rows' shares
            digits = flatten([self._region.folded(result).rows, digits])
        offset = self.setting.indexing.index(digits) or "rows"  # a lone row is 0, in the rank of the value
        axes = {ROW, COLUMN} if self._region.keeps_columns(result) else {ROW}
        mask = " & ".join(filter(None, [self.setting.indexing.mask(axes), condition]))
        self.store(self.setting.results[result], offset, self.variables[result], mask)

    def real_lanes(self, reduce: Instruction, *padded_axes: str) -> str:
        """The operand of a reduction as a whole tile, with the padding along these axes made neutral."""
        operand = reduce.operands[0]
        self.compute([operand])
        tile = masked(self.variables[operand], self.setting.indexing.mask(padded_axes), neutral(reduce))
        return tile if self._plan.spans[operand] == {ROW, COLUMN} else f"tl.broadcast_to({tile}, {TILE})"

    def launch(self, configs: Iterable[Config]) -> Launch:
        operands = [buffer for buffer in self.setting.operands.values() if buffer in self._inputs]
        inputs = dict.fromkeys([*operands, *self._inputs])
        return Launch(self.name, tuple(inputs), tuple(self._outputs), tuple(configs))

    def _missing(self, values: Iterable[Instruction]) -> list[Instruction]:
        def unknown(candidates: Iterable[Instruction]) -> list[Instruction]:
            return [value for value in candidates if value not in self.variables]

        return list(post_order(unknown(values), lambda value: unknown(self._plan.dependencies(value))))

    def _define(self, value: Instruction, eviction: str) -> str:
        if value.opcode in opcodes.VIEWS or value.opcode == "copy":
            return self.variables[value.operands[0]]  # the axis maps have done the moving
        expression = self._expression(value, eviction)
        return expression if expression.isidentifier() else self.code.define(value.name, expression)

    def _expression(self, value: Instruction, eviction: str) -> str:
        dtype, axis_map, indexing = value.shape.dtype, self._region.map_of(value), self.setting.indexing
        if value.opcode == "parameter":
            hint = f'eviction_policy="{eviction}"' if eviction and self._region.space.is_full(axis_map) else ""
            offset = indexing.index(storage_digits(value.shape, axis_map))
            return self.load(self.setting.operands[value], offset, indexing.mask(self._plan.spans[value]), hint)
        if value.opcode == "constant":
            literal = uniform_value(value)
            assert literal is not None, "the support table refuses other constants"
            return operations.constant(literal, dtype)
        if value.opcode == "iota":
            index = indexing.index(axis_map[value.integers("iota_dimension")[0]])
            return operations.convert(f"({index})", "index", dtype) if index else operations.constant(0, dtype)
        if value.opcode == "reduce":
            folded = self.finishers[value]()
            if reducers.starts_neutral(value):
                return folded
            folded = self.code.define(value.name, folded)
            return self.setting.operations.apply(combiner_of(value), dtype, self.variables[value.operands[1]], folded)
        in_pairs = self._plan.has_columns(value) and all(tile.columns > 1 for tile in self.setting.schedule.tiles)
        return self.setting.operations.expression(value, [self.variables[o] for o in value.operands], in_pairs)


def _address(buffer: Buffer, offset: str) -> str:
    if not offset:
        return buffer.name
    return f"{buffer.name} + ({offset})" if " + " in offset else f"{buffer.name} + {offset}"
