"""Estimates of the bytes that cross memory."""

from collections.abc import Iterable

from fusion.hlo.ir import Instruction
from fusion.kernel.analysis import traffic
from fusion.kernel.lower import lower
from fusion.schedule.schedule import Schedule

_FREE = ("bitcast", "constant", "reshape")


def unfused_bytes(instructions: Iterable[Instruction]) -> int:
    """With each instruction as its own kernel. XLA would fuse many of them, so this is not XLA's cost."""
    return sum(
        instruction.shape.bytes + sum(operand.shape.bytes for operand in set(instruction.operands))
        for instruction in instructions
        if instruction.opcode not in _FREE
    )


def fused_bytes(schedule: Schedule) -> int:
    return traffic(lower("region", schedule))
