"""The diamonds that XLA gives to Triton by itself."""

from collections.abc import Iterable

from fusion.hlo import opcodes
from fusion.plan.xla.graph import Nodes

LONGEST_TRITON_ROW = 16384  # rounded up to a power of two, a row has to fit into 40% of a block's registers


def triton_diamonds(nodes: Nodes, users: list[list[int]], reductions: Iterable[int]) -> list[list[int]]:
    """Those of the form `x op broadcast(f(reduce(g(x))))`, each as its nodes from that root backwards.

    Every value on the way has one user, and `f` and `g` read no other array.
    """

    def only_user(number: int) -> int | None:
        return users[number][0] if len(users[number]) == 1 and not nodes[number].is_kept else None

    def only_array(number: int) -> int | None:
        node = nodes[number]
        arrays = {operand for operand in node.operands if not _is_uniform(nodes, operand)}
        is_trivial = node.opcode in opcodes.ELEMENTWISE or node.opcode in ("bitcast", "broadcast", "reshape")
        return arrays.pop() if is_trivial and len(arrays) == 1 else None

    def diamond(reduce: int) -> list[int]:
        way = [reduce]
        reduced = nodes[nodes[reduce].operands[0]]
        if reduced.opcode == "concatenate" and set(reduced.axes) <= set(nodes[reduce].axes):
            return []  # XLA has reduced each piece by then
        while (root := only_user(way[0])) is not None and only_array(root) is not None:
            way.insert(0, root)
        earlier: int | None = nodes[reduce].operands[0]
        if root is None or nodes[root].opcode not in opcodes.BINARY or nodes[root].operands[1] != way[0]:
            return []
        while earlier is not None and earlier != nodes[root].operands[0] and only_user(earlier) is not None:
            way.append(earlier)
            earlier = only_array(earlier)
        return [root, *way] if earlier == nodes[root].operands[0] else []

    return list(filter(None, map(diamond, reductions)))


def _is_uniform(nodes: Nodes, number: int) -> bool:
    while nodes[number].opcode in opcodes.VIEWS:
        number = nodes[number].operands[0]
    return nodes[number].size == 1
