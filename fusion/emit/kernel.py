"""An emitted kernel: its source, and how to launch it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fusion.kernel.ir import Launch, LoweredKernel

Array = TypeVar("Array")

# Contraction could compute `a * b - max(a * b)` from two different products.
ENABLE_FP_FUSION = False


@dataclass(frozen=True, slots=True)
class Kernel(LoweredKernel):
    """A lowered kernel, with the source of a Python module that has a Triton function for each launch."""

    source: str

    def run(self, operands: Sequence[Array], launcher: Callable[[Launch, list[Array]], Sequence[Array]]) -> list[Array]:
        """Thread arrays through the launches. `launcher` turns a launch's inputs into its outputs."""
        arrays = dict(zip(self.operands, operands, strict=True))
        for launch in self.launches:
            outputs = launcher(launch, [arrays[buffer] for buffer in launch.inputs])
            arrays.update(zip(launch.outputs, outputs, strict=True))
        return [arrays[buffer] for buffer in self.results]
