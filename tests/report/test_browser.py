"""The page in headless Chromium. `.ci/browser` installs what this needs."""

import os
import shutil

import pytest

import fusion
from tests.hlo.samples import ALL_REDUCE, FIXTURES, HOSTILE_METADATA, diamond

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_BOXES_OVERLAP = """svg => {
  const boxes = [...svg.querySelectorAll("rect")].map(rect => rect.getBoundingClientRect());
  return boxes.some((a, i) => boxes.slice(0, i).some(
    b => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom));
}"""


@pytest.fixture(scope="module")
def browser():
    executable = os.environ.get("FUSION_BROWSER")  # once it is named, nothing is skipped
    if not executable:
        pytest.importorskip("playwright", reason="needs playwright and Chromium: see .ci/browser")
        if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
            pytest.skip("needs Chromium on PATH, or named in FUSION_BROWSER")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens markup with no network, and fails the test on any request, dialog or error."""
    file, incidents, contexts = tmp_path / "report.html", [], []

    def open_page(markup, **options):
        file.write_text(markup, encoding="utf-8")
        contexts.append(browser.new_context(offline=True, viewport={"width": 1280, "height": 800}, **options))
        page = contexts[-1].new_page()
        page.on("request", lambda request: request.url == file.as_uri() or incidents.append(request.url))
        page.on("console", lambda message: incidents.append(message.text))
        page.on("pageerror", lambda error: incidents.append(error))
        page.on("dialog", lambda dialog: (incidents.append(dialog.message), dialog.dismiss()))
        page.goto(file.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert incidents == []


@pytest.fixture(scope="module")
def block():
    return fusion.explain(fusion.load(FIXTURES / "transformer_block.hlo"))


def check_every_row(page):
    rows = page.locator("tbody tr").all()
    for row in rows:
        row.click()
        section = page.locator("section:visible")
        assert section.get_attribute("id") == row.get_attribute("data-section")
        assert section.locator(".node").count() > 1 and not section.locator("svg").evaluate(_BOXES_OVERLAP)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert rows


def test_each_row_opens_its_graph(visit, block):
    check_every_row(visit(block.to_html()))


def test_source_hlo_and_kernel_are_side_by_side_on_the_first_screen(visit, block):
    section = visit(block.to_html()).locator("section:visible")
    source, hlo, kernel = (section.locator(f".pane.{name}").bounding_box() for name in ("source", "hlo", "kernel"))
    assert source["y"] == hlo["y"] == kernel["y"] < 700
    assert source["x"] + source["width"] <= hlo["x"] and hlo["x"] + hlo["width"] <= kernel["x"]


def test_pointing_at_a_box_lights_its_instruction_and_source_line(visit, block):
    page = visit(block.to_html())
    page.locator("section:visible .node.reduction").first.hover()
    assert " reduce(" in page.locator(".hlo .lit").inner_text()
    assert "programs.py:" in page.locator(".source .lit").inner_text()


def test_the_filter(visit, block):
    page = visit(block.to_html())
    page.fill("#filter", "ATTENTION")
    assert page.locator("tbody tr:visible a").all_inner_texts() == ["attention"]


def test_the_blocker_stands_out_and_hostile_text_stays_text(visit):
    page = visit(fusion.explain(fusion.parse(diamond(ALL_REDUCE, metadata=HOSTILE_METADATA))).to_html())
    strokes = page.locator(".node rect").evaluate_all("all => all.map(rect => getComputedStyle(rect).stroke)")
    assert strokes.count(page.locator(".node.blocker rect").evaluate("rect => getComputedStyle(rect).stroke")) == 1
    assert "all-reduce" in page.locator(".node.blocker").text_content()
    assert "<img src=x" in page.locator("tbody").inner_text() and page.locator("img").count() == 0


def test_without_scripts_everything_is_shown(visit, block):
    page = visit(block.to_html(), java_script_enabled=False)
    assert page.locator("section:visible").count() == page.locator("tbody tr").count() > 1


def test_in_a_notebooks_frame(visit, block):
    frame = visit(block._repr_html_()).frame_locator("iframe")
    frame.locator("tbody a", has_text="layer-norm").first.click()
    assert "layer_norm" in frame.locator("section:visible h2").inner_text()


@pytest.mark.corpus
def test_a_whole_training_step_stays_usable(visit, request):
    report = fusion.explain(fusion.load(request.config.getoption("--corpus") / "models" / "big_train_step.hlo.gz"))
    page = visit(report.to_html())
    assert len(report.fusions) > 100 and page.locator("tbody tr").count() < 40
    assert page.locator("*").count() < 20_000
    check_every_row(page)
