"""Sums that need a row statistic, restated so that they share a pass with that statistic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fusion.hlo import dtypes, reducers
from fusion.hlo.ir import Instruction, past_views, post_order
from fusion.hlo.literals import splat_value

_DEEPEST_TERM, _MOST_TERMS = 6, 3


@dataclass(frozen=True, slots=True, eq=False)
class Fold:
    """A reduction as written."""

    reduce: Instruction
    values: Instruction

    @property
    def inputs(self) -> tuple[Instruction, ...]:
        """What each tile contributes."""
        return (self.values,)

    @property
    def statistics(self) -> tuple[Instruction, ...]:
        """Values of the whole row that are needed only once the pass is over."""
        return ()


@dataclass(frozen=True, slots=True, eq=False)
class Shifted(Fold):
    """A sum over `values - shifts[0] - shifts[1] …`, where the shifts are row statistics."""

    shifts: tuple[Instruction, ...]

    @property
    def statistics(self) -> tuple[Instruction, ...]:
        return self.shifts


@dataclass(frozen=True, slots=True, eq=False)
class CentredSquares(Shifted):
    """Σ (x - c)², by Welford's recurrence."""


@dataclass(frozen=True, slots=True, eq=False)
class Weighted(Shifted):
    """Σ w·(z - c), over the columns that all masks keep, relative to the running max of z."""

    masks: tuple[tuple[Instruction, bool], ...]  # a condition, and the value of it that keeps a column
    weights: tuple[Instruction, ...]

    @property
    def inputs(self) -> tuple[Instruction, ...]:
        return (self.values, *(condition for condition, _ in self.masks), *self.weights)


@dataclass(frozen=True, slots=True, eq=False)
class Exponentials(Weighted):
    """Σ w·exp(k·(z - c)), rescaled whenever the running max of z grows."""

    exponential: Instruction
    scale: float


class Exponent(NamedTuple):
    """`scale * (values - shifts[0] - shifts[1] …)`"""

    values: Instruction
    shifts: tuple[Instruction, ...]
    scale: float


class Term(NamedTuple):
    """± the product of `values`, then multiplied or divided by each statistic in `scales`."""

    negated: bool
    values: tuple[Instruction, ...]
    scales: tuple[tuple[str, Instruction], ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Linear(Fold):
    """Σ (k·u + l·v …) as k·Σ u + l·Σ v …, where k and l are row statistics."""

    terms: tuple[Term, ...]

    @property
    def inputs(self) -> tuple[Instruction, ...]:
        return tuple(value for term in self.terms for value in term.values)

    @property
    def statistics(self) -> tuple[Instruction, ...]:
        return tuple(statistic for term in self.terms for _, statistic in term.scales)


def linear_form(
    reduce: Instruction, level: Callable[[Instruction], int], has_columns: Callable[[Instruction], bool]
) -> Linear | None:
    """Takes the latest statistics out of a sum, if they only scale its terms. Backward passes have these."""
    summand = reduce.operands[0]

    def terms_of(value: Instruction, depth: int) -> list[Term] | None:
        value = past_views(value)
        if level(value) < level(summand):
            return [Term(False, (value,))]
        if not depth or value.opcode not in ("add", "subtract", "negate", "multiply", "divide"):
            return None
        lhs, rhs = value.operands[0], value.operands[-1]
        if value.opcode == "multiply" and not has_columns(lhs):
            lhs, rhs = rhs, lhs
        if not has_columns(lhs) or (left := terms_of(lhs, depth - 1)) is None:
            return None
        if value.opcode == "negate":
            return _negated(left)
        if not has_columns(rhs):  # splitting x - mean would cancel
            scales = value.opcode in ("multiply", "divide")
            return [term._replace(scales=(*term.scales, (value.opcode, rhs))) for term in left] if scales else None
        if value.opcode == "divide" or (right := terms_of(rhs, depth - 1)) is None:
            return None
        if value.opcode != "multiply":
            return left + (right if value.opcode == "add" else _negated(right))
        if len(left) > 1 and len(right) > 1:  # and so would expanding a square
            return None
        return [Term(a.negated != b.negated, a.values + b.values, a.scales + b.scales) for a in left for b in right]

    if reducers.combiner(reduce) != "add" or reduce.shape.dtype not in dtypes.WIDE_FLOATS or not level(summand):
        return None
    terms = terms_of(summand, _DEEPEST_TERM)
    return Linear(reduce, summand, tuple(terms)) if terms and len(terms) <= _MOST_TERMS else None


def _negated(terms: list[Term]) -> list[Term]:
    return [term._replace(negated=not term.negated) for term in terms]


def online_form(
    reduce: Instruction, level: Callable[[Instruction], int], is_statistic: Callable[[Instruction], bool]
) -> Shifted | None:
    """`level` counts the passes that a value has to wait for; a statistic is the same in every column."""
    if reducers.combiner(reduce) != "add" or reduce.shape.dtype not in dtypes.WIDE_FLOATS:
        return None
    summand = _exact(reduce.operands[0])
    if difference := _squared(summand):
        values, shifts = _peel_shifts(difference, is_statistic)
        return CentredSquares(reduce, values, shifts) if len(shifts) == 1 and _derives(shifts[0], "add") else None
    masks: list[tuple[Instruction, bool]] = []
    weights: list[Instruction] = []
    while True:
        operands = summand.operands
        # Under a weight, a mask does not remove a column: NaN times its zero is NaN.
        if summand.opcode == "select" and not weights and 0 in map(splat_value, operands[1:]):
            keeps = splat_value(operands[2]) == 0
            masks.append((operands[0], keeps))
            summand = _exact(operands[1 if keeps else 2])
        elif summand.opcode == "multiply" and level(operands[0]) != level(operands[1]):
            weight, later = sorted(operands, key=level)
            weights.append(weight)
            summand = _exact(later)
        else:
            break
    is_exponential = summand.opcode in ("exponential", "exp2")
    values, shifts, scale = (
        exponent_of(summand, is_statistic) if is_exponential else (*_peel_shifts(summand, is_statistic), 1.0)
    )
    same_type = all(value.shape.dtype == reduce.shape.dtype for value in (summand, values, *shifts, *weights))
    if not shifts or not same_type or not _derives(shifts[0], "maximum"):
        return None
    if is_exponential:
        return Exponentials(reduce, values, shifts, tuple(masks), tuple(weights), summand, scale)
    return Weighted(reduce, values, shifts, tuple(masks), tuple(weights))


def exponent_of(exponential: Instruction, is_statistic: Callable[[Instruction], bool]) -> Exponent:
    difference, scale = _peel_scale(exponential.operands[0])
    return Exponent(*_peel_shifts(difference, is_statistic), scale)


def _exact(value: Instruction) -> Instruction:
    """Look through views, and through a rounding that float_normalization added and so may drop."""
    value = past_views(value)
    if value.opcode == "convert" and (narrow := past_views(value.operands[0])).implied_rounding:
        wide = narrow.operands[0]
        return _exact(wide) if wide.shape.dtype == value.shape.dtype else value
    return value


def _squared(value: Instruction) -> Instruction | None:
    is_product = value.opcode == "multiply" and value.operands[0] is value.operands[1]
    is_power = value.opcode == "power" and splat_value(value.operands[1]) == 2
    return value.operands[0] if is_product or is_power else None


def _peel_scale(value: Instruction) -> tuple[Instruction, float]:
    """`value` as something times a positive constant, such as a temperature."""
    value = _exact(value)
    for opcode, position in (("multiply", 0), ("multiply", 1), ("divide", 1)):
        if value.opcode == opcode and value.operands[position].shape.dtype == value.shape.dtype:
            factor = past_views(value.operands[position])
            constant = splat_value(factor) if factor.opcode == "constant" else None
            if constant is not None and 1e-6 < constant < 1e6:
                return value.operands[1 - position], constant if opcode == "multiply" else 1 / constant
    return value, 1.0


def _peel_shifts(
    value: Instruction, is_statistic: Callable[[Instruction], bool]
) -> tuple[Instruction, tuple[Instruction, ...]]:
    shifts: tuple[Instruction, ...] = ()
    while (difference := _exact(value)).opcode == "subtract" and is_statistic(difference.operands[1]):
        value, shifts = difference.operands[0], (difference.operands[1], *shifts)
    return value, shifts


def _derives(statistic: Instruction, combiner: str) -> bool:
    """Whether it comes from a reduction of this kind, and so lies where the running pivot will."""
    cone = post_order([statistic], lambda value: () if value.opcode == "reduce" else value.operands)
    return any(value.opcode == "reduce" and reducers.combiner(value) == combiner for value in cone)
