"""The passes, in order."""

from collections.abc import Sequence

from fusion.hlo.errors import FusionError
from fusion.hlo.ir import Computation, Instruction
from fusion.hlo.module import Module
from fusion.hlo.optimized import is_optimized
from fusion.match.matcher import DEFAULT_SCOPE, Scope
from fusion.passes.batch_norm import expand_batch_norms
from fusion.passes.chunks.findings import Findings
from fusion.passes.chunks.hlo_loops import chunk_module
from fusion.passes.chunks.limit import parse_limit
from fusion.passes.chunks.rewrite import Chunker
from fusion.passes.float_normalization import float_normalization
from fusion.passes.inline import inline
from fusion.passes.loops.localize import localize_scores
from fusion.passes.removals import Removed
from fusion.passes.simplify import simplify, simplify_computation
from fusion.plan.fuse import fuse
from fusion.plan.kernel_types import stays_narrow
from fusion.plan.memory import stored_values
from fusion.plan.plan import FusionPlan
from fusion.plan.planner import Planner
from fusion.plan.settings import Settings
from fusion.schedule.tiling import Kind
from fusion.target.devices import Device, as_device

PASSES = ("inline", "simplify", "float_normalization", "fuse")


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
    normalizes, findings = "float_normalization" in passes, Findings(scope.max_intermediate_bytes)
    if "fuse" in passes:
        planner, prepared = Planner(Settings(device, scope, normalizes)), _prepared(module, passes, open_fusions=True)
        prepared = _chunked(_localized(prepared, planner.settings), planner.settings, findings)
        findings.warn()
        fused = fuse(prepared, planner.add_module(prepared))
        # XLA's own fusions are given up only for something in return.
        gains = planner.plan.fusions or findings.chunked
        return fused if gains or not is_optimized(module) else _prepared(module, passes, open_fusions=False)
    module = _chunked(_prepared(module, passes, open_fusions=False), None, findings)
    findings.warn()
    return float_normalization(module, lambda i: stays_narrow(i, device)) if normalizes else module


def plan_module(
    module: Module, device: Device, forced_kind: Kind | None = None, scope: Scope = DEFAULT_SCOPE
) -> FusionPlan:
    """The fusions that `rewrite` makes, without making them."""
    planner = Planner(Settings(device, scope, forced_kind=forced_kind))
    planner.plan.optimized = is_optimized(module)
    planner.plan.chunking.limit = scope.max_intermediate_bytes
    prepared = _prepared(module, PASSES, open_fusions=True, removed=planner.plan.removed)
    localized = _localized(prepared, planner.settings, planner.plan.removed)
    planner.plan.loop_state_removed = _loop_state(prepared) - _loop_state(localized)
    planner.add_module(_chunked(localized, planner.settings, planner.plan.chunking))
    return planner.plan


def _loop_state(module: Module) -> int:
    return sum(each.shape.bytes for each in module.entry.instructions if each.opcode == "while")


def _chunked(module: Module, settings: Settings | None, findings: Findings) -> Module:
    chunked = chunk_module(module, Chunker(findings, lambda computation: stored_values(computation, settings)))
    return simplify(chunked) if findings.chunked else module


def _localized(module: Module, settings: Settings, removed: list[Removed] | None = None) -> Module:
    """The module after the loop rewrites, wherever they let attention fuse."""

    def unfused(computation: Computation) -> set[Instruction]:
        simpler, survivors = simplify_computation(computation)
        fused = {each for fusion in Planner(settings).add_computation(simpler) for each in fusion.match.covered}
        remaining = set(simpler.instructions) - fused
        return {instruction for instruction, survivor in survivors.items() if survivor in remaining}

    localized = localize_scores(module, unfused) if settings.scope.attention else module
    return module if localized is module else simplify(localized, removed)


def _prepared(
    module: Module, passes: Sequence[str], open_fusions: bool, removed: list[Removed] | None = None
) -> Module:
    if "inline" in passes:
        module = inline(module, open_fusions)
    return simplify(expand_batch_norms(module, removed), removed) if "simplify" in passes else module
