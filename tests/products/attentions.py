"""Attention as people write it, each with the sizes to run it at."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

f32, bf16, f16 = jnp.float32, jnp.bfloat16, jnp.float16
# With what each multiplies in: gfx90a has no TF32.
SETTINGS = {"bf16": (bf16, "sm_90"), "f16": (f16, "sm_80"), "tf32": (f32, "gfx942"), "f32": (f32, "gfx90a")}


class Program(NamedTuple):
    function: Callable
    shapes: tuple  # of the float arguments
    others: tuple = ()  # the arguments after them
    skips: bool = False
    sweeps: int = 1

    def arguments(self, dtype, seed=0):
        generator = np.random.default_rng(seed)
        return [*(generator.standard_normal(shape).astype(dtype) for shape in self.shapes), *self.others]


def attend(q, k, v, scores=lambda s: s, weights=nn.softmax):
    """[batch, heads, positions, features], with any code before and in place of the softmax."""
    return weights(scores(jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=f32) / 4)).astype(v.dtype) @ v


def positions(scores):
    return jnp.arange(scores.shape[-2])[:, None], jnp.arange(scores.shape[-1])


def masked(rule, fill=-1e9, **options):
    """`rule(query, key)` says which keys are visible."""
    return partial(attend, scores=lambda s: jnp.where(rule(*positions(s)), s, fill), **options)


def causal(query, key):
    return query >= key


def matmuls(q, k, v):
    return nn.softmax(q @ k.T * q.shape[-1] ** -0.5) @ v


def keys_first(q, k, v):
    return jnp.einsum("khq,dkh->dqh", nn.softmax(jnp.einsum("dhk,qhd->khq", k, q), axis=0), v)


def repeated_heads(q, k, v):
    return attend(q, jnp.repeat(k, 3, axis=1), jnp.repeat(v, 3, axis=1))


def split_and_merged_heads(q, k, v):
    q, k, v = (x.reshape(*x.shape[:2], 3, -1).swapaxes(1, 2) for x in (q, k, v))
    return attend(q / np.sqrt(8).item(), k, v).swapaxes(1, 2).reshape(2, -1, 24)


def over_an_image(q, k, v):
    return jnp.einsum("bxyuv,buvc->bxyc", nn.softmax(jnp.einsum("bxyc,buvc->bxyuv", q, k), axis=(3, 4)), v)


def normalised_last(q, k, v):
    wide = jnp.promote_types(q.dtype, f32)  # so that a run in f64 can serve as the exact one
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=wide)
    terms = jnp.exp(scores - scores.max(-1, keepdims=True))
    total = jnp.einsum("bhqk,bhkd->bhqd", terms.astype(v.dtype), v, preferred_element_type=wide)
    return (total / terms.sum(-1, keepdims=True)).astype(v.dtype)


def with_logsumexp(q, k, v):
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=f32)
    total = nn.logsumexp(scores, -1)
    return jnp.exp(scores - total[..., None]).astype(v.dtype) @ v, total


def with_sinks(q, k, v, sinks):
    def weights(scores):
        sink = sinks.astype(f32)[:, None, None]
        peak = jnp.maximum(scores.max(-1, keepdims=True), sink)
        return jnp.exp(scores - peak) / (jnp.exp(scores - peak).sum(-1, keepdims=True) + jnp.exp(sink - peak))

    return masked(causal, weights=weights)(q, k, v)


def alibi(scores):
    query, key = positions(scores)
    slopes = 0.5 ** jnp.arange(1, 1 + scores.shape[1], dtype=f32)[:, None, None]
    return jnp.where(query >= key, scores + slopes * (key - query), -jnp.inf)


def renormalised(scores):
    kept = nn.softmax(scores) * (positions(scores)[1] % 3 == 0)
    return kept / kept.sum(-1, keepdims=True)


def cached(q, k, v, offset):
    """The rows of a large causal mask that belong to this step."""
    rows = lax.dynamic_slice(jnp.tri(512, dtype=bool), (offset, 0), (q.shape[2], k.shape[2]))
    return attend(q, k, v, lambda s: jnp.where(rows, s, -1e30))


def heads(queries=70, keys=150, depth=16, width=None, count=2):
    return (1, count, queries, depth), (1, count, keys, depth), (1, count, keys, width or depth)


SQUARE = heads(200, 200, count=1)
GROUPED = (2, 40, 4, 16), (2, 150, 2, 16), (2, 150, 2, 16)
RANDOM = np.random.default_rng(1)
library = nn.dot_product_attention

PROGRAMS = {
    "library": Program(library, ((2, 33, 3, 24),) * 3),
    "library, causal": Program(partial(library, is_causal=True), ((1, 256, 2, 32),) * 3, skips=True),
    "library, grouped": Program(partial(library, is_causal=True), GROUPED, skips=True),
    "library, multi-query": Program(library, ((2, 9, 4, 16), (2, 77, 1, 16), (2, 77, 1, 16))),
    "library, bias and mask": Program(library, (*GROUPED, (1, 4, 40, 150)), (RANDOM.random((2, 1, 40, 150)) < 0.6,)),
    "library, window": Program(partial(library, local_window_size=(20, 3)), ((1, 250, 1, 16),) * 3, skips=True),
    "library, lengths": Program(
        lambda q, k, v, a, b: library(q, k, v, query_seq_lengths=a, key_value_seq_lengths=b),
        GROUPED,
        (np.int32([40, 7]), np.int32([60, 150])),
        skips=True,
    ),
    "matmuls": Program(matmuls, ((37, 20), (131, 20), (131, 5))),
    "vmap": Program(jax.vmap(jax.vmap(matmuls), in_axes=(0, None, None)), ((2, 3, 9, 8), (3, 20, 8), (3, 20, 8))),
    "self-attention": Program(lambda x: matmuls(x, x, x), ((50, 16),)),
    "keys first": Program(keys_first, ((17, 2, 8), (8, 2, 90), (12, 90, 2))),
    "repeated heads": Program(repeated_heads, ((2, 6, 10, 8), (2, 2, 70, 8), (2, 2, 70, 8))),
    "split and merged heads": Program(split_and_merged_heads, ((2, 19, 24),) * 3),
    "over an image": Program(over_an_image, ((2, 5, 7, 8), (2, 9, 11, 8), (2, 9, 11, 8))),
    "one query": Program(attend, heads(queries=1)),
    "one query, many keys": Program(attend, heads(1, 1700, count=1)),
    "vectors": Program(lambda q, k, v: nn.softmax(k @ q) @ v, ((16,), (100, 16), (100,))),
    "heads of one": Program(lambda q, k, v: attend(q, k, v), heads(depth=1)),
    "heads of 256": Program(attend, heads(20, 70, 256, count=1)),
    "heads of 192 and 80": Program(attend, heads(20, 70, 192, 80, count=1)),
    "widened": Program(lambda q, k, v: attend(q.astype(f32), k.astype(f32), v.astype(f32)).astype(q.dtype), heads()),
    "tanh cap": Program(partial(attend, scores=lambda s: 5 * jnp.tanh(s / 5)), heads()),
    "temperature": Program(lambda q, k, v, t: attend(q, k, v, lambda s: s * jnp.exp(t.astype(f32))), (*heads(), ())),
    "causal": Program(masked(causal), SQUARE, skips=True),
    "causal, aligned right": Program(masked(lambda q, k: q + 80 >= k, -jnp.inf), heads(), skips=True),
    "causal, added": Program(partial(attend, scores=lambda s: s + (1 - jnp.tri(200)) * -1e9), SQUARE, skips=True),
    "causal, a triangle of -inf": Program(
        partial(attend, scores=lambda s: s + jnp.triu(jnp.full((200, 200), -jnp.inf), 1)), SQUARE, skips=True
    ),
    "causal, sliced": Program(
        partial(attend, scores=lambda s: jnp.where(jnp.tril(jnp.ones((1, 512, 512)))[:, :200, :200] == 0, -1e9, s)),
        SQUARE,
        skips=True,
    ),
    "causal, cached": Program(cached, heads(3, 300), (np.int32(130),), skips=True),
    "causal, scaled afterwards": Program(masked(causal, weights=lambda s: nn.softmax(s / 8)), SQUARE, skips=True),
    "causal, capped afterwards": Program(masked(causal, weights=lambda s: nn.softmax(jnp.tanh(s))), SQUARE),
    "causal, mild fill": Program(masked(causal, -3.0), SQUARE),
    "strictly causal": Program(masked(lambda q, k: q > k, -1e30), SQUARE, skips=True),
    "window and first keys": Program(
        masked(lambda q, k: (abs(q - k) < 9) | (k < 2)), heads(400, 400, count=1), skips=True
    ),
    "unsigned window": Program(masked(lambda q, k: (q - k).astype(jnp.uint32) < 30), SQUARE, skips=True),
    "block diagonal": Program(masked(lambda q, k: q // 50 == k // 50), SQUARE, skips=True),
    "segments": Program(
        lambda q, k, v, ids: attend(q, k, v, lambda s: jnp.where(ids[:, None] == ids, s, -1e9)),
        SQUARE,
        (np.repeat(np.int32([3, 1, 2]), [130, 10, 60]),),
        skips=True,
    ),
    "alibi": Program(partial(attend, scores=alibi), heads(140, 140), skips=True),
    "softmax's own mask": Program(
        partial(attend, weights=lambda s: nn.softmax(s, where=jnp.greater(*positions(s)))), SQUARE, skips=True
    ),
    "dropout": Program(
        lambda q, k, v, keep: attend(q, k, v, weights=lambda s: jnp.where(keep, nn.softmax(s) / 0.75, 0)),
        heads(),
        (RANDOM.random((1, 2, 70, 150)) < 0.75,),
    ),
    "a factor for each head": Program(
        lambda q, k, v, kept: attend(q, k, v, weights=lambda s: jnp.einsum("bhqk,h->bhqk", nn.softmax(s), kept)),
        heads(),
        (np.float32([0.5, 3]),),
    ),
    "normalised last": Program(normalised_last, heads()),
    "logsumexp too": Program(with_logsumexp, heads()),
    "log-softmax": Program(partial(attend, weights=lambda s: jnp.exp(nn.log_softmax(s))), heads()),
    "sinks": Program(with_sinks, (*heads(140, 140), (2,)), skips=True),
    "renormalised": Program(partial(attend, weights=renormalised), heads()),
    "clipped": Program(
        partial(attend, weights=lambda s: jnp.clip(1.1 * nn.softmax(s) - 0.003, 0, 1)), heads(), sweeps=2
    ),
    "gated": Program(lambda q, k, v, gate: attend(q, k, v) * nn.sigmoid(gate), (*heads(), (1, 2, 70, 16))),
}
