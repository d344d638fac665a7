"""What the user asked of `fusion.jit`, and what that means for the kernels of one program."""

import warnings
from dataclasses import dataclass
from functools import cache

from fusion.hlo.errors import FusionError
from fusion.match.matcher import Scope
from fusion.plan.faults import Faults
from fusion.plan.settings import Settings
from fusion.runtime import gpu
from fusion.target.devices import Device, as_device


@dataclass(frozen=True, eq=False)
class Backend:
    """How the kernels of one lowering are compiled and run."""

    settings: Settings
    interpreted: bool

    @property
    def device(self) -> Device:
        return self.settings.device


@dataclass(frozen=True, slots=True)
class Options:
    device: Device | None
    fast_math: bool
    interpret: bool
    strict: bool
    scope: Scope

    def target(self) -> Device:
        attached = None if self.device or gpu.unknown_gpu() else gpu.attached_architecture()
        return gpu.as_attached(as_device(self.device or attached or "sm_90", self.fast_math))

    def check_attached_gpu(self) -> bool:
        """False, after a warning, if kernels would run on an attached GPU for which there are none."""
        if self.device or self.interpret or not (problem := gpu.unknown_gpu()):
            return True
        self._report(problem, "XLA runs every function as written, and `explain` describes sm_90")
        return False

    def check_launch(self) -> bool:
        """False, after a warning, if no kernel could be launched."""
        if not self.check_attached_gpu():
            return False
        if self.interpret or not (problem := gpu.launch_problem(self.target())):
            return True
        self._report(problem, "XLA runs every function as written")
        return False

    def _report(self, problem: str, outcome: str) -> None:
        if self.strict:
            raise FusionError(problem)
        _warn_once(f"fusion.jit: {problem}. {outcome}.")

    def backend(self) -> Backend:
        return Backend(Settings(self.target(), self.scope, faults=Faults(self.strict)), self.interpret)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
