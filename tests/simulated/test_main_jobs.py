"""Whole programs as a user runs them, against `jax.jit`. CI runs this file on both versions of Triton."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import measure, models
from fusion.bench.absent_gpu import compile_for_h100
from hlo_fixtures.programs import cross_entropy, transformer_block
from tests.jax_api.support import triton_calls
from tests.simulated.harness import Compiled, normal

pytestmark = pytest.mark.simulated
WIDTH = 192  # twelve heads of 16
PRETRAINING = models.STEPS[0]
PRETRAINING_PATTERNS = {"rms-norm", "norm-backward", "attention", "attention-backward", "cross-entropy"}


def block_arguments(dtype):
    shapes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 64), "down": (64, WIDTH)}
    x, *matrices = normal((1, 150, WIDTH), *shapes.values())
    weights = {name: (w / len(w) ** 0.5).astype(dtype) for name, w in zip(shapes, matrices, strict=True)}
    vectors = zip(("scale1", "bias1", "scale2", "bias2"), normal(*[WIDTH] * 4), strict=True)
    return x.astype(dtype), weights | dict(vectors)


def assert_matches_jax_jit(compiled, tolerance):
    """The tolerance is a share of each result's largest value. The numerics rule then holds the small values too."""
    expected = jax.tree.leaves(jax.jit(compiled.function)(*compiled.arguments))
    for run in compiled.check():
        for got, want in zip(jax.tree.leaves(run.results), expected, strict=True):
            assert got.dtype == want.dtype
            got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * abs(want).max(), equal_nan=False)


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"), [(jnp.bfloat16, None, 2**-6), (np.float32, "highest", 1e-5)]
)
def test_a_transformer_block(dtype, precision, tolerance):
    with jax.default_matmul_precision(precision):
        compiled = Compiled(transformer_block, *block_arguments(dtype), always_tune=precision is None)
        assert compiled.patterns == ["layer-norm", "attention", "layer-norm"]
        assert_matches_jax_jit(compiled, tolerance)


@pytest.mark.parametrize(
    ("rows", "words", "dtype", "schedule", "tolerance"),
    [
        (24, 5003, np.float32, None, 1e-5),
        (6, 50257, jnp.bfloat16, None, 2**-7),
        (6, 9001, jnp.bfloat16, "streamed", 2**-7),  # the schedule of a full-size batch
    ],
)
def test_cross_entropy_with_its_gradient(rows, words, dtype, schedule, tolerance):
    labels = np.random.default_rng(0).integers(words, size=rows, dtype=np.int32)
    arguments = *normal((rows, words), dtype=dtype), labels
    compiled = Compiled(jax.value_and_grad(cross_entropy), *arguments, schedule=schedule, donate_argnums=0)
    assert len(compiled.patterns) == 1
    if compiled.schedules != ["split"]:
        assert any(call.aliases for call in compiled.calls), "the gradient should overwrite the logits"
    assert_matches_jax_jit(compiled, tolerance)


def assert_compiles_for_an_h100(step):
    fused = measure.jitted_for_h100(step)["fusion.jit"]
    fusions = fused.explain(*step.arguments).fusions
    assert {entry.pattern for entry in fusions} >= PRETRAINING_PATTERNS
    assert len(triton_calls(compile_for_h100(fused, *step.arguments))) >= len(fusions)


def test_the_pretraining_step():
    """The moments start at zero, so the new ones show every gradient."""
    sizes = models.Sizes(
        sequences=2, length=24, width=32, hidden=48, query_heads=4, key_heads=2, head=16, vocabulary=150
    )
    arguments = jax.tree.map(np.asarray, jax.jit(models.pretraining_arguments, static_argnums=0)(sizes))
    step = PRETRAINING._replace(arguments=arguments)
    assert_compiles_for_an_h100(step)
    compiled = Compiled(step.function, *arguments, always_tune=False, donate_argnums=step.donated)
    assert set(compiled.patterns) >= PRETRAINING_PATTERNS
    want = jax.jit(step.function)(*arguments)
    for run in compiled.runs():
        error, is_right = measure.check_values(step, arguments, run.results, want)
        assert is_right, error


@pytest.mark.exhaustive
def test_the_pretraining_step_compiles_at_full_size():
    assert_compiles_for_an_h100(PRETRAINING)
