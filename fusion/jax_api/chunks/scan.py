"""A loop over chunks as a `lax.scan`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fusion.compat.arrays import numpy_dtype
from fusion.hlo import reducers
from fusion.passes.chunks.loop import Loop

Arrays = list[jax.Array]

_COMBINE: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "add": lax.add,
    "multiply": lax.mul,
    "maximum": lax.max,
    "minimum": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
}


def scan_chunks(loop: Loop, body: Callable[[Arrays], Arrays], stripes: int, inputs: Sequence[jax.Array]) -> Arrays:
    """The loop's outputs, from its inputs or from one device's shards of them.

    The rows are viewed as `stripes` runs, and a chunk takes equally many from each. An automatic mesh most likely
    gives each device one such run, so then no rows move between devices.
    """
    stripes = math.gcd(stripes, loop.row_count, loop.chunk)
    rank = len(loop.rows.dims)
    length = loop.row_count // stripes  # of a stripe
    step = loop.chunk // stripes  # the length of its part in a chunk

    def trip(outputs: Arrays, first_new: jax.Array) -> tuple[Arrays, None]:
        start = jnp.minimum(first_new, length - step)

        def chunk_of(array: jax.Array) -> jax.Array:
            striped = array.reshape(stripes, length, *array.shape[rank:])
            chunk = lax.dynamic_slice_in_dim(striped, start, step, 1, allow_negative_indices=False)
            return chunk.reshape(loop.chunk, *array.shape[rank:])

        def updated(output: jax.Array, part: jax.Array, combiner: str | None) -> jax.Array:
            if combiner:
                return _COMBINE[combiner](output, part)
            striped = part.reshape(stripes, step, *part.shape[1:])
            return lax.dynamic_update_slice_in_dim(output, striped, start, 1, allow_negative_indices=False)

        is_new = lax.broadcasted_iota(start.dtype, (stripes, step), 1) >= first_new - start
        chunks = [chunk_of(x) if has_rows else x for x, has_rows in zip(inputs, loop.has_rows, strict=True)]
        return list(map(updated, outputs, body([is_new.ravel(), *chunks]), loop.combiners)), None

    initial = [
        jnp.full(part.dims, reducers.neutral_value(combiner, part.dtype), numpy_dtype(part.dtype))
        if combiner
        else jnp.zeros((stripes, length, *part.dims[1:]), numpy_dtype(part.dtype))
        for part, combiner in zip(loop.body.root.shape.elements, loop.combiners, strict=True)
    ]
    starts = lax.iota(jnp.int32, loop.trips) * step
    if jax.sharding.get_abstract_mesh().manual_axes:  # a carry has the same type on every trip
        types = jax.make_jaxpr(trip)(initial, starts[0]).out_avals
        initial = list(map(varying_like, initial, types))
    outputs = zip(lax.scan(trip, initial, starts)[0], loop.combiners, strict=True)
    shards = (x.shape[:rank] for x, has_rows in zip(inputs, loop.has_rows, strict=True) if has_rows)
    row_dims = next(shards, loop.rows.dims)
    return [x if combiner else x.reshape(*row_dims, *x.shape[2:]) for x, combiner in outputs]


def varying_like(array: jax.Array, aval: Any) -> jax.Array:
    """Inside a `shard_map`, a type says over which mesh axes its value varies."""
    missing = aval.mat.varying - jax.typeof(array).mat.varying
    return lax.pcast(array, tuple(missing), to="varying") if missing else array
