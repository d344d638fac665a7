"""What a graph costs once XLA has compiled it."""

from functools import lru_cache
from typing import NamedTuple

from fusion.plan.xla.buffers import scratch_bytes
from fusion.plan.xla.graph import Steps
from fusion.plan.xla.producers import ProducerFusion
from fusion.plan.xla.siblings import with_several_outputs
from fusion.plan.xla.unfused import Unfused


class Estimate(NamedTuple):
    traffic: int  # bytes across kernel boundaries; what one kernel reads twice counts once
    scratch: int  # bytes
    stored: frozenset[int]  # the steps whose values are in memory at some time


@lru_cache(maxsize=512)  # a model repeats its layers
def estimate(steps: Steps, work_scale: float = 1) -> Estimate:
    """With a `work_scale` under 1, XLA is taken to be readier to repeat arithmetic than to store its result."""
    unfused = Unfused(steps)
    kernels = with_several_outputs(steps, ProducerFusion(unfused, work_scale).kernels.values())
    touched = {value for kernel in kernels for value in (*kernel.reads, *kernel.writes)}
    return Estimate(
        round(sum(kernel.traffic(steps) for kernel in kernels)),
        scratch_bytes(steps, kernels, unfused.kept),
        frozenset(number for number, buffer in enumerate(unfused.buffers) if buffer in touched),
    )
