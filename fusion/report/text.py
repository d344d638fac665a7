"""The report for a terminal."""

from collections.abc import Iterator, Sequence

from fusion.match.remarks import RemarkCode
from fusion.report import wording
from fusion.report.contents import Contents
from fusion.report.entries import MissedEntry
from fusion.report.folding import Group, fold_fusions, fold_missed, is_missed_diamond
from fusion.report.terminal import Block, line, plain, table

_MOST_DIAMONDS = 20
_MOST_OTHERS = 6  # folded entries


def as_text(report: Contents) -> str:
    return plain(report_blocks(report))


def report_blocks(report: Contents) -> Iterator[Block]:
    yield line(wording.summary(report), "bold")
    yield from map(line, wording.details(report))
    if report.fusions:
        yield line()
        fused = fold_fusions(report)
        yield table(*wording.fusion_table(fused), right=("count", "row", "saved*"))
        yield from (line(note, "dim") for note in wording.footnotes(fused))
    groups = fold_missed(report)
    diamonds = [group for group in groups if is_missed_diamond(group.first)]
    # One remedy serves all that XLA has split, so one of them is enough.
    repeats = {group.index for group in [g for g in diamonds if g.first.code == RemarkCode.ALREADY_SPLIT][1:]}
    shown = [group.index for group in diamonds if group.index not in repeats][:_MOST_DIAMONDS]
    for group in diamonds:
        if group.index in shown:
            yield from _missed_diamond(group)
    yield from _more([group for group in diamonds if group.index not in shown])
    if others := groups[len(diamonds) :]:
        yield line()
        rows = [[str(g.count), g.first.code, _placed(g.first), g.first.reason] for g in others[:_MOST_OTHERS]]
        yield table(["count", "left to XLA", "reduction", "why"], rows, right=("count",))
        yield from _more(others[_MOST_OTHERS:])


def _missed_diamond(group: Group[MissedEntry]) -> Iterator[Block]:
    missed = group.first
    repeats = f", and {group.count - 1} more like it" if group.count > 1 else ""
    at = f" at {wording.source_text(missed.source)}" if missed.source else ""
    yield line()
    yield line().append_text(line(missed.code, "bold red")) + line(f": {wording.reduction_text(missed)}{at}{repeats}")
    for label, text in (("stopped by", wording.blocker_text(missed)), ("why", missed.reason), ("try", missed.advice)):
        if text:
            yield line(f"  {label:<10}  ") + line(text, "green" if label == "try" else "")


def _placed(missed: MissedEntry) -> str:
    return wording.reduction_text(missed) + (f" ({wording.source_text(missed.source)})" if missed.source else "")


def _more(hidden: Sequence[Group[MissedEntry]]) -> Iterator[Block]:
    if hidden:
        yield line(f"And {sum(group.count for group in hidden)} more; --json and --html have them.", "dim")
