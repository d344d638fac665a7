"""Triton's names for the types of the kernel IR."""

from fusion.hlo import dtypes
from fusion.kernel.expressions import INDEX, WIDE_INDEX

_NAMES = {
    INDEX: "int32",
    WIDE_INDEX: "int64",
    "pred": "int1",
    "f8e4m3fn": "float8e4nv",
    "f8e5m2": "float8e5",
    "f8e4m3fnuz": "float8e4b8",
    "f8e5m2fnuz": "float8e5b16",
}


def triton_type_name(dtype: str) -> str:
    """The type's name in `triton.language`."""
    return _NAMES.get(dtype) or dtypes.numpy_name(dtype)


def triton_type(dtype: str) -> str:
    return f"tl.{triton_type_name(dtype)}"
