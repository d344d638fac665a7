"""Standard streams that are closed or full."""

import io
import os
import sys
from typing import Any

from fusion.hlo.errors import FusionError

_STDIN, _STDOUT, _STDERR = range(3)


def guard_standard_streams() -> None:
    """From now on, a failure of standard input or output is an ordinary error, and one of standard error is none."""
    # Python gives a closed stream as None, and the next file opened would take its number. The null device, opened
    # the wrong way round, holds that number and fails only if the stream is used.
    for stream, mode in ((sys.stdin, os.O_WRONLY), (sys.stdout, os.O_RDONLY), (sys.stderr, os.O_WRONLY)):
        if stream is None:
            os.set_inheritable(os.open(os.devnull, mode), True)
    sys.stdin = sys.stdin or open(_STDIN, closefd=False)  # noqa: SIM115
    sys.stdout = _text_output(_STDOUT, sys.stdout)
    sys.stderr = _text_output(_STDERR, sys.stderr)


def _text_output(descriptor: int, original: Any) -> io.TextIOWrapper:
    buffer = io.BufferedWriter(_Output(descriptor, "w", closefd=False))
    # A source file's name may not fit the locale.
    return io.TextIOWrapper(buffer, original and original.encoding, errors="backslashreplace", line_buffering=True)


class _Output(io.FileIO):
    """Fails once and then discards, so that the flush at exit does not report the same failure again."""

    _has_failed = False

    def write(self, data: Any, /) -> int:
        if self._has_failed:
            return len(data)
        try:
            return super().write(data)
        except OSError as error:
            self._has_failed = True
            if self.fileno() == _STDERR:  # there is nowhere to say so, and the exit status must stay true
                return len(data)
            if isinstance(error, BrokenPipeError):
                raise
            raise FusionError(f"cannot write standard output: {error.strerror}") from None
