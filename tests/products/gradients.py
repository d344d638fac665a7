"""Attention with its gradients: every form of softmax, and the inputs that have broken other backward passes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import nn

from tests.products.attentions import (
    PROGRAMS,
    Program,
    attend,
    causal,
    f32,
    heads,
    masked,
    positions,
    with_logsumexp,
    with_sinks,
)


def trained(program, wanted=None):
    """A function that gives the results, and the gradients of the `wanted` float arguments. Cotangents come last."""
    count, wanted = len(program.shapes) + len(program.others), wanted or range(len(program.shapes))

    def step(*arguments):
        def function(*some):
            given = dict(zip(wanted, some, strict=True))
            return jax.tree.leaves(program.function(*(given.get(n, x) for n, x in enumerate(arguments[:count]))))

        results, pull_back = jax.vjp(function, *(arguments[n] for n in wanted))
        return results, pull_back(list(arguments[count:]))

    return step


def inputs(program, dtype):
    """Arguments of `trained(program)`. Gaussian ones hide faults that show on peaked scores and on offset values."""
    gaussian, generator = program.arguments(dtype), np.random.default_rng(1)
    results = jax.tree.leaves(jax.eval_shape(program.function, *gaussian))
    gaussian += [generator.standard_normal(result.shape).astype(result.dtype) for result in results]
    peaked = [(8 * gaussian[0]).astype(dtype), *gaussian[1:]]
    offset = [(x + 8).astype(dtype) if n == 2 < len(program.shapes) else x for n, x in enumerate(peaked)]
    return {"gaussian": gaussian, "peaked": peaked, "offset": offset}


def by_hand(scores):
    """With no `stop_gradient`, the derivative of the max is in the graph."""
    terms = jnp.exp(scores - scores.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def with_custom_rule(scores):
    with jax.softmax_custom_jvp(True):
        return nn.softmax(scores)


def through_logsumexp(scores):
    return jnp.exp(scores - nn.logsumexp(scores, -1, keepdims=True))


SOFTMAXES = {
    "default": nn.softmax,
    "custom rule": with_custom_rule,
    "by hand": by_hand,
    "logsumexp": through_logsumexp,
}


def in_one_type(q, k, v):
    """Flax's way: the scores and the softmax have the type of the inputs."""
    scores = jnp.where(causal(*positions(q @ k.mT)), (q / 4) @ k.mT, jnp.finfo(q.dtype).min)
    return nn.softmax(scores) @ v


def grouped_by(spread):
    return lambda q, k, v: masked(causal)(q, spread(k), spread(v))


def biased(*shape):
    return Program(
        lambda q, k, v, bias: attend(q, k, v, lambda s: s + bias), ((3, 2, 20, 16), *[(3, 2, 37, 16)] * 2, shape)
    )


def with_dropout(q, k, v, seed):
    def weights(scores):
        return jnp.where(jax.random.bernoulli(jax.random.key(seed), 0.75, scores.shape), nn.softmax(scores) / 0.75, 0)

    return attend(q, k, v, weights=weights)


def sinks_in_a_window(q, k, v, sinks):
    def weights(scores):
        sink = sinks.astype(f32)[:, None, None]
        peak = jax.lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sink))
        terms = jnp.exp(scores - peak)
        return terms / (terms.sum(-1, keepdims=True) + jnp.exp(sink - peak))

    return masked(lambda q, k: (q >= k) & (q - k < 32), weights=weights)(q, k, v)


def scored(function, shapes, rule=causal, **options):
    def scores(s):
        return jnp.where(rule(*positions(s)), function(s, *positions(s)), -jnp.inf)

    return Program(partial(attend, scores=scores), shapes, **options)


SMALL, SIX_AND_TWO = heads(70, 70, count=1), ((1, 6, 40, 16), *[(1, 2, 40, 16)] * 2)

TRAPS = {
    "no visible key, -inf": Program(masked(jnp.greater, -jnp.inf), heads(70, 150, count=1), skips=True),
    "no visible key, finite fill": Program(masked(jnp.greater, -1e30), heads(70, 150, count=1), skips=True),
    "a row of s - 1e30": Program(partial(attend, scores=lambda s: s - 1e30 * (positions(s)[0] == 3)), SMALL),
    "scores of 1e8": Program(partial(attend, scores=lambda s: s + 1e8), SMALL),
    "steep bias, ragged block": scored(lambda s, q, k: s + (q - k), heads(257, 257, count=1), skips=True),
    "more queries than keys": Program(masked(lambda q, k: q - 100 <= k + 130), heads(300, 90, count=1), skips=True),
    "mask with // and %": Program(
        masked(lambda q, k: (q // 48 == k // 48) | (k % 100 == 7)), heads(200, 200, count=1), skips=True
    ),
    "heads by repeat": Program(grouped_by(partial(jnp.repeat, repeats=3, axis=1)), SIX_AND_TWO, skips=True),
    "heads by tile": Program(grouped_by(partial(jnp.tile, reps=(1, 3, 1, 1))), SIX_AND_TWO, skips=True),
    "heads of 192 and 128": Program(attend, heads(20, 70, 192, 128, count=1)),
    "bias [1,H,Q,K]": biased(1, 2, 20, 37),
    "bias [B,1,1,K]": biased(3, 1, 1, 37),
    "bias [B,H,Q,K]": biased(3, 2, 20, 37),
    "cap, scores near 40": scored(lambda s, *_: 15 * jnp.tanh((s + 40) / 15), SMALL, skips=True),
    "dropout of jax.random": Program(with_dropout, SMALL, (np.int32(5),)),
    "sinks in a window": Program(sinks_in_a_window, (*heads(1024, 1024, count=1), (1,)), skips=True),
    "cotangent of the logsumexp": Program(with_logsumexp, SMALL),
}
FORMS = {
    **{f"softmax, {name}": Program(masked(causal, weights=f), SMALL, skips=True) for name, f in SOFTMAXES.items()},
    "softmax in one type": Program(in_one_type, SMALL),
    "sinks, by hand": Program(with_sinks, (*SMALL, (1,)), skips=True),
}
EVERY_PROGRAM = PROGRAMS | FORMS | TRAPS
