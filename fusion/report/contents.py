"""What a report says, apart from the forms in which it is shown."""

from dataclasses import dataclass, field

from fusion.plan.plan import FusionPlan
from fusion.report.chunks import ChunkedEntry, OversizedEntry
from fusion.report.entries import FusionEntry, MissedEntry, RemovedEntry


@dataclass(frozen=True, slots=True)
class Contents:
    device: str
    fusions: list[FusionEntry]
    missed: list[MissedEntry]
    module: str
    optimized: bool  # whether XLA had already optimised the module
    _plan: FusionPlan = field(repr=False, compare=False)  # the page draws its graphs from it
    removed: list[RemovedEntry] = field(default_factory=list)
    _folder: str | None = field(default=None, repr=False, compare=False)  # of the input, where source may lie
    chunked: list[ChunkedEntry] = field(default_factory=list)
    oversized: list[OversizedEntry] = field(default_factory=list)

    @property
    def bytes_saved(self) -> int:
        """The estimated traffic that one run of the program needs less than under `jax.jit`."""
        # A stack is in the state of two loops, and crosses memory three times: zeroed, written and read.
        return sum(fusion.bytes_saved for fusion in self.fusions) + self._plan.loop_state_removed * 3 // 2
