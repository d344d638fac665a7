"""Recognising the denominator of a softmax, whose range is known."""

import math

from fusion.hlo import dtypes, opcodes, reducers
from fusion.hlo.ir import Instruction, past_converts, past_views
from fusion.hlo.literals import splat_value


def is_softmax_sum(value: Instruction) -> bool:
    """Whether it is `sum(exp(x - max(x)))`, and so is 0, infinite, NaN, or between 1 and the length of the row.

    Multiplying by the reciprocal of such a number is as good as dividing by it. For a divisor that is subnormal, or
    above 2¹²⁶, it is not.
    """
    total = _past_roundings(value)
    if total.opcode != "reduce" or reducers.combiner(total) != "add" or not reducers.starts_neutral(total):
        return False
    terms, masks = _past_masks(total.operands[0], 0.0)
    if (
        terms.opcode not in opcodes.EXPONENTIALS
        or (difference := _past_roundings(terms.operands[0])).opcode != "subtract"
    ):
        return False
    maximum = _past_guards(difference.operands[1])
    if maximum.opcode != "reduce" or reducers.combiner(maximum) != "maximum" or not reducers.starts_neutral(maximum):
        return False
    shifted, hidden = _past_masks(difference.operands[0], -math.inf)
    searched, not_searched = _past_masks(maximum.operands[0], -math.inf)
    is_along_the_same_row = maximum.dimensions == total.dimensions and _is_broadcast_back(
        difference.operands[1], maximum
    )
    return shifted is searched and is_along_the_same_row and masks | hidden == not_searched


def _past_roundings(value: Instruction) -> Instruction:
    origin = past_converts(value)
    while value is not origin and value.shape.dtype in dtypes.WIDE_FLOATS | dtypes.HALVES:
        value = value.operands[0]
    return value


def _past_masks(value: Instruction, fill: float) -> tuple[Instruction, set[Instruction]]:
    """`value` as something that is replaced by `fill` outside some conditions. Only converts are looked through."""
    conditions = set()
    while value.opcode == "convert" or (value.opcode == "select" and splat_value(value.operands[2]) == fill):
        if value.opcode == "convert" and value.shape.dtype not in dtypes.WIDE_FLOATS | dtypes.HALVES:
            break
        if value.opcode == "select":
            conditions.add(value.operands[0])
        value = value.operands[1 if value.opcode == "select" else 0]
    return value, conditions


def _past_guards(shift: Instruction) -> Instruction:
    """Look through JAX's `maximum(max, -inf)` and `where(isfinite(max), max, 0)`."""
    while True:
        shift = _past_roundings(shift)
        others = [operand for operand in shift.operands if splat_value(operand) != -math.inf]
        if shift.opcode == "maximum" and len(others) == 1:
            shift = others[0]
        elif shift.opcode == "select" and (test := past_views(shift.operands[0])).opcode == "is-finite":
            if _past_roundings(test.operands[0]) is not _past_roundings(shift.operands[1]):
                return shift
            shift = shift.operands[1]
        else:
            return shift


def _is_broadcast_back(shift: Instruction, maximum: Instruction) -> bool:
    """Whether the shift is repeated along exactly the dimensions that the max removes."""
    while shift.opcode == "convert":
        shift = shift.operands[0]
    dims = maximum.operands[0].shape.dims
    if shift.opcode != "broadcast" or shift.shape.dims != dims:
        return False
    varying = {axis for axis, size in zip(shift.dimensions, shift.operands[0].shape.dims, strict=True) if size > 1}
    return varying == {axis for axis, size in enumerate(dims) if size > 1 and axis not in maximum.dimensions}
