"""A column that is concatenated to attention's scores, such as a sink, restated as a term of each row statistic.

`max(concatenate(s, c))` becomes `maximum(max(s), c)`, a sum likewise, and a slice takes its own part. The scores then
keep the size that their dots give them.
"""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from fusion.hlo import opcodes, reducers
from fusion.hlo.indexing import move_objection, padding_of, slice_bounds, slice_text
from fusion.hlo.ir import Instruction, nearest
from fusion.hlo.links import links
from fusion.hlo.rewriting import Rewriter

_MOST_INSTRUCTIONS = 48


class _Part(NamedTuple):
    axis: int
    start: int
    limit: int


def reduce_by_parts(reduce: Instruction, builder: Rewriter) -> Instruction | None:
    parts = _parts_of(reduce.operands[0]) if "concatenate" in builder.opcodes else ()
    if not parts or reduce.dimensions != (parts[0].axis,) or not reducers.starts_neutral(reduce):
        return None
    scores = _part(builder, reduce.operands[0], parts[0])
    column = _part(builder, reduce.operands[0], parts[1])
    most = builder.reduce(scores, reduce.operands[1], reduce.dimensions, reduce.callees[0])
    return builder.add(reducers.combiner_of(reduce), reduce.shape, most, builder.reshape(column, reduce.shape.dims))


def slice_as_part(piece: Instruction, builder: Rewriter) -> Instruction | None:
    for part in _parts_of(piece.operands[0]) if "concatenate" in builder.opcodes else ():
        if not move_objection(piece) and slice_bounds(piece) == _bounds(piece.operands[0], part):
            return builder.add("copy", piece.shape, _part(builder, piece.operands[0], part))
    return None


def _part(builder: Rewriter, value: Instruction, part: _Part) -> Instruction:
    if (value, part) not in builder.shared:
        builder.shared[value, part] = _computed(builder, value, part) if value.shape.dims else value
    return builder.shared[value, part]


def _computed(builder: Rewriter, value: Instruction, part: _Part) -> Instruction:
    bounds = _bounds(value, part)
    shape = replace(value.shape, dims=tuple(limit - start for start, limit, _ in bounds))
    if part in (joined := _joined_parts(value)):
        if value.opcode == "concatenate":
            return value.operands[1 if part.start > 0 else 0]
        return value.operands[0] if part == joined[0] else builder.broadcast(value.operands[1], shape.dims, ())
    if value.opcode in opcodes.ELEMENTWISE and not value.is_annotated:
        return builder.like(value, shape, [_part(builder, operand, part) for operand in value.operands])
    if value.opcode == "broadcast" and links(value)[part.axis].operands == (None,):
        return builder.broadcast(value.operands[0], shape.dims, value.dimensions)
    return builder.add("slice", shape, value, slice=slice_text(bounds))


def _parts_of(rows: Instruction) -> tuple[_Part, ...]:
    """The scores and the column that these rows are computed from, element by element."""

    def operands(value: Instruction, views: Container[str] = ()) -> tuple[Instruction, ...]:
        return value.operands if value.opcode in opcodes.ELEMENTWISE or value.opcode in views else ()

    for value in nearest(rows, operands, _MOST_INSTRUCTIONS):
        if (parts := _joined_parts(value)) and value.shape.dims == rows.shape.dims:
            scores = value.operands[1 if value.opcode == "concatenate" and parts[0].start > 0 else 0]
            behind = nearest(scores, lambda each: operands(each, ("reshape", "transpose")), _MOST_INSTRUCTIONS)
            if any(each.opcode == "dot" and each.shape.size == scores.shape.size for each in behind):
                return parts
    return ()


def _joined_parts(value: Instruction) -> tuple[_Part, ...]:
    """The long part and then the column, if the instruction puts one column before or after an array."""
    if value.opcode not in ("concatenate", "pad") or len(value.operands) != 2 or move_objection(value):
        return ()
    if value.opcode == "pad":
        padded = [(axis, each) for axis, each in enumerate(padding_of(value)) if any(each)]
        if len(padded) != 1 or padded[0][1] not in ((1, 0, 0), (0, 1, 0)):
            return ()
        [(axis, padding)] = padded
        is_first = padding[0] == 1
    else:
        (axis,) = value.dimensions
        widths = [operand.shape.dims[axis] for operand in value.operands]
        if widths.count(1) != 1:
            return ()
        is_first = widths[0] == 1
    length = value.shape.dims[axis]
    if is_first:
        return _Part(axis, 1, length), _Part(axis, 0, 1)
    return _Part(axis, 0, length - 1), _Part(axis, length - 1, length)


def _bounds(value: Instruction, part: _Part) -> list[tuple[int, int, int]]:
    return [
        (part.start, part.limit, 1) if axis == part.axis else (0, size, 1) for axis, size in enumerate(value.shape.dims)
    ]
