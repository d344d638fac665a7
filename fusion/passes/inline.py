"""Replaces each `call` by its callee's instructions, in every computation.

Values are unchanged. A call that says where or how it runs stays a call.
"""

from dataclasses import replace

from fusion.hlo.builder import Builder
from fusion.hlo.errors import FusionError
from fusion.hlo.ir import Computation, Instruction, Module, reachable_computations

MOST_INSTRUCTIONS = 2_000_000

_INLINING_HINTS = (
    '{inlineable="auto"}',
    '{inlineable="true"}',
    '{inlineable="xla_early"}',
    '{inlineable="xla_late"}',
)


def inline(module: Module) -> Module:
    _check_size(module)
    return module.map_computations(_inline_calls)


def _inlines(instruction: Instruction) -> bool:
    if instruction.opcode != "call" or instruction.control_predecessors:
        return False
    return all(
        key == "metadata" or (key == "frontend_attributes" and value in _INLINING_HINTS)
        for key, value in instruction.attributes.items()
    )


def _inline_calls(computation: Computation) -> Computation:
    """The callees have no calls left to inline."""
    if not any(map(_inlines, computation.instructions)):
        return computation
    ordering_others = {earlier for i in computation.instructions for earlier in i.control_predecessors}
    builder = Builder(instruction.name for instruction in computation.instructions)
    new: dict[Instruction, Instruction] = {}
    for instruction in computation.instructions:
        copy = instruction.rewired(new)
        stays = not _inlines(instruction) or instruction in ordering_others
        new[instruction] = builder.keep(copy) if stays else _expand(builder, copy)
    return replace(computation, instructions=builder.instructions, root=new[computation.root])


def _expand(builder: Builder, call: Instruction) -> Instruction:
    callee = call.callees[0]
    new: dict[Instruction, Instruction] = {}
    for instruction in callee.instructions:
        if instruction.opcode == "parameter":
            new[instruction] = _stored_as(builder, call.operands[int(instruction.literal)], instruction)
        else:
            copy = new[instruction] = builder.keep(instruction.rewired(new))
            copy.name, copy.source = builder.names.fresh(copy.name), copy.source or call.source
    return _stored_as(builder, new[callee.root], call)


def _stored_as(builder: Builder, value: Instruction, replaced: Instruction) -> Instruction:
    """A call may change a layout on the way in or out, and a bitcast would notice if that were lost."""
    if value.shape.same_storage(replaced.shape):
        return value
    return builder.add("copy", replaced.shape, value)


def _check_size(module: Module) -> None:
    sizes: dict[Computation, int] = {}
    total = 0
    for computation in reachable_computations(module.entry):
        sizes[computation] = sum(sizes[i.callees[0]] if _inlines(i) else 1 for i in computation.instructions)
        total += sizes[computation]
        if total > MOST_INSTRUCTIONS:
            raise FusionError(f"inlining '{computation.name}' takes the module past {MOST_INSTRUCTIONS:,} instructions")
