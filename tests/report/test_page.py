"""The page's markup. test_browser.py has what only a browser shows."""

import re
from html.parser import HTMLParser
from itertools import pairwise

import pytest

import fusion
from fusion.report.folding import fold_fusions
from tests.hlo.samples import ALL_REDUCE, FIXTURES, HOSTILE_METADATA, diamond, layers, module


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
    assert roles == {
        "x": "operand",
        "total": "reduction",
        "near": "",
        "stat": "blocker",
        "spread": "",
        "share": "result",
    }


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


ZERO = "zero = f32[] constant(0)"
SUM = "reduce({}, zero), dimensions={{{}}}, to_apply=sum"


def counts(text):
    return re.findall(r"data-section[^>]*><td>(\d+)<", fusion.explain(fusion.parse(text)).to_html())


def test_sums_of_other_shapes_or_axes_keep_their_own_rows():
    arrays = ["a = f32[8,16] parameter(0)", "b = f32[4096,50000] parameter(1)", "c = f32[8,16] parameter(2)"]
    sums = [
        f"s{n} = {SUM.format(*each)}" for n, each in enumerate([("a", "0,1"), ("b", "1"), ("c", "0,1"), ("a", "1")])
    ]
    assert counts(module(*arrays, ZERO, *sums, "ROOT all = tuple(s0, s1, s2, s3)")) == ["2", "1", "1"]


def test_only_fusions_that_compute_the_same_are_folded_and_their_row_lists_them():
    text = layers(8, 8, 8).replace("divide(x.1", "subtract(x.1")
    assert counts(text) == ["2", "1"]
    assert "triton_normalization (total.0), triton_normalization.2 (total.2)" in page_of(text).text


def test_only_missed_diamonds_with_the_same_steps_are_folded():
    blocked = re.sub(
        r"(spread\.\d) = (\S+) broadcast\((total\.\d)\)",
        r"b\3 = f32[4] opt-barrier(\3) \1 = \2 broadcast(b\3)",
        layers(8, 8, 8),
    )
    assert "opt-barrier" in blocked and counts(blocked) == ["3"]
    assert counts(blocked.replace("divide(x.1", "subtract(x.1")) == ["2", "1"]


def graphs(report):
    """For each section: the classes of its boxes, its edges, and each line of its HLO as (opcode, operands)."""
    for section in report.to_html().split("<section")[1:]:
        page = Elements(section[section.index(">") + 1 :].partition('<div class="pane kernel"')[0])
        boxes = {node["data-name"]: node["class"].split() for node in page.all("g")}
        edges = {(path["data-from"], path["data-to"]) for path in page.all("path")}
        lines = re.findall(r">%([\w.\-]+) = .*? ([a-z][a-z0-9\-]*)\((.*?)\)[,<]", section)
        yield boxes, edges, {name: (opcode, re.findall(r"%([\w.\-]+)", operands)) for name, opcode, operands in lines}


def check_graphs(report):
    for boxes, edges, hlo in graphs(report):

        def drawn(name, boxes=boxes, hlo=hlo):
            """The boxes that stand for a value. Only constants and rearrangements may have none of their own."""
            if name in boxes:
                return {name}
            opcode, operands = hlo[name]
            assert opcode in ("constant", "broadcast", "convert", "reshape", "tuple"), name
            return {box for operand in operands if operand in hlo for box in drawn(operand)}

        for name, (opcode, operands) in hlo.items():
            if opcode == "parameter":
                assert "operand" in boxes[name]
            elif name in boxes and not {"operand", "blocker"} & set(boxes[name]):
                assert {source for source, target in edges if target == name} == set().union(*map(drawn, operands))
    for fused, (boxes, _, _) in zip(fold_fusions(report), graphs(report), strict=False):
        results = report._plan.fusions[fused.index].match.region.body.results
        assert {name for name in boxes if "result" in boxes[name]} == {result.name for result in results}


@pytest.mark.parametrize("name", ["transformer_block", "rms_norm_backward", "cross_entropy_grad", "wrong_axis"])
def test_each_graph_has_every_operand_and_result_of_its_hlo(name):
    check_graphs(fusion.explain(fusion.load(FIXTURES / f"{name}.hlo")))


@pytest.mark.corpus
def test_each_graph_of_a_real_model_is_whole(request):
    for path in sorted((request.config.getoption("--corpus") / "models").glob("*_tiny.hlo")):
        check_graphs(fusion.explain(fusion.load(path)))


def test_a_missed_diamond_that_reads_an_upcast_is_drawn_whole():
    text = module(
        "x = bf16[4,8] parameter(0)",
        "wide = f32[4,8] convert(x)",
        ZERO,
        f"total = {SUM.format('wide', 1)}",
        ALL_REDUCE,
        "narrow = bf16[4] convert(stat)",
        "spread = bf16[4,8] broadcast(narrow), dimensions={0}",
        "ROOT share = divide(x, spread)",
    )
    [(_, edges, _)] = graphs(fusion.explain(fusion.parse(text)))
    chain = ["x", "wide", "total", "stat", "narrow", "spread", "share"]
    assert edges == {*pairwise(chain), ("x", "share")}


def test_a_reduction_that_is_a_result_is_drawn_as_both():
    text = layers(8).replace("tuple(share.0", "tuple(total.0, share.0")
    [(boxes, _, _)] = graphs(fusion.explain(fusion.parse(text)))
    assert boxes["total.0"] == ["node", "reduction", "result"]


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("src/net.py", "y = norm(x)"),
        ("/another/machine/src/net.py", "y = norm(x)from the file of this name beside the input"),
        ("forward@src/net.py", "y = norm(x)"),
        ("lost.py", "lost.py:1file not found, here or beside the input"),
        ("empty.py", "the file has changed"),
    ],
)
def test_source_is_looked_for_beside_the_input(tmp_path, source, shown):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/net.py").write_text("y = norm(x)\n")
    (tmp_path / "empty.py").touch()
    (tmp_path / "dump.hlo").write_text(diamond(metadata=f'source_file="{source}" source_line=1'))
    assert shown in Elements(fusion.explain(fusion.load(tmp_path / "dump.hlo")).to_html()).text


def test_the_readmes_command_quotes_python():
    assert "jnp.einsum(" in Elements(fusion.explain(fusion.load(FIXTURES / "transformer_block.hlo")).to_html()).text


def test_no_column_is_empty_and_no_backtick_shows():
    plain_sum = module("x = f32[4,8] parameter(0)", ZERO, f"total = {SUM.format('x', 1)}")
    assert re.findall(r"<th>(.*?)</th>", fusion.explain(fusion.parse(plain_sum)).to_html()) == [
        "count",
        "code",
        "reduction",
    ]
    markup = fusion.explain(fusion.parse(diamond())).to_html()
    assert "<code>jax.jit</code>" in markup and "`" not in markup.partition("<script")[0]
