"""Seeded programs, each a chain of matrix products with cheap code around them, with or without its gradient."""

import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.neighbours import DIAMONDS, NEIGHBOURS, SINKS, Inputs, Program, Step, as_program, f32

_WIDTHS = (32, 64, 96, 128, 128, 192, 256, 512, 1024, 4096)
_GROWTHS = (0.25, 1, 2, 4, 4)
_LENGTHS = (49, 256, 1000, 2048, 4096)
_ELEMENTS = (2**24, 2**25, 2**26)  # of the largest matrix
_SMALL_WIDTHS = (16, 24, 40)
_SMALL_LENGTHS = (20, 48, 70)


class Choices(NamedTuple):
    """What a chain is made of. Each kind uses some of them."""

    hidden: int  # the width of a projection
    length: int  # of a sequence, whose rows see one another
    activation: str
    mask: str
    norm: str


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda x: x * 0.5,
    "relu": jax.nn.relu,
    "squared relu": lambda x: jax.nn.relu(x) ** 2,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "softmax": jax.nn.softmax,
}
# Each takes the weights, and how far each key lies behind its query.
MASKS: dict[str, Callable[[Array, Array, Inputs], Array]] = {
    "no mask": lambda x, behind, new: x,
    "causal": lambda x, behind, new: jnp.where(behind >= 0, x, 0),
    "window": lambda x, behind, new: jnp.where((behind >= 0) & (behind < len(behind) // 4), x, 0),
    "decay": lambda x, behind, new: x * jnp.exp(-jnp.abs(behind) / 16),
    "lengths": lambda x, behind, new: x * (jnp.arange(len(behind)) <= new.indices(len(x), 1, 1, limit=len(behind))),
    "weighted": lambda x, behind, new: x * new.floats(*behind.shape),
}
_NORMS = ("layer norm", "one-pass layer norm", "rms norm", "l2 norm")
_NEIGHBOURS = ("scale and shift", "residual", "gelu", "gate", "cast", "gather", "rotary")
_SINKS = ("transpose", "row sum", "column sum", "mean square")


def _projected(x: Array, width: int, new: Inputs) -> Array:
    return x @ new.floats(x.shape[1], width, dtype=x.dtype) * x.shape[1] ** -0.5


def _two_products(x: Array, chosen: Choices, new: Inputs) -> Array:
    queries = x.reshape(-1, chosen.length, x.shape[1])
    scores = jnp.matmul(queries, new.like(queries).mT, preferred_element_type=f32) * x.shape[1] ** -0.5
    positions = jnp.arange(chosen.length)
    weights = MASKS[chosen.mask](ACTIVATIONS[chosen.activation](scores), positions[:, None] - positions, new)
    return (weights.astype(x.dtype) @ new.like(queries)).reshape(x.shape) * chosen.length**-0.5


def _mlp(x: Array, chosen: Choices, new: Inputs) -> Array:
    hidden = ACTIVATIONS[chosen.activation](_projected(x, chosen.hidden, new) + new.floats(chosen.hidden))
    return _projected(hidden, x.shape[1], new)


def _gate(x: Array, chosen: Choices, new: Inputs) -> Array:
    return ACTIVATIONS[chosen.activation](_projected(x, chosen.hidden, new)) * _projected(x, chosen.hidden, new)


def _normed(x: Array, chosen: Choices, new: Inputs) -> Array:
    return DIAMONDS[chosen.norm](x, new)


CHAINS: dict[str, Callable[[Array, Choices, Inputs], Array]] = {
    "{activation}, {mask} between two products of {length}": _two_products,
    "{activation} MLP of {hidden}": _mlp,
    "{norm}, {activation} MLP of {hidden}, residual": lambda x, c, new: x + _mlp(_normed(x, c, new), c, new),
    "{activation} gated MLP of {hidden}": lambda x, c, new: _projected(_gate(x, c, new), x.shape[1], new),
    "{activation} gate of {hidden}": _gate,
    "{norm}, dot to {hidden}": lambda x, c, new: _projected(_normed(x, c, new), c.hidden, new),
    "{norm}, {activation} gate of {hidden}": lambda x, c, new: _gate(_normed(x, c, new), c, new),
    "dot to {hidden}, {norm}": lambda x, c, new: _normed(_projected(x, c.hidden, new), c, new),
}


def chain(seed: int, small: bool = False) -> Program:
    """A `small` one has the same steps, on matrices that an interpreter can take."""
    draw = random.Random(seed)
    kind = draw.choice([*CHAINS, *[next(iter(CHAINS))] * 3])
    before = draw.sample(_NEIGHBOURS, draw.randint(0, 1))
    after = draw.sample(_NEIGHBOURS, draw.randint(0, 1))
    sink = draw.choice(["result"] * 6 + list(_SINKS))
    parts = draw.choice(list(ACTIVATIONS)), draw.choice(list(MASKS)), draw.choice(_NORMS)
    has_gradient = draw.random() < 0.5
    dtype = draw.choice([jnp.bfloat16, jnp.bfloat16, jnp.bfloat16, jnp.float16, f32])
    width = draw.choice(_SMALL_WIDTHS if small else _WIDTHS)
    chosen = Choices(int(width * draw.choice(_GROWTHS)), draw.choice(_SMALL_LENGTHS if small else _LENGTHS), *parts)
    widest = max(width, chosen.length if CHAINS[kind] is _two_products else chosen.hidden)
    rows = chosen.length * (2 if small else max(draw.choice(_ELEMENTS) // widest // chosen.length, 1))
    steps: list[Step] = [NEIGHBOURS[name] for name in before]
    steps.append(lambda x, new: CHAINS[kind](x, chosen, new))
    steps += [*(NEIGHBOURS[name] for name in after), SINKS[sink]]

    def run(new: Inputs) -> Array:
        x = new.floats(rows, width)
        for step in steps:
            x = step(x, new)
        return x

    name = f"[{rows},{width}] {', '.join([*before, kind.format(**chosen._asdict()).upper(), *after, sink])}"
    return as_program(name, run, f32 if small else dtype, has_gradient)
