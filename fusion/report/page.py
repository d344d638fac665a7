"""The report as one HTML page that needs nothing else."""

import base64
import hashlib
import html
import linecache
import os
from collections.abc import Iterable, Sequence
from importlib import resources
from string import Template

from fusion.emit.emitter import emit_kernel
from fusion.hlo.ir import Instruction
from fusion.hlo.printer import print_instruction
from fusion.plan.plan import Fusion, FusionPlan
from fusion.report import wording
from fusion.report.entries import FusionEntry, MissedEntry
from fusion.report.folding import Group, fold_fusions, fold_missed, is_missed_diamond
from fusion.report.graph import draw
from fusion.report.markup import element, escaped
from fusion.report.report import Report
from fusion.report.surroundings import Surroundings

_LONGEST_LINE = 400  # characters; a constant may have millions


def as_page(report: Report, plan: FusionPlan) -> str:
    fusions, missed = fold_fusions(report.fusions), fold_missed(report.missed)
    surroundings = Surroundings(plan.computations)
    sections = [_fusion_section(group, plan.fusions[group.index], plan) for group in fusions]
    sections += [_missed_section(group, *surroundings.of(plan.missed[group.index])) for group in missed]
    script = _asset("page.js")
    return Template(_asset("page.html")).substitute(
        title=escaped(report.module or "fusion"),
        summary=escaped(" ".join([wording.summary(report), *wording.details(report)])),
        tables=_fusion_table(fusions) + _missed_table(missed),
        sections="\n".join(sections),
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


def _fusion_table(groups: Sequence[Group[FusionEntry]]) -> str:
    if not groups:
        return ""
    header, rows = wording.fusion_table(groups)
    notes = [element("p", note, "note") for note in wording.footnotes(groups)]
    targets = [(f"fusion-{group.index}", "") for group in groups]
    return _table("Fused", header, rows, targets) + "".join(notes)


def _missed_table(groups: Sequence[Group[MissedEntry]]) -> str:
    if not groups:
        return ""
    rows = [
        [
            str(g.count),
            g.first.code,
            wording.reduction_text(g.first),
            g.first.blocker or "",
            wording.source_text(g.first.source),
        ]
        for g in groups
    ]
    targets = [(f"missed-{g.index}", "blocked" if is_missed_diamond(g.first) else "") for g in groups]
    return _table("Not fused", ["count", "code", "reduction", "stopped by", "source"], rows, targets)


def _table(
    caption: str, header: Sequence[str], rows: Iterable[Sequence[str]], targets: Iterable[tuple[str, str]]
) -> str:
    """Each row opens the section with its target's id, and has its target's CSS class."""
    lines = []
    for (count, label, *rest), (target, css_class) in zip(rows, targets, strict=True):
        cells = f'{element("td", count)}<td><a href="#{target}">{escaped(label)}</a></td>'
        cells += "".join(element("td", cell) for cell in rest)
        lines.append(f'<tr class="{css_class}" data-section="{target}">{cells}</tr>\n')
    head = "".join(element("th", name) for name in header)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>\n{''.join(lines)}</tbody></table>"
    return f'{element("h2", caption)}<div class="list">{table}</div>'


def _fusion_section(group: Group[FusionEntry], fusion: Fusion, plan: FusionPlan) -> str:
    entry, body = group.first, fusion.match.region.body
    roles = dict.fromkeys(body.parameters, "operand") | dict.fromkeys(body.results, "result")
    roles |= {instruction: "reduction" for instruction in body.instructions if instruction.opcode == "reduce"}
    traffic = f"{wording.size_text(entry.bytes_before)} unfused, {wording.size_text(entry.bytes_after)} fused"
    facts = f"{entry.rows} rows of {entry.row_length}, {entry.schedule}. Estimated traffic of each: {traffic}."
    kernel = emit_kernel(fusion.pattern, fusion.region, fusion.schedule, plan.device).source
    return (
        f'<section id="fusion-{group.index}">{_heading(entry.name, wording.shape_text(entry), group.count)}'
        f'{element("p", facts)}<div class="graph">{draw(body.instructions, roles, entry.name)}</div>'
        f'<div class="panes">{_source_and_hlo(body.instructions)}'
        f'<div class="pane kernel"><h3>Triton kernel</h3><pre>{html.escape(kernel)}</pre></div></div></section>'
    )


def _missed_section(group: Group[MissedEntry], instructions: Sequence[Instruction], blocker: Instruction | None) -> str:
    entry = group.first
    roles = {i: "reduction" for i in instructions if i.name == entry.instruction}
    roles |= {blocker: "blocker"} if blocker else {}
    facts = {"Stopped by": wording.blocker_text(entry), "Why": entry.reason, "Try": entry.advice}
    listed = "".join(element("dt", label) + element("dd", text) for label, text in facts.items() if text)
    return (
        f'<section id="missed-{group.index}">{_heading(entry.code, wording.reduction_text(entry), group.count)}'
        f'<dl>{listed}</dl><div class="graph">{draw(instructions, roles, entry.instruction)}</div>'
        f'<div class="panes">{_source_and_hlo(instructions, blocker)}</div></section>'
    )


def _heading(name: str, subject: str, count: int) -> str:
    repeats = f", the first of {count}" if count > 1 else ""
    return f"<h2>{escaped(name)} {element('small', subject + repeats)}</h2>"


def _source_and_hlo(instructions: Sequence[Instruction], blocker: Instruction | None = None) -> str:
    """Two panes. What a source line and its instructions share in `data-source` lets the page link them."""
    sources = sorted({instruction.source for instruction in instructions if instruction.source}, key=_file_and_line)
    places = [
        f'<div data-source="{escaped(source)}">{element("b", wording.source_text(source))}'
        f"{element('code', _quoted_line(source))}</div>"
        for source in sources
    ]
    lines = [
        f'<div class="{"blocker" if i is blocker else ""}" data-name="{escaped(i.name)}" '
        f'data-source="{escaped(i.source or "")}">{escaped(_shortened(print_instruction(i)))}</div>'
        for i in instructions
    ]
    absent = element("p", "The input has no source lines. Save it with as_text(debug_info=True).", "note")
    return (
        f'<div class="pane source"><h3>Source</h3>{"".join(places) or absent}</div>'
        f'<div class="pane hlo"><h3>HLO</h3><div class="lines">{"".join(lines)}</div></div>'
    )


def _quoted_line(source: str) -> str:
    """The line itself, if that Python file is here. No other kind of file that an input names is opened."""
    file, number = _file_and_line(source)
    if not (file.endswith(".py") and os.path.isfile(file)):
        return ""
    linecache.checkcache(file)
    return _shortened(linecache.getline(file, number).strip())


def _file_and_line(source: str) -> tuple[str, int]:
    file, _, number = source.rpartition(":")
    return file, int(number[:18]) if number.isdecimal() else 0


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE else text[:_LONGEST_LINE] + "…"
