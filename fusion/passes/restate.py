"""Instructions that a region can hold once they are spelled as elementwise code, which only the matcher sees."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fusion.hlo.builder import Builder
from fusion.hlo.ir import Computation, Instruction
from fusion.passes.outer_products import restated_outer_product
from fusion.passes.picks import restated_pick
from fusion.passes.slices import restated_slice
from fusion.target.support import Predicate

# A rule adds instructions, of which the last has the given one's value; or it returns None.
_RULES: dict[str, Callable[[Builder, Instruction], Instruction | None]] = {
    "dot": restated_outer_product,
    "dynamic-slice": restated_slice,
    "gather": restated_pick,
    "scatter": restated_pick,
    "slice": restated_slice,
}


class Restated(NamedTuple):
    computation: Computation  # each restated instruction keeps its name and its value
    helpers: frozenset[Instruction]  # exist only here, so they can be neither operands nor results


def restate(computation: Computation, is_supported: Predicate) -> Restated:
    if not any(instruction.opcode in _RULES for instruction in computation.instructions):
        return Restated(computation, frozenset())
    builder = Builder(instruction.name for instruction in computation.instructions)
    new: dict[Instruction, Instruction] = {}
    helpers: set[Instruction] = set()
    for original in computation.instructions:
        instruction, start = original.rewired(new), len(builder.instructions)
        restated = _RULES[original.opcode](builder, instruction) if original.opcode in _RULES else None
        if restated and all(map(is_supported, builder.instructions[start:])):
            restated.name, restated.shape = instruction.name, instruction.shape
            restated.source, restated.location = instruction.source, instruction.location
            helpers.update(builder.instructions[start:-1])
            new[original] = restated
        else:
            del builder.instructions[start:]
            new[original] = builder.keep(instruction)
    restated_computation = replace(computation, instructions=builder.instructions, root=new[computation.root])
    return Restated(restated_computation.without_dead_code(), frozenset(helpers))
