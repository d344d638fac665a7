"""What a report says about `max_intermediate_bytes`."""

from dataclasses import dataclass

from fusion.hlo.ir import Instruction
from fusion.plan.plan import FusionPlan


@dataclass(frozen=True, slots=True)
class ChunkedEntry:
    instruction: str
    shape: list[int]
    dtype: str
    source: str | None
    rows: int  # on each device of an explicit mesh
    chunks: int
    chunk_rows: int
    chunk_bytes: int  # of the largest value that reaches memory; estimated
    times_computed: int


@dataclass(frozen=True, slots=True)
class OversizedEntry:
    instruction: str
    shape: list[int]
    dtype: str
    source: str | None
    bytes: int
    reason: str | None  # why the limit cannot be met; None if no limit is set, and one would remove the value


def chunked_entries(plan: FusionPlan) -> list[ChunkedEntry]:
    return [
        ChunkedEntry(*_identity(value), rows, -(-rows // chunk), chunk, largest, times)
        for value, rows, chunk, largest, times in plan.chunking.chunked
    ]


def oversized_entries(plan: FusionPlan) -> list[OversizedEntry]:
    unmet = [OversizedEntry(*_identity(value), size, reason) for value, size, reason in plan.chunking.unmet]
    in_kernels = {(i.shape, i.source) for fusion in plan.fusions for i in fusion.match.covered if i.opcode == "dot"}
    logits = [(value, size) for value, size in plan.chunking.logits if (value.shape, value.source) not in in_kernels]
    return unmet + [OversizedEntry(*_identity(value), size, None) for value, size in logits]


def _identity(value: Instruction) -> tuple[str, list[int], str, str | None]:
    return value.name, list(value.shape.dims), value.shape.dtype, value.source
