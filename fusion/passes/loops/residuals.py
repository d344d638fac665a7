"""Lets a backward loop recompute the residuals of the scores' size that its forward loop stacks.

The forward loop then stacks what they are made from: queries, keys, and the results of row reductions, which are never
recomputed. Slice `i` of a residual depends only on slice `i` of those, so the order of either loop does not matter.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from fusion.hlo.ir import post_order
from fusion.passes.loops.graph import Body, Boundary, Copier, Input, Kind, Operation, Output, Role, Value
from fusion.passes.loops.masks import cost_of_passing
from fusion.passes.loops.scores import CHEAP, cheap_operands

# Who reads each value; None stands for an operation, or for the program's caller.
_Readers = defaultdict[Value, list[Input | Output | None]]


def recompute_residuals(program: Body, scores: Collection[Value], ingredients: Collection[Value]) -> dict[Value, Value]:
    """Returns the new copies of the scores' dots, each with its original."""
    readers = _readers(program)
    copiers: list[Copier] = []
    score_axes = {_long_axes(value) for value in scores}
    factors = {operand for value in scores if value.opcode == "dot" for operand in value.operands}
    with_attention: set[Boundary | None] = set()

    def belongs_to_attention(value: Value) -> bool:
        is_ingredient = value in ingredients or (value.opcode == "reshape" and value.operands[0] in ingredients)
        return value not in factors and (is_ingredient or _long_axes(value) in score_axes)

    for boundary in program.boundaries():
        if boundary.kind is Kind.BARRIER:
            continue
        results = (result for node in boundary.body.nodes if isinstance(node, Operation) for result in node.results)
        if boundary not in with_attention and not any(result in scores for result in results):
            continue
        with_attention.add(boundary.parent.owner)
        stacks = [output for output in boundary.outputs if output.role is Role.STACKED]
        needed = {s.inner.current for s in stacks if not _is_only_sliced(s.outer, 1, readers)}
        stacked = {
            s.inner.current: s.inner.current not in needed and belongs_to_attention(s.inner.current) for s in stacks
        }
        recomputed = _worth_recomputing(stacked, scores)
        start = _Stop(boundary.body, lambda value: _Held(value, ()), recomputed, copiers)
        for stack in stacks:
            if (residual := stack.inner.current) in recomputed and residual not in needed:
                _deliver(residual, stack.outer, 1, start.past(stack), readers)
    copies = (pair for copier in copiers for pair in copier.copies.items())
    return {copy: value for value, copy in copies if value in scores and value.opcode == "dot"}


def _long_axes(value: Value) -> tuple[int, ...]:
    return tuple(sorted(value.shape.long_dims))


def _worth_recomputing(stacked: dict[Value, bool], scores: Collection[Value]) -> set[Value]:
    """The values to compute again, out of all that the stacked ones are made from. `stacked` says which may go."""
    costs: dict[Value, int] = {}  # the bytes that must be newly stacked for the backward loop to have the value
    largest: dict[Value, int] = {}  # the most elements in one of those stacks, but for a mask such as dropout's
    recomputed: set[Value] = set()

    def earlier(value: Value) -> list[Value]:
        if value in scores:
            return value.operands
        return cheap_operands(value) if stacked.get(value, True) else []

    for value in post_order(stacked, earlier):
        operands = earlier(value)
        own = cost_of_passing(value)
        costs[value] = sum(costs[operand] for operand in operands)
        largest[value] = max((largest[operand] for operand in operands), default=0)
        if value in scores:
            if value.opcode == "dot":
                largest[value] = 0
            is_recomputed = largest[value] < value.shape.size and all(o in recomputed for o in operands if o in scores)
        elif value in stacked:
            gains = costs[value] < own or (value.opcode == "reshape" and costs[value] == own)
            is_recomputed = stacked[value] and value.opcode in CHEAP and gains
        else:
            is_recomputed = value.opcode in CHEAP and costs[value] <= own
        if is_recomputed:
            recomputed.add(value)
        elif value in stacked or _entry_of(value):
            costs[value] = 0
            largest[value] = 0
        else:
            costs[value] = own
            largest[value] = 0 if value.shape.dtype == "pred" else value.shape.size
    return recomputed


def _entry_of(value: Value) -> Input | None:
    """The input of a loop that a value is, if it can be had outside the loop too."""
    source = value.source
    is_input = isinstance(source, Input) and source.boundary.kind is Kind.LOOP and source.role is not Role.CARRIED
    return source if is_input and isinstance(source, Input) else None


def _readers(program: Body) -> _Readers:
    readers: _Readers = defaultdict(list)
    plainly_read = program.outputs
    for body in program.bodies():
        for node in body.in_order():
            if isinstance(node, Operation):
                plainly_read += node.operands
                continue
            for entry in node.inputs:
                readers[entry.outer.current].append(entry)
            for output in node.outputs:
                readers[output.inner.current].append(output)
                plainly_read += [output.buffer] if output.buffer else []
    for value in plainly_read:
        readers[value].append(None)
    return readers


def _is_only_sliced(value: Value, depth: int, readers: _Readers) -> bool:
    """Whether loops take off all `depth` stacked axes before anything else reads the value."""

    def slices(reader: Input | Output | None) -> bool:
        if isinstance(reader, Input) and reader.role is not Role.CARRIED:
            return _is_only_sliced(reader.inner, depth - (reader.role is Role.STACKED), readers)
        if isinstance(reader, Output) and reader.role is Role.STACKED:
            return _is_only_sliced(reader.outer, depth + 1, readers)
        return False

    return depth == 0 or all(map(slices, readers[value]))


class _Held(NamedTuple):
    value: Value
    varies: tuple[bool, ...]  # for each loop that it has left, innermost first: whether it has an axis for that loop


class _Stop:
    """A body on the way from a forward body to a backward one. `find` gives a forward value as this body has it."""

    def __init__(
        self, body: Body, find: Callable[[Value], _Held], recomputed: set[Value], copiers: list[Copier]
    ) -> None:
        self._find = find
        self._recomputed = recomputed
        self._copiers = copiers
        self._next: dict[tuple[Boundary, Role, type], _Stop] = {}
        self.copier = Copier(body, recomputed, lambda value: find(value).value)
        copiers.append(self.copier)

    def past(self, crossing: Input | Output) -> "_Stop":
        boundary = crossing.boundary
        role = crossing.role

        def entered(wanted: Value) -> _Held:
            value, varies = self._find(wanted)
            if role is Role.WHOLE:
                return _Held(boundary.inside(value), varies)
            return _Held(boundary.inside(value, Role.STACKED if varies[-1] else Role.WHOLE), varies[:-1])

        def left(wanted: Value) -> _Held:
            value, varies = self._find(wanted)
            if entry := _entry_of(value):
                return _Held(entry.outer.current, (*varies, entry.role is Role.STACKED))
            return _Held(boundary.stack_of(value), (*varies, True))

        if (key := (boundary, role, type(crossing))) not in self._next:
            boundary.mark_changed()
            body, find = (boundary.body, entered) if isinstance(crossing, Input) else (boundary.parent, left)
            self._next[key] = _Stop(body, find, self._recomputed, self._copiers)
        return self._next[key]


def _deliver(residual: Value, value: Value, depth: int, stop: _Stop, readers: _Readers) -> None:
    """Recompute `residual` wherever `value`, which is it with `depth` stacked axes, has lost the last of them."""
    if depth == 0:
        value.replacement = stop.copier.copy(residual)
    for reader in readers[value]:
        # With no axis left it still enters a checkpoint, whose policy may have saved the scores.
        if isinstance(reader, Input) and (depth or reader.boundary.kind is not Kind.LOOP):
            _deliver(residual, reader.inner, depth - (reader.role is Role.STACKED), stop.past(reader), readers)
        elif isinstance(reader, Output) and depth:
            _deliver(residual, reader.outer, depth + 1, stop.past(reader), readers)
