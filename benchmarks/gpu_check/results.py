"""The results so far: a file with a line of JSON for each, and a report that is drawn from it."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any

from benchmarks import tables
from benchmarks.gpu_check.steps import COPY, Step
from benchmarks.suites import SUITES


class State(IntEnum):
    """In the order in which a resumed run takes the steps."""

    NOT_RUN = 0  # or cut off
    FAILED = 1
    OUTDATED = 2  # it passed, but with other code, libraries or hardware
    PASSED = 3


class Results:
    def __init__(self, folder: Path, setting: dict[str, Any]) -> None:
        """`setting` describes all that a result depends on. Only results of this setting are reported."""
        self._file = folder / "results.jsonl"
        self.report = folder / "report.md"
        self._setting = setting
        self._latest: dict[str, dict[str, Any]] = {}
        for line in self._file.read_text("utf-8").splitlines() if self._file.exists() else ():
            with suppress(json.JSONDecodeError):  # a run was killed while it wrote this line
                record = json.loads(line)
                self._latest[record["step"]] = record

    def state(self, step: Step) -> State:
        if not (record := self._latest.get(step.name)):
            return State.NOT_RUN
        if record["failure"]:
            return State.FAILED
        if not record.get("finished", True):
            return State.NOT_RUN
        return State.PASSED if record["setting"] == self._setting else State.OUTDATED

    def add(self, step: Step, figures: dict[str, Any], failure: str, seconds: float, is_finished: bool) -> None:
        """A step's last line replaces its earlier ones, which keep what it had found if the run is cut off."""
        record = {
            "step": step.name,
            "failure": failure,
            "figures": dict(figures),
            "took": round(seconds, 1),
            "finished": is_finished,
            "setting": self._setting,
        }
        self._latest[step.name] = record
        is_cut = self._file.exists() and not self._file.read_bytes().endswith(b"\n")
        with open(self._file, "a", encoding="utf-8") as file:
            file.write("\n" * is_cut + json.dumps(record) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def write_report(self, steps: Sequence[Step]) -> None:
        self.report.write_text("\n".join(self._report_lines(steps)) + "\n", "utf-8")

    def _report_lines(self, steps: Sequence[Step]) -> Iterator[str]:
        yield "# GPU check\n"
        if self._setting["tiny"]:
            yield "**A rehearsal at tiny sizes, with interpreted kernels. Its times mean nothing.**\n"
        yield ", ".join(f"{name}: {value}" for name, value in self._setting.items())
        found: defaultdict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        for step in steps:
            record = self._latest.get(step.name)
            if record and record["figures"] and record["setting"] == self._setting:
                found[step.table].setdefault(step.row, {}).update(record["figures"])
        if copy := next(iter(found.pop(COPY, {}).values()), None):
            yield f"\n{tables.copy_sentence(copy)}"
        for table, rows in found.items():
            yield f"\n## {table}\n"
            if table in SUITES:
                yield from tables.timed_table(((name, row) for name, row in rows.items() if "xla" in row), copy)
                for name, row in rows.items():
                    if "error" in row and "xla" not in row:
                        yield f"\n{name} was cut off after {json.dumps(row)}"
            else:
                yield from tables.plain_table(rows)
        if failed := [step for step in steps if self.state(step) is State.FAILED]:
            yield "\n## Failed\n"
            yield from (f"- {step.name}: {self._latest[step.name]['failure']}" for step in failed)
        if waiting := [step for step in steps if self.state(step) in (State.NOT_RUN, State.OUTDATED)]:
            yield "\n## Still to run\n"
            yield from (f"- {step.name}" for step in waiting)
