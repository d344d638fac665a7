"""Cutting a shard's region into stages: kernels, between which the devices combine their reductions."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from fusion.hlo import reducers
from fusion.hlo.builder import Builder
from fusion.hlo.ir import Instruction, past_views, post_order
from fusion.hlo.literals import format_scalar
from fusion.hlo.rewriting import Rewriter
from fusion.jax_api.local_region import LocalRegion
from fusion.region.axes import ROW
from fusion.region.region import Region
from fusion.schedule.loops import LoopPlan
from fusion.schedule.orientation import oriented
from fusion.schedule.reductions import ArgExtremum, OnlineSum, Pick, Reduction
from fusion.schedule.schedule import misfit
from fusion.target.devices import Device


class Stage(NamedTuple):
    """For a reduction that spans devices, the output is this device's partial result."""

    region: Region
    inputs: list[Instruction]  # the values of the shard's region that its parameters stand for
    outputs: list[Instruction]  # and its results


class ExponentialSum(NamedTuple):
    """A sum of `exp(scale * (x - shifts))`. A stage subtracts the shard's own max of x in the shifts' place."""

    maximum: Instruction
    shifts: tuple[Instruction, ...]
    scale: float
    opcode: str


class Stages:
    """Takes a shard's region, and gives the kernels that compute it. What they leave out is left to XLA.

    A softmax along a divided row has two stages. The first gives the shard's max and its sum of exponentials, and the
    second takes those of the whole row and gives the probabilities. A region in which nothing waits has one.
    """

    def __init__(self, local: LocalRegion, device: Device | None) -> None:
        """With no device there are no kernels."""
        region = self._region = local.region
        self._by_name = {value.name: value for value in region.body.instructions}
        self._spanning = [self._by_name[name] for name in local.spanning]
        self.exponential_sums: dict[Instruction, ExponentialSum] = {}
        self.picks: dict[Instruction, Instruction] = {}  # with the column, for the sums that are zero in all others
        self.positions: dict[Instruction, Instruction] = {}  # each argmax, with the max that it finds in the shard
        self.kernels: list[Stage] = []
        if not device or not self._can_be_cut(local, device):
            return
        if self._spanning and not region.contractions:
            for form in LoopPlan(local.with_padding, device, online=True).reductions.values():
                self._note(form)
        stages = self._built(self._outputs_by_stage())
        if all(_suits_a_kernel(stage.region, device) for stage in stages):
            self.kernels = stages
        else:
            self.exponential_sums = {}
            self.positions = {}

    def _can_be_cut(self, local: LocalRegion, device: Device) -> bool:
        region = self._region
        if not region.contractions:
            has_a_row = region.space.columns > 1 and oriented(region) is region
            return not self._spanning or (has_a_row and _suits_a_kernel(region, device))
        # Of a region with products, only a final sum over rows can span devices.
        users = region.body.users()
        later = post_order(self._spanning, users.__getitem__)
        waits = any(each.opcode != "tuple" and _unrounded(each) not in self._spanning for each in later)
        over_rows = all(factor.axis == ROW for factors in local.spanning.values() for factor in factors)
        is_even = len(region.body.parameters) == len(local.with_padding.body.parameters)
        return all(each.opcode == "reduce" for each in self._spanning) and over_rows and is_even and not waits

    def _note(self, form: Reduction) -> None:
        if (reduce := self._by_name[form.instruction.name]) not in self._spanning:
            return
        if isinstance(form, Pick):
            self.picks[reduce] = self._by_name[form.column.name]
        elif isinstance(form, ArgExtremum):
            self.positions[reduce] = self._by_name[form.extremum.name]
        # Only for these does rescaling keep every digit, infinity and NaN. Any other sum waits for its statistics.
        elif (
            isinstance(form, OnlineSum)
            and form.is_exponential
            and not (form.is_weighted or form.deferred or self._region.is_partial(reduce))
            and past_views(form.running_max.operands[0]) is past_views(form.values)
        ):
            maximum, *shifts = (self._by_name[each.name] for each in (form.running_max, *form.shifts))
            self.exponential_sums[reduce] = ExponentialSum(maximum, tuple(shifts), form.scale, form.core.opcode)

    def _outputs_by_stage(self) -> list[list[Instruction]]:
        stores = [result for result in dict.fromkeys(self._region.body.results) if self._needs_a_kernel(result)]
        leaders = self.positions | {total: form.maximum for total, form in self.exponential_sums.items()}
        summands = [each.operands[0] for each in self._spanning]
        awaited = set(post_order([*stores, *summands], lambda value: value.operands))
        level: dict[Instruction, int] = {}  # how many stages must end before a value is known
        stages: list[list[Instruction]] = []
        others = []

        def place(value: Instruction, index: int) -> None:
            stages.extend([] for _ in range(index + 1 - len(stages)))
            stages[index].append(value)

        for value in self._region.body.instructions:
            level[value] = earliest = max((level[operand] for operand in value.operands), default=0)
            if leader := leaders.get(value):
                place(value, level[leader] - 1)
            elif value in self._spanning and not (value in self.picks and earliest):
                level[value] += 1
                if value in awaited:
                    place(value, earliest)
                else:
                    others.append((value, earliest))
        # Nothing waits for these, so each can join a stage that reads its operands anyway.
        for value, earliest in [*((store, level[store]) for store in stores), *others]:
            fitting = (i for i in range(earliest, len(stages)) if self._read([value]) <= self._read(stages[i]))
            place(value, next(fitting, earliest))
        # One element of each row is not worth a stage, so XLA loads it where none fits.
        for pick in self.picks:
            if pick not in awaited and 0 < level[pick.operands[0]] < len(stages):
                place(pick, level[pick])
        return stages

    def _needs_a_kernel(self, result: Instruction) -> bool:
        region = self._region
        if _unrounded(result) in self._spanning:
            return False
        if region.contractions or not self._spanning or region.space.is_full(region.apparent_map(result)):
            return True
        return any(v.opcode == "reduce" and v not in self._spanning for v in self._cone([result], self._spanning))

    def _cone(self, outputs: Iterable[Instruction], known: Collection[Instruction]) -> list[Instruction]:
        """All that a stage loads or computes on the way to these outputs."""
        roots = [self.exponential_sums[each].maximum if each in self.exponential_sums else each for each in outputs]
        return list(post_order(roots, lambda value: value.operands if value in roots or value not in known else ()))

    def _read(self, outputs: Iterable[Instruction]) -> set[Instruction]:
        """The operands with both rows and columns that these outputs are computed from."""
        parameters = (value for value in self._cone(outputs, self._spanning) if value.opcode == "parameter")
        return {value for value in parameters if self._region.space.is_full(self._region.apparent_map(value))}

    def _built(self, outputs_by_stage: Sequence[list[Instruction]]) -> list[Stage]:
        stages = []
        known = set(self._spanning)
        for outputs in filter(None, outputs_by_stage):
            # The first reduction of a kernel says which axis it loops over.
            outputs.sort(key=lambda each: self._region.is_partial(_unrounded(each)))
            stages.append(self._stage(outputs, known))
            known |= {each for each in outputs if each.shape.bytes < sum(x.shape.bytes for x in self._read([each]))}
        return stages

    def _stage(self, outputs: list[Instruction], known: Collection[Instruction]) -> Stage:
        builder = Rewriter(self._region.body)
        maps = dict(self._region.maps)
        new = builder.values
        inputs: list[Instruction] = []

        def start_neutral(copy: Instruction, _: Rewriter) -> None:
            """An initial value counts once, not on every device."""
            if builder.original in self._spanning and not reducers.starts_neutral(builder.original):
                copy.operands = (copy.operands[0], _neutral(builder, reducers.combiner_of(copy), copy.shape.dtype))

        for value in self._cone(outputs, known):
            if value.opcode == "parameter" or (value in known and value not in outputs):
                new[value] = builder.keep(Instruction(value.name, value.shape, "parameter", literal=str(len(inputs))))
                inputs.append(value)
            else:
                builder.copy([value], start_neutral)
        for value in outputs:
            if form := self.exponential_sums.get(value):
                first = len(builder.instructions)
                maximum = new[form.maximum]
                new[value] = _exponential_sum(builder, maximum, form)
                along_the_row = maps[maximum.operands[0].name]
                maps |= {each.name: along_the_row for each in builder.instructions[first:]}
                maps[new[value].name] = maps[maximum.name]
        own = {each.name: maps[each.name] if each.shape.dims else () for each in builder.instructions}
        return Stage(
            Region(builder.build(self._region.body.name, *map(new.__getitem__, outputs)), own), inputs, outputs
        )


def _exponential_sum(builder: Builder, maximum: Instruction, form: ExponentialSum) -> Instruction:
    values = maximum.operands[0]
    axes = maximum.dimensions
    shape = values.shape
    dtype = values.shape.dtype
    spread = builder.broadcast(maximum, shape.dims, [axis for axis in range(shape.rank) if axis not in axes])
    exponents = builder.add("subtract", shape, values, spread)
    if form.scale != 1:
        scale = builder.splat(dtype, format_scalar(form.scale), shape.dims)
        exponents = builder.add("multiply", shape, exponents, scale)
    terms = builder.add(form.opcode, shape, exponents)
    return builder.reduce(terms, _neutral(builder, "add", dtype), axes, reducers.make_reducer("add", dtype))


def _neutral(builder: Builder, combiner: str, dtype: str) -> Instruction:
    return builder.scalar(dtype, format_scalar(reducers.neutral_value(combiner, dtype)))


def _suits_a_kernel(region: Region, device: Device) -> bool:
    """A shard may be left with one row of those that it sums, and so with nothing to fold."""
    if region.contractions:
        return not misfit(region, device)
    if any(map(region.is_tile_sum, region.body.instructions)):
        return False
    region = oriented(region)
    partials = filter(region.is_partial, region.body.instructions)
    return all(region.reduced_digits(each).has_partials(region.space, region.summed_rows) for each in partials)


def _unrounded(result: Instruction) -> Instruction:
    return result.operands[0] if result.implied_rounding else result
