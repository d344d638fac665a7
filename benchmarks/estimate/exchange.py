"""Values that pass between threads. A kernel may find its loop bounds by a reduction over positions."""

import operator
from collections.abc import Sequence
from functools import partial, reduce

from benchmarks.estimate.h100 import LANES
from benchmarks.estimate.integers import MASK, Modifiers, number
from benchmarks.estimate.values import DATA, PerThread, Scalar, Value, at, on_numbers

_STORES_SEARCHED = 32  # a reduction reads what it has just stored
_SOURCE_LANES = {"BFLY": operator.xor, "DOWN": operator.add, "UP": operator.sub, "IDX": lambda _, lane: lane % LANES}
_COMBINE = {
    "MIN": min,
    "ALL": min,
    "MAX": max,
    "ANY": max,
    "SUM": operator.add,
    "OR": operator.or_,
    "XOR": operator.xor,
}


def shuffle(modifiers: Modifiers, value: Value, operand: Value) -> Value:
    def compute(thread: int) -> Scalar:
        lane = on_numbers(_SOURCE_LANES[modifiers[0]], [thread % LANES, at(operand, thread)])
        if isinstance(lane, str):
            return lane
        return at(value, thread - thread % LANES + lane if 0 <= lane < LANES else thread)

    return PerThread(compute) if isinstance(value, PerThread) else value


def reduce_warp(modifiers: Modifiers, value: Value) -> Value:
    """REDUX, or a VOTE for a predicate."""
    combine = _COMBINE.get(modifiers[0], operator.and_) if modifiers else operator.and_

    def total(*lanes: int) -> int:
        return int(reduce(combine, (number((), a) if "S32" in modifiers else a for a in lanes))) & MASK

    by_warp = PerThread(lambda warp: on_numbers(total, (at(value, warp * LANES + lane) for lane in range(LANES))))
    return PerThread(lambda thread: at(by_warp, thread // LANES))


class SharedMemory:
    """The stores of a program's threads, in order. What none of the latest wrote counts as data."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._stores: list[tuple[Value, Value, Sequence[Value], int]] = []
        self._contents: dict[int, dict[Scalar, tuple[Value, int, int]]] = {}

    def store(self, guard: Value, address: Value, words: Sequence[Value], width: int) -> None:
        self._stores.append((guard, address, words, min(width, 4)))

    def load(self, address: Value, word: int, width: int) -> Value:
        latest = range(len(self._stores))[::-1][:_STORES_SEARCHED]

        def compute(thread: int) -> Scalar:
            if isinstance(start := at(address, thread), str):
                return start
            for store in latest:
                if found := self._written_by(store).get(start + 4 * word):
                    value, writer, size = found
                    mismatch = ["a load of another width"] * (size != min(width, 4))
                    return on_numbers(partial(operator.and_, 256**size - 1), [*mismatch, at(value, writer)])
            return DATA

        return PerThread(compute)

    def _written_by(self, store: int) -> dict[Scalar, tuple[Value, int, int]]:
        """For each address: the value, the thread that stored it, and its bytes."""
        if store not in self._contents:
            guard, address, words, width = self._stores[store]
            self._contents[store] = {
                start + 4 * word: (value, thread, width)
                for thread in range(self._threads)
                if at(guard, thread) and isinstance(start := at(address, thread), int)
                for word, value in enumerate(words)
            }
        return self._contents[store]
