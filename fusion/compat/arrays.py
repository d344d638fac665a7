"""NumPy arrays of HLO's types and layouts."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fusion.hlo import dtypes
from fusion.hlo.shape import Shape

Array = NDArray[Any]


@cache
def numpy_dtype(dtype: str) -> np.dtype[Any]:
    name = dtypes.numpy_name(dtype)
    return np.dtype(getattr(ml_dtypes, name, name))


def to_storage(values: Array, shape: Shape) -> Array:
    """A row-major array with the bytes that `shape`'s layout asks for."""
    return np.asarray(values.transpose(shape.major_to_minor), order="C")


def from_storage(stored: Array, shape: Shape) -> Array:
    return stored.transpose(np.argsort(shape.major_to_minor))
