"""A rounding to bf16 or f16 is kept on the way to every step that is not continuous."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.products.attentions import attend
from tests.simulated.harness import PRODUCT_SCHEDULES, normal

OFFSETS = {jnp.bfloat16: 1000, jnp.float16: 8000}  # numbers of this size are 4 apart


def rounded(x):
    """A multiple of 4 as written, but `x` itself in f32."""
    return x + OFFSETS[x.dtype.type] - OFFSETS[x.dtype.type]


def sees(positions):
    shifted = positions + OFFSETS[positions.dtype.type]
    return shifted[:, None] >= shifted


STEPS = (
    lambda x: jnp.where(x >= 7, 1, 0),
    lambda x: jnp.where(x == x.max(-1, keepdims=True), 1, 0),
    lambda x: jnp.floor(x / 2),
    lambda x: jnp.ceil(x / 2),
    lambda x: jnp.round(x / 2),
    lambda x: jax.lax.round(x / 2),
    lambda x: jnp.sign(x - 5),
    lambda x: jax.lax.rem(x, x.dtype.type(3)),
    lambda x: x.astype(np.int32),
    lambda x: jax.lax.bitcast_convert_type(x, np.int16),
)


@pytest.fixture(params=OFFSETS)
def positions(request):
    return np.arange(16).astype(request.param)


def test_the_mask_of_a_softmax(fused, positions):
    def function(x, positions):
        return jax.nn.softmax(jnp.where(sees(positions), x, -jnp.inf))

    visible = fused(function, np.zeros((16, 16), np.float32), positions)() > 0
    np.testing.assert_array_equal(visible, sees(jnp.asarray(positions)))
    assert visible[0, 1]


@pytest.mark.parametrize("schedule", PRODUCT_SCHEDULES)
def test_the_mask_of_attention(fused, positions):
    """With the identity for values, the result is the probabilities."""

    def function(q, v):
        mask = sees(jax.lax.iota(positions.dtype, 16))
        return attend(q, q, v, scores=lambda scores: jnp.where(mask, scores, -jnp.inf))

    program = fused(function, *normal((1, 1, 16, 16)), np.eye(16, dtype=np.float32)[None, None])
    assert program.patterns == ["attention"]
    np.testing.assert_array_equal(program()[0, 0] > 0, sees(jnp.asarray(positions)))


def test_every_step_that_is_not_continuous(fused, positions):
    """Each step has an operand of its own, since a rounding that stays for one reader stays for all."""

    def function(x, *operands):
        centred = x - x.max(-1, keepdims=True)
        return [centred + step(rounded(operand)) for step, operand in zip(STEPS, operands, strict=True)]

    arguments = np.zeros((1, 16), np.float32), *[positions[None]] * len(STEPS)
    np.testing.assert_array_equal(fused(function, *arguments)(), function(*map(jnp.asarray, arguments)))


def test_an_overflow_of_f16(fused):
    def function(x):
        return jnp.where(jnp.isfinite(x * x / 4), x - x.max(), 1)

    np.testing.assert_array_equal(fused(function, np.float16([100, 200, 300, 400]))(), [-300, -200, 1, 1])
