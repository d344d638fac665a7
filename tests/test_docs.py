"""Runs the manual's examples, in a scratch folder with a copy of hlo_fixtures/.

A page's `python` blocks run as one script. Then each line of its `sh` blocks that calls fusion must exit 0.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fusion.cli.main import main, parse_arguments

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}
_COMMAND = re.compile(r"^(?:python -m )?fusion .*", re.MULTILINE)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    return [line for block in blocks(page, "sh") for line in _COMMAND.findall(block.replace("\\\n", " "))]


def status_of(command):
    words = shlex.split(command.removeprefix("python -m "), comments=True)
    if not re.search(r"[|<>$*;&]", " ".join(words)):  # in this process, which need not load JAX again
        return main(parse_arguments(words))
    functions = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; fusion() {{ python -m fusion "$@"; }}'
    script = f"set -o pipefail; {functions}; {command}"
    return subprocess.run(["bash", "-c", script], env=ENVIRONMENT, check=False).returncode


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") or commands(p)], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "hlo_fixtures", tmp_path / "hlo_fixtures")
    monkeypatch.chdir(tmp_path)
    if script := "\n".join(blocks(page, "python")):
        Path("example.py").write_text(script, encoding="utf-8")
        subprocess.run([sys.executable, "example.py"], env=ENVIRONMENT, check=True)
    for command in commands(page):
        if "fusion bench" not in command:
            assert status_of(command) == 0, command


@pytest.mark.offline_gpu
def test_bench_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "hlo_fixtures", tmp_path / "hlo_fixtures")
    monkeypatch.chdir(tmp_path)
    found = {command.partition("#")[0].strip() for page in PAGES for command in commands(page)}
    statuses = {command: status_of(command) for command in sorted(found) if "fusion bench" in command}
    assert set(statuses.values()) == {0}, statuses


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_excerpts_of_each_stage_are_what_emit_prints(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    page = ROOT / "docs" / "architecture.md"
    for command, excerpt in zip(commands(page), blocks(page, "text")[1:], strict=True):
        assert status_of(command) == 0
        assert set(excerpt.splitlines()) <= set(capsys.readouterr().out.splitlines())
