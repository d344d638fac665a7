"""Convolutions' values in the interpreter, and what is refused."""

import random
import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from fusion.plan.pipeline import plan_module
from fusion.runtime.interpret import interpret
from fusion.schedule.tiling import Kind
from fusion.verify.verify import verify_kernel, verify_plan
from tests.jax_api.support import interpreted, normal
from tests.kernels import kernel_of, run_fused
from tests.modules import assert_same_values
from tests.products.checks import EVERYTHING, module_of, plan_of, worst_share
from tests.products.convolutions import convolve, layer, random_case, with_gradients
from tests.snippets import module

X, W, BIAS = normal(2, 9, 7, 12), normal(3, 3, 4, 6, seed=1), normal(6, seed=2)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--random-cases") or 24))


@pytest.mark.slow
def test_a_random_convolution_and_its_gradients_match_jax(seed):
    function, arguments, device = random_case(random.Random(seed))
    fused = interpreted(function, convolutions=True, device=device)
    report = fused.explain(*arguments)
    assert ([entry.pattern for entry in report.fusions], report.missed) == (["convolution"] * 3, [])
    results = fused(*arguments)
    assert worst_share(results, module_of(function, *arguments), arguments, device) <= 1
    if report.fusions[0].compute_types == ["f32"]:
        for got, want in zip(results, function(*arguments), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


@pytest.mark.gpu
def test_a_random_convolution_and_its_gradients_match_jax_on_the_gpu(seed):
    from fusion.runtime.gpu import attached_architecture

    function, arguments, _ = random_case(random.Random(seed))
    results = fusion.jit(function, convolutions=True, strict=True)(*arguments)
    assert worst_share(results, module_of(function, *arguments), arguments, attached_architecture()) <= 1


def verdicts(plan):
    return [verdict.mismatch for _, verdict in verify_plan(plan, interpret)]


@pytest.mark.parametrize("kind", [Kind.STREAMED, Kind.SPLIT])
@pytest.mark.parametrize(
    "convolution",
    [
        "f32[2,4,3,6] convolution(x, w), window={size=3x2 stride=2x2 pad=1_0x0_0 rhs_reversal=1x0}, "
        "dim_labels=b01f_01io->b01f, feature_group_count=3",
        "f32[2,8,7,6] convolution(x, w), window={size=2x3 pad=0_0x2_0 rhs_reversal=1x1}, "
        "dim_labels=b01f_10io->b01f, feature_group_count=3",
        "bf16[2,5,8,6] convolution(x, w), window={size=3x2}, dim_labels=b10f_01io->b01f, feature_group_count=3",
        "f32[1,7,6,6] convolution(x, v), window={size=3x2}, dim_labels=b01f_oi01->b01f, batch_group_count=2",
        "f32[7,5,12,6] convolution(x, u), window={size=3x3}, dim_labels=f01b_i01o->01bf, feature_group_count=2",
        "f32[2,7,6,6]{3,2,1,0} convolution(t, w), window={size=3x2}, dim_labels=bf01_01io->b01f, feature_group_count=3",
    ],
)
def test_forms_that_jax_does_not_write(convolution, kind):
    hlo = module(f"""
        x = f32[2,9,7,12] parameter(0)
        w = f32[3,2,4,6] parameter(1)
        v = f32[6,12,3,2] parameter(2)
        u = f32[1,3,3,6] parameter(3)
        t = f32[2,12,9,7]{{1,3,2,0}} parameter(4)
        ROOT y = {convolution}
    """)
    assert verdicts(plan_module(hlo, fusion.get_device(), kind, EVERYTHING)) == [""]


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda y, bias: jax.nn.relu(y + bias),
        lambda y, bias: jnp.clip(y * bias + 1, 0, 6),
        lambda y, bias: lax.clamp(-1.0, y * 0.5, 1.0).astype(jnp.bfloat16),
        lambda y, bias: (jax.nn.silu(y + bias), y > 0),
        lambda y, bias: (y + jnp.arange(7)[:, None]).reshape(2, 63, 6).swapaxes(0, 1),
    ],
)
def test_the_epilogue_is_in_the_kernel(epilogue):
    def function(x, w, bias):
        return epilogue(convolve(x, w, 3), bias)

    hlo = module_of(function, X, W, BIAS)
    rewritten = fusion.rewrite(hlo, convolutions=True)
    assert {i.opcode for i in rewritten.entry.instructions} <= {"parameter", "fusion", "tuple", "get-tuple-element"}
    assert_same_values(hlo, rewritten)
    assert worst_share(interpreted(function, convolutions=True)(X, W, BIAS), hlo, (X, W, BIAS)) <= 1


def test_an_epilogue_waits_for_nothing_that_needs_the_kernel():
    def block(x, w):
        y = convolve(x, w, 3)
        return y + convolve(y, w, 3) * jnp.cumsum(y, 1)

    x, w = normal(2, 5, 5, 12), normal(3, 3, 4, 12, seed=1)
    fused = interpreted(block, convolutions=True, device="gfx90a")
    assert len(fused.explain(x, w).fusions) == 2
    np.testing.assert_allclose(fused(x, w), block(x, w), rtol=1e-4, atol=1e-3)


def test_a_norm_after_a_convolution_keeps_its_kernel():
    report = fusion.jit(lambda x, w: jax.nn.standardize(convolve(x, w, 3), (0, 1, 2)), convolutions=True).explain(X, W)
    assert [entry.pattern for entry in report.fusions] == ["convolution", "layer-norm"] and not report.missed


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_in_its_group(special):
    x, function = X.copy(), partial(convolve, groups=3)
    x[0, 4, 3, 5] = special
    got, want = interpreted(function, convolutions=True, device="gfx90a")(x, W), function(x, W)
    assert np.count_nonzero(~np.isfinite(got)) == 9 * 2
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_convolutions_are_off_unless_asked_for():
    for report in (fusion.jit(layer).explain(X, W, BIAS), fusion.explain(module_of(layer, X, W, BIAS))):
        assert (report.fusions, report.missed) == ([], [])


@pytest.mark.parametrize(
    ("numbers", "x", "w"),
    [
        (("NCHW", "OIHW", "NCHW"), (2, 4, 8, 8), (6, 4, 3, 3)),
        (("NHWC", "HWIO", "NCHW"), (2, 8, 8, 4), (3, 3, 4, 6)),
        (("CHWN", "HWIO", "CHWN"), (4, 8, 8, 2), (3, 3, 4, 6)),
    ],
)
def test_other_layouts_are_left_to_xla_with_a_reason(numbers, x, w):
    function = partial(lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=numbers)
    report = fusion.jit(function, convolutions=True).explain(normal(*x), normal(*w))
    assert [(entry.opcode, entry.code) for entry in report.missed] == [("convolution", "unsupported-op")]
    assert "0 of 1 convolution" in str(report) and "channels-last" in str(report) and "NHWC" in report.to_html()


@pytest.mark.parametrize(
    ("device", "precision", "computed", "words"),
    [
        ("sm_80", None, "tf32", "in TF32"),
        ("gfx942", "high", "tf32", "in TF32"),
        ("sm_90", "highest", "f32", "rules out TF32"),
        ("sm_75", None, "f32", "no TF32 on sm_75"),
        ("gfx950", None, "f32", "no TF32 on gfx950"),
    ],
)
def test_explain_names_the_compute_type(device, precision, computed, words):
    function = partial(convolve, groups=3, precision=precision)
    fused = fusion.jit(function, convolutions=True, device=device)
    for report in (fused.explain(X, W), fusion.explain(module_of(function, X, W), device, convolutions=True)):
        assert report.to_dict()["fusions"][0]["compute_types"] == [computed] and words in str(report)


@pytest.mark.parametrize("device", ["sm_90", "gfx942"])
def test_tf32_fails_the_f32_tolerance_and_passes_its_own(device):
    plan = plan_of(layer, X, W, BIAS, device=device)
    (fused,) = plan.fusions
    kernel = kernel_of(fused)
    assert verify_kernel(kernel, fused.match.region, interpret, plan.device).mismatch == ""
    assert verify_kernel(kernel, fused.match.region, interpret, fusion.get_device("sm_75")).worst > 10


def test_verify_catches_truncation_in_place_of_rounding():
    plan = plan_of(convolve, normal(1, 6, 6, 32), normal(3, 3, 32, 8))
    kernel = kernel_of(plan.fusions[0])
    truncating = replace(kernel, source=re.sub(r"= _cvt_tf32\((.*), '.*'\)", r"= \1", kernel.source))
    assert verify_kernel(truncating, plan.fusions[0].match.region, interpret, plan.device).mismatch


def test_a_large_layer_verifies_on_small_images_with_its_own_strides():
    function = with_gradients(partial(convolve, groups=2, strides=(2, 3), rhs_dilation=(2, 1)))
    shapes = (16, 61, 50, 8), (3, 3, 4, 8), (16, 31, 17, 8)
    assert verdicts(plan_of(function, *(jax.ShapeDtypeStruct(s, jnp.float32) for s in shapes))) == [""] * 3


def test_a_long_weight_gradient_is_split_without_atomics():
    x, w, cotangent = normal(4, 24, 24, 8), normal(3, 3, 4, 8), normal(4, 24, 24, 8, seed=1)

    def gradient(x, w, cotangent):
        return with_gradients(partial(convolve, groups=2))(x, w, cotangent)[2]

    hlo = module_of(gradient, x, w, cotangent)
    run = run_fused(hlo, (x, w, cotangent), scope=EVERYTHING)
    (fused,) = run.plan.fusions
    assert fused.schedule.kind is Kind.SPLIT and "atomic" not in kernel_of(fused).source
    assert worst_share(run.results, hlo, (x, w, cotangent)) <= 1
