"""An argmax or argmin, restated as the extremum and the least index that has it."""

import math
import operator
from collections.abc import Callable
from typing import Any

from fusion.hlo import dtypes, reducers
from fusion.hlo.ir import Computation, Instruction, past_views
from fusion.hlo.literals import format_scalar, splat_value
from fusion.hlo.rewriting import Rewriter

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
    "tuple": lambda *elements: elements,
}


def as_least_index(element: Instruction, builder: Rewriter) -> Instruction | None:
    """As in XLA, a NaN wins, and the first of equal values. The `reduce` of the indices keeps the original's name."""
    reduce = element.operands[0]
    if reduce.opcode != "reduce" or len(reduce.operands) != 4 or element.integers("index") != (1,):
        return None
    values, indices, worst, first = reduce.operands
    dims = values.shape.dims
    axes = reduce.dimensions
    if reduce.is_annotated or len(builder.users[builder.original.operands[0]]) != 1 or not values.shape.size:
        return None
    combiner = _combiner(reduce.callees[0], values.shape.dtype)
    if not combiner or not _counts(indices, axes):
        return None
    if splat_value(worst) != reducers.neutral_value(combiner, values.shape.dtype) or splat_value(first) != 0:
        return None
    best = builder.reduce(values, worst, axes, reducers.make_reducer(combiner, values.shape.dtype))
    is_best = builder.compare("EQ", values, builder.spread(best, dims, axes))
    is_nan = builder.compare("NE", values, values)
    none = builder.scalar(indices.shape.dtype, format_scalar(dtypes.integer_range(indices.shape.dtype)[1]))
    hits = builder.add("or", is_best.shape, is_best, is_nan)
    candidates = builder.add("select", indices.shape, hits, indices, builder.broadcast(none, dims, ()))
    least = builder.reduce(candidates, none, axes, reducers.make_reducer("minimum", indices.shape.dtype))
    least.stand_in_for(reduce)
    return builder.add("copy", element.shape, least)


def _counts(indices: Instruction, axes: tuple[int, ...]) -> bool:
    """Whether they are an iota along the one reduced axis, in a type that holds them all."""
    iota = past_views(indices)
    if iota.opcode != "iota" or len(axes) != 1 or indices.shape.dtype not in dtypes.INTEGERS:
        return False
    if indices.shape.dims[axes[0]] > dtypes.integer_range(indices.shape.dtype)[1]:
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
    pairs = [(1.5, 2.5), (2.5, 1.5), (1.5, 1.5)]
    if dtype in dtypes.FLOATS:
        pairs += [(math.nan, 1.5), (1.5, math.nan)]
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
