"""Estimates of the bytes that one fusion's own kernels move."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fusion.hlo.ir import Instruction
from fusion.kernel.analysis import traffic
from fusion.kernel.expressions import Buffer
from fusion.kernel.ir import Launch, LoweredKernel
from fusion.kernel.lower import lower
from fusion.plan.settings import Settings
from fusion.region.canonical import canonical
from fusion.region.region import Region
from fusion.schedule.schedule import Schedule
from fusion.schedule.tiling import Tiling

_FREE = ("bitcast", "constant", "reshape")


class KernelCost(NamedTuple):
    traffic: int  # with the rows that a sweep reads again
    crossing: int  # the bytes that cross the boundary of a launch, which is how XLA's kernels are counted too
    scratch: int  # between its launches


class Scheduler:
    """Takes regions, and gives each its schedule and its cost. Of those that compute the same, it works out one."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._known = settings, dict[Hashable, tuple[Tiling, KernelCost]]()

    def scheduled(self, region: Region, operands: Sequence[str]) -> tuple[Schedule, KernelCost]:
        form, numbers = canonical("", region)
        names = [operands[number] for number in numbers]
        key = form.structure, tuple(map(names.index, names))
        if known := self._known.get(key):
            return Schedule.of(region, self._settings.device, known[0]), known[1]
        schedule = self._settings.schedule(region)
        cost = kernel_cost(schedule, operands)
        self._known[key] = schedule.tiling, cost
        return schedule, cost


def kernel_cost(schedule: Schedule, operands: Sequence[str] = ()) -> KernelCost:
    """`operands` names the array behind each parameter. A kernel may take one array twice, along other axes."""
    kernel = lower("region", schedule)
    arrays = dict(zip(kernel.operands, operands, strict=False))
    crossing = sum(_crossing(kernel, launch, arrays) for launch in kernel.launches)
    return KernelCost(traffic(kernel), crossing, sum(buffer.shape.bytes for buffer in kernel.scratch))


def _crossing(kernel: LoweredKernel, launch: Launch, arrays: Mapping[Buffer, str]) -> int:
    accessed, sizes = Counter[Hashable](), dict[Hashable, int]()
    for buffer in launch.inputs + launch.outputs:
        array = arrays.get(buffer, buffer)
        accessed[array] += kernel.bytes_accessed([buffer])
        sizes[array] = buffer.shape.bytes
    return sum(min(count, sizes[array]) for array, count in accessed.items())


def unfused_bytes(instructions: Iterable[Instruction]) -> int:
    """With each instruction as its own kernel. XLA would fuse many of them, so this is not XLA's cost."""
    return sum(
        instruction.shape.bytes + sum(operand.shape.bytes for operand in set(instruction.operands))
        for instruction in instructions
        if instruction.opcode not in _FREE
    )
