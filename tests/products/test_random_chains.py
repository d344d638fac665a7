"""Random graphs of dots, reductions, views and elementwise code, with every legal kernel forced."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

from tests.jax_api.support import interpreted
from tests.tables import sampled

SIZES = {"b": 2, "g": 3, "i": 19, "j": 40, "k": 19, "d": 8, "e": 24}
UNARY = [
    jnp.tanh,
    nn.sigmoid,
    jnp.sin,
    lambda x: x * 0.5,
    lambda x: nn.softmax(x, -1),
    lambda x: nn.softmax(x, 0),
    lambda x: nn.log_softmax(x, -1) / 4,
    lambda x: nn.standardize(x, -1, epsilon=0.5),
    lambda x: x - x.mean(0),
    lambda x: jnp.where(jnp.tri(*x.shape[-2:], dtype=bool), x, 0) if x.ndim > 1 else x,
]


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("--random-cases")
    metafunc.parametrize("seed", range(count) if count else sampled(range(40), range(6)))


def random_graph(seed, new):
    """Each value is an array with a letter for each axis. `new` gives an argument for some letters."""
    draw = random.Random(seed)

    def argument(letters):
        letters = "".join(draw.sample(letters, len(letters))) if draw.random() < 0.3 else letters
        return new(letters), letters

    def spread(value, letters):
        array, own = value
        array = jnp.einsum(f"{own}->{''.join(each for each in letters if each in own)}", array)
        return array.reshape([SIZES[each] if each in own else 1 for each in letters])

    values = [argument(draw.choice(["id", "bid", "bgid"]))]
    for _ in range(draw.randint(3, 8)):
        x, letters = values[-1] if draw.random() < 0.8 else draw.choice(values)
        step = draw.choice(["dot", "dot", "dot", "unary", "unary", "binary", "binary", "sum"])
        if step == "dot":
            summed = draw.choice([letters[-1], letters[-1], draw.choice(letters)])
            brought = draw.choice([each for each in "ijkde" if each not in letters])
            batch = "".join(each for each in letters if each in "bg" and each != summed and draw.random() < 0.6)
            earlier = [value for value in values if set(value[1]) == set(batch + summed + brought)]
            y, others = draw.choice(earlier) if earlier else argument(batch + summed + brought)
            result = letters.replace(summed, "") + brought
            values.append((jnp.einsum(f"{letters},{others}->{result}", x, y) * SIZES[summed] ** -0.5, result))
        elif step == "unary":
            values.append((draw.choice(UNARY)(x), letters))
        elif step == "binary":
            earlier = [value for value in values if set(value[1]) <= set(letters)]
            some = "".join(each for each in letters if draw.random() < 0.6)
            other = draw.choice(earlier) if draw.random() < 0.5 else argument(some)
            values.append((draw.choice([jnp.add, jnp.multiply])(x, spread(other, letters)), letters))
        elif len(letters) > 2:
            axis = draw.randrange(len(letters))
            values.append((x.mean(axis), letters.replace(letters[axis], "")))
    return [values[-1][0], *(array for array, _ in values[1:-1] if draw.random() < 0.15)]


@pytest.mark.slow
def test_values_and_gradients_match_jax_jit(seed):
    generator = np.random.default_rng(seed)
    arguments = []

    def new(letters):
        arguments.append(generator.standard_normal([SIZES[each] for each in letters]).astype(np.float32))
        return jnp.zeros(arguments[-1].shape)

    shapes = jax.eval_shape(lambda: random_graph(seed, new))
    cotangents = [generator.standard_normal(each.shape).astype(np.float32) for each in shapes]

    def step(arguments, cotangents):
        def function(arguments):
            given = iter(arguments)
            return random_graph(seed, lambda _: next(given))

        results, pull_back = jax.vjp(function, arguments)
        return (results, pull_back(cotangents)) if seed % 3 else results

    fused = interpreted(step, device="gfx90a", force=True)  # it has no TF32, so dots can be held to f32
    sides = (jax.tree.leaves(each(arguments, cotangents)) for each in (fused, jax.jit(step)))
    for got, want in zip(*sides, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4 * max(1, np.abs(want).max()))
