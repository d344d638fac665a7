"""The instructions that combine many elements into one. A report accounts for each of them."""

import re

from fusion.hlo import opcodes
from fusion.hlo.ir import Instruction

_ALWAYS = opcodes.BATCH_NORMS | {"reduce", "reduce-window", "scan", "select-and-scatter"}
_WINDOW_FIELD = re.compile(r"(size|pad)=([\dx_]+)")


def reduces(instruction: Instruction) -> bool:
    """A scatter does only if it combines its updates with what is there. A dot or a collective does not count."""
    if instruction.opcode == "scatter":
        results = [result for reducer in instruction.callees for result in reducer.results]
        return bool(instruction.operands) and any(result.opcode != "parameter" for result in results)
    return instruction.opcode in _ALWAYS and bool(instruction.operands)


def reduced_array(instruction: Instruction) -> Instruction:
    """The first array whose elements it combines. A scatter takes its targets, the indices, and then the updates."""
    operands = instruction.operands
    return operands[min(len(operands) // 2 + 1, len(operands) - 1)] if instruction.opcode == "scatter" else operands[0]


def reduced_axes(instruction: Instruction) -> tuple[int, ...]:
    """Of that array."""
    axes = range(reduced_array(instruction).shape.rank)
    if instruction.opcode == "scatter":
        return tuple(axis for axis in axes if axis not in instruction.integers("update_window_dims"))
    if instruction.opcode in opcodes.BATCH_NORMS:
        return tuple(axis for axis in axes if axis not in instruction.integers("feature_index"))
    if instruction.opcode in ("reduce-window", "select-and-scatter"):
        return tuple(axis for axis, size in enumerate(_window(instruction, "size")) if size != "1")
    return instruction.dimensions


def is_cumulative(instruction: Instruction) -> bool:
    """Before XLA had `scan`, JAX wrote one as a window as long as the axis, padded on one side."""
    if instruction.opcode != "reduce-window":
        return instruction.opcode == "scan"
    windows = zip(
        instruction.operands[0].shape.dims, _window(instruction, "size"), _window(instruction, "pad"), strict=False
    )
    return any(size == str(n) and pad in (f"{n - 1}_0", f"0_{n - 1}") for n, size, pad in windows if n > 1)


def _window(instruction: Instruction, field: str) -> list[str]:
    written = dict(_WINDOW_FIELD.findall(instruction.attributes.get("window", ""))).get(field)
    return written.split("x") if written else []
