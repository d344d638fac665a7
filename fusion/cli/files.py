"""Writing output files, and keeping them off the input."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from fusion.hlo.errors import FusionError
from fusion.inputs.dump_folder import _SUFFIXES
from fusion.inputs.reading import STDIN, display_name

Identity = tuple[int, int]  # the device and the inode, which every link to a file shares


def check_outputs(outputs: Iterable[Path], source: str) -> None:
    """Raise if an output is, under any name, a file that is read from `source`, the command's FILE."""
    inputs = _inputs(source)
    for output in outputs:
        if name := inputs.get(_identity(output) or _identity(Path(os.path.realpath(output)))):
            raise FusionError(f"writing {output} would replace the input {name}")


def check_standard_output(source: str) -> None:
    """The same for a redirection, as in `fusion rewrite x.hlo >> x.hlo`."""
    if name := _inputs(source).get(_identity(sys.stdout)):
        raise FusionError(f"standard output is the input {name}")


def write_file(path: Path, text: str) -> None:
    """Replace the file whole or not at all."""
    try:
        for stream in (sys.stdout, sys.stderr):
            if (identity := _identity(stream)) and identity == _identity(path):  # as /dev/stdout is, in `>> log`
                stream.flush()
                stream.buffer.write(text.encode())
                return
        target = Path(os.path.realpath(path))
        if target.is_symlink() or (path.exists() and not path.is_file()):  # a loop of links, a pipe or a device
            path.write_text(text, encoding="utf-8")
            return
        with tempfile.TemporaryDirectory(prefix=".fusion-", dir=target.parent) as directory:
            with open(draft := Path(directory, "draft"), "w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
    except OSError as error:
        raise FusionError(f"cannot write {path}: {error.strerror}") from None


def _inputs(source: str) -> dict[Identity | None, str]:
    """The names of the files that `source` stands for. An empty one has nothing to lose."""
    files: dict[str, Path | IO[Any]]
    if source == STDIN:
        files = {display_name(source): sys.stdin}
    elif os.path.isdir(source):
        files = {str(path): path for path in Path(source).glob("*") if _SUFFIXES.search(path.name)}
    else:
        files = {source: Path(source)}
    return {identity: name for name, file in files.items() if (identity := _identity(file, least_bytes=1))}


def _identity(file: Path | IO[Any], least_bytes: int = 0) -> Identity | None:
    """None unless it is a regular file. Whoever opens the file reports any failure."""
    try:
        status = os.stat(file if isinstance(file, Path) else file.fileno())
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) and status.st_size >= least_bytes else None
