"""Random graphs of reductions, views, elementwise operations and dots, with their values by NumPy."""

import math
from typing import NamedTuple

import numpy as np

from fusion.compat.arrays import numpy_dtype
from fusion.hlo import reducers
from fusion.hlo.builder import Builder
from fusion.hlo.ir import Instruction, integer_list
from fusion.hlo.literals import format_scalar
from fusion.hlo.module import Module
from fusion.hlo.shape import Shape

SIZES = (1, 2, 3, 3, 4, 5, 6, 7, 8, 8, 17, 24)
UNARY = {
    "negate": np.negative,
    "abs": np.abs,
    "tanh": np.tanh,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "sine": np.sin,
}
BINARY = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


class Value(NamedTuple):
    instruction: Instruction
    array: np.ndarray

    @property
    def dims(self):
        return self.instruction.shape.dims


class Graph:
    """Computes in f64, so that anything but a rounding error is a fault, however the graph is conditioned.

    The first result is a diamond over rows of `final_length`. It `is_look_alike` if its statistic may come back to
    other rows.
    """

    dtype = "f64"

    def __init__(self, seed, reference_type=np.float64):
        self._reference_type = reference_type
        self.random = random = np.random.default_rng(seed)
        self.builder, self.inputs = Builder(), []
        self.special = random.random() < 0.3
        dims = tuple(int(size) for size in random.choice(SIZES, random.integers(1, 5)))
        while math.prod(dims) > 1500:
            dims = dims[1:]
        self.dims = dims if math.prod(dims) > 1 else (*dims, 5)
        self.axes = self._some_axes(self.dims)
        self.pool, self.extras = [], []
        with np.errstate(all="ignore"):
            self._grow()
            self.final_length, self.is_look_alike = self._diamond()
        others = [value for value in self.pool[1:-1] if random.random() < 0.2]
        results = [self._viewed(self.pool[-1]), *others, *self.extras]
        self.expected = [value.array for value in results]
        root = self.builder.tuple_of([value.instruction for value in results])
        self.module = Module.of(self.builder.build("main", root).without_dead_code())

    def parameter(self, dims):
        array = np.asarray(self.random.normal(size=dims))
        if self.special and array.size > 4:
            array.flat[self.random.integers(array.size, size=2)] = self.random.choice([np.nan, np.inf, -np.inf, 0], 2)
        dtype = self.random.choice([self.dtype, "f32", "bf16", "f16"])
        self.inputs.append(array.astype(numpy_dtype(dtype)))
        layout = tuple(map(int, self.random.permutation(len(dims)))) if self.random.random() < 0.25 else None
        parameter = self.builder.parameter(len(self.inputs) - 1, Shape(str(dtype), dims, layout))
        return Value(
            self.builder.convert(parameter, self.dtype), self.inputs[-1].astype(np.float64).astype(self._reference_type)
        )

    def splat(self, number, dims):
        return Value(
            self.builder.splat(self.dtype, format_scalar(number), dims), np.full(dims, number, self._reference_type)
        )

    def apply(self, opcode, *operands):
        function = {**UNARY, **BINARY, "exponential": np.exp, "divide": np.divide, "log": np.log}[opcode]
        instruction = self.builder.add(opcode, Shape(self.dtype, operands[0].dims), *(o.instruction for o in operands))
        return Value(instruction, np.asarray(function(*(operand.array for operand in operands))))

    def select(self, otherwise, value):
        """Where a fresh operand is positive."""
        test, zero = self._operand(), self.splat(0.0, self.dims)
        mask = self.builder.add("compare", Shape("pred", self.dims), test.instruction, zero.instruction, direction="GT")
        chosen = self.builder.add(
            "select", Shape(self.dtype, self.dims), mask, value.instruction, otherwise.instruction
        )
        return Value(chosen, np.where(test.array > 0, value.array, otherwise.array))

    def reduce(self, combiner, value, axes):
        start = 0.5 if self.random.random() < 0.1 else reducers.neutral_value(combiner, self.dtype)
        init, reducer = (
            self.builder.scalar(self.dtype, format_scalar(start)),
            reducers.make_reducer(combiner, self.dtype),
        )
        array = BINARY[combiner].reduce(value.array, tuple(axes), initial=start)
        return Value(self.builder.reduce(value.instruction, init, axes, reducer), np.asarray(array))

    def spread(self, value, axes):
        """Broadcast along `axes` of the graph's shape, by one of the routes that JAX takes."""
        kept = [axis for axis in range(len(self.dims)) if axis not in axes]
        if self.random.random() < 0.4:
            with_units = tuple(1 if axis in axes else size for axis, size in enumerate(self.dims))
            value = self.reshape(self.reshape(value, with_units), value.dims)
        array = np.broadcast_to(np.expand_dims(value.array, tuple(axes)), self.dims)
        return Value(self.builder.broadcast(value.instruction, self.dims, kept), array)

    def reshape(self, value, dims):
        return Value(self.builder.reshape(value.instruction, dims), value.array.reshape(dims))

    def transpose(self, value, order):
        return Value(self.builder.transpose(value.instruction, order), value.array.transpose(order))

    def _grow(self):
        self.pool.append(self.parameter(self.dims))
        self._take_steps(self.random.integers(1, 7))

    def _take_steps(self, count):
        steps = (self._diamond, self._softmax, self._variance, self._elementwise, self._side_result, self._detour)
        for step in self.random.choice(len(steps), count, p=(0.25, 0.15, 0.1, 0.25, 0.15, 0.1)):
            steps[step]()

    def _some_axes(self, dims):
        axes = [axis for axis in range(len(dims)) if self.random.random() < 0.4]
        return axes or [len(dims) - 1]

    def _pick(self):
        return self.pool[-1 if self.random.random() < 0.6 else self.random.integers(len(self.pool))]

    def _operand(self):
        """Of the graph's shape, but perhaps broadcast, counted or stored in another order."""
        kind = self.random.integers(4)
        if kind == 0:
            axes = self._some_axes(self.dims)
            return self.spread(self.parameter(tuple(s for a, s in enumerate(self.dims) if a not in axes)), axes)
        if kind == 1:
            axis = int(self.random.integers(len(self.dims)))
            iota = self.builder.add("iota", Shape(self.dtype, self.dims), iota_dimension=str(axis))
            return Value(iota, np.indices(self.dims)[axis].astype(self._reference_type))
        if kind == 2:
            return self.reshape(self._viewed(self.parameter(self.dims)), self.dims)
        return self.parameter(self.dims)

    def _viewed(self, value):
        for _ in range(self.random.integers(3)):
            if self.random.random() < 0.5:
                value = self.transpose(value, [int(axis) for axis in self.random.permutation(len(value.dims))])
            else:
                size = value.array.size
                outer = int(self.random.choice([factor for factor in range(1, size + 1) if size % factor == 0]))
                value = self.reshape(value, (outer, size // outer))
        return value

    def _diamond(self):
        source = self._pick()
        axes = self.axes if self.random.random() < 0.8 else self._some_axes(self.dims)
        statistic = self.reduce(self.random.choice(["add", "maximum", "minimum"]), source, axes)
        if self.random.random() < 0.3:
            statistic = self.apply(self.random.choice(list(UNARY)), statistic)
        if self.random.random() < 0.2:  # a backward pass sums terms that a statistic scales
            scaled = self.apply("multiply", self.spread(statistic, axes), self.apply("negate", source))
            statistic = self.reduce("add", self.apply(self.random.choice(list(BINARY)), scaled, self._pick()), axes)
        if is_look_alike := self.random.random() < 0.15:
            statistic = self.reshape(self._viewed(statistic), statistic.dims)
        other = source if self.random.random() < 0.7 else self._pick()
        self.pool.append(self.apply(self.random.choice(list(BINARY)), other, self.spread(statistic, axes)))
        return math.prod(self.dims[axis] for axis in axes), is_look_alike

    def _softmax(self):
        source, zero = self._pick(), self.splat(0.0, self.dims)
        shifted = self.apply("subtract", source, self.spread(self.reduce("maximum", source, self.axes), self.axes))
        scaled = self.apply("multiply", shifted, self.splat(0.5, self.dims)) if self.random.random() < 0.2 else shifted
        terms = self.apply("exponential", scaled)
        total = self.reduce("add", self.select(zero, terms) if self.random.random() < 0.3 else terms, self.axes)
        if self.random.random() < 0.5:
            self.pool.append(self.apply("divide", terms, self.spread(total, self.axes)))
            return
        self.pool.append(self.apply("subtract", shifted, self.spread(self.apply("log", total), self.axes)))
        picked = self.select(zero, self.pool[-1]) if self.random.random() < 0.5 else self.pool[-1]
        self.extras.append(self.reduce("add", self.apply("multiply", picked, self._operand()), self.axes))

    def _variance(self):
        source = self._pick()
        total = self.reduce("add", source, self.axes)
        mean = self.apply("divide", total, self.splat(source.array.size / total.array.size, total.dims))
        centred = self.apply("subtract", source, self.spread(mean, self.axes))
        squares = self.reduce("add", self.apply("multiply", centred, centred), self.axes)
        scale = self.apply("add", squares, self.splat(1.0, squares.dims))
        self.pool.append(self.apply("divide", centred, self.spread(scale, self.axes)))

    def _elementwise(self):
        kind, value = self.random.integers(3), self._pick()
        other = self._operand() if self.random.random() < 0.6 else self._pick()
        if kind == 0:
            self.pool.append(self.apply(self.random.choice(list(UNARY)), value))
        else:
            self.pool.append(
                self.select(other, value) if kind == 1 else self.apply(self.random.choice(list(BINARY)), value, other)
            )

    def _side_result(self):
        everything = list(range(len(self.dims)))
        others = [axis for axis in everything if axis not in self.axes]
        choices = (self.axes, others, everything, self._some_axes(self.dims), others[1:], others[:-1] + self.axes[:1])
        self.extras.append(
            self.reduce(self.random.choice(["add", "maximum"]), self._pick(), sorted(choices[self.random.integers(6)]))
        )

    def _detour(self):
        """Through a view, or through an instruction that no kernel can hold."""
        value = self._pick()
        if self.random.random() < 0.5:
            self.pool.append(self.reshape(self.apply("negate", self._viewed(value)), self.dims))
        else:
            reverse = self.builder.add("reverse", Shape(self.dtype, self.dims), value.instruction, dimensions="{0}")
            self.pool.append(Value(reverse, value.array[::-1]))


class DotGraph(Graph):
    """Random steps between two dots, which are often attention, and a diamond after them.

    It computes in f32, since no kernel multiplies matrices in f64.
    """

    dtype = "f32"

    def dot(self, lhs, lhs_axes, rhs, rhs_axes, contracted):
        """Axes have labels, as in `einsum`. Gives the product, with either operand first, and its labels."""
        if self.random.random() < 0.5:
            lhs, lhs_axes, rhs, rhs_axes = rhs, rhs_axes, lhs, lhs_axes
        batch = [axis for axis in lhs_axes if axis in rhs_axes and axis not in contracted]
        axes = batch + [axis for axis in lhs_axes + rhs_axes if axis not in batch + contracted]
        attributes = {
            f"{side}_{role}_dims": integer_list(map(labels.index, group))
            for side, labels in (("lhs", lhs_axes), ("rhs", rhs_axes))
            for role, group in (("batch", batch), ("contracting", contracted))
        }
        array = np.einsum(lhs.array, lhs_axes, rhs.array, rhs_axes, axes)
        operands, shape = (lhs.instruction, rhs.instruction), Shape(self.dtype, array.shape)
        product = self.builder.add("dot", shape, *operands, **attributes, operand_precision="{highest,highest}")
        return Value(product, array), axes

    def _grow(self):
        random, rank = self.random, len(self.dims)
        sizes, depth, width = (*self.dims, *map(int, random.choice(SIZES[1:], 2))), rank, rank + 1

        def factor(*axes):
            order = [int(axis) for axis in random.permutation(axes)]
            return self.parameter(tuple(sizes[axis] for axis in order)), order

        rows = [axis for axis in range(rank) if axis not in self.axes]
        batch = [axis for axis in rows if random.random() < 0.4]
        scores, axes = self.dot(*factor(*rows, depth), *factor(*batch, *self.axes, depth), [depth])
        self.pool.append(self.transpose(scores, [axes.index(axis) for axis in range(rank)]))
        self._take_steps(random.integers(3))
        self._softmax()
        self._take_steps(random.integers(2))
        result, _ = self.dot(self.pool[-1], list(range(rank)), *factor(*batch, *self.axes, width), self.axes)
        self.pool, self.dims, self.axes = [result], result.dims, self._some_axes(result.dims)


def assert_values(results, graph_type, seed, message):
    """Where a graph cancels, NumPy's values in its own type can be off; but only they say what overflows."""
    own, wider, rtol = (
        (np.float64, np.longdouble, 1e-8) if graph_type.dtype == "f64" else (np.float32, np.float64, 1e-4)
    )
    with np.errstate(invalid="ignore"):
        for got, plain, accurate in zip(results, *(graph_type(seed, t).expected for t in (own, wider)), strict=True):
            want = np.where(abs(accurate - got) < abs(plain - got), accurate, plain).astype(own)
            atol = rtol / 10 * abs(want[np.isfinite(want)]).max(initial=1)
            np.testing.assert_allclose(got, want, rtol, atol, err_msg=f"seed {seed}, {message}", strict=True)
