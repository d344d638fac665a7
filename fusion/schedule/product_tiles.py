"""Tiles for attention and for convolutions. Tests hold them against the compiler's spills and shared memory."""

import math
from collections.abc import Callable, Sequence

from fusion.hlo import dtypes
from fusion.hlo.ir import Instruction, past_views
from fusion.match.axes import COLUMN, DEPTH, ROW, WIDTH, storage_digits
from fusion.match.region import Region
from fusion.schedule.heads import Heads
from fusion.schedule.implicit_gemm import ImplicitGemm
from fusion.schedule.key_sweeps import KeySweeps
from fusion.schedule.schedule import Kind, Schedule, Tile, ceil_div, power_of_two_above, power_of_two_below
from fusion.target.devices import Device, architecture, is_nvidia
from fusion.target.products import compute_type

LEAST_SIDE = 16  # of a tile that reaches the matrix units
_WGMMA_ROWS = 64
_MOST_TILES = 3
_WORTH_TUNING = 2**28  # multiplications
_LEAST_SUM_OF_A_PART, _MOST_PARTS = 512, 64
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
    "f32": ((64, 32, 8, 2), *_SMALLEST),
}
_MOST_WORDS = 224  # of a thread's 255 registers


def product_schedule(region: Region, device: Device, kind: Kind | None) -> Schedule:
    """Streamed, or split where that leaves too few programs. `kind` can force either."""
    return (_convolution_schedule if region.convolution else _attention_schedule)(region, device, kind)


def padded(size: int) -> int:
    return max(power_of_two_above(size), LEAST_SIDE)


def _attention_schedule(region: Region, device: Device, kind: Kind | None) -> Schedule:
    plan, keys = KeySweeps(Heads(region)), region.space.columns
    heads, footprint = plan.heads, _Footprint(plan, device)
    least_rows = _WGMMA_ROWS if device.name == "sm_90" and footprint.family != "f32" else LEAST_SIDE

    def fitted(rows: int, columns: int, warps: int, stages: int) -> Tile:
        fewer = min(rows, max(padded(heads.queries), least_rows))
        warps = max(warps * fewer // rows, 4) if rows > _WGMMA_ROWS else warps
        return Tile(fewer, min(columns, padded(keys)), warps, _stages(stages, device))

    work = region.space.rows * keys * (heads.depth + heads.width)
    tiles = _best([fitted(*shape) for shape in _ATTENTION_TILES[footprint.family]], footprint.of, work, device)
    programs = heads.count * ceil_div(heads.queries, tiles[0].rows)
    # With many queries, a second launch would cost more than idle processors do.
    may_split = len(plan.sweeps) == 1 and (kind is Kind.SPLIT or keys >= _KEYS_PER_QUERY_TO_SPLIT * heads.queries)
    wanted = min(2 * architecture(device).processors // programs, keys // _LEAST_SUM_OF_A_PART)
    return _schedule(region, tiles, _parts(wanted, kind) if may_split else 1)


class _Footprint:
    """Estimates of an attention tile's shared memory and registers, fitted to what Triton 3.6 and 3.9 compile."""

    def __init__(self, plan: KeySweeps, device: Device) -> None:
        region, heads, self._device = plan.heads.region, plan.heads, device
        types = {compute_type(dot, device) for dot in region.products}
        self.family = "f32" if "f32" in types or device.name == "sm_75" else "tf32" if "tf32" in types else "half"
        self._size = 2 if self.family == "half" else 4
        self._depth, self._width = padded(heads.depth), padded(heads.width)
        self._loads = [_load(region, p) for p in region.body.parameters if plan.spans[p] == {ROW, COLUMN}]
        self._per_key = sum(_load(region, p)[0] for p in region.body.parameters if plan.spans[p] == {COLUMN})
        self._is_padded = bool(region.space.columns % 64) or (self._depth, self._width) != (heads.depth, heads.width)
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
        weights = scores * size * (self._device.name != "sm_90" or tile.rows < _WGMMA_ROWS)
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
        if self.family == "f32":  # a thread holds whole rows of queries
            words += self._depth * scores * 0.8
        elif self.family == "tf32" or self._device.name != "sm_90":  # the queries are in registers
            words += tile.rows * self._depth * self._size / 4 / threads
        # Both spill: few warps with wide results, and warps that repeat each other's work without wgmma.
        repeats = tile.rows == _WGMMA_ROWS and tile.warps == 8 and self.family != "f32" and self._device.name != "sm_90"
        return math.inf if repeats or (totals > 64 and tile.warps < 8) else words


def _load(region: Region, parameter: Instruction) -> tuple[int, int]:
    """The bytes of an element, and how many elements one instruction can load."""
    size, run = (
        dtypes.bits(parameter.shape.dtype) // 8,
        storage_digits(parameter.shape, region.map_of(parameter))[-1].size,
    )
    return size, min(run & -run, 16 // size)


def _convolution_schedule(region: Region, device: Device, kind: Kind | None) -> Schedule:
    single = ImplicitGemm(region)
    computed = compute_type(single.instruction, device)
    has_units = computed != "f32" and device.name != "sm_75"
    size = max(dtypes.bits(computed), *(dtypes.bits(o.shape.dtype) for o in single.instruction.operands)) // 8
    # Off the diagonal a bundle multiplies zeros, which only matrix units can afford.
    channels = 32 if has_units else LEAST_SIDE
    bundle = min(power_of_two_below(channels / max(single.inputs, single.outputs)), single.convolution.groups)
    gemm = ImplicitGemm(region, bundle)
    line = 128 // size if has_units else LEAST_SIDE
    shapes = ((128, 64, 4, 3, line), (64, 64, 4, 4, line), (128, 128, 8, 3, line // 2), (32, 32, 4, 2, LEAST_SIDE))

    def fitted(rows: int, columns: int, warps: int, stages: int, depth: int) -> Tile:
        sides = min(rows, max(padded(gemm.rows), min(rows, _WGMMA_ROWS))), min(columns, padded(gemm.columns))
        return Tile(*sides, warps, _stages(stages, device), padded(min(depth, gemm.depth)))

    def footprint(tile: Tile) -> tuple[int, float]:
        shared = (tile.rows + tile.columns) * tile.depth * size * (tile.stages + 1)
        words = tile.rows * tile.columns * (1 if has_units else 4) + tile.rows * tile.depth * size / 2
        return max(shared, tile.rows * tile.columns * 4), words / tile.warps / 32

    tiles = _best(
        [fitted(*shape) for shape in shapes], footprint, gemm.bundles * gemm.rows * gemm.depth * gemm.columns, device
    )
    programs = gemm.bundles * ceil_div(gemm.rows, tiles[0].rows) * ceil_div(gemm.columns, tiles[0].columns)
    wanted = min(4 * architecture(device).processors // programs, gemm.depth // _LEAST_SUM_OF_A_PART)
    return _schedule(region, tiles, _parts(wanted, kind), bundle)


def _stages(wanted: int, device: Device) -> int:
    return wanted if is_nvidia(device) else min(wanted, 2)  # AMD's pipeliner is made for two


def _best(
    candidates: Sequence[Tile], footprint: Callable[[Tile], tuple[int, float]], work: int, device: Device
) -> tuple[Tile, ...]:
    """A footprint is bytes of shared memory and words per thread. Too many words spill; too many bytes cannot run."""
    limit = (architecture(device).shared_kib - 2) * 1024  # reductions across warps take a little more
    runnable = [tile for tile in dict.fromkeys(candidates) if footprint(tile)[0] <= limit] or [candidates[-1]]
    tiles = [tile for tile in runnable if footprint(tile)[1] <= _MOST_WORDS]
    return tuple(tiles[: _MOST_TILES if work >= _WORTH_TUNING else 1] or [min(runnable, key=lambda t: footprint(t)[1])])


def _parts(wanted: int, kind: Kind | None) -> int:
    """How many programs share one sum. Fewer than three do not pay for the second launch."""
    parts = min(wanted, _MOST_PARTS)
    return max(parts, 3) if kind is Kind.SPLIT else parts if kind is None and parts >= 3 else 1


def _schedule(region: Region, tiles: tuple[Tile, ...], parts: int, bundle: int = 1) -> Schedule:
    buffers = (*region.body.parameters, *region.body.results, region.products[-1])
    wide = max(region.space.rows, *(value.shape.size for value in buffers)) >= 2**31 - 2**16
    return Schedule(Kind.SPLIT if parts > 1 else Kind.STREAMED, tiles, wide_offsets=wide, parts=parts, bundle=bundle)
