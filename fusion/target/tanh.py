"""How tanh is computed on each device. The support table and the emitter both read this."""

from dataclasses import dataclass

from fusion.target.devices import SUPPORTED, Device, compute_capability


@dataclass(frozen=True, slots=True)
class TanhPath:
    instruction: str
    error: str
    paired: str | None = None  # the same on two elements at once


LIBRARY = TanhPath("libdevice.tanh", "the device library's accuracy, a few ulps")
FAST_TANHF = TanhPath(
    "fast_tanhf", "absolute error about 1.2e-7 (modelled); loses relative accuracy near zero, 1e-3 at 1e-4"
)
_AMD_BOUND = "a hardware approximation whose error we have not measured"

_NVIDIA = frozenset(name for name in SUPPORTED if name.startswith("sm_"))
_NVIDIA_BF16 = frozenset(name for name in _NVIDIA if compute_capability(Device(name)) >= 90)
_AMD_NATIVE = frozenset({"gfx1250"})
_AMD_OTHER = frozenset(SUPPORTED) - _NVIDIA - _AMD_NATIVE

# With fast math: dtype, devices, oldest Triton, path. NVIDIA's bounds are from the PTX ISA.
_FAST_PATHS = (
    ("f32", _NVIDIA, (0, 0), TanhPath("tanh.approx.f32", "relative error at most 2^-11")),
    (
        "f16",
        _NVIDIA,
        (0, 0),
        TanhPath("tanh.approx.f16", "absolute error at most 2^-10.987", "tanh.approx.f16x2"),
    ),
    (
        "bf16",
        _NVIDIA_BF16,
        (0, 0),
        TanhPath("tanh.approx.bf16", "absolute error at most 2^-8", "tanh.approx.bf16x2"),
    ),
    ("f32", _AMD_NATIVE, (0, 0), TanhPath("v_tanh_f32", _AMD_BOUND)),
    ("f16", _AMD_NATIVE, (0, 0), TanhPath("v_tanh_f16", _AMD_BOUND)),
    ("bf16", _AMD_NATIVE, (0, 0), TanhPath("v_tanh_bf16", _AMD_BOUND)),
    ("f32", _AMD_OTHER, (3, 6), FAST_TANHF),
)


def tanh_path(dtype: str, device: Device) -> TanhPath | None:
    """The path for a tanh of exactly this type; None if it has to be widened first."""
    if device.fast_math:
        for path_dtype, devices, oldest_triton, path in _FAST_PATHS:
            if path_dtype == dtype and device.name in devices and device.triton_version >= oldest_triton:
                return path
    return LIBRARY if dtype in ("f32", "f64") else None
