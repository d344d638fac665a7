"""What the rewrite did, and what it could not do."""

import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

from fusion.hlo.errors import FusionError
from fusion.hlo.ir import Instruction

_MOST_NAMED = 3


class Chunked(NamedTuple):
    """A value that is now computed a chunk at a time."""

    value: Instruction
    rows: int  # on each device
    chunk: int  # rows at a time
    largest: int  # bytes of the largest chunk that reaches memory
    times: int  # how many loops compute it


class Unmet(NamedTuple):
    """A value that reaches memory whole, although it exceeds the limit."""

    value: Instruction
    bytes: int  # on each device
    reason: str

    def __str__(self) -> str:
        at = f" at {self.value.source}" if self.value.source else ""
        return f"{self.value.name} = {self.value.shape.without_layout()}{at} takes {self.bytes:,} bytes: {self.reason}"


@dataclass(slots=True)
class Findings:
    """A limit, and what came of it. With no limit, `logits` has those that one would remove, with their bytes."""

    limit: int | None = None
    chunked: list[Chunked] = field(default_factory=list)
    unmet: list[Unmet] = field(default_factory=list)
    logits: list[tuple[Instruction, int]] = field(default_factory=list)

    def problem(self) -> str | None:
        if not self.unmet:
            return None
        named = "; ".join(map(str, self.unmet[:_MOST_NAMED]))
        if len(self.unmet) > _MOST_NAMED:
            named += f"; and {len(self.unmet) - _MOST_NAMED} more, which `explain` lists"
        return f"max_intermediate_bytes={self.limit} cannot be met: {named}"

    def warn(self, strict: bool = False) -> None:
        if (problem := self.problem()) and strict:
            raise FusionError(problem)
        if problem:
            warnings.warn(problem, RuntimeWarning, stacklevel=2)
