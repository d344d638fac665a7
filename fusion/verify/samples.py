"""Inputs for checking a kernel."""

from enum import StrEnum

import numpy as np

from fusion.compat.arrays import Array, numpy_dtype
from fusion.hlo import dtypes
from fusion.hlo.shape import Shape


class Sample(StrEnum):
    NORMAL = "normal"
    SPECIAL = "special"  # normal, with a few infinities and NaNs
    POSITIVE = "positive"  # so that a log or an rsqrt of an operand gives numbers too


def draw(shape: Shape, sample: Sample, columns: int, generator: np.random.Generator) -> Array:
    """Integers are drawn as labels for a row of `columns`, a few of them out of range."""
    dtype = numpy_dtype(shape.dtype)
    if shape.dtype == "pred":
        return np.asarray(generator.random(shape.dims) < 0.7)
    if shape.dtype in dtypes.INTEGERS:
        margin = 2 if sample is Sample.SPECIAL else 0
        return np.asarray(generator.integers(-margin, columns + margin, shape.dims)).astype(dtype)
    if sample is Sample.POSITIVE:
        return np.asarray(generator.uniform(0.25, 2, shape.dims)).astype(dtype)
    values = np.asarray(generator.standard_normal(shape.dims))
    if sample is Sample.SPECIAL and shape.size > columns:
        values.flat[generator.integers(shape.size, size=3)] = np.nan, np.inf, -np.inf
    return values.astype(dtype)
