"""A loss and its gradient, with the words divided among four H100s: `python -m benchmarks.vocabulary_parallel`.

Every figure is for one device, and is counted from XLA:GPU's compile. No GPU has to be attached.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import fusion
from benchmarks import tables
from fusion.bench.absent_gpu import absent_h100s
from fusion.bench.xla_traffic import bytes_moved, launched
from fusion.hlo import opcodes

TOKENS, WORDS, MOST_TRAFFIC = 8192, 131072, 0.8


class Counts(NamedTuple):
    """In bytes."""

    traffic: int
    scratch: int
    exchanged: int  # the operands of collectives


def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """With a mask, because explicit axes refuse a gather along a sharded dimension."""
    is_label = labels[:, None] == jnp.arange(logits.shape[1])
    return -jnp.where(is_label, jax.nn.log_softmax(logits.astype(jnp.float32)), 0).sum(-1).mean()


def compiled(jit: Callable[..., Any], kind: AxisType, tokens: int = TOKENS, words: int = WORDS) -> Any:
    mesh = Mesh(absent_h100s(4), ("words",), axis_types=(kind,))
    divided, whole = (NamedSharding(mesh, PartitionSpec(*spec)) for spec in ((None, "words"), ()))
    logits = jax.ShapeDtypeStruct((tokens, words), jnp.bfloat16, sharding=divided)
    labels = jax.ShapeDtypeStruct((tokens,), jnp.int32, sharding=whole)
    with jax.set_mesh(mesh):
        return jit(jax.value_and_grad(loss), donate_argnums=0).lower(logits, labels).compile()


def counted(executable: Any) -> Counts:
    traffic = exchanged = 0
    for kernel, times in launched(fusion.parse(executable.as_text()).entry):
        if kernel.opcode.endswith("-done"):
            continue
        if kernel.opcode in opcodes.COLLECTIVES or kernel.opcode == "async-start":
            exchanged += times * sum(operand.shape.bytes for operand in kernel.operands)
        else:
            traffic += times * bytes_moved(kernel)
    return Counts(traffic, executable.memory_analysis().temp_size_in_bytes, exchanged)


def main() -> int:
    print(f"{TOKENS} tokens and {WORDS} words in bf16, counted with jax {jax.__version__}: jax.jit → fusion.jit\n")
    print(tables.header("Axes", "Traffic, MB", "Scratch, MB", "Collectives, MB"))
    is_short = False
    for kind in (AxisType.Explicit, AxisType.Auto):
        theirs, ours = (counted(compiled(jit, kind)) for jit in (jax.jit, partial(fusion.jit, device="h100")))
        print(tables.row(kind.name, *(f"{a / 1e6:.2f} → {b / 1e6:.2f}" for a, b in zip(theirs, ours, strict=True))))
        is_short |= ours.traffic > MOST_TRAFFIC * theirs.traffic
    return int(is_short)


if __name__ == "__main__":
    sys.exit(main())
