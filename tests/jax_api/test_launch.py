"""What lies between a lowered kernel and the GPU: jax-triton, jaxlib's autotuner, the attached device and exports."""

import os
import re
import subprocess
import sys
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import fusion
from fusion.bench.absent_gpu import compile_for_h100
from fusion.compat import jaxlib_internals
from fusion.jax_api import options
from fusion.runtime import gpu
from tests.jax_api.support import ROOT, assert_same, cross_entropy, normal, operations, triton_calls

X = normal(6, 24)
ROWS, ROW = jax.ShapeDtypeStruct((4096, 1024), jnp.float32), jax.ShapeDtypeStruct((1024,), jnp.float32)
LABELS = jax.ShapeDtypeStruct((4096,), jnp.int32)

TRITON_AFTER_FUSION = """
import os
import jax, triton, triton.language as tl, fusion
from triton.backends.compiler import GPUTarget

@triton.jit
def own_kernel(x):
    tl.store(x, 1.0)

before = os.environ.get("TRITON_CACHE_DIR")
fused = fusion.jit(jax.nn.softmax, device="h100", strict=True)
assert "triton_kernel_call" in fused.trace(jax.numpy.ones((4, 8))).lower(lowering_platforms=("cuda",)).as_text()
assert os.environ.get("TRITON_CACHE_DIR") == before
triton.compile(triton.compiler.ASTSource(own_kernel, {"x": "*fp32"}), target=GPUTarget("cuda", 90, 32))
"""


def lowered_for_cuda(jitted, *arguments):
    return jitted.trace(*arguments).lower(lowering_platforms=("cuda",))


@pytest.mark.offline_gpu
@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "TRITON_HOME"])
def test_the_users_own_triton_still_compiles_into_its_cache(variable, tmp_path):
    (script := tmp_path / "script.py").write_text(TRITON_AFTER_FUSION)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_CACHE_DIR"}
    environment |= {variable: str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, script], env=environment, check=True)
    assert list((tmp_path / "cache").rglob("own_kernel.ptx"))


@pytest.fixture
def tuned(monkeypatch):
    """For each autotuned call, the (operand, result, bytes) that jaxlib is told to save and restore."""
    from jaxlib import gpu_triton

    calls, original = [], gpu_triton.TritonAutotunedKernelCall
    monkeypatch.setattr(gpu_triton, "TritonAutotunedKernelCall", lambda *a: calls.append(a[2]) or original(*a))
    return calls


@pytest.mark.offline_gpu
@pytest.mark.parametrize("jaxlib", [(0, 10, 2), (0, 11, 2), (0, 12, 0), (0, 12, 1)])
def test_nothing_is_tuned_before_the_program_has_read_its_arguments(jaxlib, tuned, monkeypatch):
    monkeypatch.setattr("jaxlib.version.__version_info__", jaxlib)
    text = lowered_for_cuda(fusion.jit(jax.nn.softmax, device="h100", strict=True), ROWS).as_text()
    tunes_while_initialising = "triton_kernel_call_ffi" in text and jaxlib < (0, 12, 1)
    assert len(tuned) == (not tunes_while_initialising)


def statistics_and_softmax(x):
    return x.max(-1), jnp.exp(x - x.max(-1, keepdims=True)).sum(-1), jax.nn.softmax(x)


IN_PLACE = {
    "the only operand": (jax.nn.softmax, (ROWS,), 0),
    "a loss and its gradient": (jax.value_and_grad(cross_entropy), (ROWS, LABELS), 0),
    "a later operand": (lambda bias, x: jax.nn.softmax(bias + x), (ROW, ROWS), 1),
    "more results than operands": (statistics_and_softmax, (ROWS,), 0),
}


@pytest.mark.offline_gpu
@pytest.mark.parametrize("name", IN_PLACE)
def test_a_kernel_that_writes_in_place_is_tuned_and_jaxlib_restores_its_operand(name, tuned):
    function, types, donated = IN_PLACE[name]
    compiled = compile_for_h100(fusion.jit(function, device="h100", strict=True, donate_argnums=donated), *types)
    assert sum("output_to_operand_aliasing" in call.attributes for call in triton_calls(compiled)) == 1
    assert not re.search(r"f32\[4096,1024\]\S* copy\(", compiled.as_text())
    # jaxlib restores an operand only if `buffers[operand] == buffers[result]`, in a list that starts with the operands.
    ((operand, result, size),) = (alias for aliases in tuned for alias in aliases)
    assert (operand, size) == (result, 4096 * 1024 * 4)


@pytest.fixture(params=["8.7", "10.3", "12.1"])
def unknown_gpu(request, monkeypatch):
    device = SimpleNamespace(platform="gpu", compute_capability=request.param)
    monkeypatch.setattr(gpu, "jax", SimpleNamespace(local_devices=lambda: [device]))
    monkeypatch.setattr(jaxlib_internals, "has_triton_call", lambda _: True)
    yield f"sm_{request.param.replace('.', '')}"
    options._warn_once.cache_clear()


def test_on_an_unknown_gpu_xla_runs_after_one_warning(unknown_gpu):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (jax.nn.softmax, jax.nn.log_softmax):
            ours, theirs = (operations(lowered_for_cuda(jit(function), X)) for jit in (fusion.jit, jax.jit))
            assert ours == theirs
            assert fusion.jit(function).explain(X).fusions
    assert [f"the attached GPU is {unknown_gpu}" in str(warning.message) for warning in caught] == [True]


def test_on_an_unknown_gpu_strict_raises(unknown_gpu):
    with pytest.raises(fusion.FusionError, match=f"the attached GPU is {unknown_gpu}"):
        lowered_for_cuda(fusion.jit(jax.nn.softmax, strict=True), X)


@pytest.mark.filterwarnings("error")
def test_an_unknown_gpu_does_not_stop_the_interpreter(unknown_gpu, launches):
    assert_same(fusion.jit(jax.nn.softmax, interpret=True, strict=True)(X), jax.jit(jax.nn.softmax)(X))
    assert launches


@pytest.mark.offline_gpu
def test_the_manuals_export_holds_the_kernel_and_compiles():
    (example,) = re.findall(r"## Exporting.*?```py\n(.*?)```", (ROOT / "docs/jax.md").read_text(), re.DOTALL)
    exec(example, namespace := {"jax": jax, "jnp": jnp, "fusion": fusion})
    exported = namespace["exported"]
    assert len(triton_calls(compile_for_h100(jax.jit(exported.call), *exported.in_avals))) == 1


def test_an_export_for_several_platforms_holds_the_original_operations():
    exported = jax.export.export(fusion.jit(jax.nn.softmax), platforms=["cpu", "cuda"])(X)
    assert_same(exported.call(X), jax.jit(jax.nn.softmax)(X))
