"""Tables and lines, drawn with rich. Text from the input is never read as markup or obeyed by a terminal."""

import io
import sys
from collections.abc import Collection, Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fusion.hlo.excerpt import printable

Block = Text | Table

_UNLIMITED = 100_000  # columns; a pipe gets whole lines, for grep


def line(text: str = "", style: str = "") -> Text:
    return Text(printable(text), style)


def table(
    header: Sequence[str], rows: Iterable[Sequence[str | Text]], right: Collection[str] = (), fits: bool = True
) -> Table:
    """With `fits`, the last column wraps to suit the terminal. No cell is ever cut."""
    columns = [
        Column(line(name), justify="right" if name in right else "left", overflow="fold", no_wrap=name != header[-1])
        for name in header
    ]
    drawn = Table(*columns, box=None, pad_edge=False, header_style="bold")
    widths = [len(name) for name in header]
    for row in rows:
        cells = [cell if isinstance(cell, Text) else line(cell) for cell in row]
        widths = [max(width, cell.cell_len) for width, cell in zip(widths, cells, strict=True)]
        drawn.add_row(*cells)
    for column, width in zip(columns, widths, strict=True):
        column.min_width = min(width, 12) if fits and not column.no_wrap else width
    return drawn


def plain(blocks: Iterable[Block]) -> str:
    text = io.StringIO()
    _draw(Console(file=text, width=_UNLIMITED, color_system=None, force_terminal=False, force_jupyter=False), blocks)
    return "\n".join(each.rstrip() for each in text.getvalue().splitlines())


def show(blocks: Iterable[Block]) -> None:
    """On standard output; in colour only if that is a terminal."""
    if sys.stdout.isatty():
        _draw(Console(force_jupyter=False), blocks)
    else:
        print(plain(blocks))


def _draw(console: Console, blocks: Iterable[Block]) -> None:
    for block in blocks:
        console.print(block, crop=False, soft_wrap=isinstance(block, Text))
