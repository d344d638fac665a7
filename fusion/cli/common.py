"""What the commands share."""

import argparse
import os
import tempfile
from pathlib import Path

from fusion.hlo.errors import FusionError
from fusion.target.devices import Device, get_device


def add_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="HLO text")


def chosen_device(arguments: argparse.Namespace, name: str | None = None) -> Device:
    return get_device(name or arguments.device or "sm_90", arguments.triton_version, arguments.fast_math)


def write_file(path: Path, text: str) -> None:
    """Replace the file whole or not at all."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_text(text, encoding="utf-8")
            return
        target = path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as directory:
            draft = Path(directory, "draft")
            draft.write_text(text, encoding="utf-8")
            os.replace(draft, target)
    except OSError as error:
        raise FusionError(f"cannot write {path}: {error.strerror}") from None
