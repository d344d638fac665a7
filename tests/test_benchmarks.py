"""The benchmark's code that otherwise runs only on a GPU. No time is asserted."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from benchmarks import __main__ as command
from benchmarks import measure, models, tanh
from benchmarks.suites import SUITES
from benchmarks.workloads import Workload, cross_entropy
from fusion.bench import timing
from fusion.bench.absent_gpu import compile_for_h100
from fusion.bench.xla_traffic import compiled_cost
from fusion.cli.main import main, parse_arguments
from fusion.runtime import gpu
from tests.hlo.samples import layers

WORKLOADS = [workload for suite in SUITES.values() for workload in suite]
PACKED = Workload(
    "the pre-training step's attention",
    models.packed_attention,
    (
        *(jax.ShapeDtypeStruct((2, 8, heads, 8), jnp.bfloat16) for heads in (4, 2, 2)),
        jax.ShapeDtypeStruct((2, 8), jnp.int32),
    ),
    cudnn_twin=models.packed_attention_in_cudnn,
)


def small(workload):
    """Every axis at most 32, which keeps GroupNorm's 32 groups."""
    shapes = (jax.ShapeDtypeStruct([min(size, 32) for size in like.shape], like.dtype) for like in workload.arguments)
    return workload._replace(arguments=tuple(shapes))


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setattr(measure, "time", partial(measure.time, interpret=True))
    monkeypatch.setattr(measure, "time_copy", partial(measure.time_copy, 2**12))


@pytest.mark.parametrize(("factor", "status"), [(1.0, 0), (1.5, 1), (float("nan"), 1)])
def test_wrong_values_fail_the_timed_run(factor, status, interpreted, monkeypatch, capsys):
    jit = fusion.jit
    monkeypatch.setattr(fusion, "jit", lambda function, **options: jit(lambda x: factor * function(x), **options))
    assert command.print_times("short", [small(WORKLOADS[0])]) == status
    assert ("WRONG" in capsys.readouterr().out) == bool(status)


@pytest.mark.parametrize("options", [{}, {"interpret": True}], ids=["kernels do not run", "nothing fuses"])
def test_xla_is_never_timed_against_xla(options):
    workload = small(WORKLOADS[0])._replace(function=jnp.exp if options else jax.nn.softmax)
    with pytest.raises(fusion.FusionError, match="XLA against XLA"):
        measure.time(workload, **options)


@pytest.mark.offline_gpu
def test_a_kernel_that_does_not_compile_stops_the_benchmark(monkeypatch):
    from triton.backends.nvidia.compiler import CUDABackend

    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    monkeypatch.setattr(CUDABackend, "make_ptx", lambda *_: 1 / 0)
    with pytest.raises(fusion.FusionError, match="division by zero"):
        measure.count(WORKLOADS[0]._replace(arguments=(jax.ShapeDtypeStruct((3, 77), jnp.float32),)))


def profile_of(*streams):
    """What JAX's profiler gives for kernels with these starts and lengths, in nanoseconds."""

    def line(name, spans):
        return SimpleNamespace(name=name, events=[SimpleNamespace(start_ns=s, duration_ns=d) for s, d in spans])

    lines = [line(f"Stream #{number}(Compute)", spans) for number, spans in enumerate(streams)]
    device = SimpleNamespace(name="/device:GPU:0", lines=[*lines, line("XLA Modules", [(0, 10**9)])])
    return SimpleNamespace(planes=[device, SimpleNamespace(name="/host:CPU", lines=[line("python", [(0, 10**9)])])])


def test_device_time_leaves_out_gaps_and_counts_overlaps_once():
    profile = profile_of([(0, 1000), (50_000, 1000)], [(500, 1500), (50_100, 100)])
    assert timing.busy_seconds(profile, 2) == pytest.approx(1.5e-6)
    assert timing.busy_seconds(profile, 5) is None  # records are missing


@pytest.mark.parametrize(("spans", "cells"), [([(0, 3000)], "| 3.0 | device |"), ([], "| host |")])
def test_the_table_gives_the_devices_time_or_says_that_it_has_none(spans, cells, interpreted, monkeypatch, capsys):
    monkeypatch.setattr(
        jax.profiler, "ProfileData", SimpleNamespace(from_serialized_xspace=lambda _: profile_of(spans))
    )
    command.print_times("short", [small(WORKLOADS[0])])
    assert cells in capsys.readouterr().out


def test_timed_calls_read_different_copies_of_the_inputs(monkeypatch, tmp_path):
    read, call = [], jax.stages.Compiled.__call__
    monkeypatch.setattr(jax.stages.Compiled, "__call__", lambda self, *xs: read.append(xs[0]) or call(self, *xs))
    monkeypatch.setattr(gpu, "attached_architecture", lambda: "sm_80")
    monkeypatch.setattr(gpu, "call_kernel", lambda kernel, arrays, device: [arrays[0]])
    (path := tmp_path / "model.hlo").write_text(layers(8))
    assert main(parse_arguments(["fusion", "bench", str(path)])) == 0
    assert len({array.unsafe_buffer_pointer() for array in read[:3]}) == 3


def test_the_copies_together_are_far_larger_than_the_cache():
    copies = timing.rotation([SimpleNamespace(nbytes=8 * 2**20)], lambda array: SimpleNamespace(nbytes=array.nbytes))
    assert len({id(next(copies)[0]) for _ in range(1000)}) * 8 * 2**20 >= 10 * 50 * 2**20


def test_a_gradient_that_lacks_its_softmax_is_wrong():
    logits, labels = jax.random.normal(jax.random.key(0), (2, 128256)), jnp.arange(2)
    assert measure.relative_error(-jnp.eye(2, 128256) / 2, jax.grad(cross_entropy)(logits, labels)) > 0.4


@pytest.mark.parametrize(
    "workload",
    [*SUITES["attention"][1:3], SUITES["attention-backward"][0], PACKED],
    ids=lambda workload: workload.name,
)
@pytest.mark.slow
def test_the_cudnn_twin_computes_the_same(workload, monkeypatch):
    library, asked = jax.nn.dot_product_attention, []

    def on_a_cpu(*arguments, implementation=None, **options):
        asked.append(implementation)
        return library(*arguments, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", on_a_cpu)
    arguments = measure.random_arguments(workload.shrunk())
    got = jax.jit(workload.cudnn_twin)(*arguments)
    assert asked == ["cudnn"] and measure.relative_error(got, jax.jit(workload.function)(*arguments)) < 1e-2


@pytest.mark.offline_gpu
def test_a_loop_counts_once_for_each_trip_and_moves_only_its_slices():
    def cost(rows):
        scanned = jax.jit(lambda xs: jax.lax.scan(lambda total, x: (total + x, total * x), xs[0], xs)[1])
        return compiled_cost(compile_for_h100(scanned, jax.ShapeDtypeStruct((rows, 2**20), jnp.float32)))

    rows_moved = (cost(40).traffic - cost(20).traffic) / 20 / 2**22
    assert 4 <= rows_moved <= 10  # each trip reads and writes a row and the total, and XLA may do so twice


def test_a_variant_that_cudnn_lacks_is_reported_as_not_run(capsys):
    assert measure.time_cudnn(SUITES["attention"][0].shrunk()) == {}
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
