"""Under `jax_debug_nans` and `jax_debug_infs`, the error is that of `jax.jit`."""

import jax
import jax.numpy as jnp
import pytest

from tests.jax_api.support import interpreted

X = -jnp.ones((2, 8))


def takes_a_log(x):
    return jax.nn.softmax(jnp.log(x))


def divides_by_zero(x):
    return jax.lax.div(1.0, jax.nn.softmax(x) * 0)


def has_no_gradient(x):
    return jnp.sqrt(jax.nn.softmax(x) * 0).sum()


@pytest.mark.parametrize(
    ("debug", "transformed", "function", "operation"),
    [
        (jax.debug_nans, lambda f: f, takes_a_log, "log"),
        (jax.debug_infs, lambda f: f, divides_by_zero, "div"),
        (jax.debug_nans, jax.vmap, takes_a_log, "log"),
        (jax.debug_nans, jax.grad, has_no_gradient, "mul"),
    ],
    ids=["nan", "inf", "vmap", "grad"],
)
def test_the_operation_is_named(debug, transformed, function, operation):
    frames = []  # whether the traceback leads into the function
    for jit in (jax.jit, interpreted):
        with debug(True), pytest.raises(FloatingPointError, match=f"encountered in {operation}") as caught:
            transformed(jit(function))(X)
        frames.append(function.__name__ in [entry.name for entry in caught.traceback])
    assert frames[0] == frames[1]


def test_a_finite_function_still_fuses(launches):
    with jax.debug_nans(True):
        interpreted(takes_a_log)(-X)
    assert launches
