"""From an instruction's metadata to a line of the user's program."""

import re

from fusion.hlo.scanner import STRING, Scanner

_TABLE = re.compile(r"(FileNames|FunctionNames|FileLocations|StackFrames)\s+(?=\d|File|Func|Stack)")
_ROW = re.compile(rf"(\d+)\s+({STRING}|\{{[^}}]*\}})")
_FIELD = re.compile(rf"\b(\w++)=({STRING}|\w+)")
_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\]")
_NO_FILE = '"-"'  # what MLIR calls text that it was handed, when that has no locations of its own
_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2})|(.))")
_MOST_FRAMES = 200


class SourceMap:
    """Reads the stack frame tables that precede a module's computations, if there are any."""

    def __init__(self, scanner: Scanner) -> None:
        self._tables: dict[str, dict[str, str]] = {}
        self._by_frame: dict[str, str | None] = {}
        lines = []
        while table := scanner.match(_TABLE):
            rows = self._tables.setdefault(table[1], {})
            lines.append(table[1])
            while row := scanner.match(_ROW):
                rows[row[1]] = row[2]
                lines.append(row[0])
            lines.append("")
        self.text = "\n".join(lines)

    def source(self, metadata: str) -> str | None:
        fields = dict(_FIELD.findall(metadata))
        if "source_file" in fields or "stack_frame_id" not in fields:
            return _place(fields.get("source_file"), fields.get("source_line"))
        if (frame := fields["stack_frame_id"]) not in self._by_frame:
            self._by_frame[frame] = self._users_line(frame)
        return self._by_frame[frame]

    def _users_line(self, frame: str) -> str | None:
        """The innermost frame outside installed libraries, such as Flax; failing that, the innermost."""
        # Frame 1 has no parent, so what it names as one is the offset at which this XLA prints parents.
        offset = self._parent("1")
        innermost = None
        for _ in range(_MOST_FRAMES):
            place = self._fields("FileLocations", self._fields("StackFrames", frame).get("file_location_id", ""))
            source = _place(self._tables.get("FileNames", {}).get(place.get("file_name_id", "")), place.get("line"))
            if source is None or not _INSTALLED.search(source):
                return source or innermost
            frame = str(self._parent(frame) - offset)
            innermost = innermost or source
        return innermost

    def _parent(self, frame: str) -> int:
        written = self._fields("StackFrames", frame).get("parent_frame_id", "")
        return int(written[:18]) if written.isdecimal() else 0

    def _fields(self, table: str, row: str) -> dict[str, str]:
        return dict(_FIELD.findall(self._tables.get(table, {}).get(row, "")))


def _place(file: str | None, line: str | None) -> str | None:
    return f"{_unescape(file[1:-1])}:{line}" if file and line and file != _NO_FILE else None


def _unescape(text: str) -> str:
    """XLA writes strings as C does, with the bytes of other scripts in octal."""
    if "\\" not in text:
        return text
    return _ESCAPE.sub(_escaped_byte, text.encode(errors="replace")).decode(errors="replace")


def _escaped_byte(escape: re.Match[bytes]) -> bytes:
    if escape[1]:
        return bytes([int(escape[1], 8)])
    return {b"n": b"\n", b"r": b"\r", b"t": b"\t"}.get(escape[2], escape[2])
