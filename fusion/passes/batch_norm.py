"""Replaces each batch-norm instruction by the arithmetic that defines it. PyTorch/XLA writes LayerNorm as one.

Narrow floats are computed in f32 and rounded once. The variance is that of the centred values, as StableHLO defines it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from fusion.hlo import opcodes, reducers
from fusion.hlo.builder import Builder
from fusion.hlo.ir import Computation, Instruction
from fusion.hlo.module import Module
from fusion.hlo.rewriting import Pattern, Rewriter, apply_patterns
from fusion.passes.removals import Removed, Rewrite


def expand_batch_norms(module: Module, removed: list[Removed] | None = None) -> Module:
    """Each that goes is added to `removed`."""
    if not any(i.opcode in opcodes.BATCH_NORMS for c in module.computations for i in c.instructions):
        return module
    record = [] if removed is None else removed

    def expanded(computation: Computation) -> Computation:
        rewritten = apply_patterns(computation, PATTERNS)
        for _, norm, added in rewritten.applied:
            record.append(Removed(norm, Rewrite.BATCH_NORM, tuple(i.name for i in added if i.opcode == "reduce")))
        return rewritten.computation

    return module.map_computations(expanded)


def _expand(formula: Callable[..., Sequence[Instruction]], norm: Instruction, builder: Builder) -> Instruction | None:
    if any(operand.shape.dynamic_dims for operand in norm.operands):
        return None
    first = len(builder.instructions)
    arithmetic = _Arithmetic(norm, builder)
    results = formula(arithmetic, *(builder.convert(value, arithmetic.dtype) for value in norm.operands))
    shapes = norm.shape.elements or (norm.shape,)
    # A convert even to the same type, because the result has to keep its layout. `simplify` drops the idle ones.
    stored = [builder.add("convert", shape, value) for value, shape in zip(results, shapes, strict=True)]
    whole = builder.tuple_of(stored) if norm.shape.elements else stored[0]
    metadata = {key: value for key, value in norm.attributes.items() if key == "metadata"}
    for added in builder.instructions[first:]:
        added.source = norm.source
        added.location = norm.location
        added.attributes = {**added.attributes, **metadata}
    return whole


class _Arithmetic:
    """Builds the steps of one batch norm. A value with an element per feature is broadcast where it meets the input."""

    def __init__(self, norm: Instruction, builder: Builder) -> None:
        self._norm = norm
        self._builder = builder
        self._dims = norm.operands[0].shape.dims
        [self._feature] = norm.integers("feature_index")
        self._axes = [axis for axis in range(len(self._dims)) if axis != self._feature]
        self.dtype = "f64" if any(operand.shape.dtype == "f64" for operand in norm.operands) else "f32"

    def apply(self, opcode: str, *operands: Instruction) -> Instruction:
        if any(operand.shape.dims == self._dims for operand in operands):
            operands = tuple(self._builder.broadcast(operand, self._dims, [self._feature]) for operand in operands)
        return self._builder.add(opcode, operands[0].shape.without_layout(), *operands)

    def total(self, value: Instruction, label: str) -> Instruction:
        zero = self._builder.scalar(self.dtype, "0")
        reducer = reducers.make_reducer("add", self.dtype)
        total = self._builder.reduce(value, zero, self._axes, reducer)
        total.name = self._builder.names.fresh(f"{self._norm.name}.{label}")
        return total

    def mean(self, total: Instruction) -> Instruction:
        return self.apply("divide", total, self._per_feature(str(math.prod(self._dims[axis] for axis in self._axes))))

    def inverse_deviation(self, variance: Instruction) -> Instruction:
        return self.apply("rsqrt", self.apply("add", variance, self._per_feature(self._norm.attributes["epsilon"])))

    def _per_feature(self, literal: str) -> Instruction:
        return self._builder.splat(self.dtype, literal, (self._dims[self._feature],))


def _normalized(
    ops: _Arithmetic, centred: Instruction, scale: Instruction, offset: Instruction, variance: Instruction
) -> Instruction:
    standard = ops.apply("multiply", centred, ops.inverse_deviation(variance))
    return ops.apply("add", ops.apply("multiply", standard, scale), offset)


def _training(ops: _Arithmetic, x: Instruction, scale: Instruction, offset: Instruction) -> Sequence[Instruction]:
    mean = ops.mean(ops.total(x, "sum"))
    centred = ops.apply("subtract", x, mean)
    variance = ops.mean(ops.total(ops.apply("multiply", centred, centred), "squares"))
    return _normalized(ops, centred, scale, offset, variance), mean, variance


def _inference(
    ops: _Arithmetic, x: Instruction, scale: Instruction, offset: Instruction, mean: Instruction, variance: Instruction
) -> Sequence[Instruction]:
    return [_normalized(ops, ops.apply("subtract", x, mean), scale, offset, variance)]


def _gradient(
    ops: _Arithmetic, x: Instruction, scale: Instruction, mean: Instruction, variance: Instruction, dy: Instruction
) -> Sequence[Instruction]:
    inverse_deviation = ops.inverse_deviation(variance)
    standard = ops.apply("multiply", ops.apply("subtract", x, mean), inverse_deviation)
    d_offset = ops.total(dy, "offset_gradient")
    d_scale = ops.total(ops.apply("multiply", dy, standard), "scale_gradient")
    centred_dy = ops.apply("subtract", dy, ops.mean(d_offset))
    projected = ops.apply("subtract", centred_dy, ops.apply("multiply", standard, ops.mean(d_scale)))
    return ops.apply("multiply", projected, ops.apply("multiply", scale, inverse_deviation)), d_scale, d_offset


PATTERNS: tuple[Pattern[Rewriter], ...] = (
    Pattern("training", {"batch-norm-training"}, partial(_expand, _training)),
    Pattern("inference", {"batch-norm-inference"}, partial(_expand, _inference)),
    Pattern("gradient", {"batch-norm-grad"}, partial(_expand, _gradient)),
)
