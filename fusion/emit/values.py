"""Giving a region's instructions variables, each after those that it needs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from fusion.emit import operations
from fusion.emit.body import Body
from fusion.hlo import opcodes, reducers
from fusion.hlo.ir import Instruction, post_order
from fusion.hlo.literals import uniform_value
from fusion.region.axes import Digits


class Values(ABC):
    def __init__(self, body: Body) -> None:
        self.body, self.code, self.setting, self._region = body, body.code, body.setting, body.setting.region
        self.variables: dict[Instruction, str] = {}

    def compute(self, values: Iterable[Instruction]) -> None:
        """Give each value a variable, and what it needs too, unless it has one."""
        for value in self.missing(values):
            if value not in self.variables:  # finishing a reduction may have computed it meanwhile
                self.variables[value] = self._define(value)

    def __getitem__(self, value: Instruction) -> str:
        self.compute([value])
        return self.variables[value]

    def missing(self, values: Iterable[Instruction]) -> list[Instruction]:
        def unknown(candidates: Iterable[Instruction]) -> list[Instruction]:
            return [value for value in candidates if value not in self.variables]

        return list(post_order(unknown(values), lambda value: unknown(self._dependencies(value))))

    def with_initial_value(self, reduce: Instruction, folded: str) -> str:
        if reducers.starts_neutral(reduce):
            return folded
        folded, combiner = self.code.define(reduce.name, folded), reducers.combiner_of(reduce)
        return self.setting.operations.apply(combiner, reduce.shape.dtype, self[reduce.operands[1]], folded)

    @abstractmethod
    def index(self, digits: Digits) -> str:
        """The number that these digits spell; empty for none."""

    @abstractmethod
    def _load(self, parameter: Instruction) -> str: ...

    def _is_block(self, value: Instruction) -> bool:
        """Whether its variable is sure to have at least two elements."""
        return False

    def _dependencies(self, value: Instruction) -> tuple[Instruction, ...]:
        return value.operands

    def _define(self, value: Instruction) -> str:
        if value.opcode in opcodes.VIEWS or value.opcode == "copy":
            return self.variables[value.operands[0]]  # the axis maps have done the moving
        return self.code.named(value.name, self._expression(value))

    def _expression(self, value: Instruction) -> str:
        dtype = value.shape.dtype
        if value.opcode == "parameter":
            return self._load(value)
        if value.opcode == "constant":
            literal = uniform_value(value)
            assert literal is not None, "the support table refuses other constants"
            return operations.constant(literal, dtype)
        if value.opcode == "iota":
            index = self.index(self._region.map_of(value)[value.integers("iota_dimension")[0]])
            return operations.convert(f"({index})", "index", dtype) if index else operations.constant(0, dtype)
        operands = [self.variables[operand] for operand in value.operands]
        return self.setting.operations.expression(value, operands, self._is_block(value))
