"""The passes, in order, for HLO text and for `fusion.jit` alike."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol, TypeVar

from fusion.hlo.errors import FusionError
from fusion.hlo.ir import Computation
from fusion.hlo.module import Module
from fusion.hlo.reducing import reduces
from fusion.match.matcher import DEFAULT_SCOPE, Scope
from fusion.match.remarks import Missed
from fusion.passes.chunks.limit import parse_limit
from fusion.passes.chunks.rewrite import Chunker
from fusion.passes.float_normalization import float_normalization
from fusion.plan.hlo_front_end import HloFrontEnd
from fusion.plan.kernel_types import stays_narrow
from fusion.plan.memory import stored_values
from fusion.plan.plan import FusionPlan
from fusion.plan.planner import Planner
from fusion.plan.settings import Settings
from fusion.schedule.tiling import Kind
from fusion.target.devices import Device, as_device

PASSES = ("inline", "simplify", "float_normalization", "fuse")

Program = TypeVar("Program")  # a module or a jaxpr


class FrontEnd(Protocol[Program]):
    """The stages for one form of program. Each takes all of it, with its loops' bodies, and changes no input."""

    def flattened(self, program: Program, plan: FusionPlan) -> Program:
        """With its calls inlined."""

    def localized(self, program: Program, plan: FusionPlan) -> Program:
        """After the loop rewrites, wherever they let attention fuse."""

    def loop_state(self, program: Program) -> int:
        """The bytes that its outermost loops take and give."""

    def chunked(self, program: Program, chunker: Chunker) -> Program:
        """With a loop over chunks around each value above the limit."""

    def fused(self, program: Program, planner: Planner) -> Program:
        """With a kernel in place of each region that the planner commits."""

    def computations(self, program: Program) -> list[Computation]:
        """As it was written."""


def compile_program(
    program: Program, front_end: FrontEnd[Program], settings: Settings, kernels: bool = True
) -> tuple[Program, FusionPlan]:
    """The rewritten program, and what was decided. An error in a stage costs the kernels, and then the chunks."""
    try:
        return _run_stages(program, front_end, settings, kernels)
    except Exception as error:
        obstacle = settings.faults.report(error, "the program could not be rewritten")
    rewritten = program
    plan = FusionPlan(settings)
    try:
        plan.computations = front_end.computations(program)
        plan.missed = [Missed(each, obstacle) for c in plan.computations for each in c.instructions if reduces(each)]
    except Exception as error:
        settings.faults.report(error, "the program could not be read")
    if kernels and settings.scope.max_intermediate_bytes:  # without its chunks it may not fit in memory
        rewritten, without_kernels = compile_program(program, front_end, settings, kernels=False)
        plan.chunking = without_kernels.chunking
    return rewritten, plan


def _run_stages(
    program: Program, front_end: FrontEnd[Program], settings: Settings, kernels: bool
) -> tuple[Program, FusionPlan]:
    planner = Planner(settings)
    plan = planner.plan
    program = front_end.flattened(program, plan)
    # Before chunking, because the scores of attention that fuses are no longer stacked by a loop.
    if kernels and settings.scope.attention:
        localized = front_end.localized(program, plan)
        plan.loop_state_removed = front_end.loop_state(program) - front_end.loop_state(localized)
        program = localized
    # Without our kernels more values reach memory, and the chunks are smaller.
    plan.chunking.limit = settings.scope.max_intermediate_bytes
    stored = partial(stored_values, settings=settings if kernels else None)
    program = front_end.chunked(program, Chunker(plan.chunking, stored))
    if kernels:
        program = front_end.fused(program, planner)
    return program, plan


def rewrite(
    module: Module,
    device: Device | str = "sm_90",
    *,
    attention: bool = True,
    convolutions: bool = False,
    max_intermediate_bytes: int | str | None = None,
    force: bool = False,
) -> Module:
    """The module with each region as a `kind=kCustom` Triton fusion. The flags say which products may join one.

    Values above `max_intermediate_bytes` are computed in chunks; a `RuntimeWarning` names any that cannot be.
    """
    scope = Scope(attention, convolutions, parse_limit(max_intermediate_bytes), force)
    return run_passes(module, as_device(device), scope=scope)


def run_passes(module: Module, device: Device, passes: Sequence[str] = PASSES, scope: Scope = DEFAULT_SCOPE) -> Module:
    """Run the named passes, always in the pipeline's order.

    Together with `fuse`, `float_normalization` widens the fusions' bodies only; alone, the whole module.
    """
    if unknown := [name for name in passes if name not in PASSES]:
        raise FusionError(f"unknown pass {unknown[0]!r}; the passes are {', '.join(PASSES)}")
    normalizes = "float_normalization" in passes
    fuses = "fuse" in passes
    settings = Settings(device, scope, normalizes)
    rewritten, plan = compile_program(module, HloFrontEnd(passes, opens_fusions=fuses), settings, kernels=fuses)
    plan.chunking.warn()
    if fuses and plan.optimized and not plan.fusions and not plan.chunking.chunked:
        # XLA's own fusions are given up only for something in return.
        return HloFrontEnd(passes, opens_fusions=False).flattened(module, plan)
    if normalizes and not fuses:
        return float_normalization(rewritten, lambda instruction: stays_narrow(instruction, device))
    return rewritten


def plan_module(
    module: Module, device: Device, forced_kind: Kind | None = None, scope: Scope = DEFAULT_SCOPE
) -> FusionPlan:
    """The fusions that `rewrite` makes."""
    settings = Settings(device, scope, forced_kind=forced_kind)
    _, plan = compile_program(module, HloFrontEnd(PASSES, opens_fusions=True), settings)
    plan.module_name = module.name
    return plan
