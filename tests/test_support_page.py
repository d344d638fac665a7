"""The generated part of docs/support.md. `make goldens` updates it."""

from collections import defaultdict
from pathlib import Path

import fusion
from fusion.report.support_table import COMMON_TYPES, support_entries
from fusion.target import devices, table
from fusion.target.support import MENDABLE
from fusion.target.tanh import tanh_path

PAGE = Path(__file__).parents[1] / "docs/support.md"
MARKER = "from here on. -->\n"


def markdown(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def grouped(pairs):
    """Rows of (the names with equal cells, the cells)."""
    names = defaultdict(list)
    for name, cells in pairs:
        names[tuple(cells)].append(name)
    return [(", ".join(group), *cells) for cells, group in names.items()]


def tanh_tables():
    types = ("f32", "f16", "bf16")
    paths = {name: [tanh_path(t, fusion.get_device(name, "3.9", True)) for t in types] for name in devices.SUPPORTED}
    cells = ((name, (f"`{p.paired or p.instruction}`" if p else "widened" for p in row)) for name, row in paths.items())
    errors = dict.fromkeys((f"`{path.instruction}`", path.error) for row in paths.values() for path in row if path)
    return [markdown(["With fast math", *types], grouped(cells)), markdown(["Path", "Error"], errors)]


def operation_table():
    by_op = defaultdict(list)
    for entry in support_entries([fusion.get_device("sm_90", "3.9")], None, COMMON_TYPES):
        by_op[entry.op].append(entry)
    rows = []
    for op, entries in by_op.items():
        native = " ".join(entry.dtype for entry in entries if entry.supported)
        widened = " ".join(entry.dtype for entry in entries if entry.reason.endswith(MENDABLE))
        rows += [(op, (native.replace("s8 s16 s32 s64 u8 u16 u32 u64", "integers"), widened))] * bool(native)
    return markdown(["Operations", "As they stand", "After `float_normalization`"], grouped(rows))


def kernels_on(name):
    if name in devices.REFUSED:
        return "none"
    return "compile-only" if name in devices.COMPILE_ONLY else "launched"


def test_the_page_shows_the_table(golden):
    products = [
        (name, ", ".join(devices.ARCHITECTURES[name].models), kernels_on(name)) for name in devices.ARCHITECTURES
    ]
    sections = [
        PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER.rstrip(),
        *tanh_tables(),
        "## Devices",
        markdown(["Architecture", "Aliases", "Kernels"], products),
        *(f"{name} is known and refused: {reason}." for name, reason in devices.REFUSED.items()),
        "## Operations on sm_90 with Triton 3.9",
        operation_table(),
        "Other devices, versions and options differ as follows.",
        "\n".join(f"- {', '.join(sorted(gap.types))}: {gap.reason}." for gap in table.GAPS),
        "## Refused operations",
        markdown(["Operations", "Why"], grouped((op, [why]) for op, why in sorted(table.REFUSED_OPCODES.items()))),
    ]
    golden(PAGE, "\n\n".join(sections) + "\n")
