"""XLA's order of fusions and its assignment of buffers, as far as they decide the size of the scratch memory."""

from collections import Counter
from dataclasses import dataclass

from fusion.hlo.ir import post_order
from fusion.plan.xla.graph import Emitter, Nodes, XlaFusion


@dataclass(slots=True)
class _Buffer:
    bytes: int
    first: int  # the places, in the order of fusions, between which it is in use
    last: int
    is_kept: bool = False

    def overlaps(self, other: "_Buffer") -> bool:
        return self.first <= other.last and other.first <= self.last


def scratch_bytes(nodes: Nodes, fusions: list[XlaFusion], kept: set[int], at_best: bool) -> int:
    """`at_best`, XLA finds the best of several orders, and its Triton fusions overwrite their operands."""
    greedy = _greedy_order(nodes, fusions, kept)
    if not at_best:
        return _peak(_buffers(nodes, greedy, kept, at_best), len(fusions))
    writers = {value: fusion for fusion in fusions for value in fusion.writes}
    read = {value for fusion in fusions for value in fusion.reads}
    ends = sorted((fusion for fusion in fusions if read.isdisjoint(fusion.writes)), key=lambda fusion: fusion.writes)

    def depth_first(ends: list[XlaFusion]) -> list[XlaFusion]:
        return list(post_order(ends, lambda fusion: [writers[value] for value in fusion.reads if value in writers]))

    orders = greedy, depth_first(ends), depth_first(ends[::-1])
    return min(_peak(_buffers(nodes, order, kept, at_best), len(fusions)) for order in orders)


def _peak(buffers: list[_Buffer], fusions: int) -> int:
    """The most that is in use at once, of what cannot wait in the memory of a result that is written later."""
    results = [[buffer] for buffer in buffers if buffer.is_kept]
    results.sort(key=lambda tenants: tenants[0].bytes)
    in_use = [0] * (fusions + 1)
    for buffer in sorted((each for each in buffers if not each.is_kept), key=lambda each: -each.bytes):
        free = (each for each in results if each[0].bytes >= buffer.bytes and not any(map(buffer.overlaps, each)))
        if tenants := next(free, None):
            tenants.append(buffer)
        else:
            for place in range(buffer.first, buffer.last + 1):
                in_use[place] += buffer.bytes
    return max(in_use)


def _greedy_order(nodes: Nodes, fusions: list[XlaFusion], kept: set[int]) -> list[XlaFusion]:
    """Of the fusions that are ready, the one that frees the most memory comes first."""
    unwritten = {value for fusion in fusions for value in fusion.writes}
    readers = Counter(value for fusion in fusions for value in fusion.reads)
    temporary = unwritten - kept
    waiting = sorted(fusions, key=lambda fusion: min(fusion.writes))
    order = []

    def freed(fusion: XlaFusion) -> int:
        dying = (value for value in fusion.reads if readers[value] == 1 and value in temporary)
        return sum(nodes[value].bytes for value in dying) - sum(nodes[value].bytes for value in fusion.writes)

    while waiting:
        fusion = max((each for each in waiting if unwritten.isdisjoint(each.reads)), key=freed)
        waiting.remove(fusion)
        order.append(fusion)
        unwritten.difference_update(fusion.writes)
        readers.subtract(list(fusion.reads))
    return order


def _buffers(nodes: Nodes, order: list[XlaFusion], kept: set[int], at_best: bool) -> list[_Buffer]:
    """A result takes the buffer of an operand that it replaces element by element."""
    last_read = {value: place for place, fusion in enumerate(order) for value in fusion.reads}
    buffers: list[_Buffer] = []
    owners: dict[int, _Buffer] = {}
    for place, fusion in enumerate(order):
        needed = kept if at_best and fusion.emitter is Emitter.TRITON else kept | fusion.moved
        dying = [
            value for value in fusion.reads if value in owners and last_read[value] == place and value not in needed
        ]
        for value in fusion.writes:
            node = nodes[value]
            last = len(order) if value in kept else last_read.get(value, place)
            alike = (each for each in dying if (nodes[each].size, nodes[each].bytes) == (node.size, node.bytes))
            if (replaced := next(alike, None)) is not None:
                # Our kernels overwrite an operand only where that is proved safe, which is seldom for a second one.
                dying = [] if fusion.emitter is Emitter.WALL else [each for each in dying if each != replaced]
                owners[value] = owners[replaced]
            else:
                owners[value] = _Buffer(node.bytes, place, last)
                buffers.append(owners[value])
            owners[value].last = last
            owners[value].is_kept = value in kept
            if node.scratch:
                buffers.append(_Buffer(node.scratch, place, place))
    return buffers
