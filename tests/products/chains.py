"""Matrix products with other code than a softmax around them, each with the kernels that `force=True` makes."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from tests.products.attentions import Program, attend, causal, f32, heads, positions


def weighted(function, rule=None):
    def weights(scores):
        return jnp.where(rule(*positions(scores)), function(scores), 0) if rule else function(scores)

    return partial(attend, weights=weights)


def rms_norm(x):
    wide = x.astype(f32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def layer_norm(x):
    return nn.standardize(x.astype(f32), algorithm="stable").astype(x.dtype)


def decayed(c, b, x, rates):
    """One chunk of Mamba-2. The heads share the first product, so the second has no inner dot on its plane."""
    total = -jnp.abs(rates.astype(f32)) * jnp.arange(len(c)) / 16
    decays = jnp.exp(jnp.where(jnp.tri(len(c), dtype=bool), total[:, :, None] - total[:, None], -jnp.inf))
    return (jnp.matmul(c, b.T, preferred_element_type=f32) * decays).astype(x.dtype) @ x


def mlp(x, up, bias, down):
    return nn.gelu(x @ up / 4 + bias) @ down


def gated_mlp(x, gate, up, down):
    return (nn.silu(x @ gate / 4) * (x @ up)) @ down


def grouped(q, k, v):
    return weighted(nn.sigmoid, causal)(q, jnp.repeat(k, 3, axis=1), jnp.repeat(v, 3, axis=1))


def linear_attention(scores):
    weights = jnp.where(causal(*positions(scores)), nn.elu(scores) + 1, 0)
    return weights / weights.sum(-1, keepdims=True)


def biased_by_pairs(q, k, v, pairs, projection):
    bias = jnp.einsum("qkc,ch->hqk", pairs.astype(f32), projection.astype(f32), precision="highest")
    return attend(q, k, v, lambda scores: scores + bias), bias


SQUARE = heads(150, 150, count=1)
X = (70, 24)
CHAINS = {
    "sigmoid, causal": Program(weighted(nn.sigmoid, causal), SQUARE, skips=True),
    "sigmoid, added mask": Program(
        weighted(lambda s: nn.sigmoid(s + jnp.where(causal(*positions(s)), 0, -1e9))), SQUARE, skips=True
    ),
    "sigmoid, grouped": Program(grouped, ((1, 6, 40, 16), *[(1, 2, 40, 16)] * 2), skips=True),
    "squared relu": Program(weighted(lambda s: nn.relu(s) ** 2 / 64), heads()),
    "linear, times a mask": Program(weighted(lambda s: s * jnp.tri(150)), SQUARE, skips=True),
    "linear, normalised": Program(weighted(linear_attention), SQUARE),
    "decays": Program(decayed, ((70, 16), (70, 16), (2, 70, 24), (2, 1)), skips=True),
    "mlp": Program(mlp, (X, (24, 80), (80,), (80, 24))),
    "mlp, many rows": Program(mlp, ((1700, 16), (16, 70), (70,), (70, 16))),
    "gated mlp": Program(gated_mlp, (X, (24, 80), (24, 80), (80, 24))),
    "gate": Program(lambda x, g, u: nn.sigmoid(x @ g / 4) * (x @ u), (X, (24, 80), (24, 80))),
    "long depth": Program(lambda x, w: jnp.tanh(x @ w / 32), ((20, 1100), (1100, 40))),
    "norm, widening dot": Program(lambda x, w: layer_norm(x) @ w, (X, (24, 80))),
    "long norm, widening dot": Program(lambda x, w: layer_norm(x) @ w, ((20, 300), (300, 310))),
    "norm, narrowing dot": Program(lambda x, w: layer_norm(x) @ w, ((70, 80), (80, 24))),
    "norm, mlp": Program(lambda x, *w: x + mlp(rms_norm(x), *w), (X, (24, 80), (80,), (80, 24))),
    "norm, narrow gate": Program(
        lambda x, g, u: nn.sigmoid(rms_norm(x) @ g / 8) * (rms_norm(x) @ u), ((70, 80), (80, 24), (80, 24))
    ),
    "softmax gate": Program(
        lambda x, g, u: nn.softmax((x @ g / 8).astype(f32)).astype(x.dtype) * (x @ u), ((70, 24), (24, 40), (24, 40))
    ),
    "dot, norm": Program(lambda x, w, y, scale: layer_norm(x @ w + y) * scale, (X, (24, 40), (70, 40), (40,))),
    "dot, long norm": Program(lambda x, w: rms_norm(x @ w), ((20, 24), (24, 300))),
    "activation, dot": Program(lambda x, w: jnp.tanh(x) @ w, ((70, 80), (80, 24))),
    "narrow weights": Program(
        lambda x, scales, w: x @ (w.astype(x.dtype) * scales),
        ((4, 150), (70,)),
        (np.random.default_rng(0).integers(-9, 9, (150, 70), np.int8),),
    ),
    "softmax, dot": Program(lambda s, v: nn.softmax(s) @ v, ((70, 90), (90, 24))),
    "dot, logsumexp": Program(lambda a, b: nn.logsumexp(a @ b.T / 4, -1), (X, (300, 24))),
    "bias from pairs": Program(biased_by_pairs, (*heads(20, 20, count=16), (20, 20, 24), (24, 16))),
    "bias of many images": Program(
        lambda q, k, v, bias: attend(q, k, v, lambda s: s + bias), (*[(41, 1, 9, 8)] * 3, (1, 9, 9))
    ),
    "heads of 512": Program(partial(attend, scores=lambda s: s / 6), heads(20, 70, 512, count=1)),
    "heads of 576 and 300": Program(partial(attend, scores=lambda s: s / 6), heads(20, 70, 576, 300, count=1)),
    "heads of 300, many keys": Program(attend, heads(3, 1600, 16, 300, count=1)),
}
