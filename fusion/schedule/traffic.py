"""Estimates of the bytes that cross memory."""

from collections.abc import Iterable

from fusion.hlo.ir import Instruction
from fusion.region.region import Region
from fusion.schedule.schedule import Kind, Schedule
from fusion.schedule.sweeps import Sweeps

_FREE = ("bitcast", "constant", "reshape")


def unfused_bytes(instructions: Iterable[Instruction]) -> int:
    """With each instruction as its own kernel. XLA would fuse many of them, so this is not XLA's cost."""
    return sum(
        instruction.shape.bytes + sum(operand.shape.bytes for operand in set(instruction.operands))
        for instruction in instructions
        if instruction.opcode not in _FREE
    )


def fused_bytes(region: Region, schedule: Schedule) -> int:
    """Operands, results and partial sums. A row's re-read counts in full, although it may hit the cache."""
    total = sum(value.shape.bytes for value in (*region.body.parameters, *region.body.results))
    if region.contractions:  # their re-reads, of keys or of a window's neighbours, are counted on to hit the cache
        return total + (2 * 4 * schedule.parts * region.contractions[-1].shape.size if schedule.parts > 1 else 0)
    plan = Sweeps(region, online=schedule.kind is not Kind.RESIDENT)
    read: set[Instruction] = set()
    for sweep in plan.sweeps:
        for value in plan.needed_for(sweep.inputs):
            if value.opcode == "parameter" and region.space.is_full(region.map_of(value)):
                total += value.shape.bytes if value in read and schedule.kind is not Kind.RESIDENT else 0
                read.add(value)
    partial = filter(region.is_partial, region.body.instructions)
    return total + sum(2 * schedule.partials(region, reduce) * reduce.shape.bytes for reduce in partial)
