"""Finding a module among other text, as in a bug report, a log or a Python string.

Every search here is linear in the text, and none changes it, so errors keep the file's own lines and columns.
"""

import re

from fusion.hlo.scanner import COLOUR_CODES, Scanner

_NAME = r"%?[A-Za-z_][\w.\-]*+"
_HEADER = rf"HloModule[ \t]++{_NAME}(?=[ \t]*+(?:,\s*+\w++\s*+=|:?[ \t\r]*+(?:\n|\\[rn]|//|\Z)|ENTRY\b|{_NAME} ?[({{]))"
_INSTRUCTION = rf"(?:ROOT\s++)?{_NAME}\s*+=\s*+(?:\(|\w++\[|[a-z][a-z0-9\-]*+\()"
_COMPUTATION = rf"(?:ENTRY\s++)?{_NAME}[ \t]*+(?:\([^\n]*)?\{{\s*+{_INSTRUCTION}"
_MLIR = (
    r'func\.func\s++(?:\w++\s++)?@|"builtin\.module"\(|(?:builtin\.)?module\s*+'
    r'(?:@[\w$."<>\-]++\s*+(?:\{|attributes\b)|attributes\s*+\{|\{\s*+(?://|module\b|func\b|"?\w++\.[a-z]\w*+[ "]))'
)
_MLIR_ALIAS = r'[#!][A-Za-z_][\w.$]*+[ \t]*+=[ \t]*+(?:loc\(|[#!]\w|\w++<|["\[{])'


def _at_line_start(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"^[^\S\n]*+({pattern})", re.MULTILINE)


HLO_LINE = _at_line_start(_HEADER)
MLIR_LINE = _at_line_start(_MLIR)
HEADER = re.compile(f"({_HEADER})")
_MLIR_ANYWHERE = re.compile(rf"(?<![a-ln-z_.])({_MLIR})")
_COMPUTATION_LINE = _at_line_start(rf"FileNames\s++\d|{_COMPUTATION}")
_ALIAS = re.compile(rf"""(?:^|(?<=["'`]))[^\S\n]*+({_MLIR_ALIAS})""", re.MULTILINE)
_MORE_HLO = re.compile(rf"ENTRY\b|\}}|{_COMPUTATION}|ROOT\s++{_INSTRUCTION}|{_NAME}\s*+=[\s(]*+[a-z]++\d++\w*+\[")
_ASSIGNMENT = re.compile(_INSTRUCTION)
_CLOSING_LINE = _at_line_start(r"\}|ROOT\b")
_MAYBE_CUT_SHORT = re.compile(rf"{_NAME}\s*+(?:[({{/]|\Z)|%")
_NEXT_LINE = re.compile(r"\n\s*+([^\n]{0,200})")
_DIGITS = re.compile(r"\d+")

SECOND_MODULE = "a second module starts here; save each in its own file"


def hlo_start(text: str, position: int = 0) -> int | None:
    """Where an HLO module starts, if not before `position`: at its header, or else at its first computation."""
    if header := HLO_LINE.search(text, position):
        return header.start(1)
    # A header inside a line may follow a label, but may also be a comment in a module that has none.
    line_start = text.rfind("\n", 0, position) + 1
    found = HEADER.search(text, position), _COMPUTATION_LINE.search(text, line_start)
    return min((each.start(1) for each in found if each), default=None)


def mlir_start(text: str) -> int | None:
    """Where an MLIR module starts, with the aliases that come before it."""
    found = MLIR_LINE.search(text)
    if not found or found[1].startswith("func"):  # its module may start after a label
        found = _MLIR_ANYWHERE.search(text)
    if not found:
        return None
    fence = max(text.rfind("```", 0, found.start(1)), 0)  # before it, `#x = "a"` may be a comment in Python
    return (_ALIAS.search(text, fence, found.start(1)) or found).start(1)


def check_unquoted(scanner: Scanner, start: int) -> None:
    """Refuse a module that starts at `start` if its lines are wrapped in something, unlike one after a mere label."""
    text = scanner.text
    line_start = text.rfind("\n", 0, start) + 1
    line_end = text.find("\n", start)
    before = text[line_start:start]
    rest = text[start:line_end] if line_end >= 0 else text[start:]
    if "\\n" in rest and ("'" in before or '"' in before):
        raise scanner.error("this is a quoted string; save the text itself, as print() shows it", line_start)
    if "\x1b[" in rest:
        raise scanner.error(COLOUR_CODES, line_start)
    following = _NEXT_LINE.search(text, start)
    if before.strip() and following and _DIGITS.sub("0", following[1]).startswith(_DIGITS.sub("0", before.split()[0])):
        cause = f"each line starts with a prefix such as {before[:60]!r}, as in a log; remove it from every line"
        raise scanner.error(cause, line_start)


def is_trailer(scanner: Scanner, has_entry: bool) -> bool:
    """Whether the text after a computation is no part of the module, and not a damaged rest of it either."""
    if scanner.peek(_MORE_HLO):
        return False
    if scanner.peek(_ASSIGNMENT) and _CLOSING_LINE.search(scanner.text, scanner.position):  # else it is Python
        return False
    if second := HEADER.search(scanner.text, scanner.position) or MLIR_LINE.search(scanner.text, scanner.position):
        raise scanner.error(SECOND_MODULE, second.start(1))
    later = _COMPUTATION_LINE.search(scanner.text, scanner.position)
    if has_entry:
        if later and later[1].startswith("ENTRY"):
            raise scanner.error(SECOND_MODULE, later.start(1))
        return True
    return not (later or scanner.peek(_MAYBE_CUT_SHORT) or scanner.text.find("ENTRY", scanner.position) >= 0)
