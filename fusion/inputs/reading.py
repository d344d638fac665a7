"""The bytes of a file or of standard input, decompressed and within the size limit."""

import gzip
import io
import os
import sys
import zlib
from typing import BinaryIO

from fusion.hlo.errors import FusionError, HloError
from fusion.hlo.limits import MOST_BYTES

STDIN = "-"

_GZIP = b"\x1f\x8b"
_CHUNK = 2**20


def display_name(path: str) -> str:
    return "<stdin>" if path == STDIN else path


def read_bytes(path: str) -> bytes:
    name = display_name(path)
    try:
        if path == STDIN:
            data = _within_limit(sys.stdin.buffer, name)
        elif os.stat(path).st_size > MOST_BYTES:
            raise too_large(name)
        else:
            with open(path, "rb") as file:
                data = _within_limit(file, name)
    except OSError as error:
        raise FusionError(f"{name}: {error.strerror}") from None
    if not data.startswith(_GZIP):
        return data
    try:
        return _within_limit(gzip.GzipFile(fileobj=io.BytesIO(data)), name)
    except EOFError:
        raise HloError(name, 1, 1, "this gzip file is cut short") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise HloError(name, 1, 1, f"this gzip file is damaged: {error}") from None


def as_text(data: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace").read()


def too_large(name: str) -> HloError:
    return HloError(name, 1, 1, f"this holds more than {MOST_BYTES // 2**20} MiB, which is the limit")


def _within_limit(stream: BinaryIO | gzip.GzipFile, name: str) -> bytes:
    collected = io.BytesIO()
    while chunk := stream.read(_CHUNK):
        if collected.tell() + len(chunk) > MOST_BYTES:
            raise too_large(name)
        collected.write(chunk)
    return collected.getvalue()
