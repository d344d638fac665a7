"""The passes over a row that a region's dependences need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fusion.hlo.ir import Instruction, post_order
from fusion.region.axes import COLUMN, ROW
from fusion.region.region import Region
from fusion.schedule.online import Fold, linear_form, online_form


@dataclass(slots=True)
class Sweep:
    """One pass over the columns."""

    folds: list[Fold] = field(default_factory=list)  # reductions along the row
    column_sums: list[Instruction] = field(default_factory=list)  # reductions over rows alone
    segment_sums: list[Instruction] = field(default_factory=list)  # reductions over a part of the row
    stores: list[Instruction] = field(default_factory=list)  # results that have columns

    @property
    def inputs(self) -> list[Instruction]:
        folded = [value for fold in self.folds for value in fold.inputs]
        return [*folded, *(reduce.operands[0] for reduce in self.column_sums + self.segment_sums), *self.stores]


class Sweeps:
    """With `online`, a sum that needs a statistic of the same data shares that statistic's pass."""

    def __init__(self, region: Region, online: bool) -> None:
        self.region = region
        self.spans: dict[Instruction, frozenset[str]] = {}  # the axes along which a value can vary
        self.folds: dict[Instruction, Fold] = {}
        self.sweeps: list[Sweep] = []
        self.level: dict[Instruction, int] = {}  # sweeps that must end before the value is known
        for instruction in region.body.instructions:
            if instruction.opcode == "reduce":
                self._plan_reduction(instruction, online)
            elif instruction.opcode != "tuple":
                self.spans[instruction] = self._spans_of(instruction)
                self.level[instruction] = max((self.level[o] for o in instruction.operands), default=0)
        # Nothing in the region waits for these, so each can join a sweep that reads its inputs anyway.
        for result in region.body.results:
            if region.keeps_columns(result) and self.partial_reduction(result) is None:
                self._cheapest_sweep([result]).stores.append(result)
        for reduce, fold in self.folds.items():
            if region.is_column_sum(reduce):
                self._cheapest_sweep(fold.inputs).column_sums.append(reduce)
            elif region.keeps_columns(reduce):
                self._cheapest_sweep(fold.inputs).segment_sums.append(reduce)
            elif region.is_partial(reduce):
                self._cheapest_sweep(fold.inputs).folds.append(fold)

    @property
    def has_column_sums(self) -> bool:
        return any(sweep.column_sums for sweep in self.sweeps)

    def has_columns(self, value: Instruction) -> bool:
        return COLUMN in self.spans[value]

    def partial_reduction(self, result: Instruction) -> Instruction | None:
        """The partial reduction that this result is, but for its final rounding."""
        reduce = result.operands[0] if result.implied_rounding else result
        return reduce if self.region.is_partial(reduce) else None

    def dependencies(self, value: Instruction) -> tuple[Instruction, ...]:
        """What is read to produce a value; for a reduction, once its sweep is over."""
        if value.opcode == "reduce":
            return (*self.folds[value].statistics, value.operands[1])
        return value.operands

    def needed_for(self, values: Iterable[Instruction]) -> list[Instruction]:
        return list(post_order(values, self.dependencies))

    def _spans_of(self, instruction: Instruction) -> frozenset[str]:
        axis_map = self.region.map_of(instruction)
        if instruction.opcode == "parameter":
            return frozenset(digit.axis for digits in axis_map for digit in digits)
        if instruction.opcode == "iota":
            return frozenset(digit.axis for digit in axis_map[instruction.integers("iota_dimension")[0]])
        return frozenset().union(*(self.spans[operand] for operand in instruction.operands))

    def _plan_reduction(self, reduce: Instruction, online: bool) -> None:
        fold = Fold(reduce, reduce.operands[0])
        if online and not self.region.keeps_columns(reduce):
            fold = self._earlier_form(reduce) or fold
        sweep = self._earliest(fold.inputs)
        if not self.region.is_partial(reduce):
            self._sweep(sweep).folds.append(fold)
        self.folds[reduce] = fold
        self.spans[reduce] = frozenset({ROW})
        self.level[reduce] = max(sweep + 1, *(self.level[value] for value in self.dependencies(reduce)))

    def _earlier_form(self, reduce: Instruction) -> Fold | None:
        shifted = online_form(reduce, self.level.__getitem__, self._is_statistic)
        if shifted and self._earliest(shifted.inputs) < self.level[reduce.operands[0]]:
            return shifted
        linear = linear_form(reduce, self.level.__getitem__, self.has_columns)
        return linear if linear and self._reads(self._sweep(self._earliest(linear.inputs)), linear.inputs) else None

    def _cheapest_sweep(self, inputs: Sequence[Instruction]) -> Sweep:
        earliest = self._earliest(inputs)
        return next((sweep for sweep in self.sweeps[earliest:] if self._reads(sweep, inputs)), self._sweep(earliest))

    def _reads(self, sweep: Sweep, values: Sequence[Instruction]) -> bool:
        """Whether the sweep already loads every full-size operand behind `values`."""
        read = set(self.needed_for(sweep.inputs))
        loads = [value for value in self.needed_for(values) if value.opcode == "parameter"]
        return all(load in read for load in loads if self.region.space.is_full(self.region.map_of(load)))

    def _is_statistic(self, value: Instruction) -> bool:
        return not self.has_columns(value) and self.level[value] > 0

    def _earliest(self, inputs: Sequence[Instruction]) -> int:
        return max(self.level[value] for value in inputs)

    def _sweep(self, index: int) -> Sweep:
        self.sweeps += [Sweep() for _ in range(index + 1 - len(self.sweeps))]
        return self.sweeps[index]
