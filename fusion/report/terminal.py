"""Tables and lines, drawn with rich. Text from the input is never read as markup or obeyed by a terminal."""

import io
import re
import sys
from collections.abc import Collection, Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fusion.hlo.excerpt import printable

Block = Text | Table

# Columns. Lines stay whole, so that grep finds a name and a terminal can follow a path.
_UNLIMITED = 1_000_000
_STYLE = re.compile(r"(\x1b\[[\d;]*m)")


def line(text: str = "", style: str = "") -> Text:
    return Text(printable(text), style)


def table(header: Sequence[str], rows: Iterable[Sequence[str | Text]], right: Collection[str] = ()) -> Table:
    columns = [Column(line(name), justify="right" if name in right else "left", no_wrap=True) for name in header]
    drawn = Table(*columns, box=None, pad_edge=False, header_style="bold")
    for row in rows:
        drawn.add_row(*(cell if isinstance(cell, Text) else line(cell) for cell in row))
    return drawn


def plain(blocks: Iterable[Block]) -> str:
    return _drawn(blocks, in_colour=False)


def show(blocks: Iterable[Block]) -> None:
    """On standard output; in colour only if that is a terminal."""
    print(_drawn(blocks, in_colour=sys.stdout.isatty()))


def _drawn(blocks: Iterable[Block], in_colour: bool) -> str:
    text = io.StringIO()
    console = Console(file=text, width=_UNLIMITED, height=1, force_terminal=in_colour, force_jupyter=False)
    for block in blocks:
        console.print(block, soft_wrap=isinstance(block, Text))
    return "\n".join(map(_unpadded, text.getvalue().splitlines()))


def _unpadded(text: str) -> str:
    """Without the spaces that fill the last column, which would wrap on a narrow terminal."""
    pieces = _STYLE.split(text)  # text and styles, in turn
    for index in range(len(pieces) - 1, -1, -2):
        pieces[index] = pieces[index].rstrip()
        if pieces[index]:
            break
    return "".join(pieces)
