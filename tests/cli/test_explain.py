import json
import re

import pytest

import fusion
from tests.hlo.samples import ALL_REDUCE, FIXTURES, diamond, layers, module


def test_text_and_json_are_the_reports(cli, saved):
    report = fusion.explain(fusion.parse(diamond()), "a100")
    assert cli("explain", saved(diamond()), "--device", "a100") == (0, f"{report}\n", "")
    assert json.loads(cli("explain", saved(diamond()), "--json", "--device=a100").out) == report.to_dict()


@pytest.mark.parametrize("command", ["explain", "rewrite", "emit", "verify"])
@pytest.mark.parametrize(
    ("name", "flag", "word", "by_default"),
    [
        ("causal_attention", "--no-attention", "attention", True),
        ("grouped_convolution", "--convolutions", "convolution", False),
    ],
)
def test_the_flags_for_matrix_products(cli, command, name, flag, word, by_default):
    outcomes = [cli(command, FIXTURES / f"{name}.hlo", *flags) for flags in ([], [flag])]
    assert [outcome.status for outcome in outcomes] == [0, 0]
    found = [bool(re.search(rf"triton_{word}|\d  {word}  ", outcome.out)) for outcome in outcomes]
    assert found == [by_default, not by_default]


def test_nothing_fused_is_no_failure(cli, saved):
    outcome = cli("explain", saved(diamond(ALL_REDUCE)))
    assert outcome.status == 0 and outcome.out.startswith("0 fusions")


@pytest.mark.parametrize(("expected", "status"), [(0, 0), (2, 0), (3, 1)])
def test_expect_fused(cli, saved, expected, status):
    outcome = cli("explain", saved(layers(8, 8)), "--json", "--expect-fused", expected)
    assert outcome.status == status and len(json.loads(outcome.out)["fusions"]) == 2
    assert ("expected at least 3 fusions, but found 2" in outcome.err) == bool(status)


def test_html_goes_to_its_file_beside_the_text(cli, saved, tmp_path):
    assert cli("explain", saved(diamond()), "--html", tmp_path / "page.html").out.startswith("1 fusion")
    assert (tmp_path / "page.html").read_text("utf-8") == fusion.explain(fusion.parse(diamond())).to_html()


def test_html_never_replaces_the_input(cli, saved):
    path = saved(diamond())
    assert cli("explain", path, "--html", path).status == 2
    assert path.read_text() == diamond()


@pytest.mark.parametrize("command", ["explain", "rewrite", "emit", "verify", "bench"])
def test_bad_input_gets_its_place_and_a_caret(cli, saved, command):
    path = saved(module("y = f32[] negate(z)"))
    message = f"{path}:11:20: unknown operand 'z'\n  11 |   y = f32[] negate(z)\n     | {' ' * 19}^\n"
    assert cli(command, path) == (2, "", message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "z80"], "the known ones are sm_75"),
        (["--triton-version", "new"], "not a Triton version"),
        (["--expect-fused", "-1"], "invalid count"),
        (["--html", "/no/such/folder/page.html"], "cannot write /no/such/folder/page.html"),
        (["--colour"], "unrecognized arguments"),
    ],
)
def test_bad_usage(cli, saved, options, message):
    outcome = cli("explain", saved(diamond()), *options)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err
