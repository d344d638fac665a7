"""Primitives that no kernel computes, but which a loop can run on a chunk."""

from collections.abc import Iterator
from typing import Any

import jax.extend.core as jex
from jax import lax

from fusion.compat import jax_internals
from fusion.hlo.ir import Instruction, integer_list
from fusion.passes.chunks.pieces import STANDS_FOR, WORKS_ALONG

_ELEMENTWISE = "bessel_i0e bessel_i1e digamma erf_inv erfc igamma igammac integer_pow lgamma nextafter select_n"
_ALONG_AN_AXIS = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "top_k")
_SCATTERS = ("scatter", "scatter_add", "scatter_sub", "scatter_mul", "scatter_min", "scatter_max")


def without_split(equation: jex.JaxprEqn) -> Iterator[jex.JaxprEqn]:
    """A split as slices, since those of rows have different windows."""
    if equation.primitive.name != "split":
        yield equation
        return
    axis = equation.params["axis"]
    start = 0
    for part in equation.outvars:
        aval: Any = part.aval
        starts = tuple(start * (n == axis) for n in range(aval.ndim))
        limits = tuple(first + size for first, size in zip(starts, aval.shape, strict=True))
        params = {"start_indices": starts, "limit_indices": limits, "strides": None}
        yield equation.replace(primitive=lax.slice_p, params=params, outvars=[part])
        start += aval.shape[axis]


def describe(instruction: Instruction, equation: jex.JaxprEqn) -> None:
    """Say in an opaque instruction's attributes how it indexes its operands, where we know."""
    if "equation" not in instruction.attributes or equation.effects or jax_internals.is_placed(equation):
        return
    name = equation.primitive.name.replace("-", "_")
    params = equation.params
    notes = {}
    if name in _ELEMENTWISE.split():
        notes = {WORKS_ALONG: "{}"}
    elif name in _ALONG_AN_AXIS:
        notes = {WORKS_ALONG: integer_list([params["axis"]])}
    elif name in ("rev", "sort"):
        notes = {WORKS_ALONG: integer_list(params["dimensions"] if name == "rev" else [params["dimension"]])}
    elif name in ("reshard", "sharding_constraint"):
        notes = {"custom_call_target": '"Sharding"'}
    elif name == "pad":
        notes = {"padding": "x".join("_".join(map(str, gaps)) for gaps in params["padding_config"])}
    elif name in ("dynamic_slice", "dynamic_update_slice"):
        notes = {STANDS_FOR: instruction.opcode}
    elif name == "gather" or name in _SCATTERS:
        notes = {key: integer_list(axes) for key, axes in params["dimension_numbers"]._asdict().items()}
        notes["input_batching_dims"] = notes["operand_batching_dims"]
        notes["index_vector_dim"] = str(instruction.operands[1].shape.rank - 1)
        notes[STANDS_FOR] = "gather" if name == "gather" else "scatter"
        instruction.opcode = "custom-call"  # or with these attributes it would pass for one that fuses
    instruction.attributes = {**instruction.attributes, **notes}
