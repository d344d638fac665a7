"""The page's markup. test_browser.py has what only a browser shows."""

from html.parser import HTMLParser

import pytest

import fusion
from tests.hlo.samples import ALL_REDUCE, HOSTILE_METADATA, diamond, layers


class Elements(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag):
        return [attributes for found, attributes in self.found if found == tag]


def page_of(text):
    return Elements(fusion.explain(fusion.parse(text)).to_html())


def test_each_folded_fusion_has_a_row_a_graph_and_a_kernel():
    page = page_of(layers(8, 8, 16))
    assert [link["href"] for link in page.all("a")] == [f"#{section['id']}" for section in page.all("section")]
    assert len(page.all("section")) == len(page.all("svg")) == len(page.all("pre")) == 2
    assert "@triton.jit" in page.text and "%total.0 = f32[4] reduce(" in page.text


def test_a_miss_is_drawn_from_its_reduction_to_its_marked_blocker():
    page = page_of(diamond("near = f32[4] sqrt(total)", "stat = f32[4] opt-barrier(near)"))
    roles = {node["data-name"]: node["class"].removeprefix("node").strip() for node in page.all("g")}
    assert roles == {"x": "", "total": "reduction", "near": "", "stat": "blocker", "spread": "", "share": ""}


@pytest.mark.parametrize("between", [(), (ALL_REDUCE,)], ids=["fused", "missed"])
def test_text_from_the_input_adds_no_element(between):
    hostile = page_of(diamond(*between, metadata=HOSTILE_METADATA))
    plain = page_of(diamond(*between, metadata='source_file="a.py" source_line=3'))
    assert [(tag, list(named)) for tag, named in hostile.found] == [(tag, list(named)) for tag, named in plain.found]
    assert "</script><img src=x onerror=alert(1)>" in hostile.text


@pytest.mark.parametrize(("name", "is_shown"), [("model.py", True), ("notes.txt", False)])
def test_only_a_python_file_is_quoted(tmp_path, name, is_shown):
    (tmp_path / name).write_text("first = 1\ny = x / x.sum(-1) < 2\n")
    page = page_of(diamond(metadata=f'source_file="{tmp_path / name}" source_line=2'))
    assert ("y = x / x.sum(-1) < 2" in page.text) == is_shown


def test_a_notebook_gets_the_page_in_a_frame():
    report = fusion.explain(fusion.parse(diamond(metadata=HOSTILE_METADATA)))
    [(tag, attributes)] = Elements(report._repr_html_()).found
    assert (tag, attributes["sandbox"], attributes["srcdoc"]) == ("iframe", "allow-scripts", report.to_html())
