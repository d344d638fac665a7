"""StableHLO and protos to HLO text, through jaxlib.

That happens in a child process, because XLA aborts on some damaged inputs, and allocates what others claim to need.
"""

import json
import os
import re
import subprocess
import sys
from importlib import metadata

from fusion.hlo.errors import HloError
from fusion.hlo.excerpt import line_start
from fusion.hlo.limits import MOST_BYTES
from fusion.hlo.scanner import Scanner
from fusion.inputs.convert_child import Complaint
from fusion.inputs.forms import Form, module_proto
from fusion.inputs.mlir_faults import restated
from fusion.inputs.reading import as_text, too_large

_NEWER = re.compile(r"[Uu]nknown opcode|newer|unregistered operation")


def text_to_hlo_text(module: str, whole_text: str, name: str) -> str:
    """`module` is MLIR that lies at the same lines and columns as in `whole_text`."""
    converted = _in_child(module.encode(), Form.STABLEHLO_TEXT, name)
    if isinstance(converted, str):
        return converted
    cause = converted.message if converted.is_ours else restated(converted.message, _reader())
    if converted.line:
        start = line_start(module, converted.line)
        before = module[start : start + converted.column].encode()[: converted.column - 1]  # MLIR counts bytes
        position = start + len(before.decode(errors="ignore"))
    else:
        position = max(module.find(converted.culprit) if converted.culprit else 0, len(module) - len(module.lstrip()))
    raise Scanner(module, name).error(cause, position).quote(whole_text)


def binary_to_hlo_text(data: bytes, form: Form, name: str) -> str:
    converted = _in_child(module_proto(data) if form is Form.PROTO else data, form, name)
    if isinstance(converted, str):
        return converted
    if converted.is_ours:
        cause = converted.message
    elif _NEWER.search(converted.message):
        cause = f"this {form} is newer than {_reader()} ({converted.message}); upgrade JAX, or bring HLO text"
    elif converted.is_unparsed:
        cause = f"cannot read this {form}, which may be cut short or newer than {_reader()}: {converted.message}"
    else:
        cause = restated(converted.message, _reader())
    raise HloError(name, 1, 1, cause)


def _in_child(payload: bytes, form: Form, name: str) -> str | Complaint:
    child = subprocess.run(
        [sys.executable, "-P", "-m", "fusion.inputs.convert_child", form.name],
        input=payload,
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)},
        check=False,
    )
    if len(child.stdout) > MOST_BYTES:
        raise too_large(f"{name} (as HLO text)")
    if child.returncode == 0:
        return as_text(child.stdout)
    if child.returncode == 1 and child.stdout:
        return Complaint(*json.loads(child.stdout))
    return Complaint("XLA stopped while reading it", is_unparsed=True)


def _reader() -> str:
    try:
        return f"jaxlib {metadata.version('jaxlib')}"
    except metadata.PackageNotFoundError:
        return "jaxlib (not installed: pip install jaxlib)"
