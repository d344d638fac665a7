"""Diamonds are found inside JAX's higher-order primitives, which keep their meaning."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import io_callback

from tests.jax_api.support import assert_same, interpreted, normal, operations

X, W = normal(4, 16), normal(16, 16, seed=1) / 4


@jax.custom_jvp
def doubled_tangent(x):
    return jax.nn.softmax(x)


doubled_tangent.defjvp(lambda primals, tangents: (jax.nn.softmax(*primals), 2 * tangents[0]))


@jax.custom_vjp
def centred_cotangent(x):
    return jax.nn.softmax(x)


centred_cotangent.defvjp(lambda x: (jax.nn.softmax(x), None), lambda _, g: (g - g.mean(-1, keepdims=True),))

NESTED = {
    "across two jits": (lambda x: jax.jit(jnp.subtract)(x, jax.jit(lambda y: y.max(-1, keepdims=True))(x)), 1),
    "custom_jvp": (doubled_tangent, 1),
    "custom_vjp": (centred_cotangent, 1),
    "checkpoint": (jax.checkpoint(jax.nn.softmax), 1),
    "scan": (lambda x: lax.scan(lambda y, _: (jax.nn.softmax(y @ W), y), x, length=3), 3),
    "while_loop": (lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, jax.nn.softmax(s[1])), (0, x)), 2),
    "cond": (lambda x: lax.cond(x[0, 0] > 0, jax.nn.softmax, jax.nn.log_softmax, x), 1),
    "cond in scan": (lambda x: lax.map(lambda row: lax.cond(row[0] > -9, jax.nn.softmax, jnp.sin, row), x), 4),
}


@pytest.mark.parametrize("name", NESTED)
def test_fuses_inside(name, launches):
    function, count = NESTED[name]
    assert_same(interpreted(function)(X), jax.jit(function)(X))
    assert len(launches) == count


@pytest.mark.parametrize("function", [doubled_tangent, centred_cotangent])
def test_custom_derivative_rules_are_kept(function, launches):
    def loss(x):
        return (function(x) * X).sum()

    want = jax.jit(jax.value_and_grad(loss))(X)
    assert_same(jax.value_and_grad(interpreted(loss))(X), want)
    assert_same(interpreted(jax.value_and_grad(loss))(X), want)
    assert launches


def capped_loss(logits, labels):
    capped = jnp.array(30 * jnp.tanh(logits / 30), copy=True)
    return (jax.nn.logsumexp(capped, -1) - jax.vmap(lambda row, label: row[label])(capped, labels)).sum()


def test_a_gradient_through_tanh_a_copy_and_indexed_labels_is_one_kernel():
    step, labels = jax.value_and_grad(capped_loss), jnp.array([0, 15, -1, 99])
    assert_same(interpreted(step)(X, labels), jax.jit(step)(X, labels))
    left = operations(interpreted(step).lower(X, labels))
    assert left["stablehlo.custom_call"] == 1
    assert not any(left[f"stablehlo.{name}"] for name in ("tanh", "multiply", "scatter", "gather"))


@pytest.mark.skipif(not hasattr(lax, "polynomial"), reason="this JAX has no lax.polynomial")
def test_a_polynomial_inside_a_diamond(launches):
    def function(x):
        return x / lax.polynomial(x, [2.0, 0.5, 1.0]).sum(-1, keepdims=True)

    assert_same(interpreted(function)(X), jax.jit(function)(X))
    assert not operations(interpreted(function).lower(X))["stablehlo.multiply"] and launches


def test_rematerialisation_is_kept(launches):
    step = jax.value_and_grad(lambda x: jnp.sin(jax.checkpoint(lambda y: jax.nn.softmax(y @ W) @ W)(x)).sum())
    fused = interpreted(step, attention=False)  # so that the dots can be counted
    ours, theirs = operations(fused.lower(X)), operations(jax.jit(step).lower(X))
    for name in ("stablehlo.optimization_barrier", "stablehlo.dot_general"):
        assert ours[name] == theirs[name] > 0
    assert_same(fused(X), jax.jit(step)(X))
    assert len(launches) >= 2


def test_effects_keep_their_order(launches):
    def events(jit):
        seen = []

        def note(label, value):
            io_callback(lambda v: seen.append((label, round(float(v), 4))), None, value, ordered=True)

        def function(x):
            largest = x.max(-1, keepdims=True)
            note("max", largest[0, 0])
            note("input", x[0, 0])
            y = jnp.exp(x - largest)
            lax.map(lambda row: note("row", jax.nn.softmax(row)[0]), x[:2])
            note("last", y[1, 1])
            return y

        jit(function)(X)
        jax.effects_barrier()
        return seen

    assert events(interpreted) == events(jax.jit)
    assert len(launches) == 3


def test_a_kernel_never_waits_for_an_effect_that_waits_for_it():
    def run(jit):
        seen = []

        def function(x):
            total = x.sum(-1, keepdims=True)
            io_callback(lambda _: seen.append("first"), None, total, ordered=True)
            late = io_callback(lambda: seen.append("second") or X, jax.ShapeDtypeStruct(X.shape, X.dtype), ordered=True)
            return x * total + late

        return jax.block_until_ready(jit(function)(X)), seen

    (ours, order), (theirs, _) = run(interpreted), run(jax.jit)
    assert_same(ours, theirs)
    assert order == ["first", "second"]
