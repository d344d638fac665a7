"""Running a file of GPU tests as a step. It is also the pytest plugin that reports each test as it ends."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
SHARE_MEMORY = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_MARK = re.compile(r"(?:@|marks=)pytest\.mark\.gpu\b")
_PREFIX = "gpu-check: "


def files_with_gpu_tests() -> list[str]:
    files = (file for file in (ROOT / "tests").rglob("test_*.py") if _MARK.search(file.read_text("utf-8")))
    return sorted(str(file.relative_to(ROOT)) for file in files)


def run_tests(path: str, tiny: bool) -> Iterator[dict[str, Any]]:
    """Yields the counts after each test. The tests spend their time compiling, so several processes share the GPU."""
    command = [sys.executable, "-m", "pytest", "--gpu", "-m", "gpu", "-q", "--tb=short", "--color=no", path]
    command += ["-p", __name__, "-n", "0" if tiny else "auto", "--maxprocesses", "12"]
    counts = {"passed": 0, "failed": 0, "skipped": 0}
    summary = ""
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | SHARE_MEMORY, stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)  # into the log now, in case time runs out
            summary = line.strip() or summary
            if line.startswith(_PREFIX):
                outcome = summary.removeprefix(_PREFIX)
                counts[outcome.split()[0]] += 1
                yield counts | {"outcome": outcome, "wrong": counts["failed"] > 0}
    proves_nothing = not counts["passed"] and not tiny  # pytest skips the tests if it finds no GPU
    yield counts | {"outcome": summary, "wrong": process.returncode != 0 or proves_nothing}


def pytest_runtest_logreport(report: Any) -> None:
    """pytest itself prints why a test failed only at the end."""
    if report.when == "call" or not report.passed:
        print(f"\n{_PREFIX}{report.outcome} {report.nodeid}", flush=True)
    if report.failed:
        print(report.longreprtext, flush=True)
