"""The support table, as records and as text."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rich.text import Text

from fusion.hlo import dtypes
from fusion.hlo.errors import FusionError
from fusion.report.terminal import Block, line, table
from fusion.target.devices import Device
from fusion.target.support import MENDABLE, type_objection
from fusion.target.table import REDUCED_TYPES, REFUSED_OPCODES, SUPPORTED_TYPES, TRITON_F8

# A reduce has a row for each operation that its reducer may be.
OPERATIONS = sorted({*SUPPORTED_TYPES, *REFUSED_OPCODES, *(f"reduce:{name}" for name in REDUCED_TYPES)} - {"reduce"})
COMMON_TYPES = (
    "pred",
    *(f"{sign}{width}" for sign in "su" for width in (8, 16, 32, 64)),
    *sorted(TRITON_F8),
    *("f16", "bf16", "f32", "f64", "c64"),
)
ALL_TYPES = (*COMMON_TYPES, *sorted(dtypes.ARRAY_TYPES - set(COMMON_TYPES)))
_LEGEND = "yes: supported as it stands.  widen: supported after float_normalization.  -: not supported."


@dataclass(frozen=True, slots=True)
class SupportEntry:
    device: str
    op: str
    dtype: str
    supported: bool
    reason: str


def support_entries(devices: Sequence[Device], op: str | None, types: Sequence[str]) -> list[SupportEntry]:
    operations = [name for name in OPERATIONS if op in (None, name, name.partition(":")[0])]
    if not operations:
        raise FusionError(f"unknown opcode {op!r}; `fusion support` lists them")
    if unknown := [dtype for dtype in types if dtype not in ALL_TYPES]:
        raise FusionError(f"unknown dtype {unknown[0]!r}; the known ones are {', '.join(ALL_TYPES)}")
    entries = []
    for device in devices:
        for name in operations:
            opcode, _, combiner = name.partition(":")
            for dtype in types:
                reason = type_objection(opcode, dtype, device, combiner or None)
                entries.append(SupportEntry(device.name, name, dtype, not reason, reason))
    return entries


def support_blocks(entries: Sequence[SupportEntry]) -> list[Block]:
    """A grid of the opcodes that have any support, then the reasons for the rest."""
    rows: defaultdict[tuple[str, str], list[SupportEntry]] = defaultdict(list)
    for entry in entries:
        rows[entry.op, entry.device].append(entry)
    grid = {key: row for key, row in rows.items() if key[0] not in REFUSED_OPCODES}
    header = ["op", "device", *dict.fromkeys(entry.dtype for entry in entries)]
    marked = [[*map(line, key), *map(_mark, row)] for key, row in sorted(grid.items(), key=lambda item: item[0][0])]
    blocks: list[Block] = [table(header, marked), line(), line(_LEGEND)] if grid else []
    one_op = len({entry.op.partition(":")[0] for entry in entries}) == 1
    reasons = dict.fromkeys(e.reason for e in entries if e.reason and (one_op or e.op in REFUSED_OPCODES))
    return [*blocks, *[line()] * bool(blocks and reasons), *map(line, reasons)]


def _mark(entry: SupportEntry) -> Text:
    if entry.supported:
        return line("yes", "green")
    return line("widen", "yellow") if entry.reason.endswith(MENDABLE) else line("-", "dim")
