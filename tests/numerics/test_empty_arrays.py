"""An array with no elements is never loaded. The interpreter and the simulator both refuse such a load."""

import jax
import numpy as np
import pytest

from tests.simulated.harness import normal

# What follows a softmax of (3, 10), and the shape of its empty operand.
USES = {
    "a factor on a new last axis": (lambda p, z: p[..., None] * z, (0,)),
    "a term on a new first axis": (lambda p, z: z + p, (0, 3, 10)),
    "a factor of a row statistic": (lambda p, z: p.max(-1, keepdims=True) * z, (3, 0)),
    "a factor that is summed away": (lambda p, z: p + (p[..., None] * z).sum(-1), (0,)),
}


@pytest.mark.parametrize("use", USES)
def test_an_empty_operand(fused, use):
    after, shape = USES[use]

    def function(x, z):
        probabilities = jax.nn.softmax(x)
        return probabilities, after(probabilities, z)

    arguments = normal((3, 10), shape)
    for got, want in zip(fused(function, *arguments)(), function(*arguments), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)
