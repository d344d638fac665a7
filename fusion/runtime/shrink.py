"""The same region over a smaller space, for the interpreter. Each axis stays an axis, so none can be confused."""

import math
from collections.abc import Mapping
from dataclasses import replace

from fusion.hlo.convolutions import Convolution, Labelled, window_text
from fusion.hlo.ir import Instruction
from fusion.hlo.shape import Shape
from fusion.match.convolutions import operand_maps
from fusion.region.axes import COLUMN, ROW, AxisMap, Digit
from fusion.region.factors import Factors
from fusion.region.region import Region
from fusion.schedule.heads import Heads
from fusion.schedule.schedule import ceil_div

_MOST_POSITIONS = 640  # queries, and keys: several tiles of each
_LONGEST_SIDE = {1: 150, 2: 13, 3: 6}  # of an image, by its rank
_MOST_IMAGES = 2


def shrink_rows(region: Region, most_rows: int) -> Region:
    """To about `most_rows` rows in all."""
    factors = Factors(region)
    sizes = {factor: factor.size for factor in sorted(factors.resizable) if factor.axis == ROW}
    fixed = region.space.rows // math.prod(sizes.values())
    while fixed * math.prod(sizes.values()) > most_rows and max(sizes.values(), default=0) > 3:
        longest = max(sizes, key=sizes.__getitem__)
        sizes[longest] = sizes[longest] // 2 | 1  # odd, so that the last tile is ragged
    return _resized(region, factors, sizes)


def shrink_attention(region: Region) -> Region:
    """To two of each batch and head axis, and fewer queries and keys. A ragged length stays ragged."""
    factors, heads, sizes = Factors(region), Heads(region), dict[Digit, int]()
    for axis in (ROW, COLUMN):
        along = [factor for factor in sorted(factors.resizable) if factor.axis == axis]
        sizes |= {factor: 2 for factor in along if factor.size > 2}
        if longest := max((f for f in along if not heads.is_shared(f)), key=lambda f: f.size, default=None):
            sizes[longest] = min(longest.size, _MOST_POSITIONS - bool(longest.size % 128))
    return _resized(region, factors, sizes)


def shrink_convolution(region: Region) -> Region:
    """To fewer and smaller images, with the same channels, strides, dilations and padding."""
    assert region.convolution
    whole, factors, sizes = Convolution.of(region.convolution), Factors(region), {}
    limits = dict.fromkeys(whole.windows, _LONGEST_SIDE[len(whole.windows)]) | {"b": _MOST_IMAGES, "i": _MOST_IMAGES}
    for label, digits in zip(whole.result.labels, region.map_of(region.convolution), strict=True):
        if whole.is_channels_last and label in limits and digits and digits[0] in factors.resizable:
            sizes[digits[0]] = min(digits[0].size, limits[label])
    smaller = _resized(region, factors, sizes)
    assert smaller.convolution
    instruction, maps = smaller.convolution, dict(smaller.maps)
    outputs = _sizes(Labelled(instruction.shape, whole.result.labels))
    rhs = {
        label: size if whole.is_channels_last else min(size, limits.get(label, size))
        for label, size in _sizes(whole.rhs).items()
    }
    lhs, windows = {"b": outputs["b"] * whole.batch_groups, "f": rhs["i"] * whole.feature_groups}, []
    for label, window in whole.windows.items():
        cut = (whole.result.size(label) - outputs[label]) * window.stride + (
            window.size - rhs[label]
        ) * window.rhs_dilation
        lhs[label] = max(whole.lhs.size(label) - ceil_div(cut, window.lhs_dilation), 1)
        high = window.high + (whole.lhs.size(label) - lhs[label]) * window.lhs_dilation - cut
        windows.append(window._replace(size=rhs[label], high=high))
    instruction.attributes = {**instruction.attributes, "window": window_text(windows)}
    for operand, array, by_label in zip(instruction.operands, (whole.lhs, whole.rhs), (lhs, rhs), strict=True):
        operand.shape = replace(operand.shape, dims=tuple(by_label[label] for label in array.labels))
    maps |= {operand.name: axis_map for operand, axis_map in operand_maps(instruction, maps[instruction.name])}
    return replace(smaller, maps=maps)


def _sizes(array: Labelled) -> dict[str, int]:
    return dict(zip(array.labels, array.shape.dims, strict=True))


def _resized(region: Region, factors: Factors, sizes: Mapping[Digit, int]) -> Region:
    maps: dict[str, AxisMap] = {
        name: tuple(tuple(factors.shrunk(digit, sizes) for digit in digits) for digits in axis_map)
        for name, axis_map in region.maps.items()
    }
    new: dict[Instruction, Instruction] = {}
    for instruction in region.body.instructions:
        copy = new[instruction] = instruction.rewired(new)
        if copy.opcode == "tuple":
            copy.shape = Shape.tuple_of(operand.shape for operand in copy.operands)
        else:
            copy.shape = replace(copy.shape, dims=tuple(math.prod(d.size for d in dim) for dim in maps[copy.name]))
    body = replace(region.body, instructions=list(new.values()), root=new[region.body.root])
    return Region(factors.shrunk_space(sizes), body, maps)
