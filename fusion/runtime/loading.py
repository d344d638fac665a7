"""Emitted source to Triton functions."""

import hashlib
import linecache
from functools import cache
from typing import Any


@cache
def load_source(source: str) -> dict[str, Any]:
    """The module's globals. Equal source gives the same functions, so that Triton's caches hit."""
    file = f"<fusion kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    # Triton reads a function's text back through `inspect`. With no time stamp, the entry is never dropped.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": "fusion_kernel"}
    exec(compile(source, file, "exec"), namespace)
    return namespace
