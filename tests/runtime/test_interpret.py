from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

import fusion
from fusion.plan.pipeline import plan_module
from fusion.runtime.compile import compile_launch
from fusion.runtime.interpret import KernelFault, interpret
from tests.kernels import kernel_of

X = np.random.default_rng(0).normal(size=(11, 37)).astype(np.float32)
SCALE = np.ones(37, np.float32)
EXPECTED = (X - X.mean(-1, keepdims=True)) / np.sqrt(X.var(-1, keepdims=True) + 1e-6)


@pytest.fixture
def kernel():
    hlo = fusion.load(Path(__file__).parents[2] / "hlo_fixtures/layer_norm_one_pass.hlo")
    return kernel_of(plan_module(hlo, fusion.get_device()).fusions[0])


def test_an_access_out_of_bounds_is_caught(kernel):
    with pytest.raises(KernelFault, match="reads outside its inputs"):
        interpret(replace(kernel, source=kernel.source.replace("position < 11", "position < 12")), [X, SCALE])


def test_a_padding_lane_that_leaks_shows_as_nan(kernel):
    leaky = replace(kernel, source=kernel.source.replace("tl.where(in_columns, ", "tl.where(columns >= 0, "))
    assert np.isnan(interpret(leaky, [X, SCALE])[0]).all()


def test_triton_is_left_as_it_was_even_after_a_fault(kernel):
    before = dict(vars(tl)), dict(vars(tl.tensor))
    with pytest.raises(ZeroDivisionError):
        interpret(replace(kernel, source=kernel.source.replace("position < 11", "position < 1 // 0")), [X, SCALE])
    assert (dict(vars(tl)), dict(vars(tl.tensor))) == before


def test_threads_may_interpret_and_compile_at_once(kernel):
    launch = kernel.launches[0]
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(interpret, kernel, [X, SCALE]) for _ in range(3)]
        compiled = pool.submit(compile_launch, kernel, launch, launch.configs[0], fusion.get_device())
        runs += [pool.submit(interpret, kernel, [X, SCALE]) for _ in range(3)]
    assert ".target sm_90" in compiled.result().assembly
    for run in runs:
        np.testing.assert_allclose(run.result()[0], EXPECTED, atol=1e-5)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (interpreter.InterpreterBuilder, "create_dot"),
        (interpreter.InterpreterBuilder, "cast_impl"),
        (interpreter.InterpreterBuilder, "create_masked_load"),
        (interpreter.ReduceOps, "generic_reduce"),
        (interpreter, "_patch_lang_core"),
        (tl.dtype, "to_ir"),
        (libdevice, "tanh"),
    ],
)
def test_a_patch_of_a_name_that_triton_has_dropped_fails_loudly(owner, name, kernel, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(fusion.FusionError, match=f"Triton .* has no .*{name}"):
        interpret(kernel, [X, SCALE])
