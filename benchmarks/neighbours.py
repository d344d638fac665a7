"""Seeded programs, each a diamond between ordinary producers and consumers, with or without its gradient."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

f32 = jnp.float32
_ROW_LENGTHS = (128, 768, 1000, 2048, 4096, 8192, 16384, 32000, 50257, 131072)
_ELEMENTS = (2**24, 2**25, 2**26)
_SMALL_ROW_LENGTHS = (16, 24, 37, 64)
_SMALL_ROWS = (8, 12)


class Argument(NamedTuple):
    type: jax.ShapeDtypeStruct
    limit: int | None  # of an index; None for a float


class Inputs:
    """Gives a step the further arrays that it needs. Without `values`, it only records them in `arguments`."""

    def __init__(self, dtype: Any, values: tuple[Array, ...] | None = None) -> None:
        self.arguments: list[Argument] = []
        self._dtype = dtype
        self._values = values

    def floats(self, *shape: int, dtype: Any = None) -> Array:
        return self._next(Argument(jax.ShapeDtypeStruct(shape, dtype or self._dtype), None))

    def indices(self, *shape: int, limit: int) -> Array:
        return self._next(Argument(jax.ShapeDtypeStruct(shape, jnp.int32), limit))

    def like(self, x: Array) -> Array:
        return self.floats(*x.shape, dtype=x.dtype)

    def per_column(self, x: Array) -> Array:
        return self.floats(x.shape[1], dtype=x.dtype)

    def labels(self, x: Array) -> Array:
        return self.indices(len(x), 1, limit=x.shape[1])

    def _next(self, argument: Argument) -> Array:
        self.arguments.append(argument)
        if self._values is None:
            return jnp.zeros(argument.type.shape, argument.type.dtype)
        return self._values[len(self.arguments) - 1]


Step = Callable[[Array, Inputs], Array]  # from one matrix to the next


def _standardized(x: Array, axis: int = -1) -> Array:
    centred = x.astype(f32) - x.astype(f32).mean(axis, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(axis, keepdims=True) + 1e-5)


def _one_pass_norm(x: Array, new: Inputs) -> Array:
    h = x.astype(f32)
    mean = h.mean(-1, keepdims=True)
    square = (h * h).mean(-1, keepdims=True)
    return ((h - mean) * lax.rsqrt(jnp.maximum(square - mean * mean, 0) + 1e-5) * new.per_column(x)).astype(x.dtype)


def _rms_norm(x: Array, new: Inputs) -> Array:
    h = x.astype(f32)
    return (h * lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6) * new.per_column(x)).astype(x.dtype)


def _cross_entropy(x: Array, new: Inputs) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(x.astype(f32)), new.labels(x), 1)


def _min_max(x: Array, _: Inputs) -> Array:
    least = x.min(-1, keepdims=True)
    return (x - least) / (x.max(-1, keepdims=True) - least + 1)


def _gathered_rows(x: Array, new: Inputs) -> Array:
    return x[new.indices(len(x), limit=len(x))]


def _scattered_rows(x: Array, new: Inputs) -> Array:
    return jnp.zeros_like(x).at[new.indices(len(x), limit=len(x))].add(x)


def _swapped_halves(x: Array, new: Inputs) -> Array:
    half = x.shape[1] // 2
    return x * new.per_column(x) + jnp.concatenate([-x[:, half:], x[:, :half]], 1) * new.per_column(x)


DIAMONDS: dict[str, Step] = {
    "softmax": lambda x, _: jax.nn.softmax(x),
    "f32 softmax": lambda x, _: jax.nn.softmax(x.astype(f32)).astype(x.dtype),
    "column softmax": lambda x, _: jax.nn.softmax(x, 0),
    "log-softmax": lambda x, _: jax.nn.log_softmax(x),
    "logsumexp": lambda x, _: jax.nn.logsumexp(x.astype(f32), 1, keepdims=True),
    "cross-entropy": _cross_entropy,
    "layer norm": lambda x, new: (_standardized(x) * new.per_column(x) + new.per_column(x)).astype(x.dtype),
    "one-pass layer norm": _one_pass_norm,
    "rms norm": _rms_norm,
    "batch norm": lambda x, new: (_standardized(x, 0) * new.per_column(x)).astype(x.dtype),
    "l2 norm": lambda x, _: x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-3),
    "centring": lambda x, _: x - x.mean(-1, keepdims=True),
    "min-max": _min_max,
    "variance": lambda x, _: x.astype(f32).var(-1, keepdims=True),
}
# The first step of a program makes a matrix of the given size.
SOURCES: dict[str, Callable[[int, int, Inputs], Array]] = {
    "argument": lambda rows, columns, new: new.floats(rows, columns),
    "dot": lambda rows, columns, new: new.floats(rows, min(rows, 256)) @ new.floats(min(rows, 256), columns),
    "transpose": lambda rows, columns, new: new.floats(columns, rows).T,
    "broadcast": lambda rows, columns, new: jnp.repeat(new.floats(rows // 4, columns), 4, 0),
    "outer difference": lambda rows, columns, new: new.floats(rows, 1) - new.floats(columns),
    "distances": lambda rows, columns, new: -((new.floats(rows, 1, 3) - new.floats(columns, 3)) ** 2).sum(-1),
    "inner reduction": lambda rows, columns, new: (new.floats(rows, 4, columns) * new.floats(rows, 4, 1)).sum(1),
    "embedding": lambda rows, columns, new: new.floats(rows // 4, columns)[new.indices(rows, limit=rows // 4)],
    "table": lambda rows, columns, new: new.floats(32)[new.indices(rows, columns, limit=32)],
}
# These come before or after the diamond.
NEIGHBOURS: dict[str, Step] = {
    "scale and shift": lambda x, new: x * new.per_column(x) + new.per_column(x),
    "residual": lambda x, new: x + new.like(x),
    "gelu": lambda x, _: jax.nn.gelu(x),
    "gate": lambda x, new: x * jax.nn.sigmoid(new.like(x)),
    "mask": lambda x, new: jnp.where(jnp.arange(x.shape[1]) <= new.labels(x), x, -4),
    "cast": lambda x, _: x.astype(f32),
    "slice": lambda x, _: x[:, : x.shape[1] * 7 // 8],
    "row slice": lambda x, _: x[1:],
    "strided slice": lambda x, _: x[:, ::2],
    "dynamic slice": lambda x, new: lax.dynamic_slice_in_dim(x, new.indices(limit=len(x) // 2), len(x) // 2),
    "pad": lambda x, _: jnp.pad(x, ((0, 0), (1, 2))),
    "concatenate": lambda x, new: jnp.concatenate([x, new.like(x)], 1),
    "stack rows": lambda x, new: jnp.concatenate([new.like(x), x]),
    "flip": lambda x, _: x[:, ::-1],
    "roll": lambda x, _: jnp.roll(x, 3, 1),
    "rotary": _swapped_halves,
    "gather": _gathered_rows,
    "scatter": _scattered_rows,
    "cumsum": lambda x, _: jnp.cumsum(x, 1) / x.shape[1] ** 0.5,
}
SINKS: dict[str, Step] = {
    "result": lambda x, _: x,
    "dot": lambda x, new: x @ new.floats(x.shape[1], min(len(x), 256), dtype=x.dtype),
    "transpose": lambda x, _: x.T,
    "broadcast": lambda x, new: x[:, None] * new.floats(2, 1, dtype=x.dtype),
    "row sum": lambda x, new: (x * new.per_column(x)).sum(1),
    "column sum": lambda x, _: (x * x).sum(0),
    "mean square": lambda x, new: ((x - new.like(x)).astype(f32) ** 2).mean(),
    "row max": lambda x, _: x.max(1),
    "pick": lambda x, new: jnp.take_along_axis(x, new.labels(x), 1),
}
_PER_ROW = ("logsumexp", "cross-entropy", "variance")  # they leave no matrix for a neighbour


class Program(NamedTuple):
    name: str  # says all that it does
    fn: Callable[..., Any]
    arguments: list[Argument]

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [argument.type for argument in self.arguments]


def program(seed: int, small: bool = False) -> Program:
    """A `small` one has the same steps, on a matrix that an interpreter can take."""
    draw = random.Random(seed)
    source = draw.choice(["argument"] * 5 + ["dot"] + list(SOURCES))
    before = draw.sample(list(NEIGHBOURS), draw.randint(0, 2))
    diamond = draw.choice(list(DIAMONDS))
    after = draw.sample(list(NEIGHBOURS), draw.randint(0, 2))
    sink = draw.choice(["result"] * 4 + list(SINKS))
    if diamond in _PER_ROW:
        after = []
        sink = draw.choice(["result", "mean square"])
    has_gradient = draw.random() < 0.5
    dtype = draw.choice([jnp.bfloat16, jnp.bfloat16, jnp.float16, f32, f32])
    columns = draw.choice(_ROW_LENGTHS)
    rows = draw.choice(_ELEMENTS) // columns // 8 * 8
    if small:
        rows = draw.choice(_SMALL_ROWS)
        columns = draw.choice(_SMALL_ROW_LENGTHS)
        dtype = f32
    steps = [*map(NEIGHBOURS.__getitem__, before), DIAMONDS[diamond], *map(NEIGHBOURS.__getitem__, after), SINKS[sink]]

    def run(new: Inputs) -> Array:
        x = SOURCES[source](rows, columns, new)
        for step in steps:
            x = step(x, new)
        return x

    name = f"[{rows},{columns}] {', '.join([source, *before, diamond.upper(), *after, sink])}"
    return as_program(name, run, dtype, has_gradient)


def as_program(name: str, run: Callable[[Inputs], Array], dtype: Any, has_gradient: bool) -> Program:
    """Its arguments are the arrays that `run` asks for, after the cotangent if it has a gradient."""
    recorded = Inputs(dtype)
    result = jax.eval_shape(lambda: run(recorded))
    floats = [number for number, argument in enumerate(recorded.arguments) if argument.limit is None]

    def forward(*values: Array) -> Array:
        return run(Inputs(dtype, values))

    def with_gradient(cotangent: Array, *values: Array) -> Any:
        def of_floats(*chosen: Array) -> Array:
            replaced = dict(zip(floats, chosen, strict=True))
            return forward(*(replaced.get(number, value) for number, value in enumerate(values)))

        output, pull_back = jax.vjp(of_floats, *(values[number] for number in floats))
        return output, pull_back(cotangent)

    name = jnp.dtype(dtype).name + name
    if not has_gradient:
        return Program(name, forward, recorded.arguments)
    cotangent = Argument(jax.ShapeDtypeStruct(result.shape, result.dtype), None)
    return Program(f"{name}, gradient", with_gradient, [cotangent, *recorded.arguments])


def values_for(arguments: list[Argument], seed: int) -> list[np.ndarray]:
    generator = np.random.default_rng(seed)

    def drawn(shape: tuple[int, ...], limit: int | None) -> np.ndarray:
        return generator.normal(size=shape) if limit is None else generator.integers(limit, size=shape)

    return [drawn(each.type.shape, each.limit).astype(each.type.dtype) for each in arguments]
