"""The two programs that a kernel is held against: the instructions as written, and the same in float64."""

from dataclasses import replace

from fusion.hlo import dtypes, reducers
from fusion.hlo.builder import Builder
from fusion.hlo.ir import Computation, Instruction

# Rounding to this many bits errs as much as the documented bounds of the approximate tanh.
_FAST_TANH_MANTISSA = {"f32": 10, "f16": 9, "bf16": 6}


def with_approximate_tanh(body: Computation) -> Computation:
    builder = Builder(instruction.name for instruction in body.instructions)
    new: dict[Instruction, Instruction] = {}
    for instruction in body.instructions:
        copy = new[instruction] = builder.keep(instruction.rewired(new))
        if copy.opcode == "tanh" and copy.shape.dtype in _FAST_TANH_MANTISSA:
            kept = str(_FAST_TANH_MANTISSA[copy.shape.dtype])
            new[instruction] = builder.add("reduce-precision", copy.shape, copy, exponent_bits="8", mantissa_bits=kept)
    return replace(body, instructions=builder.instructions, root=new[body.root])


def in_float64(body: Computation) -> Computation:
    """Takes the same arguments, and rounds nothing."""
    builder = Builder(instruction.name for instruction in body.instructions)
    new: dict[Instruction, Instruction] = {}
    for instruction in body.instructions:
        if instruction.opcode == "tuple":
            new[instruction] = builder.tuple_of([new[operand] for operand in instruction.operands])
            continue
        copy, dtype = instruction.rewired(new), instruction.shape.dtype
        wide = "f64" if dtype in dtypes.FLOATS else dtype
        if copy.opcode == "bitcast-convert":
            copy.operands = (builder.convert(copy.operands[0], instruction.operands[0].shape.dtype),)
        elif copy.opcode not in ("parameter", "constant"):
            copy.shape = copy.shape.with_dtype(wide)
        if combiner := copy.opcode == "reduce" and reducers.combiner(copy):
            copy.called = {"to_apply": (reducers.make_reducer(combiner, wide),)}
        new[instruction] = builder.convert(builder.keep(copy), wide)
    return replace(body, instructions=builder.instructions, root=new[body.root])
