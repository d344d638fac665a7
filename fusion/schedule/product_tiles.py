"""What the tile tables of dots and of convolutions share."""

from collections.abc import Callable, Sequence

from fusion.region.region import Region
from fusion.schedule.tiling import MOST_TILES, Kind, Tile, Tiling
from fusion.target.devices import Device, architecture, is_nvidia

WGMMA_ROWS = 64
LEAST_SUM_OF_A_PART = 512
_MOST_PARTS = 128
_WORTH_TUNING = 2**28  # multiplications
_MOST_WORDS = 224  # of a thread's 255 registers


def stages_for(wanted: int, device: Device) -> int:
    return wanted if is_nvidia(device) else min(wanted, 2)  # AMD's pipeliner is made for two


def best_tiles(
    candidates: Sequence[Tile], footprint: Callable[[Tile], tuple[int, float]], work: int, device: Device
) -> tuple[Tile, ...]:
    """A footprint is bytes of shared memory and words per thread. Too many words spill; too many bytes cannot run."""
    limit = (architecture(device).shared_kib - 2) * 1024  # reductions across warps take a little more
    runnable = [tile for tile in dict.fromkeys(candidates) if footprint(tile)[0] <= limit] or [candidates[-1]]
    tiles = [tile for tile in runnable if footprint(tile)[1] <= _MOST_WORDS]
    return tuple(tiles[: MOST_TILES if work >= _WORTH_TUNING else 1] or [min(runnable, key=lambda t: footprint(t)[1])])


def parts_for(wanted: int, kind: Kind | None) -> int:
    """How many programs share one sum. Fewer than three do not pay for the second launch."""
    parts = min(wanted, _MOST_PARTS)
    return max(parts, 3) if kind is Kind.SPLIT else parts if kind is None and parts >= 3 else 1


def product_tiling(region: Region, tiles: tuple[Tile, ...], parts: int) -> Tiling:
    buffers = (*region.body.parameters, *region.body.results, region.contractions[-1])
    wide = max(region.space.rows, *(value.shape.size for value in buffers)) >= 2**31 - 2**16
    return Tiling(Kind.SPLIT if parts > 1 else Kind.STREAMED, tiles, parts=parts, wide_offsets=wide, plans_loads=False)
