"""Removes what hides a diamond: keepdims chains, reduces over axes of size 1, duplicates and dead code.

Every instruction that survives keeps its name and its value, and no new value appears.
"""

from collections.abc import Hashable
from dataclasses import replace

from fusion.hlo import literals, opcodes, reducers
from fusion.hlo.ir import Computation, Instruction
from fusion.hlo.module import Module
from fusion.passes.removals import Removed, removed_by_simplify


def simplify(module: Module, removed: list[Removed] | None = None) -> Module:
    """`removed` collects the reductions that go."""

    def simplified(computation: Computation) -> Computation:
        simpler, survivors = simplify_computation(computation)
        if removed is not None:
            removed.extend(removed_by_simplify(simpler, survivors))
        return simpler

    return module.map_computations(simplified)


def simplify_computation(computation: Computation) -> tuple[Computation, dict[Instruction, Instruction]]:
    """The simpler computation, and for each old instruction the new one with the same value."""
    ordering_others = {earlier for i in computation.instructions for earlier in i.control_predecessors}
    new: dict[Instruction, Instruction] = {}
    seen: dict[Hashable, Instruction] = {}
    instructions: list[Instruction] = []
    for original in computation.instructions:
        survivor = copy = original.rewired(new)
        if copy.opcode in opcodes.PURE and not copy.is_annotated and original not in ordering_others:
            _restate_as_reshape(copy)
            survivor = _forwarded(copy) or seen.setdefault(_identity(copy), copy)
        if survivor is copy:
            instructions.append(copy)
        new[original] = survivor
    simpler = replace(computation, instructions=instructions, root=new[computation.root])
    return simpler.without_dead_code(), new


def _restate_as_reshape(instruction: Instruction) -> None:
    opcode, shape = instruction.opcode, instruction.shape
    if opcode not in ("broadcast", "reduce", "reshape") or not shape.is_array:
        return
    operand = instruction.operands[0]
    if shape.dynamic_dims or operand.shape.dynamic_dims or shape.dtype != operand.shape.dtype:
        return
    if opcode == "broadcast":
        axes = instruction.dimensions
        only_reshapes = shape.size == operand.shape.size > 0 and list(axes) == sorted(axes)
    elif opcode == "reduce":
        over_units = all(operand.shape.dims[axis] == 1 for axis in instruction.dimensions)
        only_reshapes = over_units and reducers.starts_neutral(instruction)
    else:
        only_reshapes = True
    if only_reshapes:
        if operand.opcode == "reshape" and not operand.is_annotated and not operand.operands[0].shape.dynamic_dims:
            operand = operand.operands[0]
        instruction.opcode, instruction.operands, instruction.called = "reshape", (operand,), {}
        instruction.attributes = {key: value for key, value in instruction.attributes.items() if key == "metadata"}


def _forwarded(instruction: Instruction) -> Instruction | None:
    """An earlier instruction that this one merely passes on."""
    if instruction.opcode in ("bitcast", "convert", "reshape"):
        earlier = instruction.operands[0]
    elif instruction.opcode == "get-tuple-element" and instruction.operands[0].opcode == "tuple":
        if instruction.operands[0].is_annotated:
            return None
        earlier = instruction.operands[0].operands[instruction.integers("index")[0]]
    else:
        return None
    return earlier if earlier.shape.same_storage(instruction.shape) else None


def _identity(instruction: Instruction) -> Hashable:
    """Equal for two instructions that are sure to compute the same value."""
    if literals.is_elided(instruction):
        return instruction
    attributes = tuple(item for item in instruction.attributes.items() if item[0] != "metadata")
    applied = (reducers.combiner(instruction) or tuple(instruction.callees)) if instruction.called else None
    return (
        instruction.opcode,
        instruction.shape,
        instruction.operands,
        instruction.literal,
        attributes,
        applied,
    )
