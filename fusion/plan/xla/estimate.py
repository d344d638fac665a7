"""What a graph costs once XLA has compiled it."""

from functools import lru_cache
from typing import NamedTuple

from fusion.plan.xla.buffers import scratch_bytes
from fusion.plan.xla.graph import Steps
from fusion.plan.xla.producers import ProducerFusion
from fusion.plan.xla.siblings import with_several_outputs
from fusion.plan.xla.unfused import Unfused

_WORK_AT_BEST = 0.4


class Estimate(NamedTuple):
    traffic: int  # bytes across kernel boundaries; what one kernel reads twice counts once
    scratch: int  # bytes
    stored: frozenset[int]  # the steps whose values are in memory at some time


@lru_cache(maxsize=512)  # a model repeats its layers
def estimate(steps: Steps, at_best: bool = False) -> Estimate:
    """`at_best` settles the close calls in favour of less memory, such as whether to repeat an exponential."""
    unfused = Unfused(steps)
    kernels = with_several_outputs(steps, ProducerFusion(unfused, _WORK_AT_BEST if at_best else 1).kernels.values())
    touched = {value for kernel in kernels for value in (*kernel.reads, *kernel.writes)}
    return Estimate(
        round(sum(kernel.traffic(steps) for kernel in kernels)),
        scratch_bytes(steps, kernels, unfused.kept, at_best),
        frozenset(number for number, buffer in enumerate(unfused.buffers) if buffer in touched),
    )
