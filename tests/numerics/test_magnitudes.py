"""Wherever the written program is right, from 1e-35 to 1e35, so is each kernel.

`--exhaustive` runs every program under every schedule, and `--random-cases 200` is the long run.
"""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from tests.products.attentions import causal, normalised_last, positions
from tests.simulated.harness import PRODUCT_SCHEDULES, SCHEDULES
from tests.tables import sampled

# Of the first argument. Squares leave f32's range near ±19, and exponentials near 2.
EXPONENTS = (-35, -30, -25, -20, -15, -8, 0, 1.5, 8, 15, 20, 25, 30, 35)
ROWS, HEADS = (16, 45), ((1, 1, 16, 16), (1, 1, 150, 16), (1, 1, 150, 16))
total, mean, largest = (partial(each, axis=-1, keepdims=True) for each in (jnp.sum, jnp.mean, jnp.max))


def scaled(x):
    return x / largest(abs(x))


def centred(x):
    return x - mean(x)


def shifted(x):
    return x - largest(x)


def attention(q, k, v, scores=lambda s: s):
    return nn.softmax(scores(q @ k.mT)) @ v


ROW_PROGRAMS = {
    "layer norm": lambda x, w: centred(x) * lax.rsqrt(mean(centred(x) ** 2)) * w,
    "rms norm": lambda x, w: x * lax.rsqrt(mean(x * x) + 1e-30) * w,
    "scaled norm": lambda x, w: jnp.sqrt(total(scaled(x) ** 2)) * largest(abs(x)),
    "scaled norm by a reciprocal": lambda x, w: w / jnp.sqrt(total((x * (1 / largest(abs(x)))) ** 2)),
    "scaled inner product": lambda x, w: total(scaled(x) * scaled(w)),
    "weighted scaled squares": lambda x, w: total(scaled(x) ** 2 * abs(w)),
    "variance": lambda x, w: x.var(-1),
    "scaled variance": lambda x, w: mean((centred(x) / largest(abs(x))) ** 2),
    "weighted mean": lambda x, w: total(abs(w) / total(abs(w)) * x),
    "softmax": lambda x, w: nn.softmax(x),
    "logsumexp": lambda x, w: nn.logsumexp(x, -1),
    "weighted exponentials": lambda x, w: total(abs(w) * jnp.exp(shifted(x))),
    "expectation": lambda x, w: total(nn.softmax(x) * w),
    "cross-entropy": lambda x, w: total(nn.log_softmax(x) * abs(w)),
}
ATTENTIONS = {
    "attention": attention,
    "causal attention": partial(attention, scores=lambda s: jnp.where(causal(*positions(s)), s, -jnp.inf)),
    "attention, normalised last": normalised_last,
}
SAMPLE = [
    ("scaled norm", "values", "streamed"),
    ("scaled inner product", "values", "split"),
    ("scaled norm by a reciprocal", "gradients", "split"),
    ("variance", "values", "streamed"),
    ("expectation", "values", "split"),
    ("cross-entropy", "gradients", "streamed"),
    ("causal attention", "values", "streamed"),
    ("attention, normalised last", "gradients", "streamed"),
]


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        is_rows = "dtype" not in metafunc.fixturenames
        names, schedules = (ROW_PROGRAMS, SCHEDULES) if is_rows else (ATTENTIONS, PRODUCT_SCHEDULES)
        cases = list(itertools.product(names, ("values", "gradients"), schedules))
        metafunc.parametrize(("name", "what", "schedule"), sampled(cases, (case for case in SAMPLE if case in cases)))


@pytest.fixture
def check(request, fused):
    def check_program(function, shapes, dtype, what, ulps):
        if what == "gradients":
            result = jax.eval_shape(function, *(np.zeros(shape, dtype) for shape in shapes))
            function, shapes = partial(gradients, function), (*shapes, result.shape)
        samples = list(at_many_magnitudes(shapes, dtype, request.config.getoption("--random-cases") or len(EXPONENTS)))
        program, epsilon, compared = fused(function, *samples[0][1]), float(jnp.finfo(dtype).eps), 0
        for exponents, arguments in samples:
            with jax.enable_x64(True):
                exact = jax.tree.map(np.asarray, function(*(jnp.asarray(x, np.float64) for x in arguments)))
            sides = program(*arguments), function(*map(jnp.asarray, arguments)), exact
            for ours, written, right in zip(*map(jax.tree.leaves, sides), strict=True):
                if (written_error := error(written, right)) < epsilon**0.5 / 4:
                    compared += 1
                    assert error(ours, right) <= 2 * written_error + ulps * epsilon, f"exponents {exponents}"
        assert compared >= len(samples) / 4
        return program

    return check_program


def gradients(function, *arguments):
    """The last argument is the cotangent."""
    return jax.vjp(function, *arguments[:-1])[1](arguments[-1])


def at_many_magnitudes(shapes, dtype, count):
    """The later arguments are ordinary, as large as the first, as large as its reciprocal, or of any size."""
    random = np.random.default_rng(0)
    for first in itertools.islice(itertools.cycle(EXPONENTS), count):
        exponents = [first, *(float(random.choice([0, first, -first, random.integers(-35, 36)])) for _ in shapes[1:])]
        yield (
            exponents,
            [(random.normal(size=s) * 10.0**e).astype(dtype) for s, e in zip(shapes, exponents, strict=True)],
        )


def error(got, right):
    """As a share of the largest right value. NaN if either side is not finite, or if all is zero."""
    with np.errstate(all="ignore"):
        return abs(np.asarray(got, np.float64) - right).max() / abs(right).max()


@pytest.mark.slow
def test_rows(check, name, what):
    check(ROW_PROGRAMS[name], (ROWS, ROWS), np.float32, what, ulps=8)


@pytest.mark.parametrize(("dtype", "ulps"), [(np.float32, 20), (jnp.bfloat16, 2)])
def test_attention(check, name, what, dtype, ulps):
    with jax.default_matmul_precision("highest"):
        program = check(ATTENTIONS[name], HEADS, dtype, what, ulps)
    assert program.patterns == ["attention"] or what == "gradients"


@pytest.mark.parametrize("schedule", PRODUCT_SCHEDULES)
def test_the_scaled_norm_of_a_long_row_of_tiny_values(fused):
    x = np.full(70001, 1e-25, np.float32)
    np.testing.assert_allclose(fused(ROW_PROGRAMS["scaled norm"], x, x)(), 70001**0.5 * 1e-25, rtol=1e-6)
