"""`fusion.jit` offers what `jax.jit` does."""

import inspect
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import get_opaque_trace_state

import fusion
from tests.jax_api.support import assert_same, interpreted, normal, operations, rms_norm

X, SCALE = normal(4, 16), normal(16, seed=1)


def test_decorates_with_and_without_options(launches):
    @fusion.jit
    def bare(x):
        """Its own words."""
        return jax.nn.softmax(x)

    @fusion.jit(interpret=True, static_argnames="axis")
    def with_options(x, axis):
        return jax.nn.softmax(x, axis)

    assert (bare.__name__, bare.__doc__) == ("bare", "Its own words.")
    assert list(inspect.signature(with_options).parameters) == ["x", "axis"]
    assert_same(bare(X), jax.jit(jax.nn.softmax)(X))
    assert not launches
    assert_same(with_options(X, 0), jax.jit(partial(jax.nn.softmax, axis=0))(X))
    assert len(launches) == 1


def test_decorates_a_method(launches):
    class Norm:
        @fusion.jit(interpret=True, static_argnums=0)
        def apply(self, x):
            return rms_norm(x, SCALE)

    assert_same(Norm().apply(X), jax.jit(rms_norm)(X, SCALE))
    assert launches


def test_pytrees_keywords_and_static_arguments(launches):
    def function(tree, kind, *, scale, unused=None):
        y = rms_norm(tree["x"][0], scale) if kind == "norm" else jax.nn.softmax(tree["x"][0])
        return {"y": y, "nothing": None, "same": (tree["x"][0], y), "constant": 3}

    for kind in ("norm", "softmax"):
        got = interpreted(function, static_argnums=1)({"x": [X]}, kind, scale=SCALE, unused=X)
        assert_same(got, jax.jit(function, static_argnums=1)({"x": [X]}, kind, scale=SCALE, unused=X))
    assert len(launches) == 2


@pytest.mark.parametrize("option", [{"donate_argnums": 0}, {"donate_argnames": "x"}])
def test_donation(option, launches):
    x = jnp.array(X)
    assert_same(interpreted(rms_norm, **option)(x, SCALE), jax.jit(rms_norm)(X, SCALE))
    assert x.is_deleted() and launches


def test_stages(launches):
    ours, theirs = interpreted(rms_norm), jax.jit(rms_norm)
    assert ours.eval_shape(X, SCALE) == jax.eval_shape(ours, X, SCALE) == theirs.eval_shape(X, SCALE)
    assert ours.trace(X, SCALE).out_info == theirs.trace(X, SCALE).out_info
    assert not launches
    assert_same(ours.lower(X, SCALE).compile()(X, SCALE), theirs(X, SCALE))
    assert_same(ours.trace(X, SCALE).lower().compile()(X, SCALE), theirs(X, SCALE))
    assert len(launches) == 2


def test_weak_types(launches):
    def function(x, temperature):
        return jax.nn.softmax(x * temperature), temperature * 2, jax.nn.softmax(jnp.full((4, 16), temperature))

    x = X.astype(np.float16)
    assert_same(interpreted(function)(x, 0.5), jax.jit(function)(x, 0.5), tolerance=4e-3)  # 4 ulps of f16
    assert launches


def test_x64(launches):
    def function(x, labels):
        return jax.nn.softmax(jnp.where(labels[:, None] > 2**40, x, -x))

    with jax.enable_x64(True):
        arguments = normal(4, 16, dtype=np.float64), np.array([0, 2**41, 2**41, 1])
        got = interpreted(function)(*arguments)
        assert got.dtype == np.float64
        assert_same(got, jax.jit(function)(*arguments), tolerance=1e-14)
    assert launches


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_random_keys(make_key, launches):
    def dropout(key, x):
        key, used = jax.random.split(key)
        return key, jax.nn.softmax(x) * jax.random.bernoulli(used, 0.5, x.shape)

    (our_key, ours), (their_key, theirs) = (jit(dropout)(make_key(7), X) for jit in (interpreted, jax.jit))
    assert_same(ours, theirs)
    assert (our_key == their_key).all() and launches


def test_closed_over_constants(launches):
    on_device, nested = jnp.asarray(SCALE), jax.jit(lambda x: x + X)

    def function(x):
        return rms_norm(nested(x), on_device) + SCALE

    assert_same(interpreted(function)(X), jax.jit(function)(X))
    assert launches


def test_references(launches):
    def accumulate(total, x):
        total[...] += jax.nn.softmax(x)
        total[...] = jax.nn.softmax(total[...])

    ours, theirs = jax.new_ref(jnp.ones_like(X)), jax.new_ref(jnp.ones_like(X))
    interpreted(accumulate)(ours, X)
    jax.jit(accumulate)(theirs, X)
    assert_same(ours[...], theirs[...])
    assert launches


@jax.tree_util.register_pytree_node_class
class Variable:
    """Like Flax's, it knows which trace built it; and it refuses leaves that are not arrays."""

    def __init__(self, value):
        self.value, self.trace = value, get_opaque_trace_state()
        assert not isinstance(value, jax.ShapeDtypeStruct)

    def tree_flatten(self):
        return [self.value], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def test_pytrees_are_built_under_the_trace_that_uses_them(launches):
    def update(variable):
        assert variable.trace == get_opaque_trace_state()
        variable.value = jax.nn.softmax(variable.value)
        return variable

    assert_same(interpreted(update)(Variable(X)).value, jax.jit(update)(Variable(X)).value)
    assert launches


def test_a_second_call_traces_nothing(launches):
    traced = []

    @interpreted
    def function(x):
        traced.append(x.shape)
        return jax.nn.softmax(x)

    jax.block_until_ready([function(X), function(X + 1), function(X[:2])])
    assert traced == [(4, 16), (2, 16)]
    assert len(launches) == 3


def test_runs_eagerly_when_jit_is_disabled():
    with jax.disable_jit():
        assert_same(interpreted(lambda x: jax.nn.softmax(x) if x[0, 0] > 0 else x)(jnp.array(X)), jax.nn.softmax(X))


def test_errors_are_those_of_jax():
    with pytest.raises(jax.errors.TracerBoolConversionError):
        fusion.jit(lambda x: x if x else -x)(1.0)
    with pytest.raises(TypeError, match="callable"):
        fusion.jit(3)
    with pytest.raises(TypeError, match="static_argnum"):
        fusion.jit(rms_norm, static_argnum=0)
    with pytest.raises(fusion.FusionError, match="unknown device"):
        fusion.jit(rms_norm, device="h1000")


def test_the_cpu_gets_the_function_as_written_and_one_log_line(caplog):
    with caplog.at_level(logging.INFO, logger="absl"):
        lowered = fusion.jit(rms_norm).lower(X, SCALE)
    assert operations(lowered) == operations(jax.jit(rms_norm).lower(X, SCALE))
    assert [record.getMessage() for record in caplog.records if record.name == "absl"] == [
        "fusion.jit: lowering for cpu, so XLA runs the function as written"
    ]


def test_nothing_to_fuse_lowers_to_the_same_operations():
    def function(x, scale):
        _, rows = jax.lax.scan(lambda total, row: (total + row, jax.nn.relu(row)), scale, jnp.tanh(x))
        return jax.checkpoint(jnp.sin)(rows @ x.T).sum()

    for program in (function, jax.grad(function)):
        assert operations(interpreted(program).lower(X, SCALE)) == operations(jax.jit(program).lower(X, SCALE))


def test_calls_from_several_threads(launches):
    shared = interpreted(rms_norm)

    def call(number):
        x = normal(3 + number % 2, 16, seed=number)
        return x, jax.block_until_ready((shared if number < 4 else interpreted(rms_norm))(x, SCALE))

    with ThreadPoolExecutor(6) as pool:
        for x, got in list(pool.map(call, range(6))):
            assert_same(got, jax.jit(rms_norm)(x, SCALE))
    assert len(launches) == 6
