"""Compiling a kernel for a named GPU, with none attached."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from fusion.compat import triton_internals
from fusion.emit.kernel import ENABLE_FP_FUSION, Kernel
from fusion.kernel.ir import Config, Launch
from fusion.runtime.loading import load_source
from fusion.target.devices import Device, architecture, compute_capability, is_nvidia


@dataclass(frozen=True, slots=True)
class Compiled:
    ttir: str
    assembly: str  # PTX or AMDGCN
    registers: int  # per thread
    spilled_bytes: int
    shared_bytes: int


def compile_launch(kernel: Kernel, launch: Launch, config: Config, device: Device) -> Compiled:
    warp_size = architecture(device).warp_size
    target = ("cuda", compute_capability(device), warp_size) if is_nvidia(device) else ("hip", device.name, warp_size)
    # A cache of its own each time: a cached failure would not print its diagnostics again.
    with tempfile.TemporaryDirectory() as directory:
        stages, shared = triton_internals.compile_function(
            load_source(kernel.source)[launch.function],
            [buffer.shape.dtype for buffer in launch.inputs + launch.outputs],
            config.constants,
            target,
            {**config.options, "enable_fp_fusion": ENABLE_FP_FUSION},
            directory,
        )
        if is_nvidia(device):
            cubin = Path(directory, "kernel.cubin")
            cubin.write_bytes(stages["cubin"])
            usage = subprocess.check_output([triton_internals.cuobjdump_path(), "-res-usage", cubin], text=True)
            assembly, counts = stages["ptx"], [_number(key, usage) for key in ("REG", "STACK")]
        else:
            assembly = stages["amdgcn"]
            counts = [_number(key, assembly) for key in (r"\.vgpr_count", r"\.private_segment_fixed_size")]
    return Compiled(stages["ttir"], assembly, counts[0], counts[1], shared)


def _number(key: str, text: str) -> int:
    return int(re.findall(rf"{key}:\s*(\d+)", text)[0])
