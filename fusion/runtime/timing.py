"""Timing work on a GPU."""

import statistics
import time
from collections.abc import Callable

_BATCHES, _CALLS_PER_BATCH = 9, 25


def seconds_per_call(call: Callable[[], object], wait: Callable[[object], object]) -> float:
    """The median over batches of calls that are queued back to back. `wait` blocks until a result is there."""
    for _ in range(3):  # compiles, autotunes and warms the clocks
        wait(call())
    times = []
    for _ in range(_BATCHES):
        start = time.perf_counter()
        for _ in range(_CALLS_PER_BATCH - 1):
            call()
        wait(call())
        times.append((time.perf_counter() - start) / _CALLS_PER_BATCH)
    return statistics.median(times)
