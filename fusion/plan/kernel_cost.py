"""Estimates of the bytes that one fusion's own kernels move."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fusion.hlo.ir import Instruction
from fusion.kernel.analysis import traffic
from fusion.kernel.expressions import Buffer
from fusion.kernel.ir import Launch, LoweredKernel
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

    def of(self, schedule: Schedule, operands: Sequence[str] = ()) -> KernelCost:
        """`operands` names the array behind each parameter. A kernel may take one array twice, along other axes."""
        form, numbers = canonical("", schedule.region)
        names = [operands[number] for number in numbers] if operands else []
        key = form.structure, schedule.tiling, tuple(map(names.index, names))
        if key not in self._known:
            kernel = lower("region", schedule)
            arrays = dict(zip(kernel.operands, operands, strict=False))
            crossing = sum(_crossing(kernel, launch, arrays) for launch in kernel.launches)
            self._known[key] = KernelCost(traffic(kernel), crossing, sum(b.shape.bytes for b in kernel.scratch))
        return self._known[key]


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
