"""XLA's multi-output fusion: kernels of one extent become one, if they share an operand or one reads the other."""

from collections.abc import Iterable
from itertools import combinations

from fusion.hlo.ir import post_order
from fusion.plan.xla.graph import LATE_INPUT, Emitter, Kernel, Steps, both

_NEGLIGIBLE = 1 / 64  # of a kernel's extent


def with_several_outputs(steps: Steps, fused: Iterable[Kernel]) -> list[Kernel]:
    kernels = list(fused)
    writers = {value: kernel for kernel in kernels for value in kernel.writes}

    def waits_for(kernel: Kernel, other: Kernel, but_for: int | None = None) -> bool:
        def before(value: int) -> Iterable[int]:
            return writers[value].reads if value in writers else ()

        start = (value for value in kernel.reads if value != but_for)
        first = min(other.writes)
        return any(
            value in other.writes or (value > first and steps[value].opcode == LATE_INPUT)
            for value in post_order(start, before)
        )

    def merge(kernel: Kernel, other: Kernel) -> None:
        kernels.remove(other)
        for value, times in other.reads.items():
            kernel.reads[value] = both(kernel.reads.get(value, 0), times)
        kernel.writes, kernel.moved = kernel.writes + other.writes, kernel.moved | other.moved
        kernel.reduction = kernel.reduction or other.reduction
        for value in kernel.writes:
            kernel.reads.pop(value, None)
            writers[value] = kernel

    for value in sorted({value for kernel in kernels for value in kernel.reads}, reverse=True):
        readers = [k for k in kernels if value in k.reads and steps[value].size > _NEGLIGIBLE * k.extent]
        for one, other in combinations(readers, 2):
            may_merge = one in kernels and other in kernels and _are_compatible(one, other)
            if may_merge and not waits_for(one, other) and not waits_for(other, one):
                merge(one, other)
        if producer := writers.get(value):
            fitting = (kernel for kernel in readers if kernel in kernels and _may_also_write(kernel, producer))
            if reader := next((kernel for kernel in fitting if not waits_for(kernel, producer, but_for=value)), None):
                merge(reader, producer)
    return kernels


def _may_also_write(reader: Kernel, producer: Kernel) -> bool:
    value = producer.writes[0]
    is_in_step = reader.reads.get(value) == 1 if reader.reduction else value not in reader.moved
    is_simple = len(reader.writes) == len(producer.writes) == 1 and not producer.reduction
    return is_in_step and is_simple and _are_compatible(reader, producer)


def _are_compatible(one: Kernel, other: Kernel) -> bool:
    if one.extent != other.extent or not {one.emitter, other.emitter} <= {Emitter.LOOP, Emitter.REDUCTION}:
        return False
    if one.ends_in_concatenation or other.ends_in_concatenation:
        return False
    return not one.reduction or not other.reduction or one.reduction == other.reduction
