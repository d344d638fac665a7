"""explain: say what fuses, what does not, and why"""

import argparse

from fusion.cli.common import add_file, chosen_device
from fusion.inputs.load import load
from fusion.report.report import explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file(parser)
    parser.add_argument("--json", action="store_true", help="print every fusion and miss as JSON")


def run(arguments: argparse.Namespace) -> int:
    report = explain(load(arguments.file), chosen_device(arguments))
    print(report.to_json() if arguments.json else report)
    return 0
