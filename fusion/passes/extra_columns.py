"""A column that is concatenated to attention's scores, such as a sink, restated as a term of each row statistic.

`max(concatenate(s, c))` becomes `maximum(max(s), c)`, a sum likewise, and a slice takes its own part. The scores then
keep the size that their dots give them.
"""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from fusion.hlo import opcodes, reducers
from fusion.hlo.builder import Builder
from fusion.hlo.indexing import move_objection, padding_of, slice_bounds, slice_text
from fusion.hlo.ir import Instruction, post_order

_MOST_INSTRUCTIONS = 48


class _Part(NamedTuple):
    axis: int
    start: int
    limit: int


class ExtraColumns:
    """Takes a `reduce` or a slice of such rows, and restates it. Both parts of each value are computed only once."""

    def __init__(self) -> None:
        self.parts: dict[tuple[Instruction, _Part], Instruction] = {}

    def restated_reduce(self, builder: Builder, reduce: Instruction) -> Instruction | None:
        if not reducers.starts_neutral(reduce) or reduce.is_annotated or not (found := _parts_of(reduce.operands[0])):
            return None
        if reduce.dimensions != (found[0].axis,):
            return None
        scores, column = (self._part(builder, reduce.operands[0], part) for part in found)
        most = builder.reduce(scores, reduce.operands[1], reduce.dimensions, reduce.callees[0])
        return builder.add(reducers.combiner_of(reduce), reduce.shape, most, builder.reshape(column, reduce.shape.dims))

    def restated_slice(self, builder: Builder, piece: Instruction) -> Instruction | None:
        if piece.is_annotated or move_objection(piece):
            return None
        for part in _parts_of(piece.operands[0]) or ():
            if slice_bounds(piece) == _bounds(piece.operands[0], part):
                return builder.add("copy", piece.shape, self._part(builder, piece.operands[0], part))
        return None

    def _part(self, builder: Builder, value: Instruction, part: _Part) -> Instruction:
        if not value.shape.dims:
            return value
        if (value, part) not in self.parts:
            self.parts[value, part] = self._computed(builder, value, part)
        return self.parts[value, part]

    def _computed(self, builder: Builder, value: Instruction, part: _Part) -> Instruction:
        bounds = _bounds(value, part)
        shape = replace(value.shape, dims=tuple(limit - start for start, limit, _ in bounds))
        if part in (joined := _joined_parts(value)):
            if value.opcode == "concatenate":
                return value.operands[part.start > 0]
            return value.operands[0] if part == joined[0] else builder.broadcast(value.operands[1], shape.dims, ())
        if value.opcode in opcodes.ELEMENTWISE and not value.is_annotated:
            operands = tuple(self._part(builder, operand, part) for operand in value.operands)
            return builder.keep(replace(value, name=builder.names.fresh(value.name), shape=shape, operands=operands))
        varying = (
            zip(value.dimensions, value.operands[0].shape.dims, strict=True) if value.opcode == "broadcast" else None
        )
        if varying is not None and all(axis != part.axis or size == 1 for axis, size in varying):
            return builder.broadcast(value.operands[0], shape.dims, value.dimensions)
        return builder.add("slice", shape, value, slice=slice_text(bounds))


def _parts_of(rows: Instruction) -> tuple[_Part, ...] | None:
    """The scores and the column that these rows are computed from, element by element."""

    def operands(value: Instruction) -> tuple[Instruction, ...]:
        return value.operands if value.opcode in opcodes.ELEMENTWISE or value.opcode in ("reshape", "transpose") else ()

    cone = [rows]
    for value in cone:
        if len(cone) > _MOST_INSTRUCTIONS:
            break
        if (parts := _joined_parts(value)) and value.shape.dims == rows.shape.dims:
            scores = value.operands[value.opcode == "concatenate" and parts[0].start > 0]
            behind = islice(post_order([scores], operands), _MOST_INSTRUCTIONS)
            if any(each.opcode == "dot" and each.shape.size == scores.shape.size for each in behind):
                return parts
        cone += [each for each in value.operands if each not in cone] if value.opcode in opcodes.ELEMENTWISE else []
    return None


def _joined_parts(value: Instruction) -> tuple[_Part, ...]:
    """The long part and then the column, if the instruction puts one column before or after an array."""
    if value.opcode not in ("concatenate", "pad") or len(value.operands) != 2 or move_objection(value):
        return ()
    if value.opcode == "pad":
        padded = [(axis, each) for axis, each in enumerate(padding_of(value)) if any(each)]
        if len(padded) != 1 or padded[0][1] not in ((1, 0, 0), (0, 1, 0)):
            return ()
        axis, is_first = padded[0][0], padded[0][1][0] == 1
    else:
        (axis,) = value.dimensions
        widths = [operand.shape.dims[axis] for operand in value.operands]
        if widths.count(1) != 1:
            return ()
        is_first = widths[0] == 1
    length = value.shape.dims[axis]
    return (
        (_Part(axis, 1, length), _Part(axis, 0, 1))
        if is_first
        else (_Part(axis, 0, length - 1), _Part(axis, length - 1, length))
    )


def _bounds(value: Instruction, part: _Part) -> list[tuple[int, int, int]]:
    return [
        (part.start, part.limit, 1) if axis == part.axis else (0, size, 1) for axis, size in enumerate(value.shape.dims)
    ]
