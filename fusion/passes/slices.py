"""Slices of values that come from iotas alone, such as `tril(ones((n, n)))[:t, :t]`, as the same code on a window."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from fusion.hlo import dtypes, opcodes
from fusion.hlo.builder import Builder
from fusion.hlo.indexing import move_objection, slice_bounds
from fusion.hlo.ir import Instruction
from fusion.hlo.literals import format_scalar, uniform_value
from fusion.hlo.shape import Shape

_MOST_INSTRUCTIONS = 64
_INDEX_TYPES = ("s32", "u32", "s64", "u64")


class _Span(NamedTuple):
    """The elements `start + stride * n` of one dimension."""

    size: int
    start: Instruction | int = 0  # an s32 scalar, if only the running program knows it
    stride: int = 1


def restated_slice(builder: Builder, instruction: Instruction) -> Instruction | None:
    if instruction.is_annotated or move_objection(instruction) or not _is_generated(instruction.operands[0]):
        return None
    spans = _static_spans(instruction) if instruction.opcode == "slice" else _dynamic_spans(builder, instruction)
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
        operands = tuple(window(operand, _before(value, operand, spans)) for operand in value.operands)
        return builder.keep(replace(value, name=builder.names.fresh(value.name), shape=shape, operands=operands))

    return builder.add("reshape", instruction.shape, window(instruction.operands[0], spans))


def _is_generated(value: Instruction) -> bool:
    cone = [value]
    for each in cone:
        if each.opcode == "reshape":
            is_movable = _long_dims(each.shape) == _long_dims(each.operands[0].shape)
        else:
            is_movable = each.opcode in opcodes.ELEMENTWISE or each.opcode in ("broadcast", "iota", "transpose")
        is_plain = each.shape.is_array and not each.shape.dynamic_dims and max(each.shape.dims, default=0) < 2**31
        if not is_plain or each.is_annotated or len(cone) > _MOST_INSTRUCTIONS:
            return False
        if not is_movable and uniform_value(each) is None:
            return False
        if each.opcode == "bitcast-convert" and dtypes.bits(each.shape.dtype) != dtypes.bits(
            each.operands[0].shape.dtype
        ):
            return False
        cone += [operand for operand in dict.fromkeys(each.operands) if operand not in cone]
    return True


def _long_dims(shape: Shape) -> list[int]:
    return [size for size in shape.dims if size != 1]


def _static_spans(instruction: Instruction) -> tuple[_Span, ...]:
    bounds = zip(instruction.shape.dims, slice_bounds(instruction), strict=True)
    return tuple(_Span(size, start, stride) for size, (start, _, stride) in bounds)


def _dynamic_spans(builder: Builder, instruction: Instruction) -> tuple[_Span, ...] | None:
    if (starts := clamped_starts(builder, instruction)) is None:
        return None
    return tuple(_Span(size, starts.get(axis, 0)) for axis, size in enumerate(instruction.shape.dims))


def clamped_starts(builder: Builder, dynamic_slice: Instruction) -> dict[int, Instruction] | None:
    """For each dimension that it shortens, the start as an s32, clamped so that the slice lies within its operand."""
    whole, *starts = dynamic_slice.operands
    if any(start.shape.dtype not in _INDEX_TYPES for start in starts):
        return None
    clamped = {}
    for axis, (start, size, length) in enumerate(zip(starts, dynamic_slice.shape.dims, whole.shape.dims, strict=True)):
        if size < length:
            least, most = (builder.scalar(start.shape.dtype, str(limit)) for limit in (0, length - size))
            clamped[axis] = builder.convert(builder.add("clamp", start.shape, least, start, most), "s32")
    return clamped


def _before(user: Instruction, operand: Instruction, spans: tuple[_Span, ...]) -> tuple[_Span, ...]:
    """The window of an operand."""
    if user.opcode == "transpose":
        return tuple(spans[user.dimensions.index(axis)] for axis in range(len(spans)))
    if user.opcode == "broadcast":
        axes = zip(user.dimensions, operand.shape.dims, strict=True)
        return tuple(spans[axis] if size > 1 else _Span(1) for axis, size in axes)
    if user.opcode == "reshape":
        long = iter(span for span, size in zip(spans, user.shape.dims, strict=True) if size != 1)
        return tuple(next(long) if size != 1 else _Span(1) for size in operand.shape.dims)
    return spans if operand.shape.dims else ()


def _positions(builder: Builder, spans: tuple[_Span, ...], axis: int) -> Instruction:
    shape, (_, start, stride) = Shape("s32", tuple(span.size for span in spans)), spans[axis]
    positions = builder.add("iota", shape, iota_dimension=str(axis))
    if stride != 1:
        positions = builder.add("multiply", shape, positions, builder.splat("s32", str(stride), shape.dims))
    if start == 0:
        return positions
    offset = builder.scalar("s32", str(start)) if isinstance(start, int) else start
    return builder.add("add", shape, positions, builder.broadcast(offset, shape.dims, ()))
