"""Compiling a kernel for a named GPU, which need not be attached."""

import re
from dataclasses import dataclass
from functools import lru_cache

from fusion.compat import triton_internals
from fusion.compat.triton_internals import CompiledFunction
from fusion.emit.kernel import ENABLE_FP_FUSION, Kernel
from fusion.kernel.ir import Config, Launch
from fusion.runtime.loading import load_source
from fusion.runtime.ptxas import Ptxas, assemble, jaxlibs_ptxas
from fusion.target.devices import Device, architecture, compute_capability, is_nvidia

# That of CUDA 13.0, the oldest that JAX's CUDA 13 plugin allows. Kernels need nothing newer, and with this limit an
# exported program does not depend on the machine that lowered it having the older ptxas.
_NEWEST_PTX = 90


@dataclass(frozen=True, slots=True)
class Compiled:
    ttir: str
    assembly: str  # PTX or AMDGCN
    registers: int  # per thread
    spilled_bytes: int
    shared_bytes: int


def compile_launch(kernel: Kernel, launch: Launch, config: Config, device: Device) -> Compiled:
    """The code that a launch would run, and what it uses once it is assembled."""
    function = compile_function(kernel, launch, config, device)
    if is_nvidia(device):
        assembled = assemble(assembler(device), function.assembly, compute_capability(device))
        registers = assembled.registers
        spilled_bytes = assembled.spilled_bytes
    else:
        registers = _number(r"\.vgpr_count", function.assembly)
        spilled_bytes = _number(r"\.private_segment_fixed_size", function.assembly)
    return Compiled(function.ttir, function.assembly, registers, spilled_bytes, function.shared_bytes)


def compile_function(kernel: Kernel, launch: Launch, config: Config, device: Device) -> CompiledFunction:
    """Triton's part of the work: as far as PTX, or an AMD code object. Equal functions are compiled once."""
    options = {**config.options, "enable_fp_fusion": ENABLE_FP_FUSION}
    warp_size = architecture(device).warp_size
    target: tuple[str, int | str, int] = ("hip", device.name, warp_size)
    if is_nvidia(device):
        target = ("cuda", compute_capability(device), warp_size)
        options["ptx_version"] = ptx_version(device)
    pointer_types = tuple(buffer.shape.dtype for buffer in launch.inputs + launch.outputs)
    constants = tuple(config.constants.items())
    with triton_internals.LOCK:  # around the cache, so that threads share the work
        return _compiled(kernel.source, launch.function, pointer_types, constants, target, tuple(options.items()))


def assembler(device: Device) -> Ptxas:
    """The ptxas that jaxlib will use. Triton's stands in on a machine that has none, and so can only compile."""
    return jaxlibs_ptxas() or _tritons_ptxas(device)


def ptx_version(device: Device) -> int:
    """The newest that both Triton and the assembler know; 87 means 8.7."""
    releases = (assembler(device).release, _tritons_ptxas(device).release)
    return min(_NEWEST_PTX, *map(triton_internals.ptx_version_of, releases))


def _tritons_ptxas(device: Device) -> Ptxas:
    return Ptxas(*triton_internals.bundled_ptxas(compute_capability(device)))


@lru_cache(maxsize=1024)
def _compiled(
    source: str,
    name: str,
    pointer_types: tuple[str, ...],
    constants: tuple[tuple[str, int], ...],
    target: tuple[str, int | str, int],
    options: tuple[tuple[str, int], ...],
) -> CompiledFunction:
    function = load_source(source)[name]
    return triton_internals.compile_function(function, pointer_types, dict(constants), target, dict(options))


def _number(key: str, text: str) -> int:
    return int(re.findall(rf"{key}:\s*(\d+)", text)[0])
