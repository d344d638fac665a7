"""How `make gpu-check` survives failures and time limits. `make test-all` runs its real steps, at tiny sizes."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check.pytest_steps import ROOT, run_tests
from benchmarks.gpu_check.results import Results, State
from benchmarks.gpu_check.runner import run_steps
from benchmarks.gpu_check.steps import Step, all_steps
from benchmarks.suites import SUITES

SETTING = {"tiny": False, "source": "first"}


def step(name, function, *arguments, **keywords):
    """The functions are the standard library's, so that the worker need not load JAX."""
    return Step("table", name, partial(function, *arguments, **keywords))


def run(folder, steps, seconds=60, step_seconds=60, setting=SETTING):
    run_steps(steps, steps, Results(folder, setting), folder / "log.txt", seconds, step_seconds)
    return [Results(folder, setting).state(each) for each in steps]


def recorded(folder):
    records = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return [record["step"].removeprefix("table: ") for record in records if record["finished"]]


def test_it_goes_on_after_an_error_a_crash_a_hang_and_a_wrong_value(tmp_path):
    failing = [
        step("raises", int, "text"),
        step("crashes", signal.raise_signal, signal.SIGKILL),
        step("hangs", time.sleep, 600),
        step("wrong", dict, wrong=True),
    ]
    states = run(tmp_path, [*failing, step("last", dict, seconds=1.5)], step_seconds=4)
    assert states == [*[State.FAILED] * 4, State.PASSED]
    report = (tmp_path / "report.md").read_text()
    for words in ("ValueError", "died with status -9", "not finished after 4 s", "wrong values", "| 1.5 |"):
        assert words in report
    assert "== table: raises\nTraceback" in (tmp_path / "log.txt").read_text()


def test_it_stops_at_the_limit_and_resumes_there(tmp_path):
    first, last = step("first", dict, seconds=1), step("last", dict)
    assert run(tmp_path, [first, step("slow", time.sleep, 600), last], 4) == [State.PASSED, *[State.NOT_RUN] * 2]
    assert "## Still to run\n\n- table: slow\n- table: last" in (tmp_path / "report.md").read_text()
    assert run(tmp_path, [first, step("slow", dict), last]) == [State.PASSED] * 3
    assert recorded(tmp_path) == ["first", "slow", "last"]


def test_a_step_that_is_longer_than_a_whole_run_does_not_block_the_others(tmp_path):
    slow, other = step("slow", time.sleep, 600), step("other", dict)
    assert run(tmp_path, [slow, other], 0.2) == [State.FAILED, State.NOT_RUN]
    run(tmp_path, [step("slow", dict), other])
    assert recorded(tmp_path) == ["slow", "other", "slow"]


def test_results_of_other_code_are_run_again_and_not_reported(tmp_path):
    steps, changed = [step("only", dict, seconds=1.5)], SETTING | {"source": "second"}
    run(tmp_path, steps)
    assert run(tmp_path, steps, 0, setting=changed) == [State.OUTDATED]
    assert "1.5" not in (tmp_path / "report.md").read_text()
    assert run(tmp_path, steps, setting=changed) == [State.PASSED]


def test_a_line_that_was_cut_off_costs_only_its_own_step(tmp_path):
    steps = [step("first", dict), step("second", dict)]
    run(tmp_path, steps)
    os.truncate(file := tmp_path / "results.jsonl", file.stat().st_size - 20)
    assert run(tmp_path, steps, 0) == [State.PASSED, State.NOT_RUN]
    assert run(tmp_path, steps) == [State.PASSED] * 2


@pytest.mark.parametrize(
    ("then", "seconds", "state"),
    [("__import__('time').sleep(600)", 3, State.NOT_RUN), ("__import__('os').abort()", 60, State.FAILED)],
    ids=["time runs out", "it crashes"],
)
def test_a_step_that_is_cut_off_keeps_what_it_had_found(then, seconds, state, tmp_path):
    steps = [step("first", dict), step("cut off", map, eval, ["{'early': 1.25}", then])]
    assert run(tmp_path, steps, seconds) == [State.PASSED, state]
    Results(tmp_path, SETTING).write_report(steps)
    assert "| cut off | 1.25 |" in (tmp_path / "report.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("tiny", [True, False], ids=["one process", "several"])
def test_each_test_is_reported_as_it_ends(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "1")
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--gpu', action='store_true')"
    )
    tests = "import pytest\npytestmark = pytest.mark.gpu\ndef test_right(): pass\ndef test_wrong(): assert 0\n"
    (tmp_path / "test_two.py").write_text(tests)
    *each, last = run_tests(str(tmp_path / "test_two.py"), tiny)
    assert [(figures["passed"], figures["failed"], figures["wrong"]) for figures in each] == [
        (1, 0, False),
        (1, 1, True),
    ]
    assert each[1]["outcome"].endswith("::test_wrong") and last["wrong"]


def test_what_matters_most_comes_first():
    names = [each.name for each in all_steps(tiny=False)]
    rows = [name for name in names if name.startswith("rows: ") and "torch" not in name]
    beside_cudnn = [
        "attention: causal attention 4096",
        "attention-backward: causal attention + grad, heads of 128",
        "steps: pre-training step",
    ]
    first = ["tests: tests/jax_api/test_on_gpu.py", "copy: bandwidth", *rows]
    first += [name + rival for name in beside_cudnn for rival in ("", ", cuDNN")]
    assert names[: len(first)] == first
    assert len(rows) == len(SUITES["rows"]) and len(set(names)) == len(names)


@pytest.mark.parametrize(
    ("arguments", "cause"), [([], "JAX finds no GPU"), (["nothing"], "no step's name holds 'nothing'")]
)
def test_it_says_why_it_cannot_start(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path), *arguments])
    assert command.main() == 2 and cause in capsys.readouterr().err


def test_make_installs_nothing():
    make = ["make", "--dry-run", "--no-print-directory", "gpu-check", "PYTHON=python3", "MINUTES=9", "VENV=absent"]
    assert subprocess.check_output(make, cwd=ROOT, text=True).split() == [
        *("python3", "-m", "benchmarks.gpu_check", "--minutes", "9")
    ]
