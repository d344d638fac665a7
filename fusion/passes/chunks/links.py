"""The axes along which an instruction can be computed piece by piece."""

import re
from dataclasses import replace
from typing import NamedTuple

from fusion.hlo import opcodes, reducers
from fusion.hlo.dots import sides
from fusion.hlo.ir import Instruction
from fusion.passes.picks import as_pick

# Not HLO's. On an instruction that is opaque to kernels, these say how it indexes its operands:
STANDS_FOR = "stands_for"  # as this opcode does, with that opcode's attributes
WORKS_ALONG = "works_along"  # it needs these axes whole, and treats the elements of all others alike

_ALONG_DIMENSIONS = ("reverse", "sort")
_GATHER = ("offset_dims", "collapsed_slice_dims", "start_index_map", "operand_batching_dims")
_SCATTER = ("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims", "input_batching_dims")


class Link(NamedTuple):
    """One such axis: element `n` along it needs only element `n` of each operand that has it.

    `dot(x[N,H], w[H,V])` has `Link(0, (0, None))`, `Link(1, (None, 1))` and `Link(None, (1, 0))`.
    """

    result: int | None  # None if the instruction sums over it
    operands: tuple[int | None, ...]  # None for an operand that does not have it


def dims_of(value: Instruction) -> tuple[int, ...]:
    """For several results, as of an argmax, those of the first."""
    return value.shape.elements[0].dims if value.shape.elements else value.shape.dims


def kind_of(instruction: Instruction) -> str:
    return instruction.attributes.get(STANDS_FOR, instruction.opcode)


def is_sharding_hint(instruction: Instruction) -> bool:
    """A loop leaves these out, because they describe the whole value."""
    return instruction.attributes.get("custom_call_target") == '"Sharding"' and len(instruction.operands) == 1


def is_movable(instruction: Instruction) -> bool:
    """Whether its arrays are plain, and nothing ties it to its place."""
    if instruction.opcode == "get-tuple-element":
        return bool(links_of(instruction.operands[0]))
    shapes = [*(instruction.shape.elements or [instruction.shape]), *(each.shape for each in instruction.operands)]
    is_free = is_sharding_hint(instruction) or not instruction.is_annotated
    return is_free and all(s.is_array and s.size and not s.dynamic_dims for s in shapes)


def links_of(instruction: Instruction) -> list[Link]:
    """Not for a reshape, slice, pad or concatenation, which may also regroup or move rows."""
    kind, operands = kind_of(instruction), instruction.operands
    if not is_movable(instruction):
        return []
    if WORKS_ALONG in instruction.attributes or is_sharding_hint(instruction):
        return _all_but(instruction, instruction.integers(WORKS_ALONG))
    if "equation" in instruction.attributes and STANDS_FOR not in instruction.attributes:  # opaque, from JAX
        return []
    if kind in opcodes.ELEMENTWISE or kind in ("get-tuple-element", "iota"):
        return _all_but(instruction, ())
    if kind in _ALONG_DIMENSIONS:
        return _all_but(instruction, instruction.dimensions)
    if kind == "topk":
        return _all_but(instruction, (operands[0].shape.rank - 1,))
    if kind == "reduce-window":  # such as a cumulative sum
        fields = (field.split("x") for field in re.findall(r"=([^\s}]+)", instruction.attributes.get("window", "")))
        return _all_but(instruction, tuple(a for each in fields for a, n in enumerate(each) if n not in ("1", "0_0")))
    if kind in ("dynamic-slice", "dynamic-update-slice"):
        window = instruction if kind == "dynamic-slice" else operands[1]
        sizes = enumerate(zip(window.shape.dims, operands[0].shape.dims, strict=True))
        return _all_but(instruction, tuple(axis for axis, (part, whole) in sizes if part != whole))
    if kind == "transpose":
        return [Link(axis, (source,)) for axis, source in enumerate(instruction.dimensions)]
    if kind == "broadcast":
        kept = {axis: n for n, axis in enumerate(instruction.dimensions) if operands[0].shape.dims[n] != 1}
        return [Link(axis, (kept.get(axis),)) for axis in range(instruction.shape.rank)]
    rules = {"reduce": _of_reduce, "dot": _of_dot, "gather": _of_gather, "scatter": _of_scatter}
    return rules[kind](instruction) if kind in rules else []


def counted_axes(instruction: Instruction) -> dict[int, int]:
    """For `logits[arange(n), labels]` and its gradient: the axis of the indices that each iota among them counts.

    The keys are the axes of the array that those iotas index.
    """
    if (kind := kind_of(instruction)) not in ("gather", "scatter"):
        return {}
    any_reducer = {"to_apply": (reducers.make_reducer("add", instruction.shape.dtype),)}  # only the indices matter here
    if not (pick := as_pick(replace(instruction, opcode=kind, called=any_reducer))):
        return {}
    array, indices = (operand.shape.dims for operand in instruction.operands[:2])
    [vector_axis] = instruction.integers("index_vector_dim")
    long_in_array = [axis for axis, size in enumerate(array) if size != 1 and axis != pick[0]]
    long_in_indices = [axis for axis, size in enumerate(indices) if size != 1 and axis != vector_axis]
    pairs = zip(long_in_array, long_in_indices, strict=True)
    return {axis: counted for axis, counted in pairs if axis in indexed_axes(instruction)}


def indexed_axes(instruction: Instruction) -> tuple[int, ...]:
    return instruction.integers((_GATHER if kind_of(instruction) == "gather" else _SCATTER)[2])


def _all_but(instruction: Instruction, whole: tuple[int, ...]) -> list[Link]:
    return [
        Link(axis, tuple(axis if dims_of(each)[axis : axis + 1] == (size,) else None for each in instruction.operands))
        for axis, size in enumerate(dims_of(instruction))
        if axis not in whole
    ]


def _of_reduce(reduce: Instruction) -> list[Link]:
    axes, count = range(reduce.operands[0].shape.rank), len(reduce.operands) // 2
    kept = [axis for axis in axes if axis not in reduce.dimensions]
    return [
        Link(kept.index(axis) if axis in kept else None, (axis,) * count + (None,) * count)
        for axis in axes
        if axis in kept or reducers.starts_neutral(reduce)
    ]


def _of_dot(dot: Instruction) -> list[Link]:
    lhs, rhs = sides(dot)
    kept: list[tuple[int | None, ...]] = [*zip(lhs.batch, rhs.batch, strict=True)]
    kept += [(axis, None) for axis in lhs.free] + [(None, axis) for axis in rhs.free]
    summed = [Link(None, pair) for pair in zip(lhs.contracted, rhs.contracted, strict=True)]
    return [Link(axis, sources) for axis, sources in enumerate(kept)] + summed


def _of_gather(gather: Instruction) -> list[Link]:
    axes = _indexing(gather, gather, _GATHER, "start_indices_batching_dims")
    return [Link(picked, (in_array, in_indices)) for picked, in_array, in_indices in axes]


def _of_scatter(scatter: Instruction) -> list[Link]:
    if len(scatter.operands) != 3:
        return []
    axes = _indexing(scatter, scatter.operands[2], _SCATTER, "scatter_indices_batching_dims")
    return [Link(array, (array, indices, updates)) for updates, array, indices in axes if array is not None]


def _indexing(
    instruction: Instruction, picked: Instruction, keys: tuple[str, ...], index_batch_key: str
) -> list[tuple[int, int | None, int | None]]:
    """Each axis of a gather's result or a scatter's updates, with its counterparts in the array and the indices."""
    window, collapsed, indexed, batched = map(instruction.integers, keys)
    array, indices = (operand.shape for operand in instruction.operands[:2])
    walked = dict(zip(instruction.integers(index_batch_key), batched, strict=True))
    walked |= {counted: axis for axis, counted in counted_axes(instruction).items()}
    in_indices = (axis for axis in range(indices.rank) if (axis,) != instruction.integers("index_vector_dim"))
    in_array = (axis for axis in range(array.rank) if axis not in collapsed + batched)
    others = (axis for axis in range(picked.shape.rank) if axis not in window)
    return [(axis, walked.get(source), source) for axis, source in zip(others, in_indices, strict=False)] + [
        (axis, source, None)
        for axis, source in zip(window, in_array, strict=False)
        if source not in indexed and picked.shape.dims[axis] == array.dims[source]
    ]
