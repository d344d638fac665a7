"""The report for a terminal."""

from collections import defaultdict
from collections.abc import Sequence

from fusion.match.remarks import Code
from fusion.report.report import FusionEntry, MissedEntry, Report

_EXPECTED_MISSES = (Code.NO_DIAMOND, Code.CROSS_TENSOR)


def as_text(report: Report) -> str:
    fused = sum(fusion.reductions for fusion in report.fusions)
    reductions = _counted(fused + len(report.missed), "reduction")
    summary = f"{_counted(len(report.fusions), 'fusion')} for {report.device}, with {fused} of {reductions}."
    sections = [[summary], _fusions(report.fusions), _missed(report.missed)]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def printable(text: str) -> str:
    """Text from the input, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _fusions(fusions: Sequence[FusionEntry]) -> list[str]:
    if not fusions:
        return []
    repeats: defaultdict[tuple[str, ...], list[FusionEntry]] = defaultdict(list)
    for fusion in fusions:
        shape = f"{fusion.dtype}[{','.join(map(str, fusion.shape))}]"
        traffic = f"{_size(fusion.bytes_before)} -> {_size(fusion.bytes_after)}"
        repeats[fusion.pattern, shape, str(fusion.row_length), fusion.schedule, traffic, fusion.source or ""].append(
            fusion
        )
    by_saving = sorted(repeats.items(), key=lambda item: sum(f.bytes_after - f.bytes_before for f in item[1]))
    header = ("count", "first", "pattern", "shape", "row", "schedule", "bytes*", "source")
    lines = table([header, *((str(len(group)), group[0].name, *cells) for cells, group in by_saving)])
    paths = dict.fromkeys(path for fusion in fusions for path in fusion.tanh)
    return [
        *lines,
        "* Estimated: one kernel per instruction -> fused. XLA fuses too, so the first is not its cost.",
        *(f"tanh in {path.dtype}: {path.path}, {path.error}." for path in paths),
    ]


def _missed(missed: Sequence[MissedEntry]) -> list[str]:
    lines = []
    for code in sorted({entry.code for entry in missed}, key=lambda code: (code in _EXPECTED_MISSES, code)):
        entries = [entry for entry in missed if entry.code == code]
        shown = entries[: 3 if code in _EXPECTED_MISSES else 20]
        lines.append(f"Not fused, {code}: {len(entries)}")
        lines += [f"  {e.instruction}{f' ({e.source})' if e.source else ''}: {e.reason}" for e in shown]
        if len(shown) < len(entries):
            lines.append(f"  and {len(entries) - len(shown)} more; --json lists them all")
    return lines


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
