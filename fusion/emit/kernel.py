"""An emitted kernel: its source, and how to launch it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from fusion.hlo.shape import Shape
from fusion.schedule.schedule import Tile

Array = TypeVar("Array")

# Contraction could compute `a * b - max(a * b)` from two different products.
ENABLE_FP_FUSION = False


class Buffer(NamedTuple):
    name: str
    shape: Shape

    @property
    def stored_dims(self) -> tuple[int, ...]:
        """The dimensions in the order of the layout: those of a row-major array with the same bytes."""
        return tuple(self.shape.dims[axis] for axis in self.shape.major_to_minor)


class Config(NamedTuple):
    tile: Tile
    programs: int  # the grid has one dimension: the other two stop at 65,535

    @property
    def constants(self) -> dict[str, int]:
        sides = {"ROWS": self.tile.rows, "COLUMNS": self.tile.columns, "DEPTH": self.tile.depth}
        return {name: size for name, size in sides.items() if size}

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.tile.warps, "num_stages": self.tile.stages}


@dataclass(frozen=True, slots=True)
class Launch:
    """One Triton function. It takes its inputs, then its outputs, and writes every element of those."""

    function: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    configs: tuple[Config, ...]


@dataclass(frozen=True, slots=True)
class Kernel:
    source: str
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    launches: tuple[Launch, ...]  # in order; an output that is no result is scratch for a later one

    def run(self, operands: Sequence[Array], launcher: Callable[[Launch, list[Array]], Sequence[Array]]) -> list[Array]:
        """Thread arrays through the launches. `launcher` turns a launch's inputs into its outputs."""
        arrays = dict(zip(self.operands, operands, strict=True))
        for launch in self.launches:
            outputs = launcher(launch, [arrays[buffer] for buffer in launch.inputs])
            arrays.update(zip(launch.outputs, outputs, strict=True))
        return [arrays[buffer] for buffer in self.results]
