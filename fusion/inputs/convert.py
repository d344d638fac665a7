"""StableHLO and protos to HLO text, through jaxlib.

That happens in a child process, because XLA aborts on some damaged inputs, and allocates what others claim to need.
"""

import os
import re
import subprocess
import sys
from importlib import metadata

from fusion.hlo.errors import HloError
from fusion.hlo.excerpt import line_start
from fusion.hlo.limits import MOST_BYTES
from fusion.inputs.forms import Form, module_proto
from fusion.inputs.reading import as_text, too_large

_DIAGNOSTIC = re.compile(r"(?:-:(\d+):(\d+): )?error: (.*)")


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
    if len(child.stdout) > MOST_BYTES:
        raise too_large(f"{name} (as HLO text)")
    if child.returncode == 0:
        return as_text(child.stdout)
    complaint = as_text(child.stdout).strip()
    if (found := _DIAGNOSTIC.search(complaint)) and found[1] and text:
        line = int(found[1])
        start = line_start(text, line)
        before = text[start : start + int(found[2])].encode()[: int(found[2]) - 1]  # MLIR counts bytes
        hint = f' to {_reader()}; if it is newer, bring as_text("hlo")' if found[3].endswith("is unknown") else ""
        raise HloError(name, line, len(before.decode(errors="ignore")) + 1, found[3] + hint).quote(text)
    detail = found[3] if found else complaint.partition("\n")[0] or "XLA stopped while reading it"
    cause = f"cannot read this {form}, which may be cut short, damaged or newer than {_reader()}: "
    raise HloError(name, 1, 1, cause + detail)


def _reader() -> str:
    try:
        return f"jaxlib {metadata.version('jaxlib')}"
    except metadata.PackageNotFoundError:
        return "jaxlib (not installed: pip install jaxlib)"
