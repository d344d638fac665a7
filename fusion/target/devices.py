"""The GPUs that fusion compiles for, and their limits."""

import re
from dataclasses import dataclass, replace
from functools import cache

from fusion.hlo.errors import FusionError

_NEWEST_TESTED_TRITON = (3, 9)


@dataclass(frozen=True, slots=True)
class Device:
    """A GPU architecture, with the Triton that compiles for it. `get_device` makes one."""

    name: str
    triton_version: tuple[int, int] = _NEWEST_TESTED_TRITON
    fast_math: bool = False
    processors: int | None = None  # of one card, where it is known: cards of one architecture differ

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Architecture:
    models: tuple[str, ...]
    processors: int  # SMs or CUs of the first product; it only steers how finely work is split
    shared_kib: int  # the most shared memory (LDS) that one program may have
    cache_mib: int  # the last cache before memory, in the first product; it only steers the choice of tiles
    warp_size: int = 32
    warp_group_rows: int = 0  # of the matrix instruction that several warps issue together (wgmma), if there is one
    multiplies_from_shared: bool = False  # whether the matrix units read shared memory themselves


ARCHITECTURES = {
    "sm_70": Architecture(("v100",), 80, 96, 6),
    "sm_75": Architecture(("t4", "rtx2080", "rtx2080ti"), 40, 64, 4),
    "sm_80": Architecture(("a100", "a30", "a800"), 108, 163, 40),
    "sm_86": Architecture(("a10", "a10g", "a40", "a6000", "rtxa6000", "rtx3080", "rtx3090"), 72, 99, 6),
    "sm_87": Architecture(("orin",), 16, 163, 4),
    "sm_89": Architecture(("l40s", "l40", "l4", "rtx4080", "rtx4090", "rtx6000ada"), 142, 99, 96),
    "sm_90": Architecture(
        ("h100", "h200", "h800", "gh200"), 132, 227, 50, warp_group_rows=64, multiplies_from_shared=True
    ),
    "sm_100": Architecture(("b200", "b100", "gb200"), 148, 227, 126, multiplies_from_shared=True),
    "sm_103": Architecture(("b300", "gb300"), 148, 227, 126, multiplies_from_shared=True),
    "sm_120": Architecture(("rtx5090", "rtx5080", "rtxpro6000"), 170, 99, 96),
    "sm_121": Architecture(("gb10", "dgxspark"), 48, 99, 24),
    "gfx90a": Architecture(("mi210", "mi250", "mi250x"), 104, 64, 8, warp_size=64),
    "gfx942": Architecture(("mi300x", "mi300", "mi300a", "mi325x"), 304, 64, 256, warp_size=64),
    "gfx950": Architecture(("mi355x", "mi350x", "mi350"), 256, 160, 256, warp_size=64),
    "gfx1100": Architecture(("rx7900xtx", "rx7900xt", "w7900"), 96, 64, 96),
    "gfx1201": Architecture(("rx9070xt", "rx9070", "r9700"), 64, 64, 64),
    "gfx1250": Architecture(("mi450", "mi455x"), 256, 320, 192),
}
REFUSED = {"sm_70": "CUDA 13 has dropped sm_70, and fusion starts at sm_75"}
SUPPORTED = tuple(name for name in ARCHITECTURES if name not in REFUSED)
# On ROCm, jaxlib launches 64 threads for each warp.
COMPILE_ONLY = tuple(name for name in SUPPORTED if name.startswith("gfx") and ARCHITECTURES[name].warp_size != 64)

MAX_THREADS_PER_PROGRAM = 1024
REGISTERS_PER_PROGRAM = 65536
MAX_REGISTERS_PER_THREAD = 255
TENSOR_MEMORY_COLUMNS = 512  # on sm_100 and sm_103


def get_device(name: str = "sm_90", triton_version: str | None = None, fast_math: bool = False) -> Device:
    """The device for an architecture (`sm_90`, `gfx942`) or a product (`h100`, `mi300x`).

    `triton_version` defaults to the installed one. `fast_math` allows approximate tanh.
    """
    key = _squeezed(name)
    for architecture, known in ARCHITECTURES.items():
        if key in (_squeezed(architecture), _squeezed(architecture) + "a", *known.models):
            version = installed_triton() if triton_version is None else _parse_version(triton_version)
            return Device(architecture, version, fast_math)
    listed = ", ".join(f"{name} ({ARCHITECTURES[name].models[0]})" for name in SUPPORTED)
    raise FusionError(f"unknown device {name!r}; the known ones are {listed}")


def as_device(device: Device | str, fast_math: bool = False) -> Device:
    if isinstance(device, Device):
        return replace(device, fast_math=True) if fast_math else device
    return get_device(device, fast_math=fast_math)


def is_nvidia(device: Device) -> bool:
    return device.name.startswith("sm_")


def compute_capability(device: Device) -> int:
    """90 for sm_90; 0 for a GPU that is not NVIDIA's."""
    return int(device.name[3:]) if is_nvidia(device) else 0


def architecture(device: Device) -> Architecture:
    known = ARCHITECTURES[device.name]
    return replace(known, processors=device.processors) if device.processors else known


@cache
def installed_triton() -> tuple[int, int]:
    from importlib import metadata  # slow to import

    try:
        return _parse_version(metadata.version("triton"))
    except metadata.PackageNotFoundError:  # `explain` works where Triton does not
        return _NEWEST_TESTED_TRITON


def _parse_version(text: str) -> tuple[int, int]:
    if not (match := re.match(r"(\d+)\.(\d+)", str(text))):
        raise FusionError(f"{text!r} is not a Triton version, such as 3.6 or 3.9.0")
    return int(match[1]), int(match[2])


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_\-]", "", name.lower())
