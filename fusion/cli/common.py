"""What the commands share."""

import argparse
import sys

from fusion.hlo.excerpt import printable
from fusion.match.matcher import Scope
from fusion.target.devices import Device, get_device

CHECK_FAILED, BAD_INPUT = 1, 2  # exit statuses


def add_file(parser: argparse.ArgumentParser) -> None:
    """The file, and what to fuse in it."""
    forms = "HLO text, StableHLO or an HLO proto, gzipped or not; an --xla_dump_to folder; or - for standard input"
    parser.add_argument("file", metavar="FILE", help=forms)
    parser.add_argument(
        "--no-attention", "--no_attention", dest="attention", action="store_false", help="leave attention's dots to XLA"
    )
    parser.add_argument("--convolutions", action="store_true", help="fuse channels-last convolutions too")


def chosen_scope(arguments: argparse.Namespace) -> Scope:
    return Scope(arguments.attention, arguments.convolutions)


def chosen_device(arguments: argparse.Namespace, name: str | None = None) -> Device:
    return get_device(name or arguments.device or "sm_90", arguments.triton_version, arguments.fast_math)


def print_listing(text: str) -> None:
    """Exactly, for a file or a pipe. A terminal gets no control character from the input's strings."""
    if sys.stdout.isatty():
        print("\n".join(map(printable, text.split("\n"))), end="")
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode())
