"""From an instruction's metadata to a line of the user's program."""

import codecs
import re

from fusion.hlo.scanner import STRING, Scanner

_TABLE = re.compile(r"(FileNames|FunctionNames|FileLocations|StackFrames)\s+(?=\d|File|Func|Stack)")
_ROW = re.compile(rf"(\d+)\s+({STRING}|\{{[^}}]*\}})")
_FIELD = re.compile(rf"(\w+)=({STRING}|\w+)")


class SourceMap:
    """Reads the stack frame tables that precede a module's computations, if there are any."""

    def __init__(self, scanner: Scanner) -> None:
        self._tables: dict[str, dict[str, str]] = {}
        lines = []
        while table := scanner.match(_TABLE):
            rows = self._tables[table[1]] = {}
            lines.append(table[1])
            while row := scanner.match(_ROW):
                rows[row[1]] = row[2]
                lines.append(row[0])
            lines.append("")
        self.text = "\n".join(lines)

    def source(self, metadata: str) -> str | None:
        fields = dict(_FIELD.findall(metadata))
        file, line = fields.get("source_file"), fields.get("source_line")
        if "stack_frame_id" in fields and not file:
            frame = self._fields("StackFrames", fields["stack_frame_id"])
            place = self._fields("FileLocations", frame.get("file_location_id", ""))
            file = self._tables.get("FileNames", {}).get(place.get("file_name_id", ""))
            line = place.get("line")
        return f"{_unescape(file[1:-1])}:{line}" if file and line else None

    def _fields(self, table: str, row: str) -> dict[str, str]:
        return dict(_FIELD.findall(self._tables.get(table, {}).get(row, "")))


def _unescape(text: str) -> str:
    """XLA writes strings as C does, with the bytes of other scripts in octal."""
    if "\\" not in text:
        return text
    return codecs.escape_decode(text.encode(), "replace")[0].decode(errors="replace")
