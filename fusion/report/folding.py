"""Identical layers as one entry with a count, in the order in which people want to read them."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from fusion.hlo import reducers
from fusion.hlo.ir import Computation, Instruction, post_order
from fusion.hlo.names import stem
from fusion.match.remarks import Missed, RemarkCode
from fusion.report.contents import Contents
from fusion.report.entries import FusionEntry, MissedEntry
from fusion.report.surroundings import Surroundings

Entry = TypeVar("Entry")

# Reductions that were never candidates, or that are fused already.
_NOT_MISSED_DIAMONDS = (RemarkCode.NO_DIAMOND, RemarkCode.CROSS_TENSOR, RemarkCode.EMPTY, RemarkCode.ALREADY_FUSED)
_NAME = re.compile(r"[\w\-]+(?:\.\d+)+")


@dataclass(frozen=True, slots=True)
class Group(Generic[Entry]):
    """Entries that differ only in their names."""

    members: list[Entry]
    index: int  # of the first, in the report's list

    @property
    def first(self) -> Entry:
        return self.members[0]

    @property
    def count(self) -> int:
        return len(self.members)


def fold_fusions(report: Contents) -> list[Group[FusionEntry]]:
    """By bytes saved, the most first, and then by size."""

    def likeness(f: FusionEntry, body: Computation) -> Hashable:
        notes = tuple(_NAME.sub("", note) for note in f.notes)
        return f.pattern, f.schedule, f.source, f.bytes_before, f.bytes_after, notes, _structure(body)

    bodies = (fusion.match.region.body for fusion in report._plan.fusions)
    groups = _fold(report.fusions, map(likeness, report.fusions, bodies))
    return sorted(groups, key=lambda group: (bytes_saved(group), group.count * group.first.bytes_after), reverse=True)


def fold_missed(report: Contents) -> list[Group[MissedEntry]]:
    """Missed diamonds first, and of those the most frequent."""
    surroundings = Surroundings(report._plan.computations)

    def steps(m: MissedEntry, missed: Missed) -> Hashable:
        """Of the diamond that it would have been."""
        if not is_missed_diamond(m) or m.code == RemarkCode.ALREADY_SPLIT:
            return None
        shown, roles = surroundings.of(missed)
        return tuple((i.opcode, i.shape) for i in shown if "operand" not in roles.get(i, ()))

    def likeness(m: MissedEntry, missed: Missed) -> Hashable:
        read = tuple((operand.opcode, operand.shape) for operand in missed.instruction.operands)
        reason = " ".join(word for word in _NAME.sub("", m.reason).split() if word not in (m.instruction, m.blocker))
        reason = "" if m.estimate else reason  # its figures depend on the neighbours
        blocker = m.blocker_opcode, m.blocker_source
        return m.code, m.source, _operation(missed.instruction), read, steps(m, missed), blocker, reason

    groups = _fold(report.missed, map(likeness, report.missed, report._plan.missed))
    return sorted(groups, key=lambda group: (not is_missed_diamond(group.first), -group.count))


def is_missed_diamond(missed: MissedEntry) -> bool:
    return missed.code not in _NOT_MISSED_DIAMONDS


def bytes_saved(group: Group[FusionEntry]) -> int:
    return sum(fusion.bytes_saved for fusion in group.members)


def _fold(entries: Sequence[Entry], likenesses: Iterable[Hashable]) -> list[Group[Entry]]:
    indices: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, likeness in enumerate(likenesses):
        indices[likeness].append(index)
    return [Group([entries[index] for index in alike], alike[0]) for alike in indices.values()]


def _structure(body: Computation) -> Hashable:
    """Equal for two bodies that compute the same, whatever their names and the order of their lines."""
    order = {instruction: number for number, instruction in enumerate(post_order([body.root], lambda i: i.operands))}
    return tuple((_operation(i), *(order[operand] for operand in i.operands)) for i in order)


def _operation(instruction: Instruction) -> Hashable:
    # Under `fusion.jit`, "equation" only numbers an instruction, so the primitive's name stands in for it.
    attributes = [item for item in instruction.attributes.items() if item[0] not in ("metadata", "equation")]
    primitive = stem(instruction.name) if "equation" in instruction.attributes else ""
    literal = instruction.literal if instruction.opcode == "constant" else ""
    applied = reducers.combiner(instruction) or tuple(map(_steps, instruction.callees))
    return instruction.opcode, instruction.shape, literal, primitive, applied, *attributes


def _steps(reducer: Computation) -> Hashable:
    return tuple((step.opcode, step.attributes.get("direction")) for step in reducer.instructions)
