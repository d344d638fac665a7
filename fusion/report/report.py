"""The report: plain records, and their JSON."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from fusion.hlo import opcodes
from fusion.hlo.module import Module
from fusion.hlo.reducing import reduced_array, reduced_axes
from fusion.match.matcher import Scope
from fusion.match.remarks import Missed, Obstacle
from fusion.passes.chunks.limit import parse_limit
from fusion.plan.judge import Loss
from fusion.plan.pipeline import plan_module
from fusion.plan.plan import Fusion, FusionPlan
from fusion.plan.timing import unfused_bytes
from fusion.report.accounting import all_missed
from fusion.report.advice import advice_for, attention_advice
from fusion.report.chunks import chunked_entries, oversized_entries
from fusion.report.contents import Contents
from fusion.report.entries import EstimateEntry, FusionEntry, MissedEntry, RemovedEntry, TanhEntry
from fusion.report.notes import notes_on
from fusion.report.row_type import row_type
from fusion.report.text import as_text
from fusion.target.devices import Device, as_device
from fusion.target.products import compute_type
from fusion.target.tanh import tanh_path

SCHEMA = 1


@dataclass(frozen=True, slots=True)
class Report(Contents):
    """What fuses and what does not. `str(report)` is the text that `fusion explain` prints."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "device": self.device,
            "module": self.module,
            "optimized": self.optimized,
            "bytes_saved": self.bytes_saved,
            "fusions": [asdict(fusion) for fusion in self.fusions],
            "missed": [asdict(missed) for missed in self.missed],
            "removed": [asdict(removed) for removed in self.removed],
            "chunked": [asdict(entry) for entry in self.chunked],
            "oversized": [asdict(entry) for entry in self.oversized],
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_html(self) -> str:
        """One self-contained page, with a graph, the HLO and the kernel of each fusion."""
        from fusion.report.page import as_page  # on first use, so that the command line starts sooner

        return as_page(self)

    def _repr_html_(self) -> str:
        from fusion.report.page import in_frame

        return in_frame(self.to_html())

    def __str__(self) -> str:
        return as_text(self)


def explain(
    module: Module,
    device: Device | str = "sm_90",
    *,
    attention: bool = True,
    convolutions: bool = False,
    max_intermediate_bytes: int | str | None = None,
    force: bool = False,
) -> Report:
    """What `rewrite` would fuse, and why it leaves each other reduction alone."""
    scope = Scope(attention, convolutions, parse_limit(max_intermediate_bytes), force)
    return report_of(plan_module(module, as_device(device), scope=scope), module.folder)


def report_of(plan: FusionPlan, folder: str | None = None) -> Report:
    plan = replace(plan, missed=all_missed(plan))
    removed = [
        RemovedEntry(instruction.name, instruction.opcode, instruction.source, rewrite.value, list(replaced_by))
        for instruction, rewrite, replaced_by in plan.removed
    ]
    fusions = [_fusion_entry(fusion, plan.device) for fusion in plan.fusions]
    missed = [_missed_entry(missed, plan.device) for missed in plan.missed]
    return Report(
        plan.device.name,
        fusions,
        missed,
        plan.module_name,
        plan.optimized,
        plan,
        removed,
        folder,
        chunked_entries(plan),
        oversized_entries(plan),
    )


def tanh_entries(fusion: Fusion, device: Device) -> list[TanhEntry]:
    types = dict.fromkeys(i.shape.dtype for i in fusion.region.body.instructions if i.opcode == "tanh")
    return [TanhEntry(dtype, path.instruction, path.error) for dtype in types if (path := tanh_path(dtype, device))]


def compute_types(fusion: Fusion, device: Device) -> list[str]:
    return [compute_type(product, device) for product in fusion.region.contractions]


def _fusion_entry(fusion: Fusion, device: Device) -> FusionEntry:
    match = fusion.match
    body = fusion.region.body
    reduced = (instruction.operands[0] for instruction in body.instructions if instruction.opcode == "reduce")
    seed = (match.reductions or [i for i in match.covered if i.opcode in opcodes.PRODUCTS][::-1])[0]
    return FusionEntry(
        name=fusion.name,
        pattern=fusion.pattern,
        schedule=fusion.schedule.kind.value,
        reductions=len(match.reductions),
        instructions=[instruction.name for instruction in match.covered],
        bytes_before=unfused_bytes(match.covered),
        bytes_after=fusion.cost.traffic,
        source=next((i.source for i in (seed, *match.reductions, *match.covered) if i.source), None),
        shape=list(next(reduced, seed).shape.dims),
        dtype=row_type(match.region),
        rows=fusion.region.space.rows,
        row_length=fusion.region.space.columns,
        tanh=tanh_entries(fusion, device),
        first_reduction=seed.name,
        compute_types=compute_types(fusion, device),
        not_attention=match.not_attention.code.value if match.not_attention else None,
        notes=notes_on(fusion, device),
        advice=attention_advice(match.not_attention, device) if match.not_attention else None,
        bytes_saved=fusion.saving * fusion.runs,
        runs=fusion.runs,
    )


def _missed_entry(missed: Missed, device: Device) -> MissedEntry:
    instruction = missed.instruction
    blocker = missed.obstacle.blocker
    return MissedEntry(
        instruction=instruction.name,
        code=missed.obstacle.code.value,
        reason=missed.obstacle.reason,
        source=instruction.source,
        blocker=blocker.name if blocker else None,
        blocker_opcode=blocker.opcode if blocker else None,
        blocker_source=blocker.source if blocker else None,
        advice=advice_for(missed, device),
        shape=list(reduced_array(instruction).shape.dims),
        dtype=reduced_array(instruction).shape.dtype,
        axes=list(reduced_axes(instruction)),
        opcode=instruction.opcode,
        estimate=_estimate_entry(missed.obstacle),
    )


def _estimate_entry(obstacle: Obstacle) -> EstimateEntry | None:
    if not isinstance(obstacle, Loss):
        return None
    fused = obstacle.fused
    without = obstacle.without
    return EstimateEntry(fused.traffic, fused.scratch, without.traffic, without.scratch, fused.seconds, without.seconds)
