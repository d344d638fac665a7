"""JAX's transformations, applied from outside."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import checkify

from tests.jax_api.support import assert_same, interpreted, normal, rms_norm

X, TANGENT, SCALE = normal(4, 16), normal(4, 16, seed=1), normal(16, seed=2)


def loss(x, scale):
    return (jnp.tanh(rms_norm(x, scale)) * TANGENT).sum()


TRANSFORMED = {
    "grad": lambda f: jax.grad(f, (0, 1))(X, SCALE),
    "jvp": lambda f: jax.jvp(f, (X, SCALE), (TANGENT, SCALE)),
    "linearize": lambda f: jax.linearize(f, X, SCALE)[1](TANGENT, SCALE),
    "vmap": lambda f: jax.vmap(f, (None, 0))(X, TANGENT),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f), (2, None))(normal(4, 16, 3), SCALE),
    "grad of vmap": lambda f: jax.grad(lambda s: jax.vmap(f, (None, 0))(X, s).sum())(TANGENT),
    "forward over reverse": lambda f: jax.jvp(lambda x: jax.grad(f)(x, SCALE), (X,), (TANGENT,)),
    "reverse over reverse": lambda f: jax.grad(lambda x: (jax.grad(f)(x, SCALE) * TANGENT).sum())(X),
    "outer jit": lambda f: jax.jit(lambda x: f(x, SCALE) + f(2 * x + 1, SCALE))(X),
    "outer jit of grad": lambda f: jax.jit(jax.value_and_grad(f))(X, SCALE),
    "outer checkpoint": lambda f: jax.jit(jax.grad(jax.checkpoint(f)))(X, SCALE),
    "outer scan": lambda f: jax.jit(jax.grad(lambda s: jax.lax.map(lambda row: f(X, row), s).sum()))(TANGENT),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_gives_the_values_of_jax_jit(name, launches):
    assert_same(TRANSFORMED[name](interpreted(loss)), TRANSFORMED[name](jax.jit(loss)), tolerance=2e-5)
    assert launches


def test_the_backward_pass_is_fused_too(launches):
    _, backward = jax.block_until_ready(jax.vjp(interpreted(rms_norm), X, SCALE))
    launches.clear()
    assert_same(backward(TANGENT), jax.vjp(jax.jit(rms_norm), X, SCALE)[1](TANGENT))
    assert len(launches) == 1


def test_one_fused_function_inside_another(launches):
    inner = interpreted(lambda x: x.max(-1, keepdims=True))
    assert_same(interpreted(lambda x: x - inner(x))(X), jax.jit(lambda x: x - x.max(-1, keepdims=True))(X))
    assert len(launches) == 1


def test_checkify(launches):
    def function(x):
        checkify.check(x[0, 0] > 100, "too small")
        return jax.nn.softmax(x)

    (error, got), (expected, want) = (checkify.checkify(jit(function))(X) for jit in (interpreted, jax.jit))
    assert_same(got, want)
    assert error.get() == expected.get() and "too small" in error.get() and launches
