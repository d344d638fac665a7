"""The errors that bad input raises."""

from dataclasses import dataclass


class FusionError(ValueError):
    """Bad input or usage. The message is meant for the user."""


@dataclass(frozen=True, slots=True)
class Location:
    line: int
    column: int


class HloError(FusionError):
    """A fault in HLO text, shown as `file:line:column: cause`."""

    def __init__(self, file: str, line: int, column: int, cause: str) -> None:
        super().__init__(file, line, column, cause)
        self.file, self.line, self.column, self.cause = file, line, column, cause

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}: {self.cause}"
