"""A record of the reductions that a rewrite took out before any could be fused or missed."""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from fusion.hlo.ir import Computation, Instruction
from fusion.hlo.reducing import reduces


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


def removed_by_simplify(simpler: Computation, survivors: Mapping[Instruction, Instruction]) -> Iterator[Removed]:
    """Takes what `simplify_computation` gives."""
    live = set(simpler.instructions)
    for original, survivor in survivors.items():
        if not reduces(original):
            continue
        # What simplify restated as a reshape may then have given way to its operand, which can be another reduce.
        is_reshape = original.opcode == "reduce" and is_over_unit_axes(original)
        if is_reshape and not (survivor.opcode == "reduce" and is_over_unit_axes(survivor)):
            yield Removed(original, Rewrite.UNIT_AXES)
        elif survivor not in live:
            yield Removed(original, Rewrite.DEAD_CODE)
        elif survivor.name != original.name:
            yield Removed(original, Rewrite.DUPLICATE, (survivor.name,))


def is_over_unit_axes(reduce: Instruction) -> bool:
    return all(reduce.operands[0].shape.dims[axis] == 1 for axis in reduce.dimensions)
