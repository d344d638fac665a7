"""The tile table of regions that have no contraction."""

from collections.abc import Iterable

from fusion.hlo import dtypes
from fusion.region.axes import COLUMN, ROW, storage_digits
from fusion.schedule.loops import LoopPlan
from fusion.schedule.registers import Pressure
from fusion.schedule.tiling import MOST_TILES, Kind, Tile, Tiling, ceil_div, power_of_two_above, power_of_two_below
from fusion.target.devices import MAX_THREADS_PER_PROGRAM, Device, architecture

_SECTOR_BYTES, _LINE_BYTES = 32, 128
_VECTOR_BITS = 128
_WORTH_TUNING = 2**20  # elements; below it, a launch takes longer than any tile saves
_BUSY_ENOUGH = 0.9  # programs per processor, from which a row is not split
_ROWS_PER_PARTIAL = 64  # keeps the partial column sums near 3% of the traffic

# Elements of a tile and of a thread, best guess first.
_RESIDENT_SHAPES = ((2048, 16), (1024, 32), (4096, 32), (1024, 8))
_STREAMED_SHAPES = ((4096, 16), (16384, 16), (2048, 16), (8192, 8))


def row_tiling(plan: LoopPlan, device: Device, kind: Kind | None) -> Tiling:
    """The first of resident, streamed and split that suits, unless `kind` forces one."""
    chooser = _Chooser(plan, device)
    if kind in (None, Kind.RESIDENT) and (tiling := chooser.resident()):
        return tiling
    if kind is Kind.RESIDENT:
        raise ValueError(f"a row of {plan.region.space.columns} does not fit in registers")
    return chooser.looped(kind)


class _Chooser:
    def __init__(self, plan: LoopPlan, device: Device) -> None:
        region = self._region = plan.region
        self._online_plan, self._space, self._device = plan, region.space, device
        self._processors, self._warp_size = architecture(device).processors, architecture(device).warp_size
        self._all_rows = power_of_two_above(region.summed_rows.size)
        self._all_columns = power_of_two_above(self._space.columns)

    def resident(self) -> Tiling | None:
        plan = LoopPlan(self._region, self._device, online=False)
        pressure, columns = Pressure(plan, resident=True), self._all_columns
        # Several rows per program, but not at the price of idle processors.
        most_rows = power_of_two_below(self._space.rows / self._processors)
        least_rows, good_rows = self._rows_to_fill(_SECTOR_BYTES), self._rows_to_fill(_LINE_BYTES)
        tiles = []
        for elements, per_thread in _RESIDENT_SHAPES:
            rows = max(min(elements // columns, max(most_rows, 256 // columns), self._all_rows), good_rows)
            while (tile := self._with_warps(rows, columns, per_thread, pressure)) is None and rows > least_rows:
                rows //= 2
            tiles += [tile] if tile else []
        if not tiles:
            return None
        steps = 1
        if plan.column_sums:
            tiles = [tile for tile in tiles if tile.rows == tiles[0].rows]  # they share one buffer of partials
            rows_per_program = min(max(_ROWS_PER_PARTIAL, most_rows // 8), max(most_rows, 8), self._all_rows)
            steps = max(rows_per_program // tiles[0].rows, 1)
        return self._tiling(Kind.RESIDENT, tiles, row_steps=steps)

    def looped(self, kind: Kind | None) -> Tiling:
        plan = self._online_plan
        pressure = Pressure(plan, resident=False)
        short_rows = min(_RESIDENT_SHAPES[0][0] // self._all_columns, self._all_rows // 2)  # only when forced
        rows = max(self._rows_to_fill(_LINE_BYTES), short_rows)
        # Narrower tiles can keep the device busy where wide ones would need a split, and its launches.
        narrower = (max(rows >> shift, self._rows_to_fill(_SECTOR_BYTES), short_rows) for shift in range(3))
        rows = next(filter(self._fills_device, narrower), rows)
        interleaves = [
            self._region.reduced_digits(r).columns[0].stride for sweep in plan.sweeps for r in sweep.segment_sums
        ]
        least_columns = max(interleaves, default=1)
        if plan.column_sums:  # each tile of rows writes its own partial sums
            rows = max(rows, min(_ROWS_PER_PARTIAL // 2, self._all_rows))
        tiles = []
        for elements, per_thread in _STREAMED_SHAPES:
            # Several steps, so that a forced schedule on a short row still loops.
            columns = max(min(elements // rows, self._all_columns // 4), least_columns)
            while (tile := self._with_warps(rows, columns, per_thread, pressure)) is None and columns > least_columns:
                columns //= 2
            tiles.append(tile or Tile(rows, columns, MAX_THREADS_PER_PROGRAM // self._warp_size // 4))
        groups = ceil_div(self._space.rows, rows)
        if kind is Kind.STREAMED or (kind is None and self._fills_device(rows)):
            return self._tiling(Kind.STREAMED, tiles)
        step = tiles[0].columns
        chunk = ceil_div(self._space.columns, max(ceil_div(2 * self._processors, groups), 2) * step) * step
        if chunk >= self._space.columns:
            return self._tiling(Kind.STREAMED, tiles)
        return self._tiling(Kind.SPLIT, [tile for tile in tiles if chunk % tile.columns == 0], chunk=chunk)

    def _fills_device(self, tile_rows: int) -> bool:
        return ceil_div(self._space.rows, tile_rows) >= _BUSY_ENOUGH * self._processors

    def _tiling(self, kind: Kind, tiles: Iterable[Tile], row_steps: int = 1, chunk: int = 0) -> Tiling:
        rows, columns = self._space
        distinct = tuple(dict.fromkeys(tiles))[: MOST_TILES if rows * columns >= _WORTH_TUNING else 1]
        padding = (
            max(tile.rows for tile in distinct) * row_steps,
            max(chunk, *(tile.columns for tile in distinct)),
        )
        wide = (rows + padding[0]) * (columns + padding[1] * bool(columns % padding[1])) >= 2**31
        if kind is Kind.RESIDENT:
            return Tiling(kind, distinct, row_steps, wide_offsets=wide)
        vector = min(self._vector(), *(tile.columns for tile in distinct))
        distinct = tuple(tile._replace(lanes=self._threads_along_a_row(tile, vector)) for tile in distinct)
        return Tiling(kind, distinct, parts=ceil_div(columns, chunk or columns), wide_offsets=wide, vector=vector)

    def _vector(self) -> int:
        """How many adjacent columns Triton gives a thread: those of the widest load or store that is aligned."""
        region, widths = self._region, [1]
        for value in (*region.body.parameters, *region.body.results):
            for digit in storage_digits(value.shape, region.map_of(value))[-1:]:
                if digit.axis == COLUMN and digit.stride == 1 and self._space.is_full(region.map_of(value)):
                    widths.append(min(digit.size & -digit.size, _VECTOR_BITS // dtypes.bits(value.shape.dtype)))
        return max(widths)

    def _threads_along_a_row(self, tile: Tile, vector: int) -> int:
        """Triton deals threads out along the contiguous axis first. A wrong guess costs only time."""
        threads = tile.warps * self._warp_size
        if self._rows_to_fill(_SECTOR_BYTES) > 1:
            threads //= max(tile.rows // 4, 1)
        return max(min(threads, tile.columns // vector), 1)

    def _with_warps(self, rows: int, columns: int, per_thread: int, pressure: Pressure) -> Tile | None:
        """The tile with the nearest number of warps at which it does not spill."""
        most = MAX_THREADS_PER_PROGRAM // self._warp_size
        wanted = min(power_of_two_below(rows * columns / (per_thread * self._warp_size)), most)
        counts = [1 << shift for shift in range(most.bit_length())]
        for warps in sorted(counts, key=lambda warps: abs(warps.bit_length() - wanted.bit_length() - 0.1)):
            if pressure.fits(tile := Tile(rows, columns, warps), self._device):
                return tile
        return None

    def _rows_to_fill(self, size: int) -> int:
        """Rows that a tile needs for each access to cover `size` adjacent bytes, where rows are adjacent."""
        region, rows = self._region, 1
        for value in (*region.body.parameters, *region.body.results):
            if not self._space.is_full(region.map_of(value)):
                continue
            run = dtypes.bits(value.shape.dtype) // 8
            for digit in reversed(storage_digits(value.shape, region.map_of(value))):
                if digit.axis == COLUMN and digit.size < self._space.columns:
                    run *= digit.size
                    continue
                if digit.axis == ROW and digit.stride == 1:
                    rows = max(rows, min(power_of_two_above(digit.size), power_of_two_below(size / run)))
                break
        return rows
