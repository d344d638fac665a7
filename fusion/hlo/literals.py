"""The values of constants."""

import math
import re
from functools import lru_cache

from fusion.hlo import dtypes, opcodes
from fusion.hlo.ir import Instruction

Scalar = bool | int | float

_ELEMENT = re.compile(r"/\*.*?\*/|([^\s,{}]+)", re.DOTALL)


def uniform_value(instruction: Instruction) -> Scalar | None:
    """The value of a constant whose elements are all written alike, else None."""
    if instruction.opcode != "constant":
        return None
    return _uniform_value(instruction.literal, instruction.shape.dtype)


def splat_value(instruction: Instruction) -> Scalar | None:
    """Like `uniform_value`, and also through views and converts that keep the value."""
    is_exact = True
    while instruction.opcode in opcodes.VIEWS or instruction.opcode == "convert":
        source = instruction.operands[0].shape.dtype
        target = instruction.shape.dtype
        if source != target and (instruction.opcode != "convert" or target == "f8e8m0fnu"):  # which has no zero
            return None
        is_exact &= source == target or dtypes.widens_exactly(source, target)
        instruction = instruction.operands[0]
    value = uniform_value(instruction)
    return value if is_exact or value == 0 else None


def is_negative_zero(value: Scalar | None) -> bool:
    return value == 0 and math.copysign(1, value) < 0


def is_elided(instruction: Instruction) -> bool:
    """Whether XLA printed the constant as `{...}`, without its data."""
    return instruction.opcode == "constant" and "..." in instruction.literal


def format_scalar(value: Scalar) -> str:
    return str(value).lower()


def parse_scalar(text: str, dtype: str) -> Scalar | None:
    """The number as written: a float is not yet rounded to `dtype`. None if it is no such number."""
    try:
        if dtype == "pred":
            return {"true": True, "false": False}[text] if text.isalpha() else bool(int(text))
        if dtype in dtypes.INTEGERS:
            least, greatest = dtypes.integer_range(dtype)
            return int(text) if least <= int(text) <= greatest else None
        if dtype in dtypes.FLOATS:
            return math.nan if re.fullmatch(r"-?nan\(0x\w+\)", text) else float(text)
    except (KeyError, ValueError):
        pass
    return None


@lru_cache(maxsize=1024)
def _uniform_value(literal: str, dtype: str) -> Scalar | None:
    elements = (match[1] for match in _ELEMENT.finditer(literal) if match[1])
    first = next(elements, None)
    if first is None or any(element != first for element in elements):
        return None
    return parse_scalar(first, dtype)
