"""Running HLO on XLA:CPU, as the reference for kernels and rewrites."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fusion.compat import jaxlib_internals, newer_opcodes
from fusion.compat.arrays import Array
from fusion.hlo import dtypes, opcodes
from fusion.hlo.builder import Builder
from fusion.hlo.ir import Computation, Instruction
from fusion.hlo.module import Module


def compile_reference(module: Module) -> Callable[[Sequence[Array]], list[Array]]:
    """A function from the entry's arguments to its flattened results, all indexed as the HLO indexes them.

    Every rounding that the module spells is made, as when JAX runs eagerly.
    """
    return jaxlib_internals.compile_hlo_for_cpu(portable_text(module))


def portable_text(module: Module) -> str:
    """The same values, in HLO that every supported jaxlib compiles."""
    return str(replace(module.map_computations(_portable), attributes={}, stack_frame_tables=""))


def _portable(computation: Computation) -> Computation:
    """Without layouts, fusions, or opcodes that an older jaxlib lacks."""
    builder = Builder(instruction.name for instruction in computation.instructions)
    new: dict[Instruction, Instruction] = {}
    for instruction in computation.instructions:
        copy = instruction.rewired(new)
        copy.shape = copy.shape.without_layout()
        copy.attributes = {key: value for key, value in copy.attributes.items() if key != "metadata"}
        if copy.opcode == "fusion":
            copy.opcode, copy.attributes, copy.called = "call", {}, {"to_apply": copy.called["calls"]}
        if copy.opcode == "bitcast":
            new[instruction] = _spelled_out_bitcast(builder, instruction, copy.operands[0])
        elif copy.opcode in newer_opcodes.FORMULAS and copy.shape.dtype in dtypes.FLOATS:
            new[instruction] = newer_opcodes.spelled_out(builder, copy)
        else:
            new[instruction] = builder.keep(_with_equal_sizes(builder, copy))
    return replace(computation, instructions=builder.instructions, root=new[computation.root])


def _spelled_out_bitcast(builder: Builder, bitcast: Instruction, operand: Instruction) -> Instruction:
    order = bitcast.shape.major_to_minor
    stored = builder.transpose(operand, bitcast.operands[0].shape.major_to_minor)
    regrouped = builder.reshape(stored, tuple(bitcast.shape.dims[axis] for axis in order))
    return builder.transpose(regrouped, [order.index(axis) for axis in range(len(order))])


def _with_equal_sizes(builder: Builder, instruction: Instruction) -> Instruction:
    """XLA's verifier wants a scalar condition of a select spread out, although its parser takes one."""
    if instruction.opcode in opcodes.TERNARY:
        dims = instruction.shape.dims
        instruction.operands = tuple(builder.broadcast(operand, dims, ()) for operand in instruction.operands)
    return instruction
