"""Rewriting a region. Axis maps say how any two values line up, so the views follow from them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from fusion.hlo.ir import Instruction, post_order
from fusion.hlo.literals import Scalar, format_scalar
from fusion.hlo.rewriting import Rewriter
from fusion.region.axes import AxisMap, Digits, flatten
from fusion.region.factors import Factors
from fusion.region.region import Region


@dataclass(frozen=True, slots=True, eq=False)
class Cutout:
    """A region, with the names that its operands and results have outside it."""

    region: Region
    operands: tuple[str, ...]  # one for each parameter of the body
    results: tuple[str, ...]  # the instructions whose values the body returns


AnyCutout = TypeVar("AnyCutout", bound=Cutout)


class Editor(Generic[AnyCutout]):
    """Takes a cutout, and gives one in which a rule has replaced some instructions. What it adds gets a map.

    def doubled(value):
        return editor.elementwise("add", value, value) if value.name == "x" else value

    editor.rewritten(doubled)
    """

    def __init__(self, cutout: AnyCutout) -> None:
        self._cutout = cutout
        self._factors = Factors(cutout.region)
        self.builder = Rewriter(cutout.region.body)
        self.maps = dict(cutout.region.maps)
        self.operand_names = {each.name: cutout.operands[int(each.literal)] for each in cutout.region.body.parameters}
        self.added_results: dict[str, Instruction] = {}  # by name; one that the cutout has is replaced
        self.dropped_results: set[str] = set()

    def rewritten(self, rule: Callable[[Instruction], Instruction]) -> AnyCutout:
        """`rule` gets a copy of each instruction, which it may change, and returns the value that takes its place."""
        builder = self.builder
        body = builder.computation
        builder.copy((each for each in body.instructions if each.opcode != "tuple"), lambda x, _: rule(builder.keep(x)))
        results = dict(zip(self._cutout.results, map(builder.values.__getitem__, body.results), strict=True))
        results |= self.added_results
        results = {name: value for name, value in results.items() if name not in self.dropped_results}
        live = set(post_order(results.values(), lambda value: value.operands))
        builder.instructions = [value for value in builder.instructions if value in live]
        parameters = [value for value in builder.instructions if value.opcode == "parameter"]
        for number, parameter in enumerate(parameters):
            parameter.literal = str(number)
        maps = {value.name: self.maps[value.name] for value in builder.instructions}
        return replace(
            self._cutout,
            region=Region(builder.build(body.name, *results.values()), maps),
            operands=tuple(self.operand_names[parameter.name] for parameter in parameters),
            results=tuple(results),
        )

    def placed(self, value: Instruction, axis_map: AxisMap) -> Instruction:
        self.maps[value.name] = axis_map
        return value

    def elementwise(self, opcode: str, *operands: Instruction) -> Instruction:
        return self.placed(self.builder.add(opcode, operands[0].shape, *operands), self.maps[operands[0].name])

    def splat(self, dtype: str, number: Scalar, axis_map: AxisMap) -> Instruction:
        return self.arranged(self.placed(self.builder.scalar(dtype, format_scalar(number)), ()), axis_map)

    def moved_to_the_end(self, value: Instruction) -> Instruction:
        """After the operands that it has just been given."""
        self.builder.instructions.remove(value)
        return self.builder.keep(value)

    def convert(self, value: Instruction, dtype: str) -> Instruction:
        return self.placed(self.builder.convert(value, dtype), self.maps[value.name])

    def digits(self, axis_map: AxisMap) -> Digits:
        """The digits of a map, cut wherever another value of the region cuts them."""
        return tuple(piece for digits in axis_map for piece in self._factors.of_dimension(digits))

    def arranged(self, value: Instruction, axis_map: Sequence[Digits]) -> Instruction:
        """The view of `value` that has this map. It is repeated along the digits that it lacks."""
        axis_map = tuple(flatten([digits]) for digits in axis_map)
        if self.maps[value.name] == axis_map:
            return value
        held = self.digits(self.maps[value.name])
        wanted = self.digits(axis_map)
        ordered = tuple(digit for digit in wanted if digit in held)
        value = self.placed(self.builder.reshape(value, _sizes(held)), _spread(held))
        if ordered != held:
            value = self.placed(
                self.builder.transpose(value, [held.index(digit) for digit in ordered]), _spread(ordered)
            )
        value = self.builder.broadcast(value, _sizes(wanted), [wanted.index(digit) for digit in ordered])
        dims = tuple(math.prod(_sizes(digits)) for digits in axis_map)
        return self.placed(self.builder.reshape(self.placed(value, _spread(wanted)), dims), axis_map)


def _spread(digits: Digits) -> AxisMap:
    return tuple((digit,) for digit in digits)


def _sizes(digits: Digits) -> tuple[int, ...]:
    return tuple(digit.size for digit in digits)
