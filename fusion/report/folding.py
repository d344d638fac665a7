"""Identical layers as one entry with a count, in the order in which people want to read them."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from fusion.match.remarks import RemarkCode
from fusion.report.entries import FusionEntry, MissedEntry

Entry = TypeVar("Entry")

# Reductions that were never candidates, or that are fused already.
_NOT_MISSED_DIAMONDS = (RemarkCode.NO_DIAMOND, RemarkCode.CROSS_TENSOR, RemarkCode.EMPTY, RemarkCode.ALREADY_FUSED)
_NAME = re.compile(r"[\w\-]+(?:\.\d+)+")


@dataclass(frozen=True, slots=True)
class Group(Generic[Entry]):
    first: Entry
    index: int  # of `first`, in the report's list
    count: int


def fold_fusions(fusions: Sequence[FusionEntry]) -> list[Group[FusionEntry]]:
    """By bytes saved, the most first."""

    def likeness(f: FusionEntry) -> Hashable:
        sizes = *f.shape, f.rows, f.bytes_before, f.bytes_after
        notes = tuple(_NAME.sub("", note) for note in f.notes)
        return f.pattern, f.dtype, sizes, f.schedule, f.source, *f.tanh, *f.compute_types, notes

    return sorted(_fold(fusions, likeness), key=bytes_saved, reverse=True)


def fold_missed(missed: Sequence[MissedEntry]) -> list[Group[MissedEntry]]:
    """Missed diamonds first, and of those the most frequent."""

    def likeness(m: MissedEntry) -> Hashable:
        if m.code == RemarkCode.ALREADY_SPLIT:  # one remedy serves them all
            return m.code
        if not is_missed_diamond(m):
            return m.code, m.source
        return m.code, m.source, m.dtype, *m.shape, m.blocker_opcode, m.blocker_source, _NAME.sub("", m.reason)

    return sorted(_fold(missed, likeness), key=lambda group: (not is_missed_diamond(group.first), -group.count))


def is_missed_diamond(missed: MissedEntry) -> bool:
    return missed.code not in _NOT_MISSED_DIAMONDS


def bytes_saved(group: Group[FusionEntry]) -> int:
    return group.count * (group.first.bytes_before - group.first.bytes_after)


def _fold(entries: Sequence[Entry], likeness: Callable[[Entry], Hashable]) -> list[Group[Entry]]:
    indices: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        indices[likeness(entry)].append(index)
    return [Group(entries[alike[0]], alike[0], len(alike)) for alike in indices.values()]
