"""Gradients through `fusion.jit` on rows that do not fit in registers."""

import jax

from tests.jax_api.support import assert_same, interpreted, normal


def test_a_total_that_joins_a_later_sweep_than_its_max(launches):
    step = jax.value_and_grad(lambda x, b: (jax.nn.softmax(x) * b).sum())
    arguments = normal(3, 40001), normal(3, 40001, seed=1)
    assert_same(interpreted(step)(*arguments), jax.jit(step)(*arguments), tolerance=1e-4)
    assert launches
