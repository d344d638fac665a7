"""XLA's order of kernels and its assignment of buffers, as far as they decide the size of the scratch memory."""

from collections import Counter
from dataclasses import dataclass

from fusion.hlo.ir import post_order
from fusion.plan.xla.graph import Emitter, Kernel, Steps


@dataclass(slots=True)
class _Buffer:
    bytes: int
    first: int  # the places, in the order of kernels, between which it is in use
    last: int
    is_kept: bool = False

    def overlaps(self, other: "_Buffer") -> bool:
        return self.first <= other.last and other.first <= self.last


def scratch_bytes(steps: Steps, kernels: list[Kernel], kept: set[int], at_best: bool) -> int:
    """`at_best`, XLA finds the best of several orders, and its Triton kernels overwrite their operands."""
    greedy = _greedy_order(steps, kernels, kept)
    if not at_best:
        return _peak(_buffers(steps, greedy, kept, at_best), len(kernels))
    writers = {value: kernel for kernel in kernels for value in kernel.writes}
    read = {value for kernel in kernels for value in kernel.reads}
    ends = sorted((kernel for kernel in kernels if read.isdisjoint(kernel.writes)), key=lambda kernel: kernel.writes)

    def depth_first(ends: list[Kernel]) -> list[Kernel]:
        return list(post_order(ends, lambda kernel: [writers[value] for value in kernel.reads if value in writers]))

    orders = greedy, depth_first(ends), depth_first(ends[::-1])
    return min(_peak(_buffers(steps, order, kept, at_best), len(kernels)) for order in orders)


def _peak(buffers: list[_Buffer], kernels: int) -> int:
    """The most that is in use at once, of what cannot wait in the memory of a result that is written later."""
    results = [[buffer] for buffer in buffers if buffer.is_kept]
    results.sort(key=lambda tenants: tenants[0].bytes)
    in_use = [0] * (kernels + 1)
    for buffer in sorted((each for each in buffers if not each.is_kept), key=lambda each: -each.bytes):
        free = (each for each in results if each[0].bytes >= buffer.bytes and not any(map(buffer.overlaps, each)))
        if tenants := next(free, None):
            tenants.append(buffer)
        else:
            for place in range(buffer.first, buffer.last + 1):
                in_use[place] += buffer.bytes
    return max(in_use)


def _greedy_order(steps: Steps, kernels: list[Kernel], kept: set[int]) -> list[Kernel]:
    """Of the kernels that are ready, the one that frees the most memory comes first."""
    unwritten = {value for kernel in kernels for value in kernel.writes}
    readers = Counter(value for kernel in kernels for value in kernel.reads)
    temporary, waiting, order = unwritten - kept, sorted(kernels, key=lambda kernel: min(kernel.writes)), []

    def freed(kernel: Kernel) -> int:
        dying = (value for value in kernel.reads if readers[value] == 1 and value in temporary)
        return sum(steps[value].bytes for value in dying) - sum(steps[value].bytes for value in kernel.writes)

    while waiting:
        kernel = max((each for each in waiting if unwritten.isdisjoint(each.reads)), key=freed)
        waiting.remove(kernel)
        order.append(kernel)
        unwritten.difference_update(kernel.writes)
        readers.subtract(list(kernel.reads))
    return order


def _buffers(steps: Steps, order: list[Kernel], kept: set[int], at_best: bool) -> list[_Buffer]:
    """A result takes the buffer of an operand that it replaces element by element."""
    last_read = {value: place for place, kernel in enumerate(order) for value in kernel.reads}
    buffers: list[_Buffer] = []
    owners: dict[int, _Buffer] = {}
    for place, kernel in enumerate(order):
        needed = kept if at_best and kernel.emitter is Emitter.TRITON else kept | kernel.moved
        dying = [
            value for value in kernel.reads if value in owners and last_read[value] == place and value not in needed
        ]
        for value in kernel.writes:
            step, last = steps[value], len(order) if value in kept else last_read.get(value, place)
            alike = (each for each in dying if (steps[each].size, steps[each].bytes) == (step.size, step.bytes))
            if (replaced := next(alike, None)) is not None:
                # Our kernels overwrite an operand only where that is proved safe, which is seldom for a second one.
                dying = [] if kernel.emitter is Emitter.WALL else [each for each in dying if each != replaced]
                owners[value] = owners[replaced]
            else:
                owners[value] = _Buffer(step.bytes, place, last)
                buffers.append(owners[value])
            owners[value].last, owners[value].is_kept = last, value in kept
            if step.scratch:
                buffers.append(_Buffer(step.scratch, place, place))
    return buffers
