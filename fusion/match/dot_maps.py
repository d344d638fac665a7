"""The axis maps of a dot, from the map of the one array of the three that has the scores' size."""

from fusion.hlo.dots import sides
from fusion.hlo.ir import Instruction
from fusion.match.roles import Use
from fusion.region.axes import AxisMap, Digits, laid_over


def inner_operands(dot: Instruction, axis_map: AxisMap, head: str) -> list[Use]:
    """The operands of a dot that gives scores. It sums over the axis `head`."""
    uses, done = [], len(sides(dot)[0].batch)
    for operand, side in zip(dot.operands, sides(dot), strict=True):
        summed = laid_over(head, [operand.shape.dims[axis] for axis in side.contracted])
        batch, free = axis_map[: len(side.batch)], axis_map[done : done + len(side.free)]
        uses.append((operand, _in_order((side.batch, batch), (side.free, free), (side.contracted, summed))))
        done += len(side.free)
    return uses


def outer_maps(dot: Instruction, weights: Use, head: str) -> tuple[AxisMap, list[Use]]:
    """The map of a dot that reads scores, and the uses of its operands. The other operand brings the axis `head`."""
    order = 1 if dot.operands[0] is weights[0] else -1
    (ours, theirs), values = sides(dot)[::order], dot.operands[::order][1]
    batch, contracted, free = (tuple(weights[1][axis] for axis in axes) for axes in ours)
    brought = laid_over(head, [values.shape.dims[axis] for axis in theirs.free])
    values_map = _in_order((theirs.batch, batch), (theirs.contracted, contracted), (theirs.free, brought))
    lhs, rhs = (free, brought)[::order]
    return batch + lhs + rhs, [weights, (values, values_map)][::order]


def _in_order(*placed: tuple[tuple[int, ...], AxisMap]) -> AxisMap:
    """A map from groups of dimensions, each with its digits."""
    by_axis: dict[int, Digits] = {}
    for axes, digits in placed:
        by_axis |= zip(axes, digits, strict=True)
    return tuple(by_axis[axis] for axis in sorted(by_axis))
