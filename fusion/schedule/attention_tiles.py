"""Attention's tiles. Tests hold them against the compiler's spills and shared memory."""

import math
from dataclasses import replace

from fusion.hlo import dtypes, reducers
from fusion.hlo.ir import Instruction, past_views
from fusion.region.axes import COLUMN, ROW, STEP, storage_digits
from fusion.region.region import Region
from fusion.schedule.contractions import Contraction
from fusion.schedule.loops import LoopPlan
from fusion.schedule.product_tiles import (
    LEAST_SIDE,
    LEAST_SUM_OF_A_PART,
    WGMMA_ROWS,
    best_tiles,
    padded,
    parts_for,
    product_tiling,
    stages_for,
    summed_at_once,
)
from fusion.schedule.tiling import Kind, Tile, Tiling, ceil_div
from fusion.target.devices import Device, architecture, is_nvidia
from fusion.target.products import uses_matrix_units

_MOST_TILES, _MOST_BACKWARD_TILES = 3, 2  # each takes seconds to compile
_WIDEST_BLOCK, _LONG_ROW = 128, 2048
_KEYS_PER_QUERY_TO_SPLIT = 16
_RARE_BLOCK = 32

# Rows, columns, warps and stages, best guess first, by what the dots multiply in. The last ones fit anywhere.
_SMALLEST = ((32, 32, 8, 2), (32, 16, 8, 2), (32, 16, 4, 2), (16, 16, 4, 2), (16, 16, 8, 2), (16, 16, 8, 1))
_ATTENTION_TILES = {
    "half": (
        (128, 64, 8, 3),
        (128, 128, 8, 3),
        (128, 128, 8, 2),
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


def attention_tiling(plan: LoopPlan, device: Device, kind: Kind | None) -> Tiling:
    region, footprint = plan.region, _Footprint(plan, device)
    queries, keys = region.space.rows // plan.rows.groups, region.space.columns
    least_rows = max(architecture(device).warp_group_rows if footprint.family != "f32" else 0, LEAST_SIDE)

    def fitted(rows: int, columns: int, warps: int, stages: int) -> Tile:
        fewer = min(rows, max(padded(queries), least_rows))
        warps = max(warps * fewer // rows, 4) if rows > WGMMA_ROWS else warps
        return Tile(fewer, min(columns, padded(keys)), warps, stages_for(stages, device))

    candidates = [fitted(*shape) for shape in _ATTENTION_TILES[footprint.family]]
    if keys >= _LONG_ROW and keys % _WIDEST_BLOCK == 0:
        # The widest blocks take the fewest instructions for each score, but waste the most on a diagonal or an end.
        candidates.sort(key=lambda tile: tile.columns < _WIDEST_BLOCK)
    work = region.space.rows * keys * sum(_head(plan, each) for each in plan.contractions.values())
    by_shape = {tile[:3]: tile for tile in reversed(best_tiles(candidates, footprint.of, work, device))}
    most = _MOST_TILES if footprint.is_forward else _MOST_BACKWARD_TILES
    tiles = tuple(sorted(by_shape.values(), key=candidates.index))[:most]
    programs = plan.rows.groups * ceil_div(queries, tiles[0].rows)
    # With many queries, a second launch would cost more than idle processors do.
    may_split = len(plan.sweeps) == 1 and (kind is Kind.SPLIT or keys >= _KEYS_PER_QUERY_TO_SPLIT * queries)
    wanted = min(2 * architecture(device).processors // programs, keys // LEAST_SUM_OF_A_PART)
    parts = parts_for(wanted, kind) if may_split else 1
    if plan.stores_tiles and kind is not Kind.STREAMED:  # parts cost nothing here, since there is nothing to merge
        parts = min(
            ceil_div(4 * architecture(device).processors, programs), ceil_div(keys, max(t.columns for t in tiles))
        )
    tiling = product_tiling(region, tiles, parts)
    return replace(tiling, repeats_last_row=True, rare_columns=min(_RARE_BLOCK, *(tile.columns for tile in tiles)))


def _head(plan: LoopPlan, contraction: Contraction) -> int:
    return plan.region.axes.get(contraction.summed if contraction.is_inner else contraction.free, 1)


class _Footprint:
    """Estimates of an attention tile's shared memory and registers, fitted to what Triton 3.6 and 3.9 compile."""

    def __init__(self, plan: LoopPlan, device: Device) -> None:
        region, dots = plan.region, plan.contractions.values()
        self._has_wgmma = architecture(device).warp_group_rows > 0
        self._multiplies_from_shared = architecture(device).multiplies_from_shared
        types = {dot.compute_type for dot in dots}
        has_units = all(uses_matrix_units(each, device) for each in types)
        self.family = "f32" if not has_units else "tf32" if "tf32" in types else "half"
        self._size = 2 if self.family == "half" else 4
        sides = {
            dot: summed_at_once(dot, _head(plan, dot), device) if dot.is_inner else padded(_head(plan, dot))
            for dot in dots
        }
        self._depth = sum(side for dot, side in sides.items() if dot.is_inner)
        self._width = sum(sides.values()) - self._depth
        self._widest_result = max((side for dot, side in sides.items() if not dot.is_inner), default=0)
        self._is_after_3_6 = device.triton_version > (3, 6)
        self.is_forward = any(
            each.opcode == "reduce" and reducers.combiner(each) == "maximum" for each in plan.reductions
        )
        self._has_steps = region.axes.get(STEP, 1) > 1
        self._inner_dots = sum(dot.is_inner for dot in dots)
        # The backward pass multiplies twice by one block, such as that of the keys, and loads it once.
        blocks = {(past_views(dot.rhs), dot.summed if dot.is_inner else dot.free): side for dot, side in sides.items()}
        self._block_side = sum(blocks.values())
        self._is_amd, self._has_wide_warps = not is_nvidia(device), architecture(device).warp_size == 64
        self._loads = [_load(region, p) for p in region.body.parameters if plan.spans[p] == {ROW, COLUMN}]
        self._per_key = sum(_load(region, p)[0] for p in region.body.parameters if plan.spans[p] == {COLUMN})
        self._is_padded = bool(region.space.columns % 64) or any(_head(plan, dot) % sides[dot] for dot in dots)
        self._has_tanh = any(value.opcode == "tanh" for value in region.body.instructions)
        operands = [p for p in region.body.parameters if plan.has_columns(p) and plan.spans[p] - {ROW, COLUMN}]
        self._vector = min((_load(region, operand)[1] for operand in operands), default=8)
        self._stored_size = max([self._size, *(_load(region, operand)[0] for operand in operands)])
        # Keys and values that are computed, not just loaded, pass through registers into a block of their own.
        are_loaded = all(past_views(dot.rhs).opcode == "parameter" for dot in dots)
        self._are_computed = self._stored_size > self._size or not are_loaded

    def of(self, tile: Tile) -> tuple[int, float]:
        return self._shared_bytes(tile), self._words(tile)

    def _shared_bytes(self, tile: Tile) -> int:
        scores, size = tile.rows * tile.columns, self._size
        block = tile.columns * self._block_side
        in_flight = block * self._stored_size + scores * sum(s for s, _ in self._loads) + tile.columns * self._per_key
        weights = scores * size * max(self._inner_dots, 1) * (not self._has_wgmma or tile.rows < WGMMA_ROWS)
        # Where the matrix units read shared memory themselves, the block that they work on stays there too.
        blocks = tile.stages if self._multiplies_from_shared else max(tile.stages - 1, 1)
        resident = (tile.rows * self._depth + block * self._are_computed) * size
        if self._has_steps:  # each step loads other queries, so they are in flight too
            return (in_flight + resident) * blocks + weights
        in_loop = in_flight * blocks + weights
        # On AMD, the queries only pass through on their way to registers.
        return max(in_loop + resident * (not self._is_amd), resident, tile.rows * self._widest_result * 4)

    def _words(self, tile: Tile) -> float:
        threads, further_dots = tile.warps * 32, max(self._inner_dots - 1, 0)
        totals = tile.rows * self._width / threads
        # Warps divide the scores by rows, 16 each; further warps repeat that work.
        scores = tile.columns / 2 if self.family != "f32" else tile.rows * tile.columns / threads
        words = totals + scores * (2 + self._is_padded + self._has_tanh / 4) + 16 * len(self._loads)
        words += tile.rows * tile.columns / threads * sum(size / 4 + 2 / vector for size, vector in self._loads)
        in_registers = self.family == "tf32" or self._are_computed
        words += tile.columns * (self._block_side / threads * (2 / self._vector + in_registers) + self._per_key / 52)
        words += 8 * (bool(further_dots) and self._is_after_3_6)
        words += 0.375 * self._depth * (self._has_steps and self._has_wgmma)  # the addresses of each step's queries
        if self.family == "f32":  # a thread holds its share of both operands
            return (words + totals * tile.columns / 16 + scores * 4) * 1.6 if totals <= 64 else math.inf
        if self.family == "tf32" or not self._has_wgmma:  # the queries are in registers
            words += tile.rows * self._depth * self._size / 4 / threads
            words += scores * further_dots * (1.5 if self._is_amd else 2.6)
        if further_dots and self._depth > 256 and not self._has_wgmma and not self._is_amd:
            # The gradients of very wide heads spill with eight warps, and their operands are fetched far ahead.
            words += tile.columns * (self._depth - 256) / 100 if tile.warps < 8 else math.inf
        if self._is_amd and not self._has_wide_warps:  # both halves of a warp hold each operand
            return words * 2.7
        if self._is_amd:  # a thread has 512 registers with four warps, and half of that with eight
            return words * 0.175 * tile.warps if tile.warps == 4 or tile.rows > WGMMA_ROWS else math.inf
        # Both spill: few warps with wide results, and warps that repeat each other's work without wgmma.
        repeats = tile.rows == WGMMA_ROWS and tile.warps == 8 and not self._has_wgmma
        return math.inf if repeats or (totals > 64 and tile.warps < 8) else words


def _load(region: Region, parameter: Instruction) -> tuple[int, int]:
    """The bytes of an element, and how many elements one instruction can load."""
    size = dtypes.bits(parameter.shape.dtype) // 8
    run = storage_digits(parameter.shape, region.map_of(parameter))[-1].size
    return size, min(run & -run, 16 // size)
