"""Copies of a region with other sizes, other layouts or other axes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from fusion.hlo import opcodes
from fusion.hlo.indexing import attributes_at_size
from fusion.hlo.ir import Instruction
from fusion.hlo.rewriting import Rewriter, copy_with
from fusion.hlo.shape import Shape
from fusion.region.axes import Digit, Digits, flatten
from fusion.region.factors import Factors
from fusion.region.region import Region


def with_digits(region: Region, moved: Callable[[Digit], Digits]) -> Region:
    """The same body, with each digit of each map replaced."""
    maps = {name: tuple(flatten(map(moved, digits)) for digits in axis_map) for name, axis_map in region.maps.items()}
    return Region(region.body, maps)


def resized(region: Region, factors: Factors, sizes: Mapping[Digit, int]) -> Region:
    """The same instructions, where some factors of the axes have other sizes."""
    moved = with_digits(region, lambda digit: (factors.shrunk(digit, sizes),))

    def shape_of(value: Instruction) -> Shape:
        return replace(value.shape, dims=tuple(math.prod(d.size for d in digits) for digits in moved.map_of(value)))

    return _with_shapes(moved, shape_of)


def with_layouts(region: Region, orders: Mapping[Instruction, tuple[int, ...]]) -> Region:
    """The same region, with some operands or results stored in another order of dimensions, major to minor."""
    if not orders:
        return region
    return _with_shapes(region, lambda v: replace(v.shape, layout=orders[v][::-1]) if v in orders else v.shape)


def _with_shapes(region: Region, shape_of: Callable[[Instruction], Shape]) -> Region:
    def reshape(copy: Instruction, rewriter: Rewriter) -> None:
        if copy.opcode == "tuple":
            copy.shape = Shape.tuple_of(operand.shape for operand in copy.operands)
        else:
            copy.shape = shape_of(rewriter.original)
        if copy.opcode in opcodes.MOVES:
            copy.attributes = attributes_at_size(rewriter.original, copy.shape.dims)

    return Region(copy_with(region.body, reshape), region.maps)
