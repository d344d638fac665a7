"""Why a reduction or a product was left to XLA."""

from dataclasses import dataclass
from enum import StrEnum

from fusion.hlo.ir import Instruction


class RemarkCode(StrEnum):
    """Stable: programs read these. docs/remarks.md explains each."""

    NO_DIAMOND = "no-diamond"
    CROSS_TENSOR = "cross-tensor"
    UNSUPPORTED_OP = "unsupported-op"
    UNSUPPORTED_REDUCER = "unsupported-reducer"
    AXIS_MISMATCH = "axis-mismatch"
    STAGED_REDUCTION = "staged-reduction"
    OUTSIDE_DEPENDENCY = "outside-dependency"
    ANNOTATED = "annotated"
    EMPTY = "empty"
    NESTED = "nested"
    ALREADY_FUSED = "already-fused"
    ALREADY_SPLIT = "already-split"
    USED_ELSEWHERE = "used-elsewhere"
    SEGMENTED = "segmented"
    WINDOWED = "windowed"
    CUMULATIVE = "cumulative"
    NOT_PROFITABLE = "not-profitable"
    COMPILER_ERROR = "compiler-error"


@dataclass(frozen=True, slots=True)
class Obstacle:
    code: RemarkCode
    reason: str
    blocker: Instruction | None = None


@dataclass(frozen=True, slots=True)
class Missed:
    instruction: Instruction  # one that reduces, or a convolution that was asked for
    obstacle: Obstacle


def axis_mismatch(instruction: Instruction) -> Obstacle:
    reason = f"{instruction.name} meets the result along other axes than the reduced ones, so it needs other rows"
    return Obstacle(RemarkCode.AXIS_MISMATCH, reason, instruction)


def detour(instruction: Instruction, source: Instruction) -> Obstacle:
    reason = f"{instruction.name} also needs {source.name}, which may have to wait for this kernel's results"
    return Obstacle(RemarkCode.OUTSIDE_DEPENDENCY, reason, instruction)
