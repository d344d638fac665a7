"""The JAX programs behind the lowered fixtures. `python -m hlo_fixtures.programs` lowers them again."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp


def f32(*dims: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(dims, jnp.float32)


def bf16(*dims: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(dims, jnp.bfloat16)


def masked_softmax(scores: jax.Array, mask: jax.Array) -> jax.Array:
    return jax.nn.softmax(jnp.where(mask[:, None, :], scores, -1e9))


def capped_softmax(scores: jax.Array) -> jax.Array:
    return jax.nn.softmax(30 * jnp.tanh(scores / 30))


def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    variance = (centred**2).mean(-1, keepdims=True)
    return (centred * jax.lax.rsqrt(variance + 1e-5) * scale + bias).astype(x.dtype)


def layer_norm_one_pass(x: jax.Array, scale: jax.Array) -> jax.Array:
    mean = x.mean(-1, keepdims=True)
    variance = jnp.maximum((x * x).mean(-1, keepdims=True) - mean * mean, 0)
    return (x - mean) * (jax.lax.rsqrt(variance + 1e-6) * scale)


def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6) * (1 + scale)).astype(x.dtype)


def rms_norm_backward(cotangent: jax.Array, x: jax.Array, scale: jax.Array) -> Any:
    return jax.vjp(rms_norm, x, scale)[1](cotangent)


def group_norm(images: jax.Array, scale: jax.Array) -> jax.Array:
    groups = images.reshape(*images.shape[:3], 4, -1)
    return jax.nn.standardize(groups, axis=(1, 2, 4)).reshape(images.shape) * scale


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    log_probabilities = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=-1).mean()


def softmax_in_loop(x: jax.Array) -> jax.Array:
    def step(_: jax.Array, state: jax.Array) -> jax.Array:
        return jax.lax.cond(state[0, 0] > 0, jax.nn.softmax, jax.nn.log_softmax, state)

    return jax.lax.fori_loop(0, 3, step, x)


def transformer_block(x: jax.Array, weights: dict[str, jax.Array]) -> jax.Array:
    """A pre-norm block with GPT-2 small's sizes: causal attention, then an MLP."""
    batch, length, width = x.shape
    projected = layer_norm(x, weights["scale1"], weights["bias1"]) @ weights["qkv"]
    q, k, v = (part.reshape(batch, length, 12, -1) for part in jnp.split(projected, 3, axis=-1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / 8
    probabilities = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e9)).astype(x.dtype)
    x = x + jnp.einsum("bhqk,bkhd->bqhd", probabilities, v).reshape(batch, length, width) @ weights["out"]
    hidden = jax.nn.gelu(layer_norm(x, weights["scale2"], weights["bias2"]) @ weights["up"])
    return x + hidden @ weights["down"]


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def attention_gradients(cotangent: jax.Array, *qkv: jax.Array) -> Any:
    result, backward = jax.vjp(causal_attention, *qkv)
    return result, *backward(cotangent)


def grouped_convolution(images: jax.Array, filters: jax.Array, bias: jax.Array, cotangent: jax.Array) -> Any:
    """A layer with three groups, and its gradients."""

    def layer(images: jax.Array, filters: jax.Array) -> jax.Array:
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 3}
        return jax.nn.relu(jax.lax.conv_general_dilated(images, filters, (2, 1), "SAME", **options) + bias)

    activations, backward = jax.vjp(layer, images, filters)
    return activations, *backward(cotangent)


_BLOCK_WEIGHTS = {
    **{name: f32(768) for name in ("scale1", "bias1", "scale2", "bias2")},
    "qkv": bf16(768, 2304),
    "out": bf16(768, 768),
    "up": bf16(768, 3072),
    "down": bf16(3072, 768),
}

PROGRAMS: dict[str, tuple[Callable[..., Any], tuple[Any, ...]]] = {
    "softmax": (jax.nn.softmax, (bf16(6, 5, 40),)),
    "masked_softmax": (masked_softmax, (f32(3, 5, 19), jax.ShapeDtypeStruct((3, 19), jnp.bool_))),
    "capped_softmax": (capped_softmax, (bf16(12, 64),)),
    "log_softmax": (jax.nn.log_softmax, (jax.ShapeDtypeStruct((7, 33), jnp.float16),)),
    "layer_norm": (layer_norm, (bf16(2, 9, 48), f32(48), f32(48))),
    "layer_norm_one_pass": (layer_norm_one_pass, (f32(11, 37), f32(37))),
    "rms_norm": (rms_norm, (bf16(10, 96), f32(96))),
    "rms_norm_backward": (rms_norm_backward, (bf16(21, 40), bf16(21, 40), f32(40))),
    "group_norm": (group_norm, (f32(2, 3, 5, 16), f32(16))),
    "cross_entropy_grad": (jax.value_and_grad(cross_entropy), (bf16(9, 101), jax.ShapeDtypeStruct((9,), jnp.int32))),
    "softmax_in_loop": (softmax_in_loop, (f32(4, 10),)),
    "causal_attention": (causal_attention, (bf16(1, 150, 4, 24), bf16(1, 150, 2, 24), bf16(1, 150, 2, 24))),
    "attention_gradients": (attention_gradients, (*[bf16(1, 70, 4, 16)] * 2, *[bf16(1, 70, 2, 16)] * 2)),
    "grouped_convolution": (grouped_convolution, (f32(2, 8, 5, 12), f32(3, 3, 4, 6), f32(6), f32(2, 4, 5, 6))),
    "transformer_block": (transformer_block, (bf16(8, 1024, 768), _BLOCK_WEIGHTS)),
}

if __name__ == "__main__":
    folder = Path(__file__).parent
    jax.config.update("jax_hlo_source_file_canonicalization_regex", r".*/")
    for name, (function, arguments) in PROGRAMS.items():
        # Only the block keeps its source lines: in the others they would bury the goldens.
        text = jax.jit(function).lower(*arguments).as_text("hlo", debug_info=name == "transformer_block")
        (folder / f"{name}.hlo").write_text(re.sub(r"\n+$", "\n", text))
