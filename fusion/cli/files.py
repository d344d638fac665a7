"""Writing output files."""

import os
import shutil
import tempfile
from pathlib import Path

from fusion.hlo.errors import FusionError


def write_file(path: Path, text: str) -> None:
    """Replace the file whole or not at all."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_text(text, encoding="utf-8")
            return
        target = path.resolve()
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
