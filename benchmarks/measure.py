"""One line of the benchmark: timed on a GPU, or counted from a compile for an absent H100."""

import importlib.util
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import fusion
from benchmarks.workloads import Workload
from fusion.runtime.absent_gpu import compile_for_h100
from fusion.runtime.timing import seconds_per_call
from fusion.runtime.xla_traffic import Cost, compiled_cost


class Counted(NamedTuple):
    xla: Cost
    ours: Cost
    schedule: str
    estimate: int  # bytes of our kernels, with re-reads


class Timed(NamedTuple):
    """Seconds per call."""

    ours: float
    xla: float
    torch: float | None
    cudnn: float | None
    error: float  # of our results against XLA's


def count(workload: Workload) -> Counted:
    ours = fusion.jit(workload.function, device="sm_90", convolutions=True)
    fusions = ours.explain(*workload.arguments).fusions
    xla_cost, our_cost = (
        compiled_cost(compile_for_h100(f, *workload.arguments)) for f in (jax.jit(workload.function), ours)
    )
    return Counted(xla_cost, our_cost, "+".join(f.schedule for f in fusions), sum(f.bytes_after for f in fusions))


def time(workload: Workload) -> Timed:
    arguments = random_arguments(workload)
    ours, xla = fusion.jit(workload.function, convolutions=True), jax.jit(workload.function)
    error = relative_error(ours(*arguments), xla(*arguments))
    our_time, xla_time = (seconds_per_call(lambda f=f: f(*arguments), jax.block_until_ready) for f in (ours, xla))
    return Timed(our_time, xla_time, _time_torch(workload, arguments), _time_cudnn(workload, arguments), error)


def copy_bandwidth() -> float:
    """Bytes read and written per second by a copy of 1 GiB."""
    source, copy = jnp.ones(2**28, jnp.float32), jax.jit(jnp.copy)
    return 2 * source.nbytes / seconds_per_call(lambda: copy(source), jax.block_until_ready)


def random_arguments(workload: Workload) -> list[jax.Array]:
    """Integers are labels for the first argument's last axis."""
    keys, classes = jax.random.split(jax.random.key(0), len(workload.arguments)), workload.arguments[0].shape[-1]
    return [
        jax.random.randint(key, like.shape, 0, classes, like.dtype)
        if jnp.issubdtype(like.dtype, jnp.integer)
        else jax.random.normal(key, like.shape, like.dtype)
        for key, like in zip(keys, workload.arguments, strict=True)
    ]


def relative_error(got: Any, want: Any) -> float:
    """The worst over the results, in the Euclidean norm. NaN if either side has one."""
    return float(jnp.stack(jax.tree.leaves(jax.tree.map(_relative_error, got, want))).max())


@jax.jit
def _relative_error(got: jax.Array, want: jax.Array) -> jax.Array:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.sqrt(jnp.square(got - want).sum() / jnp.square(want).sum())


def _time_cudnn(workload: Workload, arguments: Sequence[jax.Array]) -> float | None:
    if not workload.cudnn_twin:
        return None
    try:
        compiled = jax.jit(workload.cudnn_twin).lower(*arguments).compile()
    except (RuntimeError, SystemError, ValueError) as error:  # it is missing, or lacks this variant on this GPU
        print(f"cuDNN cannot run {workload.name}: {error}", file=sys.stderr)
        return None
    return seconds_per_call(lambda: compiled(*arguments), jax.block_until_ready)


def _time_torch(workload: Workload, arguments: Sequence[jax.Array]) -> float | None:
    if not workload.torch_twin or not importlib.util.find_spec("torch"):
        return None
    import torch

    from benchmarks import torch_twins

    if not torch.cuda.is_available():
        return None
    torch.compiler.reset()  # or a second shape would get dynamic-shape code
    compiled = torch.compile(getattr(torch_twins, workload.torch_twin), dynamic=False)
    tensors = [torch.from_dlpack(argument) for argument in arguments]
    seconds = seconds_per_call(lambda: compiled(*tensors), lambda _: torch.cuda.synchronize())
    torch.cuda.empty_cache()
    return seconds
