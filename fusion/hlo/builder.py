"""Building a computation one instruction at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusion.hlo.ir import Computation, Instruction, integer_list
from fusion.hlo.names import Names
from fusion.hlo.shape import Shape


class Builder:
    def __init__(self, taken: Iterable[str] | Names = ()) -> None:
        """Builders that are given the same `Names` avoid one another's names too."""
        self.instructions: list[Instruction] = []
        self.names = taken if isinstance(taken, Names) else Names(taken)

    def keep(self, instruction: Instruction) -> Instruction:
        """Append an instruction under the name that it has."""
        self.instructions.append(instruction)
        return instruction

    def add(self, opcode: str, shape: Shape, *operands: Instruction, name: str = "", **attributes: str) -> Instruction:
        return self.keep(Instruction(self.names.fresh(name or opcode), shape, opcode, operands, attributes))

    def like(self, model: Instruction, shape: Shape, operands: Sequence[Instruction]) -> Instruction:
        """The same operation on other operands, under a new name."""
        return self.keep(replace(model, name=self.names.fresh(model.name), shape=shape, operands=tuple(operands)))

    def parameter(self, number: int, shape: Shape, name: str = "") -> Instruction:
        parameter = self.add("parameter", shape, name=name)
        parameter.literal = str(number)
        return parameter

    def scalar(self, dtype: str, literal: str) -> Instruction:
        constant = self.add("constant", Shape(dtype))
        constant.literal = literal
        return constant

    def zero(self, dtype: str, dims: tuple[int, ...] = ()) -> Instruction:
        return self.splat(dtype, {"pred": "false", "c64": "(0, 0)", "c128": "(0, 0)"}.get(dtype, "0"), dims)

    def splat(self, dtype: str, literal: str, dims: tuple[int, ...]) -> Instruction:
        return self.broadcast(self.scalar(dtype, literal), dims, ())

    def broadcast(self, value: Instruction, dims: tuple[int, ...], kept: Sequence[int]) -> Instruction:
        if value.shape.dims == dims:
            return value
        return self.add("broadcast", Shape(value.shape.dtype, dims), value, dimensions=integer_list(kept))

    def spread(self, value: Instruction, dims: tuple[int, ...], added: Sequence[int]) -> Instruction:
        """A broadcast along the axes `added`, as of a reduction back over the axes that it removed."""
        return self.broadcast(value, dims, [axis for axis in range(len(dims)) if axis not in added])

    def reshape(self, value: Instruction, dims: tuple[int, ...]) -> Instruction:
        if value.shape.dims == dims:
            return value
        return self.add("reshape", Shape(value.shape.dtype, dims), value)

    def transpose(self, value: Instruction, order: Sequence[int]) -> Instruction:
        shape = Shape(value.shape.dtype, tuple(value.shape.dims[axis] for axis in order))
        return self.add("transpose", shape, value, dimensions=integer_list(order))

    def convert(self, value: Instruction, dtype: str) -> Instruction:
        if value.shape.dtype == dtype:
            return value
        return self.add("convert", value.shape.with_dtype(dtype), value)

    def compare(self, direction: str, lhs: Instruction, rhs: Instruction) -> Instruction:
        return self.add("compare", lhs.shape.with_dtype("pred"), lhs, rhs, direction=direction)

    def select(self, flags: Instruction, on_true: Instruction, on_false: Instruction) -> Instruction:
        return self.add("select", on_true.shape, flags, on_true, on_false)

    def iota(self, dtype: str, dims: tuple[int, ...], axis: int) -> Instruction:
        return self.add("iota", Shape(dtype, dims), iota_dimension=str(axis))

    def rows_from(self, array: Instruction, start: Instruction, count: int) -> Instruction:
        """`array[start : start + count]`, for a start that only the running program knows."""
        shape = Shape(array.shape.dtype, (count, *array.shape.dims[1:]))
        sizes = integer_list(shape.dims)
        return self.add("dynamic-slice", shape, array, *self._corner(array, start), dynamic_slice_sizes=sizes)

    def with_rows(self, array: Instruction, start: Instruction, rows: Instruction) -> Instruction:
        return self.add("dynamic-update-slice", array.shape, array, rows, *self._corner(array, start))

    def _corner(self, array: Instruction, start: Instruction) -> list[Instruction]:
        return [start, *[self.zero(start.shape.dtype)] * (array.shape.rank - 1)]

    def clamp(self, index: Instruction, last: int) -> Instruction:
        """The nearest integer from 0 to `last`."""
        least = self.splat(index.shape.dtype, "0", index.shape.dims)
        most = self.splat(index.shape.dtype, str(last), index.shape.dims)
        return self.add("clamp", index.shape, least, index, most)

    def reduce(self, value: Instruction, init: Instruction, axes: Sequence[int], reducer: Computation) -> Instruction:
        dims = tuple(size for axis, size in enumerate(value.shape.dims) if axis not in axes)
        result = self.add("reduce", Shape(value.shape.dtype, dims), value, init, dimensions=integer_list(axes))
        result.called = {"to_apply": (reducer,)}
        return result

    def tuple_of(self, elements: Sequence[Instruction]) -> Instruction:
        return self.add("tuple", Shape.tuple_of(element.shape for element in elements), *elements)

    def element(self, value: Instruction, index: int, name: str = "") -> Instruction:
        return self.add("get-tuple-element", value.shape.elements[index], value, name=name, index=str(index))

    def build(self, name: str, *results: Instruction) -> Computation:
        root = results[0] if len(results) == 1 else self.tuple_of(results)
        return Computation(name, self.instructions, root)
