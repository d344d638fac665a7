"""rewrite: print the module with Triton fusions"""

import argparse
from pathlib import Path

from fusion.cli.common import add_file, chosen_device, chosen_scope, print_listing
from fusion.cli.files import check_outputs, write_file
from fusion.inputs.load import load
from fusion.plan.pipeline import PASSES, run_passes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", help="write to a file")
    parser.add_argument("--passes", default=",".join(PASSES), metavar="A,B", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    if arguments.output:
        check_outputs([arguments.output], arguments.file)
    passes = arguments.passes.replace(",", " ").split()
    module = load(arguments.file)
    text = str(run_passes(module, chosen_device(arguments), passes, chosen_scope(arguments)))
    if arguments.output:
        write_file(arguments.output, text)
    else:
        print_listing(text)
    return 0
