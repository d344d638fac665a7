"""The errors that bad input raises."""

from dataclasses import dataclass

from fusion.hlo.excerpt import excerpt, printable

_LONGEST_CAUSE = 600


class FusionError(ValueError):
    """Bad input or usage. The message is meant for the user."""


@dataclass(frozen=True, slots=True)
class Location:
    line: int
    column: int


class HloError(FusionError):
    """A fault in an input, shown as `file:line:column: cause`."""

    excerpt = ""  # the line, and a caret under the column

    def __init__(self, file: str, line: int, column: int, cause: str) -> None:
        if len(cause) > _LONGEST_CAUSE:  # it may quote a name or a shape of any length
            cause = f"{cause[: _LONGEST_CAUSE // 2]}...{cause[-_LONGEST_CAUSE // 2 :]}"
        super().__init__(file, line, column, cause)
        self.file = file
        self.line = line
        self.column = column
        self.cause = cause

    def quote(self, text: str) -> "HloError":
        """Attach the faulty line of the text that was read. Tracebacks show it too."""
        self.excerpt = excerpt(text, self.line, self.column)
        self.add_note(self.excerpt)
        return self

    def __str__(self) -> str:
        return printable(f"{self.file}:{self.line}:{self.column}: {self.cause}")
