"""Random masks, score functions and orders of axes. `chooser` is a seeded `random.Random`."""

import jax.numpy as jnp
from jax import nn

from tests.products.attentions import Program, f32, positions

# Batch, key heads, heads of a group, queries, two axes of keys, and the heads of keys and of values.
AXES = dict(zip("bhgqkKdw", [(1, 2, 3), (1, 2), (1, 3), (1, 5, 33), (2, 41), (1, 3), (2, 19), (1, 4, 17)], strict=True))


def random_mask(chooser):
    """Comparisons of arithmetic on positions, joined by logic."""

    def number(depth):
        if not depth:
            constant = chooser.randrange(-40, 260)
            return chooser.choice(
                [lambda q, k: q, lambda q, k: k, lambda q, k: q - k, lambda q, k: jnp.int32(constant)]
            )
        a, b, n = number(depth - 1), number(chooser.randrange(depth)), chooser.choice([2, 37, 64])
        binary = chooser.choice([jnp.add, jnp.subtract, jnp.subtract, jnp.maximum, jnp.minimum, jnp.multiply])
        unary = chooser.choice(
            [abs, jnp.negative, lambda x: x // n, lambda x: x % n, lambda x: x * 0.3, lambda x: x.astype(jnp.int8)]
        )
        return chooser.choice([lambda q, k: binary(a(q, k), b(q, k)), lambda q, k: unary(a(q, k))])

    def condition(depth):
        if not depth:
            compare = chooser.choice(
                [jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal, jnp.equal, jnp.not_equal]
            )
            a, b = number(chooser.randrange(3)), number(chooser.randrange(2))
            return lambda q, k: compare(a(q, k), b(q, k))
        a, b, c = (condition(chooser.randrange(depth)) for _ in range(3))
        join = chooser.choice([lambda x, y, _: x & y, lambda x, y, _: x | y, lambda x, y, _: x & ~y, jnp.where])
        return lambda q, k: join(a(q, k), b(q, k), c(q, k))

    return condition(chooser.randrange(3))


def random_score_function(chooser):
    """Smooth functions of the scores, one after another. It takes the scores and a learned scalar."""
    choices = [
        lambda s, w: s * 0.7,
        lambda s, w: s * jnp.exp(w / 8),
        lambda s, w: 20 * jnp.tanh(s / 20),
        lambda s, w: s + jnp.sin(s),
        lambda s, w: s - w * abs(jnp.subtract(*positions(s))) / 64,
        lambda s, w: s + w * (positions(s)[1] % 3 == 0),
        lambda s, w: nn.softplus(s),
    ]
    chosen = chooser.sample(choices, chooser.randint(1, 3))

    def changed(scores, learned):
        for each in chosen:
            scores = each(scores, learned.astype(f32))
        return scores

    return changed


def random_axes(chooser, least_queries=1):
    sizes = {axis: chooser.choice(choices) for axis, choices in AXES.items()}
    sizes["q"] = max(sizes["q"], least_queries)

    def shuffled(always, maybe=""):
        axes = [*always, *(axis for axis in maybe if chooser.random() < 0.7)]
        return "".join(chooser.sample(axes, len(axes)))

    q, k, v = shuffled("qdg", "bh"), shuffled("kKdb", "h"), shuffled("kKwb", "h")
    rows = "qgb" + "h" * ("h" in q + k)
    scores, bias = shuffled(rows + "kK"), shuffled("k", rows)
    result = shuffled(rows + "w")
    v = v if "h" in rows else v.replace("h", "")

    def function(queries, keys, values, added):
        spread = jnp.expand_dims(
            jnp.einsum(f"{bias}->{''.join(a for a in scores if a in bias)}", added),
            [place for place, axis in enumerate(scores) if axis not in bias],
        )
        logits = jnp.einsum(f"{q},{k}->{scores}", queries, keys) + spread
        weights = nn.softmax(logits, (scores.index("k"), scores.index("K")))
        return jnp.einsum(f"{scores},{v}->{result}", weights, values).reshape(-1)

    return Program(function, [[sizes[axis] for axis in each] for each in (q, k, v, bias)])
