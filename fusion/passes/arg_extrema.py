"""An argmax or argmin, restated as the extremum and the least index that has it."""

import math
import operator
from collections.abc import Callable
from typing import Any

from fusion.hlo import dtypes, reducers
from fusion.hlo.builder import Builder
from fusion.hlo.ir import Computation, Instruction, past_views
from fusion.hlo.literals import format_scalar, splat_value

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
    "tuple": lambda *elements: elements,
}


def restated_arg_extremum(builder: Builder, element: Instruction) -> Instruction | None:
    """As in XLA, a NaN wins, and the first of equal values. The `reduce` of the indices keeps the original's name."""
    reduce = element.operands[0]
    if reduce.opcode != "reduce" or len(reduce.operands) != 4 or element.integers("index") != (1,):
        return None
    values, indices, worst, first = reduce.operands
    dtype, axes, combiner = values.shape.dtype, reduce.dimensions, _combiner(reduce.callees[0], values.shape.dtype)
    if not combiner or reduce.is_annotated or indices.shape.dtype not in dtypes.INTEGERS or not values.shape.size:
        return None
    if (splat_value(worst), splat_value(first)) != (reducers.neutral_value(combiner, dtype), 0) or not _counts(
        indices, axes
    ):
        return None
    dims, flags = values.shape.dims, values.shape.with_dtype("pred")
    best = builder.reduce(values, worst, axes, reducers.make_reducer(combiner, dtype))
    spread = builder.broadcast(best, dims, [axis for axis in range(len(dims)) if axis not in axes])
    is_best, is_nan = (
        builder.add("compare", flags, values, b, direction=d) for b, d in ((spread, "EQ"), (values, "NE"))
    )
    none = builder.scalar(indices.shape.dtype, format_scalar(dtypes.integer_range(indices.shape.dtype)[1]))
    hits = builder.add("or", flags, is_best, is_nan)
    candidates = builder.add("select", indices.shape, hits, indices, builder.broadcast(none, dims, ()))
    least = builder.reduce(candidates, none, axes, reducers.make_reducer("minimum", indices.shape.dtype))
    least.name, least.source, least.location = reduce.name, reduce.source, reduce.location
    return builder.add("copy", element.shape, least)


def _counts(indices: Instruction, axes: tuple[int, ...]) -> bool:
    """Whether they are an iota along the one reduced axis, in a type that holds them all."""
    iota, dims = past_views(indices), indices.shape.dims
    if iota.opcode != "iota" or len(axes) != 1 or dims[axes[0]] > dtypes.integer_range(indices.shape.dtype)[1]:
        return False
    (counted,) = iota.integers("iota_dimension")
    is_spread = indices.opcode == "broadcast" and indices.operands[0] is iota
    return (indices is iota or is_spread) and (indices.dimensions[counted] if is_spread else counted) == axes[0]


def _combiner(reducer: Computation, dtype: str) -> str | None:
    """A reducer that only compares and selects is known by what it does for each order of its inputs."""
    steps = [each for each in reducer.instructions if each.opcode != "parameter"]
    names = [each.attributes.get("direction", "") if each.opcode == "compare" else each.opcode for each in steps]
    is_plain = set(names) <= _OPERATIONS.keys() and all(each.attributes.get("type") != "TOTALORDER" for each in steps)
    if not is_plain or len(reducer.parameters) != 4 or dtype not in dtypes.FLOATS | dtypes.INTEGERS:
        return None
    pairs = [(1.5, 2.5), (2.5, 1.5), (1.5, 1.5), *([(math.nan, 1.5), (1.5, math.nan)] * (dtype in dtypes.FLOATS))]
    cases = [((a, i), (b, j)) for a, b in pairs for i, j in ((0, 1), (1, 0))]

    def winner(lhs: tuple[float, int], rhs: tuple[float, int]) -> Any:
        known: dict[Instruction, Any] = dict(zip(reducer.parameters, (*lhs, *rhs), strict=True))
        for step, name in zip(steps, names, strict=True):
            known[step] = _OPERATIONS[name](*map(known.__getitem__, step.operands))
        return known[reducer.root]

    def does_as(sign: int) -> bool:
        def rank(entry: tuple[float, int]) -> tuple[float, int]:
            return -math.inf if math.isnan(entry[0]) else sign * entry[0], entry[1]

        return all(winner(*case) == min(case, key=rank) for case in cases)

    return "maximum" if does_as(-1) else "minimum" if does_as(1) else None
