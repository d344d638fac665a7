"""Gathers and scatters of one element per row (labels), restated as masks and row reductions."""

import math

from fusion.hlo import dtypes, opcodes, reducers
from fusion.hlo.builder import Builder
from fusion.hlo.indexing import FILLS_WITH_NAN
from fusion.hlo.ir import Instruction
from fusion.hlo.literals import splat_value
from fusion.hlo.shape import Shape
from fusion.region.axes import ROW, AxisMap, Digit, Digits, before_view, split

# Not HLO's: on a scatter translated from JAX, says that an index out of range is clamped, and not dropped.
CLAMPS_INDICES = "clamps_indices"

_ATTRIBUTES = {  # indexed operand axes, operand batch axes, index batch axes
    "gather": ("start_index_map", "operand_batching_dims", "start_indices_batching_dims"),
    "scatter": ("scatter_dims_to_operand_dims", "input_batching_dims", "scatter_indices_batching_dims"),
}


def restated_pick(builder: Builder, instruction: Instruction) -> Instruction | None:
    pick = as_pick(instruction)
    return (_gather if instruction.opcode == "gather" else _scatter)(builder, instruction, *pick) if pick else None


def as_pick(instruction: Instruction) -> tuple[int, Instruction] | None:
    """The picked axis and the value that holds its indices, if every other axis is walked in order."""
    opcode = instruction.opcode
    if instruction.is_annotated or not instruction.shape.is_array:
        return None
    if opcode == "scatter" and (len(instruction.operands) != 3 or not reducers.combiner(instruction)):
        return None
    array, indices = instruction.operands[:2]
    indexed, batched, index_batched = map(instruction.integers, _ATTRIBUTES[opcode])
    vector_axis = instruction.integers("index_vector_dim")
    is_stacked = indices.opcode == "concatenate" and indices.dimensions == vector_axis and len(indexed) > 1
    components = indices.operands if is_stacked else (indices,)
    picked = instruction if opcode == "gather" else instruction.operands[2]
    rows = picked.shape.size
    if (
        len(components) != len(indexed)
        or len(batched) != len(index_batched)
        or any(component.shape.size != rows for component in components)
        or indices.shape.dtype not in dtypes.INTEGERS
        or picked.shape.dtype != array.shape.dtype
        or not array.shape.size
        or _beyond_units(picked.shape) != _beyond_units(components[0].shape)
        or not set(indexed + batched) <= set(range(array.shape.rank))
        or not set(index_batched) <= set(range(indices.shape.rank))
    ):
        return None
    index_map = split((Digit(ROW, rows),), components[0].shape.dims)
    assert index_map is not None
    walked: dict[int, Digits | None] = {a: index_map[b] for a, b in zip(batched, index_batched, strict=True)}
    walked |= {axis: _counts(component, index_map) for axis, component in zip(indexed, components, strict=True)}
    free = [axis for axis in indexed if walked[axis] is None] or list(indexed[-1:])  # the labels may be an iota too
    if len(free) != 1 or array.shape.dims[free[0]] == 1:
        return None
    others = [axis for axis in range(array.shape.rank) if axis != free[0]]
    in_order = split((Digit(ROW, rows),), [array.shape.dims[axis] for axis in others])
    if in_order != tuple(walked.get(axis, ()) for axis in others):
        return None
    if [array.shape.dims[axis] for axis in others if array.shape.dims[axis] != 1] != _beyond_units(picked.shape):
        return None
    return free[0], components[indexed.index(free[0])]


def _beyond_units(shape: Shape) -> list[int]:
    return [size for size in shape.dims if size != 1]


def _counts(value: Instruction, axis_map: AxisMap) -> Digits | None:
    """The digits that an index spells, if it is an iota; None if it is data."""
    while True:
        if splat_value(value) == 0:
            return ()
        if value.opcode == "iota":
            counts_exactly = value.shape.dtype in dtypes.INTEGERS and dtypes.bits(value.shape.dtype) >= 32
            return axis_map[value.integers("iota_dimension")[0]] if counts_exactly else None
        if value.opcode in opcodes.VIEWS and (earlier := before_view(value, axis_map)) is not None:
            value, axis_map = value.operands[0], earlier
        elif value.opcode == "convert" and value.shape.dtype in ("s32", "u32", "s64", "u64"):
            value = value.operands[0]
        elif _wraps_negatives(value):
            value = value.operands[2]
        else:
            return None


def _wraps_negatives(value: Instruction) -> bool:
    """Whether it is `select(i < 0, anything, i)`, which is `i` for an iota."""
    if value.opcode != "select" or (test := value.operands[0]).opcode != "compare":
        return False
    lhs, rhs = test.operands
    return test.attributes["direction"] == "LT" and lhs is value.operands[2] and splat_value(rhs) == 0


def _gather(builder: Builder, gather: Instruction, axis: int, indices: Instruction) -> Instruction:
    array, kept, dtype = gather.operands[0], gather.shape.dims, gather.shape.dtype
    length, before = array.shape.dims[axis], math.prod(array.shape.dims[:axis])
    # Give the array the result's dimensions around the picked one, so that the reduction has the result's shape.
    axis = next(i for i in range(len(kept) + 1) if math.prod(kept[:i]) == before)
    dims = (*kept[:axis], length, *kept[axis:])
    index = _row_indices(builder, indices, kept)
    clamped = _clamped(builder, index, length)
    values = builder.reshape(array, dims)
    if FILLS_WITH_NAN in gather.attributes:
        one, nan = (builder.splat(dtype, literal, kept) for literal in ("1", "nan"))
        factor = builder.add("select", one.shape, _equal(builder, clamped, index), one, nan)
        values = builder.add("multiply", values.shape, values, _spread(builder, factor, dims, axis))
    zero = "-0" if dtype in dtypes.FLOATS else "0"  # adding -0 changes no number, where adding 0 changes -0
    zeros = builder.splat(dtype, zero, dims)
    masked = builder.add("select", zeros.shape, _hits(builder, clamped, dims, axis), values, zeros)
    adder = reducers.make_reducer("or" if dtype == "pred" else "add", dtype)
    return builder.reduce(masked, builder.scalar(dtype, zero), [axis], adder)


def _scatter(builder: Builder, scatter: Instruction, axis: int, indices: Instruction) -> Instruction:
    array, _, updates = scatter.operands
    dims, opcode = array.shape.dims, reducers.combiner(scatter)
    assert opcode
    kept = dims[:axis] + dims[axis + 1 :]
    updated = builder.add(opcode, array.shape, array, _spread(builder, builder.reshape(updates, kept), dims, axis))
    # An index out of range hits no column, so its update is dropped, as HLO's scatter drops it.
    index = _row_indices(builder, indices, kept)
    hits = _hits(
        builder, _clamped(builder, index, dims[axis]) if CLAMPS_INDICES in scatter.attributes else index, dims, axis
    )
    return builder.add("select", array.shape, hits, updated, array)


def _row_indices(builder: Builder, indices: Instruction, dims: tuple[int, ...]) -> Instruction:
    index = builder.reshape(indices, dims)
    return index if dtypes.bits(index.shape.dtype) >= 32 else builder.convert(index, "s32")


def _clamped(builder: Builder, index: Instruction, length: int) -> Instruction:
    first, last = (builder.splat(index.shape.dtype, str(bound), index.shape.dims) for bound in (0, length - 1))
    return builder.add("clamp", index.shape, first, index, last)


def _spread(builder: Builder, per_row: Instruction, dims: tuple[int, ...], axis: int) -> Instruction:
    return builder.broadcast(per_row, dims, [kept for kept in range(len(dims)) if kept != axis])


def _hits(builder: Builder, index: Instruction, dims: tuple[int, ...], axis: int) -> Instruction:
    position = builder.add("iota", Shape(index.shape.dtype, dims), iota_dimension=str(axis))
    return _equal(builder, position, _spread(builder, index, dims, axis))


def _equal(builder: Builder, lhs: Instruction, rhs: Instruction) -> Instruction:
    return builder.add("compare", lhs.shape.with_dtype("pred"), lhs, rhs, direction="EQ")
