"""The forms in which a kernel can compute a reduction along the row."""

from dataclasses import dataclass
from typing import NamedTuple

from fusion.hlo.ir import Instruction


@dataclass(frozen=True, slots=True, eq=False)
class Reduction:
    """A `reduce`, or a contraction over the columns, as it is written. The subclasses are other ways to compute it.

    `inputs` are the values that each block of columns contributes. `statistics` are values of the whole row, which
    are needed only once the loop is over. As written, the summand is the one input and there are no statistics.
    """

    instruction: Instruction
    summand: Instruction
    inputs: tuple[Instruction, ...]
    statistics: tuple[Instruction, ...]

    @staticmethod
    def as_written(instruction: Instruction, summand: Instruction) -> "Reduction":
        return Reduction(instruction, summand, (summand,), ())


class Step(NamedTuple):
    """An instruction whose value is proportional to one of its operands."""

    instruction: Instruction
    scaled: Instruction

    @property
    def others(self) -> list[Instruction]:
        return [operand for operand in self.instruction.operands if operand is not self.scaled]


@dataclass(frozen=True, slots=True, eq=False)
class OnlineSum(Reduction):
    """Online softmax: a sum of `exp(scale * (values - shifts))`, where the first shift comes from the row's max.

    The loop subtracts the running max instead, and rescales the sum whenever that grows. Masks and weights are
    applied as written, and the steps that need a statistic, such as a division by the row's sum, after the loop.
    With a dot for the sum, this is flash attention. A cross-entropy sums the difference itself, with no exponential.
    """

    core: Instruction  # the exponential, or the difference if there is none
    values: Instruction
    shifts: tuple[Instruction, ...]
    scale: float
    running_max: Instruction  # the `reduce` that the loop follows
    deferred: tuple[Step, ...]  # the steps that need a statistic, innermost first
    dropped: tuple[Step, ...]  # roundings that the user did not write
    is_weighted: bool  # by anything but statistics
    conditions: tuple[Instruction, ...]  # the masks outside which a term is set to zero
    rounds_to_f16: bool
    is_shifted_by_max: bool  # whether the first shift is the max of these very values

    @property
    def is_exponential(self) -> bool:
        return self.core.opcode in ("exponential", "exp2")


@dataclass(frozen=True, slots=True, eq=False)
class CentredSquares(Reduction):
    """Σ (x - c)², by Welford's method. The input is x, and the statistic is c."""


@dataclass(frozen=True, slots=True, eq=False)
class ArgExtremum(Reduction):
    """An argmax or argmin, with no sweep for the extremum before it. The inputs are the values and their indices."""

    extremum: Instruction


class Term(NamedTuple):
    """Plus or minus the product of `values`, then multiplied or divided by each statistic in `scales`."""

    negated: bool
    values: tuple[Instruction, ...]
    scales: tuple[tuple[str, Instruction], ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class LinearSum(Reduction):
    """Σ (k·u + l·v …) as k·Σ u + l·Σ v …, where k and l are row statistics. Backward passes have these."""

    terms: tuple[Term, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Pick(Reduction):
    """A sum that is zero except in one column, such as a label's logit. That element is loaded, with no loop."""

    column: Instruction
