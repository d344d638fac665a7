"""The benchmark's code that otherwise runs only on a GPU. No time is asserted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import measure, tanh
from benchmarks.workloads import SUITES

WORKLOADS = [workload for suite in SUITES.values() for workload in suite]


def small(workload):
    """Every axis at most 32, which keeps GroupNorm's 32 groups."""
    shapes = (jax.ShapeDtypeStruct([min(size, 32) for size in like.shape], like.dtype) for like in workload.arguments)
    return workload._replace(arguments=tuple(shapes))


@pytest.mark.parametrize(("error", "status"), [(0.0, 0), (0.5, 1), (float("nan"), 1)])
def test_wrong_values_fail_the_timed_run(error, status, monkeypatch, capsys):
    monkeypatch.setattr(measure, "copy_bandwidth", lambda: 1e12)
    monkeypatch.setattr(measure, "relative_error", lambda *_: error)
    assert command.print_times("short", [small(WORKLOADS[0])]) == status
    assert ("WRONG" in capsys.readouterr().out) == bool(status)


def test_the_error_is_the_worst_of_the_results():
    assert measure.relative_error((jnp.ones(4), jnp.full(4, 3.0)), (jnp.ones(4), jnp.full(4, 2.0))) == 0.5


def test_the_tanh_measurement_sees_the_path_that_it_names():
    path, absolute, _ = tanh.errors(jnp.bfloat16, fast_math=True, interpret=True)
    assert path.startswith("tanh.approx")
    assert 0 < absolute <= 2**-8


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_the_torch_twin_computes_the_same(workload):
    torch = pytest.importorskip("torch")
    from benchmarks import torch_twins

    arguments = measure.random_arguments(small(workload))
    tensors = [torch.from_dlpack(argument).cpu() for argument in arguments]
    results = getattr(torch_twins, workload.torch_twin)(*tensors)
    got = [np.asarray(result.float()) for result in jax.tree.leaves(results)]
    assert measure.relative_error(got, jax.tree.leaves(workload.function(*arguments))) < 2e-2
