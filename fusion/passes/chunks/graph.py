"""What the rewrite asks about a computation: who reads a value, and what kind of value it is."""

import math
from collections.abc import Callable
from functools import cached_property

from fusion.hlo import opcodes
from fusion.hlo.ir import Computation, Instruction, gathered, post_order
from fusion.hlo.links import dims_of
from fusion.passes.chunks.loop import LOOP
from fusion.passes.chunks.pieces import divisible_links
from fusion.passes.chunks.rows import MOVES

_CHEAP = opcodes.ELEMENTWISE | opcodes.VIEWS | set(MOVES)
_COMPUTING = opcodes.PRODUCTS | opcodes.CONTROL_FLOW | {LOOP}
_UNPACKING = ("dynamic-slice", "get-tuple-element", "opt-barrier", "tuple")


class Graph:
    """A computation, with the facts that tell logits from weights. HLO does not say which is which.

    A projection is a matrix product that makes its rows wider, as a language head's `x @ w` does. Its gradient
    `x.T @ d_logits` is none: that has the shape of a weight.
    """

    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.users = computation.users()

    @cached_property
    def generated(self) -> set[Instruction]:
        """Values such as masks and one-hot labels, which come from broadcasts and iotas and are cheap to repeat."""
        return self._made_of(lambda each: each.opcode in _CHEAP)

    @cached_property
    def cheap(self) -> set[Instruction]:
        """What a loop computes where it could read it: the generated values, their sums, and what comes of those."""
        return self._made_of(lambda each: each.opcode in _CHEAP or (each.opcode == "reduce" and each.shape.is_array))

    def _made_of(self, is_allowed: Callable[[Instruction], bool]) -> set[Instruction]:
        def joins(each: Instruction, found: set[Instruction]) -> bool:
            is_source = each.opcode in ("broadcast", "iota") or (each.opcode == "constant" and not each.shape.dims)
            return is_source or (is_allowed(each) and found.issuperset(each.operands))

        return gathered(self.computation.instructions, joins)

    @cached_property
    def activations(self) -> set[Instruction]:
        """What comes from a matrix product, or from a call or loop that may hold one."""
        products = (each for each in self.computation.instructions if each.opcode in _COMPUTING)
        return set(post_order(products, self.users.__getitem__))

    @cached_property
    def _weight_sizes(self) -> set[int]:
        """Those of the arguments and of the weights, which gradients and an optimiser's state have too."""
        parameters = self.computation.parameters
        arguments = post_order(parameters, lambda each: (u for u in self.users[each] if u.opcode in _UNPACKING))
        return {each.shape.size for each in (*arguments, *self._weights)}

    @cached_property
    def _dots(self) -> list[Instruction]:
        return [each for each in self.computation.instructions if each.opcode == "dot" and divisible_links(each)]

    @cached_property
    def _weights(self) -> set[Instruction]:
        """A weight may come from a product too, as when a low-rank update is merged into it."""
        arguments = {_long_dims(parameter) for parameter in self.computation.parameters}
        return {
            operand
            for dot in self._dots
            for operand in dot.operands
            if operand not in self.generated
            if operand not in self.activations or (_long_dims(operand) in arguments and _is_largest(dot))
        }

    @cached_property
    def _projections(self) -> dict[Instruction, Instruction]:
        """For each value, the largest projection that it comes from through values of about its own size."""
        projections: dict[Instruction, Instruction] = {}
        weights = set(map(_long_dims, self._weights))
        dots = set(self._dots)
        for each in self.computation.instructions:
            sources = {operand: projections[operand] for operand in each.operands if operand in projections}
            if each in dots and _widens(each, sources, weights):
                projections[each] = each
            elif sources and each.opcode not in _COMPUTING:
                large = (projection for operand, projection in sources.items() if 2 * _size(operand) > _size(each))
                if projection := max(large, key=_size, default=None):
                    projections[each] = projection
        return projections

    def is_like_a_weight(self, value: Instruction) -> bool:
        """The limit does not apply to these."""
        return value.shape.size in self._weight_sizes and not self.projection_of(value)

    def is_projection(self, value: Instruction) -> bool:
        return self._projections.get(value) is value

    def projection_of(self, value: Instruction) -> Instruction | None:
        """The projection whose result it is a variant of, as probabilities are of logits."""
        projection = self._projections.get(value)
        return projection if projection and _size(value) > min(map(_size, projection.operands)) else None


def _widens(dot: Instruction, projections: dict[Instruction, Instruction], weights: set[tuple[int, ...]]) -> bool:
    """`projections` has those that its operands come from."""
    dims = _long_dims(dot)
    if any(
        _size(dot) < _size(operand) or dims in map(_long_dims, projection.operands)
        for operand, projection in projections.items()
    ):
        return False
    # With as many tokens as the projection has inputs, the logits have the shape of their own weight.
    is_like_a_weight = dims in weights.difference(map(_long_dims, dot.operands))
    return not is_like_a_weight and _size(dot) > min(map(_size, dot.operands))


def _is_largest(dot: Instruction) -> bool:
    return _size(dot) > max(map(_size, dot.operands))


def _size(value: Instruction) -> int:
    return math.prod(dims_of(value))


def _long_dims(value: Instruction) -> tuple[int, ...]:
    return tuple(sorted(value.shape.long_dims))
