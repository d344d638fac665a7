"""Showing text from the input: as plain characters, and with a caret under a fault."""

import unicodedata

# Characters around the caret; a line of HLO may have 100,000.
_BEFORE = 60
_AFTER = 40


def printable(text: str) -> str:
    """The text, with nothing that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def excerpt(text: str, line: int, column: int) -> str:
    """One line of `text`, and a caret under the column. Both count from 1."""
    position = line_start(text, line) + column - 1
    before = text[max(position - min(column - 1, _BEFORE), 0) : position]
    after = text[position : position + _AFTER + 1].partition("\n")[0].rstrip("\r")
    head = ("..." if column - 1 > _BEFORE else "") + printable(before.replace("\t", " "))
    tail = printable(after[:_AFTER].replace("\t", " ")) + ("..." if len(after) > _AFTER else "")
    return f"  {line} | {head}{tail}\n  {' ' * len(str(line))} | {' ' * sum(map(_cells, head))}^"


def line_start(text: str, line: int) -> int:
    """The position where a line starts. By bisection, which leaves the counting to `str.count`."""
    low = 0
    high = len(text)
    missing = line - 1
    while missing and low < high:
        middle = (low + high + 1) // 2
        if (found := text.count("\n", low, middle)) < missing or middle == low + 1:
            low = middle
            missing = missing - found
        else:
            high = middle
    return low


def _cells(character: str) -> int:
    return 0 if unicodedata.combining(character) else 2 if unicodedata.east_asian_width(character) in "WF" else 1
