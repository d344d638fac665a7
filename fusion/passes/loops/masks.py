"""Moves the code of masks and fills into the loop, checkpoint or barrier whose attention reads them.

JAX hoists what is the same in every iteration out of a differentiated scan, and passes it in at the scores' size. A
kernel in the body could neither generate such a mask nor skip the bodies that it hides.
"""

from collections.abc import Iterable

from fusion.hlo.ir import post_order
from fusion.passes.loops.graph import Boundary, Copier, Input, Role, Value
from fusion.passes.loops.scores import CHEAP, cheap_operands


def sink_masks(ingredients: Iterable[Value]) -> None:
    """Outer inputs must come first, so that a mask sinks through one boundary after another."""
    costs: dict[Value, int] = {}  # the bytes that must be passed in for a body to have the value
    recomputed: set[Value] = set()
    copiers: dict[Boundary, Copier] = {}
    for inner in ingredients:
        if not isinstance(source := inner.source, Input) or source.role is not Role.WHOLE:
            continue
        outer = source.outer.current
        boundary = source.boundary
        for value in post_order([outer], lambda value: [] if value in costs else cheap_operands(value)):
            if value not in costs:
                costs[value] = cost_of_passing(value)
                from_operands = sum(costs[o] for o in cheap_operands(value))
                if value.opcode in CHEAP and from_operands <= costs[value]:
                    costs[value] = from_operands
                    recomputed.add(value)
        if outer in recomputed:
            copier = copiers.setdefault(boundary, Copier(boundary.body, recomputed, boundary.inside))
            inner.replacement = copier.copy(outer)
            boundary.mark_changed()


def cost_of_passing(value: Value) -> int:
    """Its bytes. A scalar counts as free, so that it never decides where an array is computed."""
    return value.shape.bytes if value.shape.size > 1 else 0
