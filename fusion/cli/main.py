"""`fusion COMMAND`."""

import argparse
import os
import signal
import sys

from absl import app
from absl.flags import argparse_flags

from fusion.cli import emit, explain, rewrite, support, verify
from fusion.hlo.errors import FusionError, HloError
from fusion.report.text import printable

BAD_INPUT = 2

_COMMANDS = {"explain": explain, "rewrite": rewrite, "emit": emit, "verify": verify, "support": support}


def run() -> None:
    app.run(main, flags_parser=parse_arguments)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse_flags.ArgumentParser(prog="fusion", description="Fuses softmaxes and norms into Triton kernels.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        summary = (command.__doc__ or "").partition(": ")[2]
        subparser = commands.add_parser(name, help=summary, description=summary, inherited_absl_flags=None)
        command.add_arguments(subparser)
        subparser.add_argument("--device", help="an architecture or a product, such as gfx942 or h100 (default sm_90)")
        subparser.add_argument("--fast-math", "--fast_math", action="store_true", help="allow an approximate tanh")
        subparser.add_argument("--triton-version", "--triton_version", metavar="X.Y", help="default: the installed one")
        subparser.set_defaults(run=command.run)
    arguments: argparse.Namespace = parser.parse_args(argv[1:])
    return arguments


def main(arguments: argparse.Namespace) -> int:
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except FusionError as error:
        print(printable(f"{error}" if isinstance(error, HloError) else f"fusion: {error}"), file=sys.stderr)
        return BAD_INPUT
    except BrokenPipeError:  # as in `fusion emit model.hlo | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
