"""No output replaces an input, and a stream that fails gets one line and exit status 2."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.hlo.samples import FIXTURES, diamond, layers

SOFTMAX = FIXTURES / "softmax.hlo"
LINKS = {"itself": None, "symbolic link": os.symlink, "hard link": os.link}


@pytest.fixture
def shell(tmp_path):
    """Runs `fusion ARGUMENTS` with the shell's redirections, beside a copy of a softmax in x.hlo."""
    (tmp_path / "x.hlo").write_text(SOFTMAX.read_text())

    def run(arguments):
        command = f"{shlex.quote(sys.executable)} -m fusion {arguments}"
        environment = {**os.environ, "PYTHONPATH": str(FIXTURES.parent)}
        return subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", [("rewrite", "-o"), ("explain", "--html")])
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("source", ["file", "chosen dump", "other dump", "standard input"])
def test_no_output_replaces_an_input(cli, tmp_path, monkeypatch, command, link, source):
    (folder := tmp_path / "dump").mkdir()
    (chosen := folder / "a.before_optimizations.txt").write_text(layers(8, 8))
    (other := folder / "b.before_optimizations.txt").write_text(diamond())
    output = victim = other if source == "other dump" else chosen
    if LINKS[link]:
        LINKS[link](victim, output := tmp_path / "link")
    before = contents(tmp_path)
    with chosen.open() as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        outcome = cli(command[0], {"file": chosen, "standard input": "-"}.get(source, folder), command[1], output)
    assert (outcome.status, outcome.out) == (2, "") and "would replace the input" in outcome.err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("folder", ["out", "out/missing/.."])
@pytest.mark.parametrize("link", [os.rename, os.symlink, os.link])
def test_emit_writes_no_kernel_if_one_would_replace_the_input(cli, saved, tmp_path, link, folder):
    source = saved(layers(8, 16))
    first, last = cli("emit", source, "-o", tmp_path / "out").out.splitlines()
    os.remove(first)
    os.remove(last)
    link(source, last)
    before = contents(tmp_path)
    outcome = cli("emit", last if link is os.rename else source, "-o", tmp_path / folder)
    assert outcome.status == 2 and "would replace the input" in outcome.err and contents(tmp_path) == before


def test_a_page_may_be_written_into_the_dump_folder_again(cli, saved, tmp_path):
    saved(diamond())
    assert [cli("explain", tmp_path, "--html", tmp_path / "page.html").status for _ in range(2)] == [0, 0]


def test_a_loop_of_links_is_an_error(cli, tmp_path):
    (loop := tmp_path / "loop").symlink_to("loop")
    outcome = cli("rewrite", SOFTMAX, "-o", loop)
    assert outcome.status == 2 and "cannot write" in outcome.err and loop.is_symlink()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("emit x.hlo >/dev/full", "cannot write standard output: No space"),
        ("rewrite x.hlo >/dev/full", "cannot write standard output: No space"),
        ("support --json >/dev/full", "cannot write standard output: No space"),
        ("--help >/dev/full", "cannot write standard output: No space"),
        ("explain x.hlo >&-", "cannot write standard output: Bad file"),
        ("rewrite x.hlo -o /dev/full", "cannot write /dev/full: No space"),
        ("rewrite - <&-", "<stdin>: Bad file"),
        ("rewrite x.hlo >>x.hlo", "standard output is the input x.hlo"),
    ],
)
def test_a_stream_that_fails_gets_one_line(shell, tmp_path, arguments, cause):
    process = shell(arguments)
    assert process.returncode == 2 and process.stderr.startswith(f"fusion: {cause}") and process.stderr.count("\n") == 1
    assert (tmp_path / "x.hlo").read_text() == SOFTMAX.read_text()


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_without_standard_error_the_status_stays_true(shell, redirection):
    process = shell(f"explain missing.hlo {redirection}")
    assert (process.returncode, process.stdout) == (2, "")


def test_streams_that_are_not_needed_may_be_closed(shell, tmp_path):
    assert shell("rewrite x.hlo -o fused.hlo <&- >&- 2>&-").returncode == 0
    assert "kCustom" in (tmp_path / "fused.hlo").read_text()


def test_naming_standard_output_keeps_what_it_is_appended_to(shell, tmp_path):
    (log := tmp_path / "log").write_text("precious\n")
    assert shell("rewrite x.hlo -o /dev/stdout >>log").returncode == 0
    assert log.read_text().startswith("precious\nHloModule")


@pytest.mark.parametrize("command", ["verify", pytest.param("bench", marks=pytest.mark.offline_gpu)])
def test_instructions_that_xla_refuses_get_one_line(cli, saved, command):
    outcome = cli(command, saved(diamond().replace("total", "__debug__")))
    assert outcome.status == 2 and outcome.err.count("\n") == 1
    assert outcome.err.startswith("fusion: XLA refuses") and "__debug__" in outcome.err
