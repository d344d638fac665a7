"""Whatever is restated as a sum, or as another sum, keeps the sign of a zero. A reciprocal shows it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.simulated.harness import PRODUCT_SCHEDULES, normal

INF = np.inf
PICKS = (
    lambda z, labels: jnp.take_along_axis(z, labels[:, None], -1)[:, 0],
    lambda z, labels: jnp.take_along_axis(z, labels[:, None], -1, mode="clip")[:, 0],
    lambda z, labels: z[jnp.arange(len(z)), labels],
    lambda z, labels: jax.vmap(lambda row, label: row[label])(z, labels),
)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_gathered_zero(fused, dtype):
    """The row's length leaves padding in a tile, and the labels fall in different parts of a split."""

    def function(x, signs, labels):
        zero_at_the_max = signs * (x - x.max(-1, keepdims=True))
        return [1 / pick(zero_at_the_max, labels) for pick in PICKS]

    (x,), labels = normal((4, 45), dtype=dtype), np.int32([0, 44, 20, 3])
    x[np.arange(4), labels] = 9
    got = fused(function, x, np.array([[-1], [-1], [-1], [1]], dtype), labels)()
    np.testing.assert_array_equal(np.float32(got), [[-INF, -INF, -INF, INF]] * len(PICKS))


SUMS = {
    "scaled by a statistic": lambda x, w: (w * x.max(-1, keepdims=True)).sum(-1, keepdims=True),
    "divided by a statistic": lambda x, w: (w / x.max(-1, keepdims=True)).sum(-1, keepdims=True),
    "of exponentials": lambda x, w: (jax.nn.softmax(x) * w * x.max(-1, keepdims=True)).sum(-1, keepdims=True),
    "of differences from the max": lambda x, w: (jax.nn.log_softmax(x) * w).sum(-1, keepdims=True),
}


@pytest.mark.parametrize("schedule", PRODUCT_SCHEDULES)  # a resident row is summed as written
@pytest.mark.parametrize("terms", SUMS)
def test_a_sum_of_zeros_is_positive(fused, terms):
    """It starts at +0. A negative statistic that is taken out of it would make it -0."""

    def function(x, w):
        return x + 1 / SUMS[terms](x, w)

    x = -1 - abs(normal((2, 45))[0])
    np.testing.assert_array_equal(fused(function, x, np.float32([[0.0] * 45, [-0.0] * 45]))(), INF)
