"""Channels-last convolutions as people write them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SPATIAL = {1: "W", 2: "HW", 3: "DHW"}


def convolve(x, w, groups=1, strides=None, padding="SAME", weights_first=False, **options):
    spatial = _SPATIAL[x.ndim - 2]
    numbers = f"N{spatial}C", f"OI{spatial}" if weights_first else f"{spatial}IO", f"N{spatial}C"
    strides = strides or (1,) * len(spatial)
    return lax.conv_general_dilated(
        x, w, strides, padding, dimension_numbers=numbers, feature_group_count=groups, **options
    )


def layer(x, w, bias, **options):
    return jax.nn.relu(convolve(x, w, x.shape[-1] // w.shape[-2], **options) + bias)


def with_gradients(function):
    def all_three(x, w, cotangent):
        y, backward = jax.vjp(function, x, w)
        return y, *backward(cotangent)

    return all_three


def random_case(chooser):
    """A function that gives a convolution and both of its gradients, its arguments, and a device."""
    rank, groups = chooser.randint(1, 3), chooser.choice([1, 1, 2, 3, 5, 19])
    inputs, outputs = (chooser.choice([1, 1, 2, 3, 8] + [37] * (groups < 3)) for _ in range(2))
    sizes, taps = ([chooser.randint(1, most) for _ in range(rank)] for most in ({1: 40, 2: 9, 3: 4}[rank], 5 - rank))
    strides, lhs_dilation, rhs_dilation = ([chooser.choice([1, 1, 2, 3]) for _ in range(rank)] for _ in range(3))
    padding = []
    for size, count, spread, gap in zip(sizes, taps, lhs_dilation, rhs_dilation, strict=True):
        low, length = chooser.randint(-min(size - 1, 1), 3), (size - 1) * spread + 1
        padding.append((low, max(chooser.randint(-1, 2), (count - 1) * gap + 1 - length - low)))
    weights_first = chooser.random() < 0.3
    function = partial(
        convolve,
        groups=groups,
        strides=strides,
        padding=padding,
        weights_first=weights_first,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        precision=chooser.choice([None, None, "highest"]),
    )
    generator, dtype = np.random.default_rng(0), chooser.choice([jnp.float32, jnp.float32, jnp.bfloat16, jnp.float16])
    kernel = (groups * outputs, inputs, *taps) if weights_first else (*taps, inputs, groups * outputs)
    x, w = (
        generator.standard_normal(s).astype(dtype) for s in ((chooser.randint(1, 3), *sizes, groups * inputs), kernel)
    )
    cotangent = generator.standard_normal(jax.eval_shape(function, x, w).shape).astype(dtype)
    return with_gradients(function), (x, w, cotangent), chooser.choice(["sm_90", "gfx942", "gfx90a"])
