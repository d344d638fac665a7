"""Where XLA's optimiser makes a result finite, ours is finite too. Where eager JAX is finite, ours agrees with it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from fusion.plan.pipeline import plan_module
from fusion.runtime.interpret import interpret
from fusion.verify.verify import verify_plan
from fusion.verify.xla import compile_reference
from tests.chunks.checks import module_of, run_rewritten
from tests.simulated.harness import PRODUCT_SCHEDULES, Interpreted, normal

INF = np.inf


def assert_as_under_jax_jit(got, function, *arguments, tolerance=1e-5):
    wanted = jax.jit(function)(*arguments)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def padded_loss(logits, labels):
    padded = jnp.where(jnp.arange(logits.shape[-1]) < 40, logits, -INF)
    return -(jax.nn.one_hot(labels, logits.shape[-1]) * jax.nn.log_softmax(padded)).sum(-1).mean()


def test_a_vocabulary_padded_with_minus_infinity_trains(fused):
    arguments = normal((4, 45))[0], np.int32([0, 39, 20, 3])
    step = jax.value_and_grad(padded_loss)
    assert_as_under_jax_jit(fused(step, *arguments)(), step, *arguments)


def test_a_mask_after_and_before_a_diamond(fused):
    def function(x, holes, mask):
        return jax.nn.softmax(jnp.where(mask, x, -INF)) * mask, jax.nn.standardize(mask * holes)

    (x,) = normal((3, 45))
    mask = x > np.float32([[0], [INF], [-1]])
    arguments = x, np.where(mask, x, np.nan), mask
    assert_as_under_jax_jit(fused(function, *arguments)(), function, *arguments)


@pytest.mark.parametrize("schedule", PRODUCT_SCHEDULES)
def test_a_mask_on_attention_weights(fused):
    def function(q, k, v, mask):
        weights = jax.nn.softmax(jnp.where(mask, jnp.matmul(q, k.T, precision="highest"), -INF)) * mask
        return jnp.matmul(weights, v, precision="highest")

    arguments = *normal((16, 16), (80, 16), (80, 16)), np.tri(16, 80, -1, dtype=bool)
    program = fused(function, *arguments)
    assert program.patterns == ["attention"]
    assert_as_under_jax_jit(program(), function, *arguments)


SPELLINGS = {
    "reshaped": lambda x, mask: mask.ravel().astype(x.dtype).reshape(x.shape) * x,
    "transposed": lambda x, mask: mask.T.astype(x.dtype).T * x,
    "outer product": lambda x, mask: jnp.einsum("ij,ij->ij", mask.astype(x.dtype), x),
    "times a constant": lambda x, mask: ~mask * -INF + jnp.nan_to_num(x),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_a_mask(spelling):
    def function(x, mask):
        return jax.nn.softmax(SPELLINGS[spelling](x, mask))

    (x,) = normal((3, 8))
    arguments = np.where(x > -0.5, x, np.nan), x > -0.5
    program = Interpreted(function, *arguments)
    assert program.patterns
    assert_as_under_jax_jit(program(), function, *arguments)


def test_an_empty_mask_divided_by_its_count():
    def function(x, mask):
        return jax.nn.softmax(x + mask / mask.sum(dtype=x.dtype))

    arguments = normal((3, 8))[0], np.zeros((3, 8), bool)
    assert_as_under_jax_jit(Interpreted(function, *arguments)(), function, *arguments)


def test_a_mask_that_is_also_stored():
    """Its convert runs outside the kernel in the first program, and follows a kernel in the second."""

    def before(x, mask):
        weights = mask.astype(x.dtype)
        return jax.nn.standardize(weights * x), weights

    def after(x, mask):
        clean = jnp.nan_to_num(x, nan=-9)
        weights = (jax.nn.softmax(clean) > 0.01).astype(x.dtype)
        return weights, weights * jnp.sort(x + 0 * weights @ jnp.eye(8), 0)

    (x,) = normal((1, 8))
    arguments = np.where(x > 0, x, np.nan).repeat(3, 0), (x > 0).repeat(3, 0)
    for function in (before, after):
        program = Interpreted(function, *arguments)
        assert program.patterns
        assert_as_under_jax_jit(program(), function, *arguments)


def test_a_broadcast_mask_keeps_a_nan_as_under_jax_jit():
    def function(x, mask):
        return jax.nn.softmax(x) * mask[:, None]

    arguments = np.float32([[1, np.nan], [1, 2]]), np.array([False, False])
    np.testing.assert_array_equal(Interpreted(function, *arguments)(), [[np.nan, np.nan], [0, 0]])
    np.testing.assert_array_equal(jax.jit(function)(*arguments), [[np.nan, np.nan], [0, 0]])


def test_a_dot_with_a_one_hot_mask():
    def loss(logits, labels):
        padded = jnp.where(jnp.arange(45) < 40, logits, -INF)
        return jnp.einsum("ij,ij->i", jax.nn.one_hot(labels, 45), jax.nn.log_softmax(padded)).sum()

    arguments = normal((4, 45))[0], np.int32([0, 39, 20, 3])
    program = Interpreted(jax.value_and_grad(loss), *arguments)
    assert program.patterns
    assert_as_under_jax_jit(program(), jax.value_and_grad(loss), *arguments)


def test_a_kernel_that_does_not_compile(monkeypatch):
    """XLA then runs the region's own instructions."""
    monkeypatch.setattr("fusion.jax_api.kernel_call.kernel_of", None)
    arguments = normal((4, 45))[0], np.int32([0, 39, 20, 3])
    with pytest.warns(fusion.FusionWarning):
        got = fusion.jit(padded_loss, interpret=True)(*arguments)
    assert_as_under_jax_jit(got, padded_loss, *arguments)


def test_verify_holds_a_kernel_to_the_select():
    def function(x, mask):
        return jax.nn.standardize(mask * x)

    plan = plan_module(module_of(function, (*normal((6, 40)), np.ones((6, 40), bool))), fusion.get_device())
    ((fused, verdict),) = verify_plan(plan, interpret)
    assert "select" in {instruction.opcode for instruction in fused.match.region.body.instructions}
    assert not verdict.mismatch


def test_rewritten_hlo_selects():
    arguments = normal((4, 45))[0], np.int32([0, 39, 20, 3])
    rewritten = fusion.rewrite(fusion.parse(jax.jit(padded_loss).lower(*arguments).as_text("hlo")))
    assert "kCustom" in str(rewritten)
    assert_as_under_jax_jit(compile_reference(rewritten)(arguments), padded_loss, *arguments)


@pytest.mark.parametrize("front_end", ["jax", "hlo"])
def test_a_loop_over_chunks_that_is_given_its_mask(front_end):
    """The mask of the rows is converted before the loop."""

    def function(w, x, mask):
        logits = x @ w
        return jnp.nan_to_num(logits) @ w.T, (jnp.nan_to_num(logits) * (logits.max(-1) * mask)[:, None]).sum(-1)

    w, x = normal((4, 64), (32, 4))
    mask = np.arange(32) % 3 > 0
    arguments = w, np.where(mask[:, None], x, np.nan), mask
    if front_end == "jax":
        chunked = fusion.jit(function, max_intermediate_bytes=2048, strict=True)
        assert chunked.explain(*arguments).chunked
        got = chunked(*arguments)
    else:
        rewritten, got = run_rewritten(module_of(function, arguments), 2048, arguments)
        assert "while(" in str(rewritten)
    assert_as_under_jax_jit(got, function, *arguments, tolerance=1e-3)


REGROUPED = {
    "a / b / c": lambda a, b, c: a / b / c,
    "a / (b / c)": lambda a, b, c: a / (b / c),
    "log(a ** b)": lambda a, b, c: jnp.log(a**b),
    "rsqrt(1 / a)": lambda a, b, c: jax.lax.rsqrt(1 / abs(a)),
    "two factors": lambda a, b, c: a * 1e20 * 1e-21,
    "a factor and a divisor": lambda a, b, c: a * 48 / 100,
    "a common factor": lambda a, b, c: a * 4 + b * 4,
    "two terms": lambda a, b, c: (a + 3e38) - 3e38,
    "log(exp(a))": lambda a, b, c: jnp.log(jnp.exp(a)),
    "exp(a) * exp(b)": lambda a, b, c: jnp.exp(a) * jnp.exp(b),
    "exp(a) / exp(b)": lambda a, b, c: jnp.exp(a) / jnp.exp(b),
    "exp(a) ** b": lambda a, b, c: jnp.exp(a) ** b,
    "sqrt(a * a)": lambda a, b, c: jnp.sqrt(a * a),
}
EXTREMES = np.float32([0, 1, -2, 0.5, 100, -100, 1e-30, 1e30, 7e37, -7e37, 2e38, -2e38, INF, np.nan])


@pytest.mark.parametrize("name", REGROUPED)
def test_a_regrouping_gains_finite_results_and_loses_none(name):
    def function(a, b, c, x):
        return REGROUPED[name](a, b, c) + (x - x.max(-1, keepdims=True))

    grid = np.float32(list(itertools.product(EXTREMES, repeat=3))).T.reshape(3, 14, -1)
    arguments = *grid, np.zeros_like(grid[0])
    program = Interpreted(function, *arguments)
    assert program.patterns
    ours = program()
    with jax.disable_jit():
        eager = np.asarray(function(*map(jnp.asarray, arguments)))
    jitted = np.asarray(jax.jit(function)(*arguments))
    wanted = np.where(np.isfinite(eager), eager, jitted)
    np.testing.assert_allclose(ours[np.isfinite(wanted)], wanted[np.isfinite(wanted)], rtol=1e-4, atol=1e-30)
