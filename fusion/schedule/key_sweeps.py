"""The passes over the keys that attention needs: one, if its sums can follow the running max."""

import math
from dataclasses import dataclass

from fusion.hlo import dtypes, opcodes, reducers
from fusion.hlo.ir import Instruction, past_views, post_order
from fusion.hlo.literals import splat_value
from fusion.region.axes import COLUMN
from fusion.schedule.heads import Heads
from fusion.schedule.online import Exponent, exponent_of

_ROUNDED_TYPES = dtypes.HALVES | {"f32"}


@dataclass(frozen=True, slots=True)
class Relative:
    """A sum or a contraction of `exp(k * (z - shifts))`, then masked, weighted, rounded or normalised.

    The loop shifts by the running max instead and leaves out the steps that need a statistic.
    """

    exponential: Instruction
    exponent: Exponent
    deferred: tuple[tuple[Instruction, Instruction], ...]  # such a step and the operand that it scales, inmost first
    rounds_to_f16: bool
    is_weighted: bool  # by anything but statistics

    @property
    def is_plain(self) -> bool:
        """Whether it is nothing but the exponential of a value less its own max."""
        values, (shift, *others), _ = self.exponent
        return not (self.is_weighted or self.deferred or others) and _is_max_of(shift, values)


class KeySweeps:
    """A fold is a reduction along the row, or the dot that contracts it."""

    def __init__(self, heads: Heads) -> None:
        self.heads, self.spans = heads, heads.spans()
        self.level: dict[Instruction, int] = {}  # sweeps that must end before the value is known
        self.sweeps: list[list[Instruction]] = [[]]  # the folds of each
        self.relative: dict[Instruction, Relative] = {}
        self.pivot: Instruction | None = None  # the max that those follow
        for value in heads.region.body.instructions:
            self.level[value] = max((self.level[operand] for operand in value.operands), default=0)
            if value.opcode == "reduce" or value is heads.contraction:
                self._plan(value)

    def summand(self, fold: Instruction) -> Instruction:
        return self.heads.weights if fold is self.heads.contraction else fold.operands[0]

    def has_columns(self, value: Instruction) -> bool:
        return COLUMN in self.spans[value]

    def _plan(self, fold: Instruction) -> None:
        index = self.level[self.summand(fold)]
        is_sum = fold is self.heads.contraction or (reducers.combiner(fold), fold.shape.dtype) == ("add", "f32")
        if is_sum and index and (relative := self._relative_form(self.summand(fold))):
            self.relative[fold], index = relative, 0
        self.sweeps += [[] for _ in range(index + 1 - len(self.sweeps))]
        self.sweeps[index].append(fold)
        self.level[fold] = max(self.level[fold], index + 1)

    def _relative_form(self, summand: Instruction) -> Relative | None:
        value, deferred, types = summand, list[tuple[Instruction, Instruction]](), {summand.shape.dtype}
        is_weighted = False
        while value.opcode not in ("exponential", "exp2"):
            if (scaled := self._scaled_operand(value)) is None:
                return None
            if any(self.level[operand] for operand in value.operands if operand is not scaled):
                deferred.insert(0, (value, scaled))
            elif len(value.operands) > 1:
                is_weighted = True
            value = scaled
            types.add(value.shape.dtype)
        exponent = exponent_of(value, lambda statistic: self.level[statistic] > 0 and not self.has_columns(statistic))
        in_f32 = all(each.shape.dtype == "f32" for each in (value, exponent.values, *exponent.shifts))
        if not exponent.shifts or self.level[exponent.values] or not in_f32 or not types <= _ROUNDED_TYPES:
            return None
        if (pivot := self._max_behind(exponent.shifts[0])) is None or self.pivot not in (None, pivot):
            return None
        self.pivot = pivot
        return Relative(value, exponent, tuple(deferred), "f16" in types, is_weighted)

    def _scaled_operand(self, value: Instruction) -> Instruction | None:
        """The one operand that waits for a statistic and varies along the row, if `value` is proportional to it."""
        late = [n for n, operand in enumerate(value.operands) if self.level[operand] and self.has_columns(operand)]
        if len(late) != 1:
            return None
        if value.opcode == "select":
            is_proportional = late[0] > 0 and splat_value(value.operands[3 - late[0]]) == 0
        elif value.opcode == "divide":
            is_proportional = late[0] == 0
        else:
            is_proportional = value.opcode in opcodes.VIEWS or value.opcode in ("convert", "copy", "multiply")
        return value.operands[late[0]] if is_proportional else None

    def _max_behind(self, shift: Instruction) -> Instruction | None:
        cone = post_order([shift], lambda value: () if value.opcode == "reduce" else value.operands)
        maxima = (
            v for v in cone if v in self.sweeps[0] and (reducers.combiner(v), v.shape.dtype) == ("maximum", "f32")
        )
        return next(maxima, None)


def _is_max_of(shift: Instruction, values: Instruction) -> bool:
    """But for roundings, which leave a max as it is, and for `jax.nn.softmax`'s guard `maximum(max, -inf)`."""
    while (shift := past_views(shift)).opcode in ("convert", "maximum"):
        inner = [operand for operand in shift.operands if splat_value(operand) != -math.inf]
        if len(inner) != 1 or not (shift.opcode == "maximum" or shift.implied_rounding or shift.shape.dtype == "f32"):
            return False
        shift = inner[0]
    is_max = shift.opcode == "reduce" and reducers.combiner(shift) == "maximum" and reducers.starts_neutral(shift)
    return is_max and past_views(shift.operands[0]) is past_views(values)
