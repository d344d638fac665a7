"""Instructions that a region can hold once they are spelled in another way, which only the matcher sees."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fusion.hlo.builder import Builder
from fusion.hlo.ir import Computation, Instruction
from fusion.passes.arg_extrema import restated_arg_extremum
from fusion.passes.extra_columns import ExtraColumns
from fusion.passes.outer_products import restated_outer_product
from fusion.passes.picks import restated_pick
from fusion.passes.slices import restated_slice
from fusion.passes.staged_sums import restated_staged_sum
from fusion.passes.updates import restated_update
from fusion.target.support import Predicate


class Restated(NamedTuple):
    computation: Computation  # each restated instruction keeps its name and its value
    helpers: frozenset[Instruction]  # exist only here, so they can be neither operands nor results


def restate(computation: Computation, is_supported: Predicate) -> Restated:
    builder, users = Builder(instruction.name for instruction in computation.instructions), computation.users()
    has_joins = any(instruction.opcode == "concatenate" for instruction in computation.instructions)
    columns = ExtraColumns()

    def spellings(instruction: Instruction, original: Instruction) -> Iterator[Instruction | None]:
        """A rule adds instructions, of which the last has the given one's value; or it adds none, and gives None."""
        match instruction.opcode:
            case "dot":
                yield restated_outer_product(builder, instruction)
            case "gather" | "scatter":
                yield restated_pick(builder, instruction)
            case "get-tuple-element" if len(users[original.operands[0]]) == 1:
                yield restated_arg_extremum(builder, instruction)
            case "dynamic-slice" | "slice":
                yield restated_slice(builder, instruction)
                yield (
                    columns.restated_slice(builder, instruction)
                    if has_joins and instruction.opcode == "slice"
                    else None
                )
            case "dynamic-update-slice":
                yield restated_update(builder, instruction)
            case "reduce":
                yield columns.restated_reduce(builder, instruction) if has_joins else None
                yield restated_staged_sum(builder, instruction, original, users)

    new: dict[Instruction, Instruction] = {}
    helpers: set[Instruction] = set()
    for original in computation.instructions:
        instruction, start = original.rewired(new), len(builder.instructions)
        restated = next(filter(None, spellings(instruction, original)), None)
        if restated and all(map(is_supported, builder.instructions[start:])):
            restated.name, restated.shape = instruction.name, instruction.shape
            restated.source, restated.location = instruction.source, instruction.location
            helpers.update(builder.instructions[start:-1])
            new[original] = restated
            continue
        if restated:
            del builder.instructions[start:]
            columns.parts.clear()
        new[original] = builder.keep(instruction)
    restated_computation = replace(computation, instructions=builder.instructions, root=new[computation.root])
    return Restated(restated_computation.without_dead_code(), frozenset(helpers))
