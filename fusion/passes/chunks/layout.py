"""The shapes that a value takes on its way into a loop, inside it, and on its way out.

| Where | Shape of a `[B,T-1,V]` value with the rows `(0, 1)`, in a loop over `[B,T]` |
| --- | --- |
| as the loop is given it or returns it | `[B,T,V]`: the loop's rows first, with zeros where the value has none |
| a chunk of that | `[C,V]` |
| in the body | `[1,C,V]`: its own rank, so that each instruction keeps its attributes |
"""

from fusion.hlo.builder import Builder
from fusion.hlo.indexing import padding_text, slice_text
from fusion.hlo.ir import Instruction
from fusion.hlo.shape import Shape
from fusion.passes.chunks.rows import ChunkAxes, Dims


def dims_in_body(dims: Dims, rows: ChunkAxes, chunk: int) -> Dims:
    return tuple(chunk if axis == rows.axes[-1] else 1 if axis in rows.axes else n for axis, n in enumerate(dims))


def with_all_rows(builder: Builder, value: Instruction, rows: ChunkAxes, loop_dims: Dims) -> Instruction:
    """The form in which a loop is given a value."""
    others = rows.others(value)
    rank = len(rows.dims)
    value = _transposed(builder, value, _rows_first(rows, value.shape.rank))
    kept = [n for n, axis in enumerate(rows.axes) if axis is not None] + list(range(rank, rank + len(others)))
    value = builder.broadcast(value, rows.dims + others, kept)
    for window in reversed(rows.windows):
        gaps = [(start, n - start - by * (size - 1) - 1, by - 1) for n, start, by, size in zip(*window, strict=True)]
        shape = Shape(value.shape.dtype, window.dims + others)
        part = builder.reshape(value, window.sizes + others)
        padding = padding_text(gaps + [(0, 0, 0)] * len(others))
        value = builder.add("pad", shape, part, builder.zero(shape.dtype), padding=padding)
    return builder.reshape(value, loop_dims + others)


def with_own_rows(builder: Builder, value: Instruction, rows: ChunkAxes, original: Instruction) -> Instruction:
    """The inverse of `with_all_rows`."""
    others = rows.others(original)
    for window in rows.windows:
        starts = window.starts + (0,) * len(others)
        strides = window.strides + (1,) * len(others)
        value = sliced(builder, builder.reshape(value, window.dims + others), starts, strides, window.sizes + others)
    order = _rows_first(rows, original.shape.rank)
    return _transposed(builder, builder.reshape(value, rows.dims + others), [order.index(a) for a in sorted(order)])


def into_body(builder: Builder, chunk: Instruction, rows: ChunkAxes, dims: Dims) -> Instruction:
    """A chunk as the body holds a value of the shape `dims`."""
    major = sum(axis not in rows.axes for axis in range(rows.own_axes[-1]))
    order = [*range(1, major + 1), 0, *range(major + 1, chunk.shape.rank)]
    return builder.reshape(_transposed(builder, chunk, order), dims_in_body(dims, rows, chunk.shape.dims[0]))


def out_of_body(builder: Builder, value: Instruction, rows: ChunkAxes) -> Instruction:
    """The inverse of `into_body`."""
    axis = rows.own_axes[-1]
    others = rows.others(value)
    major = sum(each not in rows.axes for each in range(axis))
    chunk = value.shape.dims[axis]
    squeezed = builder.reshape(value, (*others[:major], chunk, *others[major:]))
    return _transposed(builder, squeezed, [major, *range(major), *range(major + 1, squeezed.shape.rank)])


def sliced(builder: Builder, value: Instruction, starts: Dims, strides: Dims, sizes: Dims) -> Instruction:
    if sizes == value.shape.dims:
        return value
    bounds = [(start, start + by * (n - 1) + 1, by) for start, by, n in zip(starts, strides, sizes, strict=True)]
    return builder.add("slice", Shape(value.shape.dtype, sizes), value, slice=slice_text(bounds))


def _rows_first(rows: ChunkAxes, rank: int) -> list[int]:
    return [*rows.own_axes, *(axis for axis in range(rank) if axis not in rows.axes)]


def _transposed(builder: Builder, value: Instruction, order: list[int]) -> Instruction:
    return value if order == sorted(order) else builder.transpose(value, order)
