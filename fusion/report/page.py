"""The report as one HTML page that needs nothing else."""

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence
from importlib import resources
from string import Template

from fusion.report import glossary, wording
from fusion.report.contents import Contents
from fusion.report.entries import FusionEntry, MissedEntry, RemovedEntry
from fusion.report.folding import Group, fold_fusions, fold_missed, is_missed_diamond
from fusion.report.markup import element, escaped, prose
from fusion.report.sections import Section, Sections


def as_page(report: Contents) -> str:
    fusions = fold_fusions(report)
    missed = fold_missed(report)
    sections = Sections(report._plan, report._folder)
    of_fusions = list(map(sections.of_fusion, fusions))
    of_missed = list(map(sections.of_missed, missed))
    script = _asset("page.js")
    return Template(_asset("page.html")).substitute(
        title=escaped(report.module or "fusion"),
        summary=escaped(" ".join([wording.summary(report), *wording.details(report)])),
        terms="".join(element("dt", term) + element("dd", meaning) for term, meaning in glossary.TERMS.items()),
        tables=_fusion_table(fusions, of_fusions) + _missed_table(missed, of_missed),
        sections="\n".join(section.markup for section in of_fusions + of_missed),
        removed=_removed(report.removed),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def in_frame(page: str) -> str:
    """For a notebook, whose own styles and scripts must stay apart from the page's."""
    style = "width:100%;height:640px;border:0;resize:vertical"
    return (
        f'<iframe title="fusion report" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
    )


def _asset(name: str) -> str:
    return resources.files("fusion.report").joinpath(name).read_text(encoding="utf-8")


def _fusion_table(groups: Sequence[Group[FusionEntry]], sections: Sequence[Section]) -> str:
    if not groups:
        return ""
    return _table("Fused", wording.SAVING_NOTE, *wording.fusion_table(groups), [(section, "") for section in sections])


def _missed_table(groups: Sequence[Group[MissedEntry]], sections: Sequence[Section]) -> str:
    if not groups:
        return ""
    header, rows = wording.filled_columns(
        {
            "count": [str(group.count) for group in groups],
            "code": [group.first.code for group in groups],
            "reduction": [wording.reduction_text(group.first) for group in groups],
            "stopped by": [group.first.blocker or "" for group in groups],
            "source": [wording.source_text(group.first.source) for group in groups],
        }
    )
    classes = ["blocked" if is_missed_diamond(group.first) else "" for group in groups]
    return _table("Not fused", glossary.NO_DIAMOND, header, rows, zip(sections, classes, strict=True))


def _removed(entries: Sequence[RemovedEntry]) -> str:
    by_rewrite: dict[str, list[str]] = {}
    for entry in entries:
        now = f" (now {', '.join(entry.replaced_by)})" if entry.replaced_by else ""
        by_rewrite.setdefault(wording.REWRITES[entry.rewrite], []).append(entry.instruction + now)
    listed = "".join(element("dt", why) + element("dd", ", ".join(names)) for why, names in by_rewrite.items())
    return f'<details id="removed"><summary>Removed first</summary><dl>{listed}</dl></details>' if entries else ""


def _table(
    caption: str,
    note: str,
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    targets: Iterable[tuple[Section, str]],
) -> str:
    """Each row opens its target's section, and has its target's CSS class."""
    lines = []
    for (count, label, *rest), (section, css_class) in zip(rows, targets, strict=True):
        cells = f'{element("td", count)}<td><a href="#{section.id}">{escaped(label)}</a></td>'
        cells += "".join(element("td", cell) for cell in rest)
        data = f'data-section="{section.id}" data-keywords="{escaped(section.keywords)}"'
        lines.append(f'<tr class="{css_class}" {data}>{cells}</tr>\n')
    head = "".join(element("th", name) for name in header)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>\n{''.join(lines)}</tbody></table>"
    title = f'<div class="caption">{element("h2", caption)}{prose("p", note, "note")}</div>'
    return f'<div class="table">{title}<div class="list">{table}</div></div>'
