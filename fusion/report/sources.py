"""Finding the lines of the user's program that an input names."""

import linecache
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

_MOST_FOLDERS = 8  # of a path, that are tried beside the input
_FUNCTION = re.compile(r"^[\w<>]+@")  # PyTorch/XLA writes `forward@model.py`


class Quote(NamedTuple):
    code: str = ""
    remark: str = ""  # why there is no code, or why it may not be the right one


def quote(source: str, folder: str | None) -> Quote:
    """`folder` holds the input. No file but a Python one is opened, whatever the input names."""
    file, number = file_and_line(_FUNCTION.sub("", source))
    if not file.endswith(".py"):
        return Quote(remark="not a Python file")
    for path, is_guess in _places(file, folder):
        if os.path.isfile(path):
            linecache.checkcache(path)
            if not (code := linecache.getline(path, number).strip()):
                return Quote(remark="the file has changed: this line is not in it")
            return Quote(code, "from the file of this name beside the input" if is_guess else "")
    return Quote(remark="file not found" + (", here or beside the input" if folder else ""))


def file_and_line(source: str) -> tuple[str, int]:
    file, _, number = source.rpartition(":")
    return file, int(number[:18]) if number.isdecimal() else 0


def _places(file: str, folder: str | None) -> Iterator[tuple[str, bool]]:
    """The path as it is written, and then ever shorter ends of it, as for a dump that came from another machine."""
    if folder:
        yield os.path.join(folder, file), False
    yield file, False
    if folder:
        parts = re.split(r"[/\\]", file)[-_MOST_FOLDERS:]
        yield from ((os.path.join(folder, *parts[start:]), True) for start in range(len(parts)))
