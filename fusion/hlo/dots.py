"""The axes of a `dot`."""

from typing import NamedTuple

from fusion.hlo.inference import ShapeError, check_axes
from fusion.hlo.ir import Instruction


class Side(NamedTuple):
    """One operand's axes. The result has the batch axes, then the free ones of each side."""

    batch: tuple[int, ...]
    contracted: tuple[int, ...]
    free: tuple[int, ...]


def sides(dot: Instruction) -> tuple[Side, Side]:
    def side(name: str, operand: Instruction) -> Side:
        batch = dot.integers(f"{name}_batch_dims")
        contracted = dot.integers(f"{name}_contracting_dims")
        return Side(batch, contracted, tuple(a for a in range(operand.shape.rank) if a not in batch + contracted))

    return side("lhs", dot.operands[0]), side("rhs", dot.operands[1])


def is_well_formed(dot: Instruction) -> bool:
    if len(dot.operands) != 2:
        return False
    try:
        check_dot(dot)
    except ShapeError:
        return False
    return True


def check_dot(dot: Instruction) -> None:
    """Raise ShapeError unless the attributes and the three shapes go together."""
    sizes = []
    for side, operand in zip(sides(dot), dot.operands, strict=True):
        check_axes(side.batch + side.contracted, operand.shape)
        sizes.append(Side(*(tuple(operand.shape.dims[axis] for axis in axes) for axes in side)))
    lhs, rhs = sizes
    if (lhs.batch, lhs.contracted) != (rhs.batch, rhs.contracted) or dot.shape.dims != lhs.batch + lhs.free + rhs.free:
        raise ShapeError("its dimension numbers disagree with its shapes")
