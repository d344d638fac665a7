"""The records of a report. Their fields are the keys of its JSON."""

from dataclasses import dataclass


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
    shape: list[int]  # of what the first reduction reads, or of a convolution's result
    dtype: str  # of its rows; with products, of what the last one reads
    rows: int
    row_length: int
    tanh: list[TanhEntry]
    first_reduction: str  # or the convolution
    compute_types: list[str]  # of its matrix products, in order
    not_attention: str | None  # the code that kept the dots around it out
    notes: list[str]
    advice: str | None = None  # what to change, so that it takes in the dots around it
    bytes_saved: int = 0  # estimated, against `jax.jit`, over all its runs
    runs: int = 1  # in one run of the program


@dataclass(frozen=True, slots=True)
class EstimateEntry:
    """The cost of a declined fusion with the code around it, and of the same code under XLA alone."""

    traffic: int
    scratch: int
    xla_traffic: int
    xla_scratch: int
    seconds: float
    xla_seconds: float


@dataclass(frozen=True, slots=True)
class MissedEntry:
    instruction: str
    code: str
    reason: str
    source: str | None
    blocker: str | None
    blocker_opcode: str | None
    blocker_source: str | None
    advice: str | None  # what to change
    shape: list[int]  # of what it reads
    dtype: str
    axes: list[int]
    opcode: str
    estimate: EstimateEntry | None = None  # if it does not pay


@dataclass(frozen=True, slots=True)
class RemovedEntry:
    instruction: str
    opcode: str
    source: str | None
    rewrite: str
    replaced_by: list[str]  # the reductions that do its work now
