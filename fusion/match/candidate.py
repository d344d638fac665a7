"""A region that the matcher proposes."""

from dataclasses import dataclass

from fusion.hlo.ir import Instruction
from fusion.match.remarks import Obstacle
from fusion.region.region import Region


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """A region, and where it lies in the computation that it was cut from."""

    region: Region
    operands: tuple[str, ...]  # one for each parameter of the body
    results: tuple[str, ...]  # the instructions whose values the body returns
    covered: tuple[Instruction, ...]
    reductions: tuple[Instruction, ...]
    not_attention: Obstacle | None = None  # why a softmax between two dots did not take them in
