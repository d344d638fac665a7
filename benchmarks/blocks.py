"""Programs in which kernels sit between XLA's matrix products, at the sizes of an 8-billion-parameter Llama."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks import train_step
from benchmarks.workloads import Workload, cross_entropy, gradients

_MODEL = train_step.Model()
_WEIGHTS, _, _ = train_step.arguments(_MODEL)
_LAYER = _WEIGHTS["layers"][0]


def transformer_block(x: jax.Array, *weights: jax.Array) -> jax.Array:
    width = x.shape[-1]
    model = _MODEL._replace(width=width, query_heads=max(_MODEL.query_heads * width // _MODEL.width, 1))
    return train_step.layer(model, x, dict(zip(_LAYER, weights, strict=True)))


def head_loss(head: jax.Array, x: jax.Array, labels: jax.Array) -> jax.Array:
    """The logits are a temporary, so their gradient is written over them."""
    return cross_entropy(x @ head, labels)


def _spread(weight: jax.ShapeDtypeStruct) -> float:
    """A matrix keeps the variance of what it multiplies, as after a usual initialisation."""
    return weight.shape[0] ** -0.5 if weight.ndim == 2 else 1.0


_TOKENS = _MODEL.sequences * _MODEL.length
_X = jax.ShapeDtypeStruct((_MODEL.sequences, _MODEL.length, _MODEL.width), jnp.bfloat16)
_SPREADS = tuple(map(_spread, _LAYER.values()))

BLOCKS = [
    Workload("transformer block", transformer_block, (_X, *_LAYER.values()), spreads=(1.0, *_SPREADS)),
    Workload(
        "head + cross-entropy + grad",
        jax.value_and_grad(head_loss, argnums=(0, 1)),
        (
            _WEIGHTS["head"],
            jax.ShapeDtypeStruct((_TOKENS, _MODEL.width), jnp.bfloat16),
            jax.ShapeDtypeStruct((_TOKENS,), jnp.int32),
        ),
        spreads=(_spread(_WEIGHTS["head"]), 1.0, 1.0),
    ),
    Workload(
        "transformer block + grad",
        partial(gradients, transformer_block),
        (_X, _X, *_LAYER.values()),
        spreads=(1.0, 1.0, *_SPREADS),
    ),
]
