"""Copying the instructions of a region out of the computation that holds them."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from fusion.hlo.builder import Builder
from fusion.hlo.ir import Instruction, post_order
from fusion.hlo.literals import format_scalar, uniform_value
from fusion.match.dataflow import Dataflow
from fusion.match.roles import Roles, Use
from fusion.region.axes import AxisMap, Space
from fusion.region.region import Region

InputsOf = Callable[
    [Use], list[Use] | None
]  # the operands of a use that the region computes; None for one that it loads


class Piece(NamedTuple):
    region: Region
    operands: list[Instruction]
    results: list[Instruction]
    covered: list[Instruction]


def trace(uses: Iterable[Use], inputs_of: InputsOf) -> list[Use]:
    return list(post_order(uses, lambda use: inputs_of(use) or []))


def read_outside(
    uses: Iterable[Use], inputs_of: InputsOf, owned: Collection[Instruction], graph: Dataflow
) -> set[Instruction]:
    """Of what a region computes for `uses`, what the rest of the computation reads too."""
    inside = {use[0] for use in trace(uses, inputs_of) if inputs_of(use) is not None}
    # A recomputed instruction with a user outside stays outside too, and reads its operands there.
    found: set[Instruction] = set()
    for value in sorted(inside, key=graph.position.__getitem__, reverse=True):
        if value is graph.root or any(
            user not in inside or (user in found and user not in owned) for user in graph.users[value]
        ):
            found.add(value)
    return found


def cut_out(space: Space, results: list[Use], inputs_of: InputsOf, roles: Roles) -> Piece:
    builder = Builder()
    copies: dict[Use, Instruction] = {}
    maps: dict[str, AxisMap] = {}
    operands: list[Instruction] = []
    covered: dict[Instruction, None] = {}
    for use in sorted(trace(results, inputs_of), key=lambda use: roles.graph.position[use[0]]):
        instruction, axis_map = use
        if (read := inputs_of(use)) is None:
            copy = builder.parameter(len(operands), instruction.shape, instruction.name)
            operands.append(instruction)
        elif instruction.opcode == "constant" and instruction.shape.dims:
            value = uniform_value(instruction)
            assert value is not None
            scalar = builder.scalar(instruction.shape.dtype, format_scalar(value))
            maps[scalar.name] = ()
            copy = builder.add("broadcast", instruction.shape, scalar, name=instruction.name, dimensions="{}")
        else:
            name = builder.names.fresh(instruction.name)
            copy = builder.keep(replace(instruction, name=name, operands=tuple(copies[earlier] for earlier in read)))
        if read is not None and instruction not in roles.helpers:
            covered[instruction] = None
        copies[use], maps[copy.name] = copy, axis_map
    body = builder.build("region", *(copies[result] for result in results))
    return Piece(Region(space, body, maps), operands, [result for result, _ in results], list(covered))
