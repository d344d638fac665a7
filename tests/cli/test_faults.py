"""An error in the compiler, with HLO text for input."""

from pathlib import Path

import pytest

import fusion

SOFTMAX = Path(__file__).parents[2] / "hlo_fixtures" / "softmax.hlo"

pytestmark = pytest.mark.filterwarnings("always::fusion.FusionWarning")


def fail(*_, **__):
    raise KeyError("planted")


@pytest.mark.parametrize(
    "target", ["hlo_front_end.inline", "hlo_front_end.chunk_module", "settings.Settings.schedule", "hlo_front_end.fuse"]
)
def test_the_program_is_left_to_xla_and_the_report_says_why(target, cli, monkeypatch):
    monkeypatch.setattr(f"fusion.plan.{target}", fail)
    rewritten = cli("rewrite", SOFTMAX)
    explained = cli("explain", SOFTMAX)
    for outcome in (rewritten, explained):
        assert outcome.status == 0
        assert ["KeyError: 'planted'" in line for line in outcome.err.splitlines()] == [True]
    assert "kCustom" not in rewritten.out
    assert fusion.parse(rewritten.out).entry.root.shape == fusion.load(SOFTMAX).entry.root.shape
    assert "compiler-error" in explained.out and "planted" in explained.out


def test_a_command_that_cannot_go_on_has_no_traceback(cli, monkeypatch):
    monkeypatch.setattr("fusion.cli.emit.emit_kernel", fail)
    outcome = cli("emit", SOFTMAX)
    assert outcome.status == 3
    assert ["KeyError: 'planted'" in line for line in outcome.err.splitlines()] == [True]
