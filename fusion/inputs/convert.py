"""StableHLO and protos to HLO text, through jaxlib.

That happens in a child process, because XLA aborts on some damaged inputs, and allocates what others claim to need.
"""

import os
import re
import subprocess
import sys
from importlib import metadata

from fusion.hlo.errors import HloError
from fusion.inputs.forms import Form, module_proto
from fusion.inputs.reading import as_text

_DIAGNOSTIC = re.compile(r"(?:-:(\d+):(\d+): )?error: (.*)")
_LONGEST_CAUSE = 300


def to_hlo_text(data: bytes, form: Form, name: str) -> str:
    text = as_text(data) if form is Form.STABLEHLO_TEXT else ""
    payload = module_proto(data) if form is Form.PROTO else text.encode() or data
    child = subprocess.run(
        [sys.executable, "-P", "-m", "fusion.inputs.convert_child", form.name],
        input=payload,
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)},
        check=False,
    )
    if child.returncode == 0:
        return as_text(child.stdout)
    complaint = as_text(child.stdout).strip()
    if (found := _DIAGNOSTIC.search(complaint)) and found[1] and text:
        raise HloError(name, int(found[1]), int(found[2]), found[3][:_LONGEST_CAUSE]).quote(text)
    detail = found[3] if found else complaint.partition("\n")[0] or "XLA stopped while reading it"
    cause = f"cannot read this {form}, which may be cut short, damaged or newer than {_reader()}: "
    raise HloError(name, 1, 1, cause + detail[:_LONGEST_CAUSE])


def _reader() -> str:
    try:
        return f"jaxlib {metadata.version('jaxlib')}"
    except metadata.PackageNotFoundError:
        return "jaxlib (not installed: pip install jaxlib)"
