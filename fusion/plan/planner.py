"""Scheduling what the matcher proposes, and deciding whether to fuse it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from fusion.hlo import opcodes
from fusion.hlo.counters import run_counts
from fusion.hlo.ir import Computation, Instruction, reachable_computations
from fusion.hlo.module import Module
from fusion.hlo.names import Names
from fusion.hlo.optimized import earlier_stage, is_triton_fusion
from fusion.match.candidate import Candidate, Proposal
from fusion.match.diamonds import NO_DIAMOND
from fusion.match.matcher import Matcher
from fusion.match.patterns import pattern_name
from fusion.match.remarks import Missed, Obstacle, RemarkCode
from fusion.plan.judge import Judge, Verdict
from fusion.plan.kernel_types import matcher_predicate
from fusion.plan.plan import Fusion, FusionPlan
from fusion.plan.settings import Settings
from fusion.plan.timing import Scheduler

Objection = Callable[[Candidate], Obstacle | None]  # a front end's reason why it cannot run a candidate


class Planner:
    """Takes computations that the graph rewrites have prepared, and fills its `plan` with what it decides.

    planner = Planner(Settings(get_device("h100")))
    planner.add_module(module)
    planner.plan.fusions[0].schedule.kind  # such as Kind.RESIDENT
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.plan = FusionPlan(settings)
        self._names = Names()
        self._scheduler = Scheduler(settings)

    def add_module(self, module: Module) -> dict[str, list[Fusion]]:
        """The fusions of each computation, by its name."""
        computations = reachable_computations(module.entry)
        for computation in computations:
            self._names.reserve(instruction.name for instruction in computation.instructions)
        closed = _closed_computations(computations)
        runs = run_counts(computations)
        fusions = {}
        for computation in computations:
            if computation in closed:
                seeds = filter(self.settings.scope.accounts_for, computation.instructions)
                self.plan.missed += [Missed(seed, closed[computation]) for seed in seeds]
                self.plan.computations.append(computation)
            else:
                fusions[computation.name] = self.add_computation(computation, runs=runs[computation])
        return fusions

    def add_computation(
        self, computation: Computation, objection: Objection = lambda _: None, runs: int = 1
    ) -> list[Fusion]:
        """The fusions of a computation that the program `runs` so many times, in the order of their seeds."""
        self.plan.computations.append(computation)
        settings = self.settings
        seeds = list(filter(settings.scope.accounts_for, computation.instructions))
        if not seeds:
            return []
        matcher = Matcher(computation, matcher_predicate(settings.device, settings.normalizes), settings.scope)
        judge = Judge(computation, settings.device)
        committed: dict[Instruction, list[Fusion]] = {}
        obstacles: dict[Instruction, Obstacle] = {}
        for seed in matcher.seeds():
            if best := self._decide(seed, self._proposals(matcher, seed), objection, judge, obstacles):
                matcher.commit(tuple(fusion.match for fusion in best.fusions))
                judge.commit(best)
                committed[seed] = best.with_savings()
        fusions = [replace(self._named(fusion), runs=runs) for seed in seeds for fusion in committed.get(seed, ())]
        fused = {instruction for fusion in fusions for instruction in fusion.match.covered}
        missed = [Missed(seed, obstacles.get(seed, NO_DIAMOND)) for seed in seeds if seed not in fused]
        self.plan.fusions += fusions
        self.plan.missed += _with_split_reductions(missed) if self.plan.optimized else missed
        return fusions

    def _proposals(self, matcher: Matcher, seed: Instruction) -> Iterator[Proposal | Obstacle]:
        try:
            yield from matcher.proposals(seed)
        except Exception as error:
            yield self._failed(seed, error)

    def _compared(self, seed: Instruction, proposal: Proposal, judge: Judge) -> Verdict | Obstacle:
        try:
            return judge.compare(list(map(self._scheduled, proposal)))
        except Exception as error:
            return self._failed(seed, error)

    def _failed(self, seed: Instruction, error: Exception) -> Obstacle:
        place = f" at {seed.source}" if seed.source else ""
        return self.settings.faults.report(error, f"a region around {seed.name}{place} could not be planned")

    def _decide(
        self,
        seed: Instruction,
        proposals: Iterable[Proposal | Obstacle],
        objection: Objection,
        judge: Judge,
        obstacles: dict[Instruction, Obstacle],
    ) -> Verdict | None:
        """The proposal that saves most, if any does not lose. `obstacles` gets the reasons."""
        best: Verdict | None = None
        reasons: dict[Instruction, Obstacle] = {}
        for proposal in proposals:
            if isinstance(proposal, Obstacle):
                obstacles.setdefault(seed, proposal)
                continue
            outcome = next(filter(None, map(objection, proposal)), None) or self._compared(seed, proposal, judge)
            if isinstance(outcome, Obstacle):
                obstacle = outcome
            # Whoever asks for convolutions or for one kind of schedule wants to see those kernels.
            elif self.settings.scope.force or self.settings.forced_kind or proposal[0].region.windowed:
                return outcome
            elif outcome.loses:
                obstacle = outcome.loss()
            else:
                best = outcome if not best or outcome.clearly_beats(best) else best
                if not outcome.may_gain_by_trimming:
                    break
                continue
            reasons = {each: obstacle for candidate in proposal for each in (seed, *candidate.reductions)} | reasons
        obstacles |= reasons
        return best

    def _scheduled(self, candidate: Candidate) -> Fusion:
        region = self.settings.kernel_region(candidate.region)
        schedule, cost = self._scheduler.scheduled(region, candidate.operands)
        return Fusion("", pattern_name(candidate), candidate, region, schedule, cost)

    def _named(self, fusion: Fusion) -> Fusion:
        return replace(fusion, name=self._names.fresh(f"triton_{fusion.pattern.replace('-', '_')}"))


def _closed_computations(computations: list[Computation]) -> dict[Computation, Obstacle]:
    """Those that cannot launch a kernel, such as the body of an existing fusion."""
    closed: dict[Computation, Obstacle] = {}
    for computation in reversed(computations):
        for caller in computation.instructions:
            obstacle = closed.get(computation)
            if caller.called and not obstacle and caller.opcode not in opcodes.CONTROL_FLOW:
                obstacle = _inside(caller)
            if obstacle:
                closed |= {callee: closed.get(callee, obstacle) for callee in caller.callees}
    return closed


def _inside(caller: Instruction) -> Obstacle:
    if is_triton_fusion(caller):
        return Obstacle(RemarkCode.ALREADY_FUSED, f"it is already in the Triton fusion {caller.name}", caller)
    return Obstacle(
        RemarkCode.NESTED, f"it is inside the {caller.opcode} {caller.name}, which cannot launch a kernel", caller
    )


def _with_split_reductions(missed: list[Missed]) -> list[Missed]:
    """XLA merges a program's own consecutive reductions first, so stages that remain are of its making."""
    split: dict[Instruction, Obstacle] = {}
    for reduce in (entry.instruction for entry in missed if entry.instruction.opcode == "reduce"):
        if earlier := earlier_stage(reduce):
            reason = (
                f"XLA has already split this reduction: {earlier.name} computes parts, and {reduce.name} joins them"
            )
            split[reduce] = Obstacle(RemarkCode.ALREADY_SPLIT, reason, earlier)
            split.setdefault(earlier, Obstacle(RemarkCode.ALREADY_SPLIT, reason, reduce))
    return [Missed(entry.instruction, split.get(entry.instruction, entry.obstacle)) for entry in missed]
