"""support: print the support table for a device, or one op across devices"""

import argparse
import json
from dataclasses import asdict

from fusion.cli.common import chosen_device
from fusion.report.report import SCHEMA
from fusion.report.support_table import ALL_TYPES, COMMON_TYPES, support_blocks, support_entries
from fusion.report.terminal import show
from fusion.target.devices import SUPPORTED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", help="one HLO opcode; on every device, unless --device names one")
    parser.add_argument("--dtype", help="one element type, such as bf16")
    parser.add_argument("--json", action="store_true", help="print every entry, with its reason")


def run(arguments: argparse.Namespace) -> int:
    names = SUPPORTED if arguments.op and not arguments.device else [None]
    types = [arguments.dtype] if arguments.dtype else ALL_TYPES if arguments.json else COMMON_TYPES
    entries = support_entries([chosen_device(arguments, name) for name in names], arguments.op, types)
    if arguments.json:
        print(json.dumps({"schema": SCHEMA, "entries": [asdict(entry) for entry in entries]}, indent=2))
    else:
        show(support_blocks(entries))
    return 0
