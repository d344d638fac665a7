"""The cut: dealing a chain's exits out to kernels. Each kernel recomputes the full values that its exits need."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from fusion.hlo import reducers
from fusion.hlo.ir import Instruction, post_order
from fusion.match.boundary import Boundary, leaving
from fusion.match.cluster import Cluster
from fusion.match.dataflow import Downstream
from fusion.match.identities.group_sums import chain_to_sum
from fusion.match.operands import Use
from fusion.region.axes import COLUMN, PLANE, ROW, Digit, Digits, flatten, partition

Fits = Callable[[Sequence[int]], bool]  # whether one kernel can hold the results of outer dots with these widths


@dataclass(eq=False)
class Exit:
    """A reduction or an outer dot of a full value, or a full value that outside code reads.

    In attention's gradient, dQ has the columns for its loop, needs both inner dots, and reads three statistics.
    """

    value: Instruction
    chain: list[Use]  # the exit, and then the way to a sum that joins its own, if there is one
    loop: Digits | None = None  # what it sums over in a loop; None for a store, and for a sum that needs no loop
    dots: set[Instruction] = field(default_factory=set)  # the inner dots that it needs
    statistics: set[Instruction] = field(default_factory=set)  # those that its own kernel could hand to it
    loads: dict[Instruction, None] = field(default_factory=dict)
    awaited: set[Instruction] = field(default_factory=set)  # the exits on which those loads may depend


Kernel = list[Exit]


def cut(cluster: Cluster, dropped: Collection[Instruction], fits: Fits) -> list[Kernel]:
    """The kernels, in an order in which they can run. `dropped` are the instructions of terms that are zero.

    Attention's gradient has three: the max, the sum and O; the backward statistic and dQ; dK and dV.
    """
    exits = {value: _described(value, cluster) for value in _exits(cluster, dropped)}
    for value in exits:
        _note_waits_for(value, exits.values(), cluster)
    kernel_of = {value: [each] for value, each in exits.items()}

    def earlier(kernel: Kernel) -> list[Instruction]:
        """The exits of other kernels that it reads."""
        needed = set[Instruction]().union(*(each.statistics | each.awaited for each in kernel))
        return [value for value, each in exits.items() if value in needed and each not in kernel]

    def makes_a_cycle(kernel: Kernel) -> bool:
        own = {each.value for each in kernel}
        before = post_order(earlier(kernel), lambda value: () if value in own else earlier(kernel_of[value]))
        return any(each.awaited & own for each in kernel) or not own.isdisjoint(before)

    kernels: list[Kernel] = []
    for each in exits.values():
        suitable = (kernel for kernel in kernels if _suits(each, kernel, cluster, fits))
        if host := next((kernel for kernel in suitable if not makes_a_cycle([*kernel, each])), None):
            host.append(each)
            kernel_of[each.value] = host
        else:
            kernels.append(kernel_of[each.value])
    firsts = sorted((kernel[0].value for kernel in kernels), key=cluster.keeps_columns)
    in_order = post_order(firsts, lambda first: [kernel_of[value][0].value for value in earlier(kernel_of[first])])
    return [kernel_of[first] for first in in_order]


def _suits(new: Exit, kernel: Kernel, cluster: Cluster, fits: Fits) -> bool:
    """Whether they have the same loop and something to share, and the kernel has room."""
    dots = set[Instruction]().union(*(each.dots for each in kernel))
    if new.loop != kernel[0].loop or (new.dots and dots.isdisjoint(new.dots)):
        return False
    if not new.statistics.isdisjoint(each.value for each in kernel) and not new.dots <= dots:
        return False  # it would compute the further dots in a sweep of their own anyway
    widths = [_width(each.chain[0]) for each in (*kernel, new) if each.value in cluster.outer]
    if new.value.opcode == "reduce" and cluster.keeps_columns(new.value):
        return bool(widths)  # only an outer dot makes sure that the kernel loops over exactly these rows
    is_alone = new.loop is None and kernel[0].value.opcode == "reduce"
    return not is_alone and fits(widths)


def _exits(cluster: Cluster, dropped: Collection[Instruction]) -> list[Instruction]:
    """In program order, but the sums over rows and the stores last, since they only join what suits them."""
    whole = Boundary(cluster.roles, cluster.inputs_of)
    for member in cluster.members:
        if member not in dropped:
            whole.own(*cluster.use_of(member), cluster.uses_of(member))
    stores = leaving([whole], dropped).intersection(whole.owned, cluster.full)
    if not cluster.starts_at_dots:  # XLA can redo these, unless it might round another way than a max did
        has_extrema = any(reducers.combiner(each) in ("maximum", "minimum") for each in cluster.statistics)
        stores.intersection_update(cluster.after_statistics if has_extrema else ())
    reductions = [value for value in whole.owned if value.opcode == "reduce" or value in cluster.outer]

    def rank(value: Instruction) -> tuple[bool, int]:
        return value not in cluster.outer and cluster.keeps_columns(value), cluster.graph.position[value]

    return sorted([*reductions, *stores], key=rank)


def _described(value: Instruction, cluster: Cluster) -> Exit:
    found = Exit(value, chain_to_sum(value, cluster) if value in cluster.outer else [cluster.use_of(value)])
    found.loop = _loop(found, cluster)
    of_dots: list[Use] = []  # operands with a depth or a width, which no kernel computes from its own statistics

    def inputs_of(use: Use) -> list[Use]:
        instruction = use[0]
        inputs = cluster.inputs_of(use)
        if inputs is None or (instruction is not value and cluster.is_member(use) and cluster.is_terminal(instruction)):
            found.loads[instruction] = None
        elif instruction.opcode == "dot":
            is_inner = instruction in cluster.inner
            found.dots.update([instruction] if is_inner else [])
            full = [] if is_inner else [cluster.weights[instruction]]
            of_dots.extend(each for each in inputs if each not in full)
            return full
        elif instruction is not value and instruction in cluster.statistics:
            found.statistics.add(instruction)
        else:
            return inputs
        return []

    list(post_order([cluster.use_of(value)], inputs_of))
    for use in post_order(of_dots, lambda each: cluster.recomputed_from(each) or []):
        if cluster.recomputed_from(use) is None:
            found.loads[use[0]] = None
    return found


def _loop(found: Exit, cluster: Cluster) -> Digits | None:
    """A loop over rows can take only those that read the same operands of the inner dots."""
    if not cluster.keeps_columns(found.value):
        return (Digit(COLUMN, cluster.space.columns),)
    if found.value in cluster.full:
        return None
    queries = partition((Digit(ROW, cluster.space.rows),), cluster.key_digits)[1]
    looped = partition(summed_rows(found, cluster), cluster.key_digits)[1]
    return looped if found.value in cluster.outer or (looped and looped == queries) else None


def summed_rows(found: Exit, cluster: Cluster) -> Digits:
    return partition((Digit(ROW, cluster.space.rows),), flatten(found.chain[-1][1]))[1]


def _note_waits_for(value: Instruction, exits: Collection[Exit], cluster: Cluster) -> None:
    after = Downstream(cluster.graph, cluster.waiting_for)
    after.add(value)
    late = {value}
    for each in exits:
        if each.value is not value and late.isdisjoint(each.loads):
            late.update(filter(None, [next(filter(after.may_contain, each.loads), None)]))
        if each.value is not value and not late.isdisjoint(each.loads):
            each.awaited.add(value)


def _width(outer: Use) -> int:
    return math.prod(digit.size for digit in flatten(outer[1]) if digit.axis not in PLANE)
