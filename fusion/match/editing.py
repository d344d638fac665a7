"""Rewriting the region of a candidate. Axis maps say how any two values line up, so the views follow from them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusion.hlo.builder import Builder
from fusion.hlo.ir import Instruction, post_order
from fusion.hlo.literals import Scalar, format_scalar
from fusion.match.candidate import Candidate
from fusion.region.axes import AxisMap, Digits, flatten
from fusion.region.factors import Factors
from fusion.region.region import Region


class Editor:
    """Takes a candidate, and gives one in which a rule has replaced some instructions. What it adds gets a map.

    def doubled(value):
        return editor.elementwise("add", value, value) if value.name == "x" else value

    editor.rewritten(doubled)
    """

    def __init__(self, candidate: Candidate) -> None:
        self._candidate, self._region, self._factors = candidate, candidate.region, Factors(candidate.region)
        self.builder = Builder(instruction.name for instruction in candidate.region.body.instructions)
        self.maps = dict(candidate.region.maps)
        self.operand_names = {
            value.name: candidate.operands[int(value.literal)] for value in self._region.body.parameters
        }
        self.added_results: dict[str, Instruction] = {}  # by name; one that the candidate has is replaced
        self.dropped_results: set[str] = set()

    def rewritten(self, rule: Callable[[Instruction], Instruction]) -> Candidate:
        """`rule` gets a copy of each instruction, which it may change, and returns the value that takes its place."""
        body, new = self._region.body, dict[Instruction, Instruction]()
        for instruction in body.instructions:
            if instruction.opcode != "tuple":
                new[instruction] = rule(self.builder.keep(instruction.rewired(new)))
        results = (
            dict(zip(self._candidate.results, map(new.__getitem__, body.results), strict=True)) | self.added_results
        )
        results = {name: value for name, value in results.items() if name not in self.dropped_results}
        live = set(post_order(results.values(), lambda value: value.operands))
        self.builder.instructions = [value for value in self.builder.instructions if value in live]
        parameters = [value for value in self.builder.instructions if value.opcode == "parameter"]
        for number, parameter in enumerate(parameters):
            parameter.literal = str(number)
        maps = {value.name: self.maps[value.name] for value in self.builder.instructions}
        return replace(
            self._candidate,
            region=Region(self.builder.build(body.name, *results.values()), maps),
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
        held, wanted = self.digits(self.maps[value.name]), self.digits(axis_map)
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
