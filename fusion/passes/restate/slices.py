"""Slices of values that come from iotas alone, such as `tril(ones((n, n)))[:t, :t]`, as the same code on a window.

An update of a constant array, which is what `jax.grad` makes of a dynamic slice, is restated as a slice of a pad.
"""

from functools import cache
from typing import NamedTuple

from fusion.hlo import opcodes
from fusion.hlo.builder import Builder
from fusion.hlo.indexing import MAY_BE_SHARDED, move_objection, padding_text, slice_bounds, updated_window
from fusion.hlo.ir import Instruction, integer_list, nearest
from fusion.hlo.links import links
from fusion.hlo.literals import format_scalar, splat_value, uniform_value
from fusion.hlo.shape import Shape

_MOST_INSTRUCTIONS = 64
_POINTWISE = opcodes.ELEMENTWISE | {"broadcast", "iota", "transpose"}
_INDEX_TYPES = ("s32", "u32", "s64", "u64")


class _Span(NamedTuple):
    """The elements `start + stride * n` of one dimension."""

    size: int
    start: Instruction | int = 0  # an s32 scalar, if only the running program knows it
    stride: int = 1


def as_window(instruction: Instruction, builder: Builder) -> Instruction | None:
    if move_objection(instruction) or not _is_generated(instruction.operands[0]):
        return None
    spans = _spans(builder, instruction)
    whole = instruction.operands[0].shape
    if spans is None or instruction.shape.dtype != whole.dtype or not 0 < instruction.shape.size <= whole.size:
        return None

    @cache
    def window(value: Instruction, spans: tuple[_Span, ...]) -> Instruction:
        shape = Shape(value.shape.dtype, tuple(span.size for span in spans))
        if (literal := uniform_value(value)) is not None:
            return builder.splat(shape.dtype, format_scalar(literal), shape.dims)
        if value.opcode == "iota":
            return builder.convert(_positions(builder, spans, value.integers("iota_dimension")[0]), shape.dtype)
        operands = [window(operand, _before(value, n, spans)) for n, operand in enumerate(value.operands)]
        return builder.like(value, shape, operands)

    return builder.add("reshape", instruction.shape, window(instruction.operands[0], spans))


def update_as_slice(instruction: Instruction, builder: Builder) -> Instruction | None:
    """With room for every start on both sides of the update, a later start is an earlier slice."""
    if MAY_BE_SHARDED in instruction.attributes or len(instruction.operands) < 2:
        return None
    whole, update = instruction.operands[:2]
    window = updated_window(instruction)
    shape = instruction.shape
    fill = splat_value(whole)
    if fill is None or move_objection(window) or whole.shape.dims != shape.dims or not 0 < shape.size < 2**30:
        return None
    if shape.dtype != update.shape.dtype or (starts := _clamped_starts(builder, window)) is None:
        return None
    room = [length - size for length, size in zip(shape.dims, update.shape.dims, strict=True)]
    mirrored = [builder.scalar("s32", str(each)) for each in room]
    for axis, start in starts.items():
        mirrored[axis] = builder.add("subtract", Shape("s32"), mirrored[axis], start)
    roomy = Shape(shape.dtype, tuple(length + each for length, each in zip(shape.dims, room, strict=True)))
    padding = padding_text([(each, each, 0) for each in room])
    padded = builder.add("pad", roomy, update, builder.scalar(shape.dtype, format_scalar(fill)), padding=padding)
    return builder.add("dynamic-slice", shape, padded, *mirrored, dynamic_slice_sizes=integer_list(shape.dims))


def _is_generated(value: Instruction) -> bool:
    cone = nearest(value, lambda each: each.operands if _has_windows(each) else (), _MOST_INSTRUCTIONS)
    return len(cone) < _MOST_INSTRUCTIONS and all(map(_has_windows, cone))


def _has_windows(value: Instruction) -> bool:
    """Whether the same instruction gives a window of it from windows of its operands."""
    shape = value.shape
    if value.is_annotated or not shape.is_array or shape.dynamic_dims or max(shape.dims, default=0) >= 2**31:
        return False
    if value.opcode == "reshape":
        return shape.long_dims == value.operands[0].shape.long_dims
    if value.opcode == "bitcast-convert":
        return shape.dims == value.operands[0].shape.dims
    return value.opcode in _POINTWISE or uniform_value(value) is not None


def _spans(builder: Builder, instruction: Instruction) -> tuple[_Span, ...] | None:
    if instruction.opcode == "slice":
        bounds = zip(instruction.shape.dims, slice_bounds(instruction), strict=True)
        return tuple(_Span(size, start, stride) for size, (start, _, stride) in bounds)
    if (starts := _clamped_starts(builder, instruction)) is None:
        return None
    return tuple(_Span(size, starts.get(axis, 0)) for axis, size in enumerate(instruction.shape.dims))


def _clamped_starts(builder: Builder, dynamic_slice: Instruction) -> dict[int, Instruction] | None:
    """For each dimension that it shortens, the start as an s32, clamped so that the slice lies within its operand."""
    whole, *starts = dynamic_slice.operands
    if any(start.shape.dtype not in _INDEX_TYPES for start in starts):
        return None
    sizes = enumerate(zip(dynamic_slice.shape.dims, whole.shape.dims, strict=True))
    lasts = {axis: length - size for axis, (size, length) in sizes if size < length}
    return {axis: builder.convert(builder.clamp(starts[axis], last), "s32") for axis, last in lasts.items()}


def _before(user: Instruction, position: int, spans: tuple[_Span, ...]) -> tuple[_Span, ...]:
    """The window of an operand."""
    dims = user.operands[position].shape.dims
    if user.opcode == "reshape":
        long = iter(span for span, size in zip(spans, user.shape.dims, strict=True) if size != 1)
        return tuple(next(long) if size != 1 else _Span(1) for size in dims)
    by_axis = {link.operands[position]: span for link, span in zip(links(user), spans, strict=True)}
    return tuple(by_axis.get(axis, _Span(1)) for axis in range(len(dims)))


def _positions(builder: Builder, spans: tuple[_Span, ...], axis: int) -> Instruction:
    shape = Shape("s32", tuple(span.size for span in spans))
    _, start, stride = spans[axis]
    positions = builder.iota("s32", shape.dims, axis)
    if stride != 1:
        positions = builder.add("multiply", shape, positions, builder.splat("s32", str(stride), shape.dims))
    if start == 0:
        return positions
    offset = builder.scalar("s32", str(start)) if isinstance(start, int) else start
    return builder.add("add", shape, positions, builder.broadcast(offset, shape.dims, ()))
