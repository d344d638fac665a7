"""Whether a proposal pays: the program with it, beside the program that XLA would make without it."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from fusion.hlo import opcodes
from fusion.hlo.ir import Computation, Instruction
from fusion.match.dataflow import Dataflow
from fusion.match.remarks import Obstacle, RemarkCode
from fusion.plan.neighbourhood import Neighbourhood, Wall
from fusion.plan.plan import Fusion
from fusion.plan.xla.estimate import Estimate, estimate
from fusion.plan.xla.graph import Steps

# Smaller losses do not count, so that a small test runs the kernels that the real sizes would.
_TRAFFIC_SLACK, _SCRATCH_SLACK = 1e6, 9e6  # bytes
_TRAFFIC_TIE = 0.01  # as a share of the fusions' own traffic
_SCRATCH_TIE = 0.04  # as a share of what XLA needs for the whole computation
_SAFE_GAIN = 2  # times their own traffic; a smaller gain has to hold against XLA at its best too
_MOVES, _MOST_NEARBY = opcodes.INDEXING | {"scatter", "transpose"}, 24


@dataclass(frozen=True, slots=True, kw_only=True)
class Loss(Obstacle):
    """Why a proposal was declined."""

    without: Estimate
    fused: Estimate


class Comparison(NamedTuple):
    """The cost of a proposal's neighbourhood."""

    without: Estimate
    fused: Estimate
    fusions: Sequence[Fusion]
    edge: Instruction | None  # the largest value that XLA has to store only for them
    is_beside_a_move: bool  # XLA rewrites those and chooses layouts for them, which the model leaves out
    peak_scratch: int  # the most that XLA is known to need anywhere in the computation

    @property
    def saving(self) -> int:
        return self.without.traffic - self.fused.traffic

    @property
    def own_traffic(self) -> int:
        return sum(fusion.cost.crossing for fusion in self.fusions)

    @property
    def may_gain_by_trimming(self) -> bool:
        """Whether a row kernel makes XLA store a value of some weight."""
        forced = self.edge.shape.bytes if self.edge and not self.fusions[0].region.contractions else 0
        return forced > max(_TRAFFIC_SLACK, self.own_traffic / 16)

    def clearly_beats(self, other: "Comparison") -> bool:
        return self.saving - other.saving > max(_TRAFFIC_SLACK, other.own_traffic / 16)

    @property
    def loses(self) -> bool:
        more_scratch = self.fused.scratch - self.without.scratch > _SCRATCH_TIE * self.peak_scratch + _SCRATCH_SLACK
        return more_scratch or self.saving <= self._least_saving

    @property
    def _least_saving(self) -> float:
        """A tie fuses, unless it puts a large array into memory where the estimate is unsure."""
        added = self.edge.shape.bytes if self.edge and self.is_beside_a_move and self.may_gain_by_trimming else 0
        at_stake = max(added, self.own_traffic / 4 if self.fusions[0].match.is_trimmed else 0)
        return at_stake if at_stake > _SCRATCH_SLACK else -max(_TRAFFIC_SLACK, _TRAFFIC_TIE * self.own_traffic)

    def loss(self) -> Loss:
        fused, without = (
            f"{e.traffic / 1e6:,.0f} MB of traffic and {e.scratch / 1e6:,.0f} MB of scratch"
            for e in (self.fused, self.without)
        )
        reason = f"with a kernel, it and the code around it would need an estimated {fused}; XLA alone needs {without}"
        if self.edge:
            reason += f", and never stores {self.edge.name}"
        if self.saving >= 0 and self.fused.scratch <= self.without.scratch:
            reason += "; the difference is too small to rely on"
        return Loss(RemarkCode.NOT_PROFITABLE, reason, self.edge, without=self.without, fused=self.fused)

    def with_savings(self) -> list[Fusion]:
        """Kernels that pay only together get equal parts of the saving."""
        return [replace(fusion, saving=self.saving // len(self.fusions)) for fusion in self.fusions]


class CostModel:
    """Takes a computation, and compares each proposal with what XLA would do, given the commits before it.

    The savings of the commits therefore add up to that of the computation.

        comparison = model.compare(fusions)
        if not comparison.loses:
            model.commit(comparison)
    """

    def __init__(self, computation: Computation) -> None:
        self._by_name = {instruction.name: instruction for instruction in computation.instructions}
        self._graph, self._walls = Dataflow(computation), dict[Instruction, Wall]()
        self._after: dict[Hashable, Steps] = {}  # a model repeats its layers
        self._peak_scratch = 0

    def compare(self, fusions: Sequence[Fusion]) -> Comparison:
        walls = list(map(self._wall, fusions))
        around = Neighbourhood(self._graph, self._walls, (i for fusion in fusions for i in fusion.match.covered))
        before, numbers = around.steps()
        key = before, tuple(wall.placed(numbers) for wall in walls)
        after = self._after.get(key) or self._after.setdefault(key, around.steps(walls)[0])
        edges = [value for wall in walls for value in (*wall.operands, *wall.results) if value in numbers]

        def compared(at_best: bool) -> Comparison:
            without = estimate(before, at_best)
            forced = (value for value in edges if numbers[value] not in without.stored)
            edge = max(forced, key=lambda value: value.shape.bytes, default=None)
            is_beside_a_move = bool(edge and self._is_beside_a_move(edge))
            peak = max(self._peak_scratch, without.scratch)
            return Comparison(without, estimate(after, at_best), fusions, edge, is_beside_a_move, peak)

        likeliest = compared(at_best=False)
        if likeliest.loses or likeliest.saving > _SAFE_GAIN * likeliest.own_traffic:
            return likeliest
        cautious = compared(at_best=True)
        return cautious if cautious.loses else likeliest

    def commit(self, comparison: Comparison) -> None:
        self._peak_scratch = comparison.peak_scratch
        for wall in map(self._wall, comparison.fusions):
            self._walls[self._graph.contract(wall.operands, wall.results)] = wall

    def _is_beside_a_move(self, value: Instruction) -> bool:
        def neighbours(each: Instruction) -> Iterator[Instruction]:
            is_loop_code = each.opcode in opcodes.ELEMENTWISE or each.opcode in ("reduce", "reshape")
            found = (*each.operands, *self._graph.users[each]) if is_loop_code else ()
            return (other for other in found if other.shape.size * 4 >= value.shape.size)

        nearby = [value]
        for each in islice(nearby, _MOST_NEARBY):
            nearby += [other for other in neighbours(each) if other not in nearby]
        return any(each.opcode in _MOVES for each in nearby)

    def _wall(self, fusion: Fusion) -> Wall:
        match, by_name = fusion.match, self._by_name
        operands, results = (
            tuple(by_name[n] for n in names if n in by_name) for names in (match.operands, match.results)
        )
        region = fusion.region
        # Another program, or a later trip of a loop, may still need what a kernel reads at moved indices.
        loads = zip(match.operands, region.body.parameters, strict=True)
        needed = {name for name, parameter in loads if region.contractions or region.private_axes(parameter)}
        overwritable = tuple(number for number, operand in enumerate(operands) if operand.name not in needed)
        return Wall(operands, results, fusion.cost.crossing, fusion.cost.scratch, overwritable)
