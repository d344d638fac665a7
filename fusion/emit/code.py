"""Lines and identifiers of Python source."""

import builtins
import keyword
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fusion.hlo import dtypes
from fusion.hlo.literals import Scalar
from fusion.hlo.names import Names

_RESERVED = (
    *keyword.kwlist,
    *dir(builtins),
    *("triton", "tl", "libdevice", "launch", "allocate"),
    *("program", "part", "rows", "columns", "in_rows", "in_columns", "start", "step", "parts"),
    *("chunk", "first_row", "position"),
)

_TRITON_TYPES = {
    "pred": "int1",
    "f8e4m3fn": "float8e4nv",
    "f8e5m2": "float8e5",
    "f8e4m3fnuz": "float8e4b8",
    "f8e5m2fnuz": "float8e5b16",
}


def triton_type_name(dtype: str) -> str:
    """The name of an HLO type in `triton.language`."""
    return _TRITON_TYPES.get(dtype) or dtypes.numpy_name(dtype)


def triton_type(dtype: str) -> str:
    return f"tl.{triton_type_name(dtype)}"


def number(value: Scalar) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


class Identifiers:
    """Safe, distinct identifiers. Names from the input reach the source only through here."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._names = Names([*_RESERVED, *taken], separator="_")

    def fresh(self, name: str, suffix: str = "") -> str:
        # Without XLA's numbering, identical layers get identical source, and compile once.
        words = re.findall("[a-z][a-z0-9]*", re.sub(r"(\.\d+)+$", "", name).lower())
        base = "_".join(word for word in words if word not in ("ptr", "kernel"))  # those mark our globals
        return self._names.fresh((base[:32].rstrip("_") or "value") + suffix)


class Code:
    def __init__(self, identifiers: Identifiers) -> None:
        self.identifiers = identifiers
        self.lines: list[str] = []
        self._indent = "    "

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def define(self, name: str, expression: str, suffix: str = "") -> str:
        """Assign to a new variable, and return its name."""
        variable = self.identifiers.fresh(name, suffix)
        self.line(f"{variable} = {expression}")
        return variable

    def named(self, name: str, expression: str) -> str:
        """Like `define`, unless the expression is a variable already."""
        return expression if expression.isidentifier() else self.define(name, expression)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]
