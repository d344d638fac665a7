"""What the commands share."""

import argparse
import sys

from fusion.hlo.excerpt import printable
from fusion.hlo.module import Module
from fusion.match.matcher import Scope
from fusion.passes.chunks.limit import parse_limit
from fusion.plan.pipeline import plan_module
from fusion.plan.plan import FusionPlan
from fusion.target.devices import Device, get_device

# Exit statuses.
CHECK_FAILED = 1
BAD_INPUT = 2
COMPILER_ERROR = 3


def add_file(parser: argparse.ArgumentParser) -> None:
    """The file, and what to fuse in it."""
    forms = "HLO text, StableHLO or an HLO proto, gzipped or not; an --xla_dump_to folder; or - for standard input"
    parser.add_argument("file", metavar="FILE", help=forms)
    parser.add_argument(
        "--no-attention", "--no_attention", dest="attention", action="store_false", help="leave every dot to XLA"
    )
    parser.add_argument("--convolutions", action="store_true", help="fuse channels-last convolutions too")
    limit = "compute larger values, such as logits, in chunks of rows; a number of bytes, or a size such as 1GiB"
    parser.add_argument("--max-intermediate-bytes", "--max_intermediate_bytes", metavar="SIZE", help=limit)
    parser.add_argument("--force", action="store_true", help="take every legal fusion, whatever the cost model says")


def chosen_scope(arguments: argparse.Namespace) -> Scope:
    limit = parse_limit(arguments.max_intermediate_bytes)
    return Scope(arguments.attention, arguments.convolutions, limit, arguments.force)


def chosen_plan(module: Module, device: Device, arguments: argparse.Namespace) -> FusionPlan:
    plan = plan_module(module, device, scope=chosen_scope(arguments))
    print_warning(plan.chunking.problem())
    return plan


def print_warning(message: object) -> None:
    if message:
        print(printable(f"fusion: {message}"), file=sys.stderr)


def chosen_device(arguments: argparse.Namespace, name: str | None = None) -> Device:
    return get_device(name or arguments.device or "sm_90", arguments.triton_version, arguments.fast_math)


def print_listing(text: str) -> None:
    """Exactly, for a file or a pipe. A terminal gets no control character from the input's strings."""
    if sys.stdout.isatty():
        print("\n".join(map(printable, text.split("\n"))), end="")
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode())
