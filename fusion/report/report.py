"""The report: plain records, and their JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from fusion.hlo.ir import Module
from fusion.match.remarks import Missed
from fusion.passes.pipeline import plan_module
from fusion.passes.plan import Fusion, Plan
from fusion.schedule.traffic import fused_bytes, unfused_bytes
from fusion.target.devices import Device, as_device
from fusion.target.tanh import tanh_path

SCHEMA = 1


@dataclass(frozen=True, slots=True)
class TanhEntry:
    dtype: str
    path: str
    error: str


@dataclass(frozen=True, slots=True)
class FusionEntry:
    name: str
    pattern: str
    schedule: str
    reductions: int
    instructions: list[str]
    bytes_before: int  # estimated, with each instruction as its own kernel; not XLA's cost
    bytes_after: int  # estimated
    source: str | None
    shape: list[int]  # of what the first reduction reads
    dtype: str  # of the largest operand
    rows: int
    row_length: int
    tanh: list[TanhEntry]


@dataclass(frozen=True, slots=True)
class MissedEntry:
    instruction: str
    code: str
    reason: str
    source: str | None
    blocker: str | None


@dataclass(frozen=True, slots=True)
class Report:
    """What fuses and what does not. `str(report)` is the text that `fusion explain` prints."""

    device: str
    fusions: list[FusionEntry]
    missed: list[MissedEntry]

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        from fusion.report.text import as_text  # it imports this module

        return as_text(self)


def explain(module: Module, device: Device | str = "sm_90") -> Report:
    """What `rewrite` would fuse, and why it leaves each other reduction alone."""
    return report_of(plan_module(module, as_device(device)))


def report_of(plan: Plan) -> Report:
    fusions = [_fusion_entry(fusion, plan.device) for fusion in plan.fusions]
    return Report(plan.device.name, fusions, [_missed_entry(missed) for missed in plan.missed])


def tanh_entries(fusion: Fusion, device: Device) -> list[TanhEntry]:
    types = dict.fromkeys(i.shape.dtype for i in fusion.region.body.instructions if i.opcode == "tanh")
    return [TanhEntry(dtype, path.instruction, path.error) for dtype in types if (path := tanh_path(dtype, device))]


def _fusion_entry(fusion: Fusion, device: Device) -> FusionEntry:
    match, body = fusion.match, fusion.region.body
    first_reduction = next(instruction for instruction in body.instructions if instruction.opcode == "reduce")
    largest = max([*body.parameters, *body.results], key=lambda value: value.shape.size)
    return FusionEntry(
        name=fusion.name,
        pattern=fusion.pattern,
        schedule=fusion.schedule.kind.value,
        reductions=len(match.reductions),
        instructions=[instruction.name for instruction in match.covered],
        bytes_before=unfused_bytes(match.covered),
        bytes_after=fused_bytes(fusion.region, fusion.schedule),
        source=next((i.source for i in (*match.reductions, *match.covered) if i.source), None),
        shape=list(first_reduction.operands[0].shape.dims),
        dtype=largest.shape.dtype,
        rows=fusion.region.space.rows,
        row_length=fusion.region.space.columns,
        tanh=tanh_entries(fusion, device),
    )


def _missed_entry(missed: Missed) -> MissedEntry:
    reduce, obstacle = missed.reduce, missed.obstacle
    blocker = obstacle.blocker.name if obstacle.blocker else None
    return MissedEntry(reduce.name, obstacle.code.value, obstacle.reason, reduce.source, blocker)
