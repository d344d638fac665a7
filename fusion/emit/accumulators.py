"""The code that carries one reduction through a loop over a row, and across programs that share the row."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusion.emit.code import Code, number
from fusion.emit.operations import Operations, constant, fold
from fusion.hlo import reducers
from fusion.hlo.ir import Instruction
from fusion.hlo.reducers import combiner_of
from fusion.schedule.online import CentredSquares, Exponentials, Fold, Linear, Weighted

TILE, PER_ROW = "(ROWS, COLUMNS)", "(ROWS, 1)"
_LEAST_FINITE = {"f32": -3.4028234663852886e38, "f64": -sys.float_info.max}


@dataclass(frozen=True, slots=True)
class Context:
    code: Code
    operations: Operations
    variables: Mapping[Instruction, str]
    real_lanes: str  # the mask of columns that are not padding; empty if all are


class Accumulator(ABC):
    """`start`, then `update` once per tile, then `collapse` to a few numbers per row: its state.

    `merge` joins the states of several programs, and `finish` turns a state into the reduction's value.
    """

    def __init__(self, context: Context, planned: Fold) -> None:
        self._context, self._code = context, context.code
        self._name, self._dtype = planned.reduce.name, planned.reduce.shape.dtype

    @property
    @abstractmethod
    def empty_state(self) -> dict[str, str]:
        """The parts of the state by name, each with its value for no columns at all."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def update(self) -> None: ...

    @abstractmethod
    def collapse(self) -> list[str]: ...

    @abstractmethod
    def merge(self, state: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def finish(self, state: Sequence[str]) -> str: ...

    def _define(self, role: str, expression: str) -> str:
        return self._code.define(self._name, expression, f"_{role}")

    def _zeros(self, role: str) -> str:
        return self._define(role, constant(0.0, self._dtype, TILE))

    def _sum(self, role: str, expression: str) -> str:
        return self._define(role, fold("add", self._dtype, expression))

    def _tile(self, value: Instruction) -> str:
        return self._context.variables[value]


def accumulator_for(context: Context, planned: Fold) -> Accumulator:
    if isinstance(planned, Exponentials):
        return _Exponentials(context, planned)
    if isinstance(planned, Weighted):
        return _Weighted(context, planned)
    if isinstance(planned, CentredSquares):
        return _Welford(context, planned)
    if isinstance(planned, Linear):
        return _Linear(context, planned)
    return _Plain(context, planned)


def masked(value: str, mask: str, padding: str) -> str:
    return f"tl.where({mask}, {value}, {padding})" if mask else value


def neutral(reduce: Instruction, shape: str = "()") -> str:
    return constant(reducers.neutral_value(combiner_of(reduce), reduce.shape.dtype), reduce.shape.dtype, shape)


class _Plain(Accumulator):
    def __init__(self, context: Context, planned: Fold) -> None:
        super().__init__(context, planned)
        self._planned, self._combiner = planned, combiner_of(planned.reduce)
        # A running max is kept per row, where an online sum beside it shares the same tile reduction.
        self._per_row = self._combiner in ("maximum", "minimum")

    @property
    def empty_state(self) -> dict[str, str]:
        return {"part": neutral(self._planned.reduce)}

    def start(self) -> None:
        self._running = self._define("running", neutral(self._planned.reduce, PER_ROW if self._per_row else TILE))

    def update(self) -> None:
        tile = masked(self._tile(self._planned.values), self._context.real_lanes, neutral(self._planned.reduce))
        if self._per_row:
            tile = fold(self._combiner, self._dtype, f"tl.broadcast_to({tile}, {TILE})")
        combined = self._context.operations.apply(self._combiner, self._dtype, self._running, tile)
        self._code.line(f"{self._running} = {combined}")

    def collapse(self) -> list[str]:
        return [self._running] if self._per_row else self.merge([self._running])

    def merge(self, state: Sequence[str]) -> list[str]:
        return [self._define("all", fold(self._combiner, self._dtype, state[0]))]

    def finish(self, state: Sequence[str]) -> str:
        return state[0]


class _Linear(Accumulator):
    def __init__(self, context: Context, planned: Linear) -> None:
        super().__init__(context, planned)
        self._terms = planned.terms

    @property
    def empty_state(self) -> dict[str, str]:
        return {f"term{index}": "0.0" for index in range(len(self._terms))}

    def start(self) -> None:
        self._sums = [self._zeros("term") for _ in self._terms]

    def update(self) -> None:
        for running, term in zip(self._sums, self._terms, strict=True):
            product = " * ".join(map(self._tile, term.values))
            self._code.line(
                f"{running} {'-' if term.negated else '+'}= {masked(product, self._context.real_lanes, '0.0')}"
            )

    def collapse(self) -> list[str]:
        return self.merge(self._sums)

    def merge(self, state: Sequence[str]) -> list[str]:
        return [self._sum("all_term", lanes) for lanes in state]

    def finish(self, state: Sequence[str]) -> str:
        scaled = []
        for total, term in zip(state, self._terms, strict=True):
            for opcode, statistic in term.scales:
                total = self._context.operations.apply(opcode, self._dtype, total, self._tile(statistic))
            scaled.append(total)
        return " + ".join(scaled)


class _Welford(Accumulator):
    """Each lane keeps its own mean and sum of squares; Chan's formula joins the lanes, and the programs."""

    def __init__(self, context: Context, planned: CentredSquares) -> None:
        super().__init__(context, planned)
        self._planned = planned

    @property
    def empty_state(self) -> dict[str, str]:
        return dict.fromkeys(("count", "mean", "squares"), "0.0")

    def start(self) -> None:
        self._count = self._steps = self._define("steps", constant(0.0, self._dtype))
        if self._context.real_lanes:
            self._count = self._define("count", constant(0.0, self._dtype, "(1, COLUMNS)"))
        self._mean, self._squares = self._zeros("mean"), self._zeros("squares")

    def update(self) -> None:
        lanes, mean = self._context.real_lanes, self._mean
        value = self._define("value", masked(self._tile(self._planned.values), lanes, mean))
        delta = self._define("delta", f"{value} - {mean}")
        self._code.line(f"{self._steps} += 1.0")
        # Padding comes last, so a real lane has seen every step, and one reciprocal serves the tile.
        if lanes:
            self._code.line(f"{self._count} = {masked(self._steps, lanes, self._count)}")
        self._code.line(f"{mean} += {delta} * (1.0 / {self._steps})")
        self._code.line(f"{self._squares} += {delta} * ({value} - {mean})")

    def collapse(self) -> list[str]:
        return self.merge([f"tl.broadcast_to({self._count}, {TILE})", self._mean, self._squares])

    def merge(self, state: Sequence[str]) -> list[str]:
        counts, means, squares = state
        count = self._sum("all_count", counts)
        mean = self._define("all_mean", f"{fold('add', self._dtype, f'{counts} * {means}')} / {count}")
        offset = self._define("offset", f"tl.where({counts} > 0, {means} - {mean}, 0.0)")
        return [count, mean, self._sum("all_squares", f"{squares} + {counts} * {offset} * {offset}")]

    def finish(self, state: Sequence[str]) -> str:
        count, mean, squares = state
        offset = self._define("offset", f"{mean} - {self._tile(self._planned.shifts[0])}")
        return f"{squares} + {count} * {offset} * {offset}"


class _RelativeToPeak(Accumulator):
    """Sums of a function of `z - max z`, corrected whenever the running max moves."""

    def __init__(self, context: Context, planned: Weighted, roles: Sequence[str]) -> None:
        super().__init__(context, planned)
        self._planned, self._roles = planned, roles
        # Not -inf, or a block of nothing but -inf would give -inf - -inf.
        self._least = _LEAST_FINITE[self._dtype]

    @abstractmethod
    def _rebased(self, sums: Sequence[str], gap: str) -> list[str]:
        """The sums, once the peak has moved; `gap` is the old one less the new."""

    @abstractmethod
    def _terms(self, difference: str, weights: Sequence[str]) -> list[str]: ...

    @property
    def empty_state(self) -> dict[str, str]:
        return {"peak": constant(self._least, self._dtype)} | dict.fromkeys(self._roles, "0.0")

    def start(self) -> None:
        self._peak = self._define("peak", constant(self._least, self._dtype, PER_ROW))
        self._sums = [self._zeros(role) for role in self._roles]

    def update(self) -> None:
        conditions = [self._tile(c) if keeps else f"({self._tile(c)} == 0)" for c, keeps in self._planned.masks]
        mask = " & ".join(filter(None, [self._context.real_lanes, *conditions]))
        values = self._tile(self._planned.values)
        candidates = masked(values, mask, constant(-math.inf, self._dtype))
        tile_peak = fold("maximum", self._dtype, f"tl.broadcast_to({candidates}, {TILE})")
        peak = self._define("new_peak", f"_maximum({self._peak}, {tile_peak})")
        terms = self._terms(f"({values} - {peak})", [self._tile(weight) for weight in self._planned.weights])
        rebased = self._rebased(self._sums, f"({self._peak} - {peak})")
        for running, earlier, term in zip(self._sums, rebased, terms, strict=True):
            self._code.line(f"{running} = {earlier} + {masked(term, mask, '0.0')}")
        self._code.line(f"{self._peak} = {peak}")

    def collapse(self) -> list[str]:
        return [self._peak, *self._summed(self._sums)]

    def merge(self, state: Sequence[str]) -> list[str]:
        peak = self._define("all_peak", fold("maximum", self._dtype, state[0]))
        return [peak, *self._summed(self._rebased(state[1:], f"({state[0]} - {peak})"))]

    def finish(self, state: Sequence[str]) -> str:
        return self._rebased(state[1:], f"({' - '.join([state[0], *map(self._tile, self._planned.shifts)])})")[0]

    def _summed(self, sums: Sequence[str]) -> list[str]:
        return [self._sum(f"all_{role}", lanes) for role, lanes in zip(self._roles, sums, strict=True)]


class _Exponentials(_RelativeToPeak):
    def __init__(self, context: Context, planned: Exponentials) -> None:
        super().__init__(context, planned, ["total"])
        self._opcode, self._scale = planned.exponential.opcode, planned.scale

    def _exp(self, difference: str) -> str:
        scaled = difference[1:-1] if self._scale == 1 else f"{difference} * {number(self._scale)}"
        return self._context.operations.apply(self._opcode, self._dtype, scaled)

    def _rebased(self, sums: Sequence[str], gap: str) -> list[str]:
        return [f"{sums[0]} * {self._exp(gap)}"]

    def _terms(self, difference: str, weights: Sequence[str]) -> list[str]:
        return [" * ".join([self._exp(difference), *weights])]


class _Weighted(_RelativeToPeak):
    def __init__(self, context: Context, planned: Weighted) -> None:
        super().__init__(context, planned, ["total", "weight"])

    def _rebased(self, sums: Sequence[str], gap: str) -> list[str]:
        return [f"{sums[0]} + {gap} * {sums[1]}", sums[1]]

    def _terms(self, difference: str, weights: Sequence[str]) -> list[str]:
        return [" * ".join([difference, *weights]), " * ".join(weights) or constant(1.0, self._dtype)]
