"""Every workload by suite, and choosing among them on a command line."""

import argparse

from benchmarks import workloads
from benchmarks.blocks import BLOCKS
from benchmarks.models import STEPS
from benchmarks.workloads import Workload

SUITES = workloads.SUITES | {"blocks": BLOCKS, "steps": STEPS}


def add_choice(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; the default is all")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the workloads whose names hold this")


def chosen(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> dict[str, list[Workload]]:
    """A whole name chooses that workload alone."""
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}")
    suites = {suite: SUITES[suite] for suite in arguments.suites or SUITES}
    names = [workload.name for suite in suites.values() for workload in suite]
    if not (wanted := {arguments.only} & set(names) or {name for name in names if arguments.only in name}):
        parser.error(f"no workload's name holds {arguments.only!r}; the names are: {'; '.join(names)}")
    found = {suite: [each for each in members if each.name in wanted] for suite, members in suites.items()}
    return {suite: members for suite, members in found.items() if members}
