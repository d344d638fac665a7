"""Estimates of the bytes that one fusion's own kernels move."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from fusion.hlo.ir import Instruction
from fusion.kernel.analysis import traffic
from fusion.kernel.lower import lower
from fusion.region.canonical import canonical
from fusion.schedule.schedule import Schedule

_FREE = ("bitcast", "constant", "reshape")


class KernelCost(NamedTuple):
    traffic: int  # with the rows that a sweep reads again
    crossing: int  # the bytes that cross the boundary of a launch, which is how XLA's kernels are counted too
    scratch: int  # between its launches


class KernelCosts:
    """Takes schedules for one device, and gives their costs. Of regions that compute the same, it lowers one."""

    def __init__(self) -> None:
        self._known: dict[Hashable, KernelCost] = {}

    def of(self, schedule: Schedule) -> KernelCost:
        key = canonical("", schedule.region)[0].structure, schedule.tiling
        if key not in self._known:
            kernel = lower("region", schedule)
            crossing = sum(kernel.bytes_accessed(launch.inputs + launch.outputs) for launch in kernel.launches)
            self._known[key] = KernelCost(traffic(kernel), crossing, sum(b.shape.bytes for b in kernel.scratch))
        return self._known[key]


def unfused_bytes(instructions: Iterable[Instruction]) -> int:
    """With each instruction as its own kernel. XLA would fuse many of them, so this is not XLA's cost."""
    return sum(
        instruction.shape.bytes + sum(operand.shape.bytes for operand in set(instruction.operands))
        for instruction in instructions
        if instruction.opcode not in _FREE
    )
