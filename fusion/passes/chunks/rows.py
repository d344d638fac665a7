"""Where a value keeps the rows of a loop, and how an instruction passes them on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusion.hlo.indexing import move_objection, moves_of
from fusion.hlo.ir import Instruction
from fusion.hlo.links import Link, dims_of
from fusion.passes.chunks.pieces import divisible_links, is_movable

MOVES = ("concatenate", "pad", "slice")
Dims = tuple[int, ...]


class Window(NamedTuple):
    """The rows that a slice keeps: `starts + strides * n` for each `n` below `sizes`, of rows arranged as `dims`."""

    dims: Dims
    starts: Dims
    strides: Dims
    sizes: Dims


class ChunkAxes(NamedTuple):
    """The axes of a value that count rows, from major to minor, and which of the loop's rows those are.

    With logits of `[8,64,V]`, `logits[:, :-1].reshape(504, V)` has the axis 0, and one window that leaves out
    each sequence's last row. In the loop such a value has all rows all the same, so a slice costs nothing.
    """

    axes: tuple[int | None, ...]  # None where the value is repeated, as a weight for each sequence is
    dims: Dims
    windows: tuple[Window, ...] = ()

    @staticmethod
    def along(value: Instruction, axes: Sequence[int], windows: tuple[Window, ...] = ()) -> "ChunkAxes":
        long = tuple(axis for axis in axes if dims_of(value)[axis] != 1)
        return ChunkAxes(long, tuple(dims_of(value)[axis] for axis in long), windows)

    @property
    def own_axes(self) -> list[int]:
        return [axis for axis in self.axes if axis is not None]

    def width(self, value: Instruction) -> int:
        """How many elements each row has."""
        return math.prod(self.others(value))

    def others(self, value: Instruction) -> Dims:
        return tuple(size for axis, size in enumerate(dims_of(value)) if axis not in self.axes)


class ChunkOp(NamedTuple):
    """An instruction as it runs on one chunk."""

    instruction: Instruction
    result: ChunkAxes | None  # None for a sum over the rows, to which each chunk adds
    operands: tuple[ChunkAxes | None, ...]  # None for an operand that every chunk reads whole

    def reads(self) -> list[tuple[Instruction, ChunkAxes | None]]:
        return list(zip(self.instruction.operands, self.operands, strict=True))


def op_giving(instruction: Instruction, rows: ChunkAxes) -> ChunkOp | None:
    """The op whose result has these rows, if there is one."""
    if None in rows.axes or not is_movable(instruction):
        return None
    operands = instruction.operands
    sources: list[ChunkAxes | None] = []
    if instruction.opcode == "reshape":
        sources = [_regrouped(rows, instruction, operands[0])]
    elif instruction.opcode == "slice":
        sources = [_widened(rows, instruction, 0)]
    elif instruction.opcode in MOVES:
        sources = [_narrowed(rows, instruction, n) for n, operand in enumerate(operands) if operand.shape.dims]
    else:
        by_axis: dict[int | None, Link] = {link.result: link for link in divisible_links(instruction)}
        return _linked(instruction, [by_axis.get(axis) for axis in rows.axes], rows)
    scalars = [None] * (len(operands) - len(sources))
    return None if None in sources else ChunkOp(instruction, rows, (*sources, *scalars))


def op_reading(instruction: Instruction, position: int, rows: ChunkAxes) -> ChunkOp | None:
    """The op in which one operand has these rows, if there is one."""
    if None in rows.axes or not is_movable(instruction):
        return None
    if instruction.opcode == "slice":
        result = _narrowed(rows, instruction, 0)
        return result and ChunkOp(instruction, result, (rows,))
    if instruction.opcode == "reshape":
        result = _regrouped(rows, instruction.operands[0], instruction)
        return result and ChunkOp(instruction, result, (rows,))
    if instruction.opcode in MOVES:
        result = _widened(rows, instruction, position)
        return result and op_giving(instruction, result)
    by_axis = {link.operands[position]: link for link in divisible_links(instruction)}
    return _linked(instruction, [by_axis.get(axis) for axis in rows.axes], rows)


def _linked(instruction: Instruction, found: list[Link | None], rows: ChunkAxes) -> ChunkOp | None:
    links = [link for link in found if link]
    summed = [link.result is None for link in links]
    if len(links) < len(found) or any(summed) != all(summed):
        return None

    def along(axes: tuple[int | None, ...]) -> ChunkAxes | None:
        return rows._replace(axes=axes) if any(axis is not None for axis in axes) else None

    operands = tuple(along(axes) for axes in zip(*(link.operands for link in links), strict=True))
    if instruction.opcode != "broadcast" and any(each and None in each.axes for each in operands):
        return None
    return ChunkOp(instruction, along(tuple(link.result for link in links)), operands)


def _regrouped(rows: ChunkAxes, source: Instruction, target: Instruction) -> ChunkAxes | None:
    """The same rows on the other side of a reshape."""
    before = source.shape.dims
    after = target.shape.dims
    starts = {(math.prod(after[:axis]), size): axis for axis, size in enumerate(after)}
    same = tuple(starts.get((math.prod(before[:axis]), before[axis])) for axis in rows.own_axes)
    if None not in same:
        return rows._replace(axes=same)
    if not _are_adjacent(rows, before):
        return None
    major = math.prod(before[: rows.own_axes[0]])
    count = math.prod(rows.dims)
    run = [axis for axis in range(len(after)) if major <= math.prod(after[:axis]) < major * count]
    fits = run and math.prod(after[: run[0]]) == major and math.prod(after[axis] for axis in run) == count
    return ChunkAxes.along(target, run, rows.windows) if fits else None


def _are_adjacent(rows: ChunkAxes, dims: Dims) -> bool:
    axes = rows.own_axes
    return axes == [axis for axis in range(axes[0], axes[-1] + 1) if dims[axis] != 1]


class Placement(NamedTuple):
    """Where a slice's result lies in its operand, or an operand in the result of a pad or a concatenation."""

    whole: Instruction
    part: Instruction
    starts: Dims
    strides: Dims


def placement_of(move: Instruction, position: int) -> Placement | None:
    if move_objection(move) or not (moves := moves_of(move).get(position)):
        return None
    operand = move.operands[position]
    if move.opcode == "slice":
        return Placement(operand, move, tuple(each.offset for each in moves), tuple(each.stride for each in moves))
    return Placement(move, operand, tuple(-each.offset for each in moves), tuple(each.spacing for each in moves))


def _narrowed(rows: ChunkAxes, move: Instruction, position: int) -> ChunkAxes | None:
    """From the rows of the larger side of a slice, pad or concatenation, those of the smaller side."""
    if not (placed := placement_of(move, position)):
        return None
    columns = placed.starts, placed.strides, placed.part.shape.dims
    window = Window(rows.dims, *(tuple(column[axis] for axis in rows.own_axes) for column in columns))
    if any(not 0 <= start <= start + stride * (size - 1) < n for n, start, stride, size in zip(*window, strict=True)):
        return None
    if window.sizes == window.dims:
        return rows
    narrowed = ChunkAxes.along(placed.part, rows.own_axes, (*rows.windows, window))
    keeps_order = narrowed.axes == rows.axes or _are_adjacent(rows, placed.whole.shape.dims)
    return narrowed if narrowed.axes and keeps_order else None


def _widened(rows: ChunkAxes, move: Instruction, position: int) -> ChunkAxes | None:
    """The inverse of `_narrowed`."""
    if not (placed := placement_of(move, position)):
        return None
    with_single_rows = sorted({*rows.own_axes, *(axis for axis, n in enumerate(placed.part.shape.dims) if n == 1)})
    guesses = (rows.own_axes, rows.windows[:-1]), (with_single_rows, rows.windows[:-1]), (rows.own_axes, rows.windows)
    candidates = (ChunkAxes.along(placed.whole, axes, windows) for axes, windows in guesses)
    return next((each for each in candidates if _narrowed(each, move, position) == rows), None)
