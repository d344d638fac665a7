"""Which fusions a module has, each with its schedule, and which reductions are left."""

from dataclasses import dataclass, field

from fusion.hlo import opcodes
from fusion.hlo.ir import Computation, Instruction, Module, reachable_computations
from fusion.hlo.names import Names
from fusion.hlo.optimized import earlier_stage, is_triton_fusion
from fusion.match.candidate import Candidate
from fusion.match.matcher import DEFAULT_SCOPE, Scope, find_regions
from fusion.match.patterns import pattern_name
from fusion.match.remarks import Missed, Obstacle, RemarkCode
from fusion.passes.removals import Removed
from fusion.plan.kernel_types import matcher_predicate, normalize_region
from fusion.region.region import Region
from fusion.schedule.choose import choose_schedule
from fusion.schedule.schedule import Kind, Schedule
from fusion.target.devices import Device


@dataclass(frozen=True, slots=True, eq=False)
class Fusion:
    name: str
    pattern: str
    match: Candidate  # its region has the types that the user wrote
    region: Region  # the same, in the types that the kernel computes in
    schedule: Schedule


@dataclass(slots=True)
class FusionPlan:
    device: Device
    normalizes: bool = True
    forced_kind: Kind | None = None  # for tests of each schedule
    scope: Scope = DEFAULT_SCOPE
    fusions: list[Fusion] = field(default_factory=list)
    missed: list[Missed] = field(default_factory=list)
    removed: list[Removed] = field(default_factory=list)  # by rewrites, before the matcher ran
    module_name: str = ""
    optimized: bool = False  # by XLA, before the module reached us
    computations: list[Computation] = field(default_factory=list)  # where the fusions and misses lie
    _names: Names = field(default_factory=Names)

    def add_computation(self, computation: Computation) -> list[Fusion]:
        """Find, schedule and record the fusions of one computation."""
        matches, missed = find_regions(computation, matcher_predicate(self.device, self.normalizes), self.scope)
        fusions = []
        for match in matches:
            region, pattern = self.kernel_region(match.region), pattern_name(match)
            name = self._names.fresh(f"triton_{pattern.replace('-', '_')}")
            fusions.append(Fusion(name, pattern, match, region, choose_schedule(region, self.device, self.forced_kind)))
        self.fusions += fusions
        self.missed += _with_split_reductions(missed) if self.optimized else missed
        self.computations.append(computation)
        return fusions

    def add_module(self, module: Module) -> dict[str, list[Fusion]]:
        """The fusions of each computation, by its name."""
        self.module_name, computations = module.name, reachable_computations(module.entry)
        for computation in computations:
            self._names.reserve(instruction.name for instruction in computation.instructions)
        closed = _closed_computations(computations)
        fusions = {}
        for computation in computations:
            if computation in closed:
                candidates = filter(self.scope.accounts_for, computation.instructions)
                self.missed += [Missed(candidate, closed[computation]) for candidate in candidates]
                self.computations.append(computation)
            else:
                fusions[computation.name] = self.add_computation(computation)
        return fusions

    def kernel_region(self, region: Region) -> Region:
        return normalize_region(region, self.device) if self.normalizes else region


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
