"""A cursor over HLO text that knows its comments, strings and brackets."""

import re

from fusion.hlo.errors import HloError, Location
from fusion.hlo.limits import MOST_BRACKETS

STRING = r'"(?:[^"\\]++|\\.)*+"'
FLAT_GROUP = rf'\{{(?:[^"/()\[\]{{}}]++|{STRING})*+\}}'  # braces with no other bracket or comment inside
COLOUR_CODES = "this holds a terminal's colour codes; save the text without them"
_COMMENT = r"//[^\n]*+|/\*.*?\*/"
_BLANK = re.compile(rf"(?:\s++|{_COMMENT})*+", re.DOTALL)
_BRACKET_OR_STRING = re.compile(rf'{STRING}|{_COMMENT}|/\*|["()\[\]{{}}]', re.DOTALL)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_FLAT_GROUP = re.compile(FLAT_GROUP, re.DOTALL)
_VALUE_PIECE = re.compile(rf'{STRING}|(?:[^\s,"/()\[\]{{}}]|/(?![/*]))++', re.DOTALL)
_MESH_CONTINUATION = re.compile(r"\s*+(?:,\s*device_ids\s*=\s*\(?[^{]*+)?(?=\{)")


class Scanner:
    """Between calls the cursor rests on a token, never on white space or a comment."""

    def __init__(self, text: str, file: str) -> None:
        self.text = text
        self.file = file
        self._located = 0  # where the last count of lines stopped
        self._line = 1
        self._line_start = 0
        self.position = 0
        self.move_to(0)

    @property
    def at_end(self) -> bool:
        return self.position == len(self.text)

    def move_to(self, position: int) -> None:
        blank = _BLANK.match(self.text, position)
        assert blank
        self.position = blank.end()

    def sees(self, token: str) -> bool:
        return self.text.startswith(token, self.position)

    def peek(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.position)

    def take(self, token: str) -> bool:
        if found := self.text.startswith(token, self.position):
            self.move_to(self.position + len(token))
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.position):
            self.move_to(found.end())
        return found

    def expect(self, token: str, purpose: str) -> None:
        if not self.take(token):
            raise self.expected(f"'{token}' {purpose}")

    def require(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if found := self.match(pattern):
            return found
        raise self.expected(what)

    def group(self) -> str:
        """The text inside the bracket under the cursor."""
        start = self.position
        end = self._group_end(self.position)
        self.move_to(end)
        return self.text[start + 1 : end - 1]

    def attribute_value(self) -> str:
        """Adjacent words, strings and bracketed groups, as in `devices=[2,4]<=[4,2]T(1,0)`."""
        start = self.position
        end = start
        while end < len(self.text):
            if self.text[end] in _CLOSERS:
                end = self._group_end(end)
            elif piece := _VALUE_PIECE.match(self.text, end):
                end = piece.end()
            elif self.text[end] == '"':
                raise self.error("this string is never closed", end)
            elif (
                self.text.startswith("mesh[", start)
                and self.text[end - 1] == "]"
                and (axes := _MESH_CONTINUATION.match(self.text, end))
            ):  # `mesh['x'=2] {'x'}` is the one value with a space in it
                end = axes.end()
            else:
                break
        if end == start:
            raise self.expected("a value")
        self.move_to(end)
        return self.text[start:end]

    def location(self, position: int) -> Location:
        text = self.text
        last = self._located
        if position < last:
            self._line -= text.count("\n", position, last)
            self._line_start = text.rfind("\n", 0, position) + 1
        elif breaks := text.count("\n", last, position):
            self._line += breaks
            self._line_start = text.rfind("\n", last, position) + 1
        self._located = position
        return Location(self._line, position - self._line_start + 1)

    def error(self, cause: str, position: int | None = None) -> HloError:
        location = self.location(self.position if position is None else position)
        return HloError(self.file, location.line, location.column, cause)

    def expected(self, what: str) -> HloError:
        if self.at_end:
            return self.error(f"the file ends where {what} should follow", len(self.text.rstrip()))
        if self.sees("/*"):
            return self.error("this comment is never closed")
        if self.sees("\x1b["):
            return self.error(COLOUR_CODES)
        found = self.text[self.position : self.position + 24].split()[0]
        return self.error(f"expected {what}, found {found!r}")

    def _group_end(self, start: int) -> int:
        if flat := _FLAT_GROUP.match(self.text, start):
            return flat.end()
        opened: list[int] = []
        for match in _BRACKET_OR_STRING.finditer(self.text, start):
            token = match[0]
            if token in _CLOSERS:
                opened.append(match.start())
                if len(opened) > MOST_BRACKETS:
                    raise self.error(f"brackets nest more than {MOST_BRACKETS:,} deep", match.start())
            elif token in ('"', "/*"):
                raise self.error(f"this {'comment' if token == '/*' else 'string'} is never closed", match.start())
            elif len(token) == 1:
                opener = opened.pop()
                if token != _CLOSERS[self.text[opener]]:
                    raise self.error(f"this '{self.text[opener]}' is closed by '{token}'", opener)
                if not opened:
                    return match.end()
        raise self.error(f"this '{self.text[opened[-1]]}' is never closed", opened[-1])
