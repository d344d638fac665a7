"""Programs and checks that the tests of `fusion.jit` share."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import fusion

ROOT = Path(__file__).parents[2]
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


def normal(*dims, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(dims).astype(dtype)


def rms_norm(x, scale):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * scale


def rms_norm_backward(cotangent, x, scale):
    return jax.vjp(rms_norm, x, scale)[1](cotangent)


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1).mean()


def causal_softmax(scores):
    return jax.nn.softmax(jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, -1e9))


def assert_same(got, want, tolerance=1e-5):
    """The same structure and types, and values as close as two orders of summation leave them."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (ours.shape, ours.dtype, ours.weak_type) == (theirs.shape, theirs.dtype, theirs.weak_type)
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10 * np.nanmax(np.abs(theirs)))


def interpreted(function, **options):
    return fusion.jit(function, interpret=True, strict=True, **options)


def operations(lowered):
    return Counter(re.findall(r"\b(?:stablehlo|chlo|sdy)\.\w+", lowered.as_text()))


def collectives(compiled):
    return {name for name in COLLECTIVES if re.search(rf" {name}(-start)?\(", compiled.as_text())}


def triton_calls(compiled):
    module = fusion.parse(compiled.as_text())
    instructions = (instruction for computation in module.computations for instruction in computation.instructions)
    return [i for i in instructions if "triton_kernel_call" in i.attributes.get("custom_call_target", "")]


def start_module(name, *arguments, **environment):
    """Run one of this folder's scripts in a process of its own."""
    command = [sys.executable, "-m", f"tests.jax_api.{name}", *map(str, arguments)]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **environment}
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
