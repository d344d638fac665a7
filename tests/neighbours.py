"""Diamonds beside slices, pads, concatenations, gathers and short reductions, each with the shapes to run it at."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import log_softmax, logsumexp, softmax

RANDOM = np.random.default_rng(5)


def integers(limit, *dims, least=0):
    return RANDOM.integers(least, limit, dims, dtype=np.int32)


def rms_norm(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def rope(x, angles):
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def pulled_back(function):
    """The gradient of the first argument, for the cotangent that comes last."""
    return lambda x, *rest: jax.vjp(lambda x: function(x, *rest[:-1]), x)[1](rest[-1])[0]


def picked(logits, labels):
    return jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]


def head_loss(logits, tokens, weights):
    """A cap, shifted labels, a z-loss and an accuracy."""
    logits, labels = (5 * jnp.tanh(logits.astype(jnp.float32) / 5))[:, :-1], tokens[:, 1:]
    lse = logsumexp(logits, -1)
    return ((lse - picked(logits, labels) + 0.1 * lse**2) * weights[:, 1:]).sum(), logits.argmax(-1)


def padded_head_loss(logits, tokens, cut):
    """One-hot labels and an accuracy, without the last token and the padding of the vocabulary."""
    logits = cut(logits).astype(jnp.float32)
    labels = tokens[:, 1:]
    loss = -(jax.nn.one_hot(labels, logits.shape[-1]) * log_softmax(logits)).sum()
    return loss, logits.argmax(-1) == labels


def padded_head(cut):
    return jax.value_and_grad(lambda logits, tokens: padded_head_loss(logits, tokens, cut), has_aux=True)


def distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def group_norm(x, scale):
    """As Flax writes it: the scale joins the statistics of each channel before they meet the array."""
    groups = x.reshape(*x.shape[:2], 4, -1)
    mean, squares = groups.mean((1, 3)), (groups * groups).mean((1, 3))
    mean, variance = (jnp.repeat(each, x.shape[-1] // 4, -1)[:, None] for each in (mean, squares - mean * mean))
    return (x - mean) * (lax.rsqrt(variance + 1e-5) * scale)


def attend(q, k, v, scores=lambda s: s, weights=softmax):
    return jnp.einsum("hqk,khd->qhd", weights(scores(jnp.einsum("qhd,khd->hqk", q, k) / 4)).astype(v.dtype), v)


def with_sink_column(q, k, v, sinks):
    def weights(scores):
        column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:2], 1))
        return softmax(jnp.concatenate([scores, column], -1))[..., :-1]

    return attend(q, k, v, lambda s: jnp.where(jnp.tri(70, dtype=bool), s, -1e30), weights)


def with_looked_up_bias(q, k, v, table):
    return attend(q, k, v, lambda s: s + table[:, jnp.arange(70)[:, None] - jnp.arange(70)])


def from_one_projection(qkv):
    return attend(*(each.reshape(70, 2, 8) for each in jnp.split(qkv, 3, -1)))


def trained(function):
    return lambda cotangent, *inputs: (pair := jax.vjp(function, *inputs))[:1] + pair[1](cotangent)


HEADS = (70, 2, 8)
ROWS, TOKENS = (3, 5, 70), integers(70, 3, 5)
# By name: the function, then for each argument its shape if it is a float, and else its value.
PROGRAMS = {
    "slice": (lambda x: softmax(jnp.tanh(x)[:, 1:, 3:60]), ROWS),
    "strided slice": (lambda x: softmax(lax.slice(x, (0, 0, 1), ROWS, (2, 1, 3))), ROWS),
    "dynamic slice": (lambda x, at: softmax(lax.dynamic_slice(x, (at, 0, at * 9), (2, 5, 33))), ROWS, np.int32(1)),
    "dynamic slice, clamped": (lambda x, at: softmax(lax.dynamic_slice_in_dim(x, at, 33, 2)), ROWS, np.int32(999)),
    "entry of a stack": (lambda x: softmax(x[1]), ROWS),
    "pad": (lambda x: logsumexp(jnp.pad(x, ((0, 0), (1, 0), (2, 3)), constant_values=-1.0), -1), ROWS),
    "interior and negative pad": (
        lambda x: softmax(lax.pad(x, x.dtype.type(1), [(0, 0, 0), (0, 0, 1), (-3, 1, 1)])),
        ROWS,
    ),
    "concatenation": (lambda a, b, c: softmax(jnp.concatenate([a, 2 * b, c], -1)), ROWS, (3, 5, 1), (3, 5, 9)),
    "concatenation of rows": (lambda a, b: rms_norm(jnp.concatenate([a, b], 1)), ROWS, (3, 2, 70)),
    "flip": (lambda x: softmax(x + jnp.flip(x, (0, 2))), ROWS),
    "roll": (lambda x: softmax(x * jnp.roll(x, (2, 11), (1, 2))), ROWS),
    "flip afterwards": (lambda x: jnp.flip(softmax(x), -1), ROWS),
    "gather of rows": (lambda table, rows: rms_norm(table[rows]), (11, 70), integers(11, 3, 5, least=-11)),
    "gather of columns": (lambda x, columns: softmax(x[..., columns]), ROWS, integers(70, 90)),
    "gather that fills": (lambda table, rows: softmax(jnp.take(table, rows, 0)), (11, 70), integers(14, 15)),
    "gather by two indices": (lambda t, a, b: softmax(t[a, b]), (4, 6, 70), integers(4, 15), integers(6, 15)),
    "gather along an axis": (lambda x, i: softmax(jnp.take_along_axis(x, i, -1)), ROWS, integers(70, 3, 5, 20)),
    "relative bias": (lambda x, table: softmax(x + table[:, jnp.arange(5)[:, None] - jnp.arange(70)]), ROWS, (3, 75)),
    "distances": (lambda x, y: logsumexp(-distances(x, y), 1), (9, 3), (70, 3)),
    "weighted experts": (lambda t, g, i: rms_norm((t[i] * g[..., None]).sum(1)), (11, 70), (9, 4), integers(11, 9, 4)),
    "argmax": (lambda x: (logsumexp(x, -1), jnp.round(x).argmax(-1), x.argmin(-1)), ROWS),
    "one-hot of an argmax": (lambda x: x * (jnp.arange(70) == x.argmax(-1, keepdims=True)), ROWS),
    "rope": (lambda x, angles: rope(rms_norm(x), angles), ROWS, (3, 1, 35)),
    "rope, in two types": (
        lambda x, a: rope((rms_norm(x.astype("f4")) * 2).astype(x.dtype).astype("f4"), a).astype(x.dtype),
        ROWS,
        (3, 1, 35),
    ),
    "rope, backward": (pulled_back(lambda x, angles: rope(rms_norm(x), angles)), ROWS, (3, 1, 35), ROWS),
    "crop": (lambda x: jnp.split(softmax(x), [9, 50], -1)[::2], ROWS),
    "slice of columns, backward": (pulled_back(lambda x: log_softmax(x[..., 3:60])), ROWS, (3, 5, 57)),
    "slice of rows, backward": (pulled_back(lambda x: rms_norm(jnp.sin(x)[:, 1:])), ROWS, (3, 4, 70)),
    "dynamic slice afterwards, backward": (
        pulled_back(lambda x, at: lax.dynamic_slice(softmax(x), (at, 0, at * 9), (2, 5, 33))),
        ROWS,
        np.int32(1),
        (2, 5, 33),
    ),
    "update of a constant, clamped": (
        lambda x, at: softmax(lax.dynamic_update_slice(jnp.full(ROWS, -2, x.dtype), x, (-at, at - 997, at))),
        (2, 2, 33),
        np.int32(999),
    ),
    "shifted loss": (lambda x, tokens: picked(log_softmax(x[:, :-1]), tokens[:, 1:]), ROWS, TOKENS),
    "language head": (jax.value_and_grad(head_loss, has_aux=True), ROWS, TOKENS, (3, 5)),
    "padded head": (padded_head(lambda x: x[:, :-1, :-3]), ROWS, TOKENS),
    "padded head, two slices": (padded_head(lambda x: x[..., 2:-3][:, 1:]), ROWS, TOKENS),
    "group norm, backward": (trained(group_norm), (2, 24, 16), (2, 24, 16), (16,)),
    "attention, stacked cache": (lambda q, k, v, n: attend(q, k[1], v[n]), HEADS, *[(3, *HEADS)] * 2, np.int32(2)),
    "attention, one projection": (trained(from_one_projection), HEADS, (70, 48)),
    "attention, looked-up bias": (with_looked_up_bias, *[HEADS] * 3, (2, 139)),
    "attention, sink column": (trained(with_sink_column), *[HEADS] * 4, (2,)),
}


def arguments_of(name, dtype):
    generator = np.random.default_rng(0)
    return [
        generator.standard_normal(each).astype(dtype) if isinstance(each, tuple) else each
        for each in PROGRAMS[name][1:]
    ]
