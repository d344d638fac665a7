"""The support table, as records and as text."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rich.text import Text

from fusion.hlo import dtypes, opcodes
from fusion.hlo.errors import FusionError
from fusion.report.terminal import Block, line, table
from fusion.target.devices import Device
from fusion.target.products import default_compute_type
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
_TF32_LEGEND = "tf32: supported, and multiplied in TF32 unless the instruction's precision or algorithm rules that out."


@dataclass(frozen=True, slots=True)
class SupportEntry:
    device: str
    op: str
    dtype: str
    supported: bool
    reason: str
    compute_type: str | None  # of a dot or a convolution at the default precision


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
                computed = None if reason or opcode not in opcodes.PRODUCTS else default_compute_type(dtype, device)
                entries.append(SupportEntry(device.name, name, dtype, not reason, reason, computed))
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
    blocks += [line(_TF32_LEGEND)] * any(entry.compute_type == "tf32" for entry in entries)
    one_op = len({entry.op.partition(":")[0] for entry in entries}) == 1
    reasons = dict.fromkeys(e.reason for e in entries if e.reason and (one_op or e.op in REFUSED_OPCODES))
    return [*blocks, *[line()] * bool(blocks and reasons), *map(line, reasons)]


def _mark(entry: SupportEntry) -> Text:
    if entry.supported:
        return line("tf32" if entry.compute_type == "tf32" else "yes", "green")
    return line("widen", "yellow") if entry.reason.endswith(MENDABLE) else line("-", "dim")
