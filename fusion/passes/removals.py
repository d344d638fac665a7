"""A record of the reductions that a rewrite took out before any could be fused or missed."""

from enum import StrEnum
from typing import NamedTuple

from fusion.hlo.ir import Instruction


class Rewrite(StrEnum):
    """Stable: programs read these. docs/remarks.md explains each."""

    DUPLICATE = "duplicate"
    UNIT_AXES = "unit-axes"
    DEAD_CODE = "dead-code"
    BATCH_NORM = "batch-norm"


class Removed(NamedTuple):
    instruction: Instruction
    rewrite: Rewrite
    replaced_by: tuple[str, ...] = ()  # the reductions that do its work now
