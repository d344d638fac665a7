"""The benchmark's code that otherwise runs only on a GPU. No time is asserted."""

from functools import partial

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


@pytest.mark.parametrize("workload", SUITES["attention"], ids=lambda workload: workload.name)
def test_the_cudnn_twin_computes_the_same(workload, monkeypatch):
    library, asked = jax.nn.dot_product_attention, []

    def on_a_cpu(*arguments, implementation=None, **options):
        asked.append(implementation)
        return library(*arguments, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", on_a_cpu)
    twin, arguments = workload.cudnn_twin, measure.random_arguments(small(workload))
    got = on_a_cpu(*arguments, **twin.keywords) if isinstance(twin, partial) else twin(*arguments)
    assert asked == ["cudnn"] and measure.relative_error(got, workload.function(*arguments)) < 1e-2


def test_a_variant_that_cudnn_lacks_is_reported_as_not_run(monkeypatch, capsys):
    monkeypatch.setattr(measure, "copy_bandwidth", lambda: 1e12)
    assert command.print_times("attention", [small(SUITES["attention"][0])]) == 0
    assert "cuDNN cannot run causal attention 4096" in capsys.readouterr().err


def test_the_error_is_the_worst_of_the_results():
    assert measure.relative_error((jnp.ones(4), jnp.full(4, 3.0)), (jnp.ones(4), jnp.full(4, 2.0))) == 0.5


def test_the_tanh_measurement_sees_the_path_that_it_names():
    path, absolute, _ = tanh.errors(jnp.bfloat16, fast_math=True, interpret=True)
    assert path.startswith("tanh.approx")
    assert 0 < absolute <= 2**-8


@pytest.mark.parametrize(
    "workload", [each for each in WORKLOADS if each.torch_twin], ids=lambda workload: workload.name
)
def test_the_torch_twin_computes_the_same(workload):
    torch = pytest.importorskip("torch")
    from benchmarks import torch_twins

    arguments = measure.random_arguments(small(workload))
    tensors = [torch.from_dlpack(argument).cpu() for argument in arguments]
    results = getattr(torch_twins, workload.torch_twin)(*tensors)
    got = [np.asarray(result.float()) for result in jax.tree.leaves(results)]
    assert measure.relative_error(got, jax.tree.leaves(workload.function(*arguments))) < 2e-2
