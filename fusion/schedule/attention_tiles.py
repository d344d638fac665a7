"""Attention's tiles. Tests hold them against the compiler's spills and shared memory."""

import math

from fusion.hlo import dtypes
from fusion.hlo.ir import Instruction, past_views
from fusion.region.axes import COLUMN, DEPTH, ROW, WIDTH, storage_digits
from fusion.region.region import Region
from fusion.schedule.heads import Heads
from fusion.schedule.key_sweeps import KeySweeps
from fusion.schedule.product_tiles import (
    LEAST_SIDE,
    LEAST_SUM_OF_A_PART,
    WGMMA_ROWS,
    best_tiles,
    padded,
    parts_for,
    product_schedule,
    stages_for,
)
from fusion.schedule.schedule import Kind, Schedule, Tile, ceil_div
from fusion.target.devices import Device, architecture
from fusion.target.products import compute_type, uses_matrix_units

_MOST_TILES = 3  # each takes seconds to compile
_KEYS_PER_QUERY_TO_SPLIT = 16

# Rows, columns, warps and stages, best guess first, by what the dots multiply in. The last ones fit anywhere.
_SMALLEST = ((32, 32, 8, 2), (32, 16, 8, 2), (16, 16, 4, 2), (16, 16, 8, 2), (16, 16, 8, 1))
_ATTENTION_TILES = {
    "half": (
        (128, 64, 8, 3),
        (128, 128, 8, 3),
        (64, 64, 4, 3),
        (128, 64, 8, 2),
        (128, 32, 8, 3),
        (64, 32, 4, 2),
        (64, 32, 8, 2),
        *_SMALLEST,
    ),
    "tf32": ((128, 32, 8, 2), (64, 32, 4, 2), *_SMALLEST),
    "f32": ((64, 32, 8, 2), (64, 16, 8, 2), *_SMALLEST),
}


def depth_of_a_step(heads: Heads, device: Device) -> int:
    """Of the first dot. Without matrix units a thread holds its operands' whole depth in registers."""
    return padded(heads.depth) if uses_matrix_units(compute_type(heads.scores, device), device) else LEAST_SIDE


def attention_schedule(region: Region, device: Device, kind: Kind | None) -> Schedule:
    plan, keys = KeySweeps(Heads(region)), region.space.columns
    heads, footprint = plan.heads, _Footprint(plan, device)
    least_rows = WGMMA_ROWS if device.name == "sm_90" and footprint.family != "f32" else LEAST_SIDE

    def fitted(rows: int, columns: int, warps: int, stages: int) -> Tile:
        fewer = min(rows, max(padded(heads.queries), least_rows))
        warps = max(warps * fewer // rows, 4) if rows > WGMMA_ROWS else warps
        return Tile(fewer, min(columns, padded(keys)), warps, stages_for(stages, device))

    work = region.space.rows * keys * (heads.depth + heads.width)
    tiles = best_tiles([fitted(*shape) for shape in _ATTENTION_TILES[footprint.family]], footprint.of, work, device)[
        :_MOST_TILES
    ]
    programs = heads.count * ceil_div(heads.queries, tiles[0].rows)
    # With many queries, a second launch would cost more than idle processors do.
    may_split = len(plan.sweeps) == 1 and (kind is Kind.SPLIT or keys >= _KEYS_PER_QUERY_TO_SPLIT * heads.queries)
    wanted = min(2 * architecture(device).processors // programs, keys // LEAST_SUM_OF_A_PART)
    return product_schedule(region, tiles, parts_for(wanted, kind) if may_split else 1)


class _Footprint:
    """Estimates of an attention tile's shared memory and registers, fitted to what Triton 3.6 and 3.9 compile."""

    def __init__(self, plan: KeySweeps, device: Device) -> None:
        region, heads, self._device = plan.heads.region, plan.heads, device
        types = {compute_type(dot, device) for dot in region.contractions}
        has_units = all(uses_matrix_units(each, device) for each in types)
        self.family = "f32" if not has_units else "tf32" if "tf32" in types else "half"
        self._size = 2 if self.family == "half" else 4
        self._depth, self._width = depth_of_a_step(heads, device), padded(heads.width)
        self._loads = [_load(region, p) for p in region.body.parameters if plan.spans[p] == {ROW, COLUMN}]
        self._per_key = sum(_load(region, p)[0] for p in region.body.parameters if plan.spans[p] == {COLUMN})
        self._is_padded = bool(region.space.columns % 64) or heads.depth % self._depth + heads.width % self._width > 0
        self._has_tanh = any(value.opcode == "tanh" for value in region.body.instructions)
        operands = [p for p in region.body.parameters if COLUMN in plan.spans[p] and plan.spans[p] & {DEPTH, WIDTH}]
        self._vector = min((_load(region, operand)[1] for operand in operands), default=8)
        self._stored_size = max([self._size, *(_load(region, operand)[0] for operand in operands)])
        # Keys and values that are computed, not just loaded, pass through registers into a block of their own.
        origins = map(past_views, (heads.key, heads.value))
        self._are_computed = self._stored_size > self._size or any(o.opcode != "parameter" for o in origins)

    def of(self, tile: Tile) -> tuple[int, float]:
        return self._shared_bytes(tile), self._words(tile)

    def _shared_bytes(self, tile: Tile) -> int:
        scores, size = tile.rows * tile.columns, self._size
        block = tile.columns * (self._depth + self._width)
        in_flight = block * self._stored_size + scores * sum(s for s, _ in self._loads) + tile.columns * self._per_key
        weights = scores * size * (self._device.name != "sm_90" or tile.rows < WGMMA_ROWS)
        # Where the matrix units read shared memory themselves, the block that they work on stays there too.
        blocks = tile.stages if self._device.name in ("sm_90", "sm_100") else max(tile.stages - 1, 1)
        resident = (tile.rows * self._depth + block * self._are_computed) * size
        return max(resident + in_flight * blocks + weights, tile.rows * self._width * 4)

    def _words(self, tile: Tile) -> float:
        threads, sides = tile.warps * 32, self._depth + self._width
        totals = tile.rows * self._width / threads
        # Warps divide the scores by rows, 16 each; further warps repeat that work.
        scores = tile.columns / 2 if self.family != "f32" else tile.rows * tile.columns / threads
        words = totals + scores * (2 + self._is_padded + self._has_tanh / 4) + 16 * len(self._loads)
        words += tile.rows * tile.columns / threads * sum(size / 4 + 2 / vector for size, vector in self._loads)
        words += tile.columns * sides / threads * (2 / self._vector + (self.family == "tf32" or self._are_computed))
        if self.family == "f32":  # a thread holds its share of both operands
            words += totals * tile.columns / 16 + scores * 4
        elif self.family == "tf32" or self._device.name != "sm_90":  # the queries are in registers
            words += tile.rows * self._depth * self._size / 4 / threads
        # Both spill: few warps with wide results, and warps that repeat each other's work without wgmma.
        repeats = tile.rows == WGMMA_ROWS and tile.warps == 8 and self.family != "f32" and self._device.name != "sm_90"
        return math.inf if repeats or (totals > 64 and tile.warps < 8) else words


def _load(region: Region, parameter: Instruction) -> tuple[int, int]:
    """The bytes of an element, and how many elements one instruction can load."""
    size = dtypes.bits(parameter.shape.dtype) // 8
    run = storage_digits(parameter.shape, region.map_of(parameter))[-1].size
    return size, min(run & -run, 16 // size)
