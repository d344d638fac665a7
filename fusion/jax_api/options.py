"""What the user asked of `fusion.jit`, and what that means for the kernels of one program."""

from dataclasses import dataclass, field

from fusion.jax_api.canonical import CanonicalRegion
from fusion.match.matcher import Scope
from fusion.runtime import gpu
from fusion.target.devices import Device, as_device


@dataclass(frozen=True, slots=True, eq=False)
class Backend:
    device: Device
    interpreted: bool
    strict: bool
    failed: set[CanonicalRegion] = field(default_factory=set)  # tried once, and warned about once


@dataclass(frozen=True, slots=True)
class Options:
    device: Device | None
    fast_math: bool
    interpret: bool
    strict: bool
    scope: Scope

    def target(self) -> Device:
        return as_device(self.device or gpu.attached_architecture() or "sm_90", self.fast_math)

    def backend(self) -> Backend:
        return Backend(self.target(), self.interpret, self.strict)
