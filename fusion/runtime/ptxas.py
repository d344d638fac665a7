"""The assembler that jaxlib runs on a kernel's PTX.

It is not Triton's own, and it runs after lowering, when it is too late to leave a region to XLA. So we ask it
beforehand what it accepts.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fusion.compat import jaxlib_internals
from fusion.hlo.errors import FusionError

_PROBE = """
.version {major}.{minor}
.target {target}
.address_size 64
.visible .entry probe(.param .u64 pointer) {{
    .reg .b64 address, x, y, z;
    ld.param.u64 address, [pointer];
    ld.global.b64 x, [address];
    ld.global.b64 y, [address + 8];
    ld.global.b64 z, [address + 16];
    {instructions}
    st.global.b64 [address], x;
    ret;
}}
"""


@dataclass(frozen=True, slots=True)
class Assembled:
    binary: bytes
    registers: int  # per thread
    spilled_bytes: int  # per thread


@dataclass(frozen=True, slots=True)
class Ptxas:
    path: str
    release: str  # of CUDA, such as "13.0"

    def __str__(self) -> str:
        return f"ptxas {self.release} ({self.path})"


def jaxlibs_ptxas() -> Ptxas | None:
    """The first in the order in which jaxlib searches. The one that pip installs comes after the system's."""
    roots = [os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/opt/cuda", jaxlib_internals.cuda_wheel(), sys.prefix]
    folders = [*os.get_exec_path(), *(os.path.join(root, "bin") for root in roots if root)]
    for folder in folders:
        path = shutil.which("ptxas", path=folder)
        if path and (found := usable_ptxas(path)):
            return found
    return None


@cache
def usable_ptxas(path: str) -> Ptxas | None:
    """None for one that jaxlib passes over: it does not run, it is older than 11.8, or it is the faulty 12.3.103."""
    try:
        answer = subprocess.check_output([path, "--version"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    if not (match := re.search(r"\bV(\d+)\.(\d+)\.(\d+)", answer)):
        return None
    version = tuple(map(int, match.groups()))
    if version < (11, 8, 0) or version == (12, 3, 103):
        return None
    return Ptxas(path, f"{match[1]}.{match[2]}")


def assemble(ptxas: Ptxas, ptx: str, capability: int) -> Assembled:
    """With jaxlib's options, so the registers are those of a real launch."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.ptx").write_text(ptx, "utf-8")
        command = [
            os.path.abspath(ptxas.path),
            "-v",
            f"-arch={_target(capability)}",
            "kernel.ptx",
            "-o",
            "kernel.cubin",
        ]
        finished = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        if finished.returncode:
            cause = finished.stderr.strip().partition("\n")[0]
            raise FusionError(f"{ptxas} cannot assemble for sm_{capability}: {cause}")
        binary = Path(directory, "kernel.cubin").read_bytes()
    registers = int(re.findall(r"Used (\d+) registers", finished.stderr)[0])
    spilled_bytes = int(re.findall(r"(\d+) bytes stack frame", finished.stderr)[0])
    return Assembled(binary, registers, spilled_bytes)


def check_ptx(ptxas: Ptxas, ptx: str, capability: int, ptx_version: int) -> None:
    """Raises if this ptxas does not know the GPU, or would change what the PTX computes."""
    _probe(ptxas, capability, ptx_version, "")
    if ".f32x2" not in ptx:
        return
    # From sm_100 Triton computes floats in pairs. ptxas 12.9 and 13.0 contract those in spite of `.rn`.
    separate = _probe(ptxas, capability, ptx_version, "mul.rn.f32x2 x, x, y; add.rn.f32x2 x, x, z;")
    contracted = _probe(ptxas, capability, ptx_version, "fma.rn.f32x2 x, x, y, z;")
    if separate == contracted:
        raise FusionError(
            f"on sm_{capability}, {ptxas} contracts multiplications and additions that must round separately; "
            "put ptxas 13.4 or later first on PATH"
        )


@cache
def _probe(ptxas: Ptxas, capability: int, ptx_version: int, instructions: str) -> bytes:
    major, minor = divmod(ptx_version, 10)
    ptx = _PROBE.format(major=major, minor=minor, target=_target(capability), instructions=instructions)
    return assemble(ptxas, ptx, capability).binary


def _target(capability: int) -> str:
    return f"sm_{capability}a" if capability >= 90 else f"sm_{capability}"
