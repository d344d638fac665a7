"""A gate on attention's weights may be zero or tiny. A constant cotangent would hide what that does to gradients."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

from tests.jax_api.support import interpreted
from tests.products.attentions import Program, bf16, f32, heads
from tests.products.checks import module_of, shares_of
from tests.products.gradients import inputs, trained

SHAPES = heads(24, 40, count=1)


def scores_of(q, k):
    return jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=f32) / 4


def gated(q, k, v, gate):
    return (nn.softmax(scores_of(q, k)) * gate).astype(v.dtype) @ v


def with_sink(q, k, v, sink):
    """The first queries are padding, and see no key."""
    is_visible = (jnp.arange(24)[:, None] >= 5) & (jnp.arange(40) >= 5)
    scores = jnp.where(is_visible, scores_of(q, k), -1e9)
    gate = nn.sigmoid(nn.logsumexp(scores, -1, keepdims=True) - sink.astype(f32))
    return (nn.softmax(scores) * gate).astype(v.dtype) @ v


def check(step, arguments, gradients):
    fused = interpreted(step)
    assert "attention-backward" in [entry.pattern for entry in fused.explain(*arguments).fusions]
    results = fused(*arguments)
    assert all(np.isfinite(gradient.astype(f32)).all() for gradient in results[1])
    shares = shares_of(module_of(step, *arguments), gradients=gradients)(results, arguments)
    assert max(shares) <= 1, shares


@pytest.mark.parametrize(("dtype", "small"), [(bf16, 0.0), (np.float16, 1e-7)])
def test_the_gradient_of_a_gate(dtype, small):
    program = Program(gated, (*SHAPES, (24, 1)))
    arguments = inputs(program, dtype)["gaussian"]
    arguments[3] = arguments[3].astype(f32)
    arguments[3][::3] = small
    check(trained(program), arguments, gradients=4)


def test_a_tiny_gate_in_f16_under_a_scaled_loss():
    program = Program(gated, (*SHAPES, (24, 1)))
    arguments = inputs(program, np.float16)["gaussian"]
    arguments[3] = np.full((24, 1), 1e-7, f32)
    arguments[4] *= 1000
    check(trained(program, wanted=(0, 1)), arguments, gradients=2)


def test_a_sink_as_a_gate_with_left_padding():
    program = Program(with_sink, (*SHAPES, (1,)))
    check(trained(program), inputs(program, bf16)["gaussian"], gradients=4)
