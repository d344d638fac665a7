"""Products with a boolean mask. XLA turns them into selects, so a false mask times NaN or infinity gives 0."""

import math

from fusion.hlo import dtypes, opcodes
from fusion.hlo.builder import Builder
from fusion.hlo.ir import Instruction, past_converts, past_views
from fusion.hlo.literals import splat_value

_DEEPEST_MASK = 8  # instructions between a boolean and the product


def mask_position(value: Instruction) -> int | None:
    """Which operand of a product or a quotient is a mask that hides the other operand, if XLA takes it for one."""
    if value.opcode not in ("multiply", "divide") or value.shape.dtype not in dtypes.FLOATS:
        return None
    for position in (0, 1) if value.opcode == "multiply" else (0,):
        mask = value.operands[position]
        other = value.operands[1 - position]
        if not _is_mask(mask, _DEEPEST_MASK) or _is_harmless(other):
            continue
        other_size = past_views(other).shape.size
        mask_size = past_converts(mask).shape.size
        # XLA looks past a broadcast of the mask only if it can move the product before that broadcast.
        is_seen = mask_size == value.shape.size or other_size in (1, mask_size)
        # It makes a quotient a product only where the divisor is repeated.
        if is_seen and (value.opcode == "multiply" or other_size < value.shape.size):
            return position
    return None


def masked(builder: Builder, opcode: str, mask: Instruction, other: Instruction) -> Instruction:
    """`mask * other` or `mask / other`, and 0 wherever the mask is 0."""
    shape = other.shape
    zeros = builder.splat(shape.dtype, "0", shape.dims)
    flags = mask.operands[0] if converts_booleans(mask) else builder.compare("NE", mask, zeros)
    if opcode == "divide":
        other = builder.add("divide", shape, builder.splat(shape.dtype, "1", shape.dims), other)
    return builder.add("select", shape, flags, other, zeros)


def converts_booleans(value: Instruction) -> bool:
    return value.opcode == "convert" and value.operands[0].shape.dtype == "pred"


def _is_mask(value: Instruction, depth: int) -> bool:
    """Whether it holds booleans that have only been converted to floats and rearranged."""
    if value.shape.dtype not in dtypes.FLOATS or not depth:
        return value.shape.dtype == "pred"
    if value.opcode == "concatenate":
        return all(_is_mask(operand, depth - 1) for operand in value.operands)
    is_zero_pad = value.opcode == "pad" and splat_value(value.operands[1]) == 0
    passes_on = is_zero_pad or value.opcode in opcodes.VIEWS or value.opcode in ("convert", "copy", "reverse", "slice")
    return passes_on and _is_mask(value.operands[0], depth - 1)


def _is_harmless(factor: Instruction) -> bool:
    number = splat_value(factor)
    return number is not None and 0 < abs(number) < math.inf
