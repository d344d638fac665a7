"""How many steps ahead a loop with no contraction loads. The blocks on their way land in shared memory."""

import math
from collections.abc import Iterable

from fusion.hlo import dtypes
from fusion.hlo.ir import Instruction
from fusion.region.axes import COLUMN, ROW, Digits, storage_digits
from fusion.schedule.loops import LoopPlan
from fusion.schedule.tiling import Tile, ceil_div
from fusion.target.devices import Device, architecture, compute_capability

VECTOR_BITS = 128  # the most that a thread loads at once
_LEAST_STAGES = 3  # with two, Triton starts a block's loads only once it has used the block before
_MOST_STAGES = 5  # each holds its indices in registers
_RESERVED_BYTES = 4096  # for reductions across warps, and for operands with one element a row


def repeats_in_each_block(digits: Digits, length: int, block: int) -> bool:
    """Whether an operand is the same for all blocks of columns, like the weights of a channels-last GroupNorm."""
    periods = [digit.stride * digit.size for digit in digits if digit.axis == COLUMN]
    return all(period < length and block % period == 0 for period in periods)


def streamed_step_bytes(plan: LoopPlan, tile: Tile, narrowest: int) -> int:
    """What the hungriest sweep loads in each step. `narrowest` is the least block of any configuration."""
    region = plan.region

    def moves(value: Instruction) -> bool:
        digits = storage_digits(value.shape, region.map_of(value))
        return not repeats_in_each_block(digits, region.space.columns, narrowest)

    loads = (plan.loads_of(sweep.inputs) for sweep in plan.sweeps)
    return max((_bytes(plan, tile, filter(moves, each)) for each in loads), default=0)


def row_step_bytes(plan: LoopPlan, tile: Tile) -> int:
    """What a resident program loads for each tile of rows."""
    return _bytes(plan, tile, plan.row_loads)


def pipelined(plan: LoopPlan, tile: Tile, step_bytes: int, steps: int, in_flight: int, device: Device) -> Tile:
    """The tile with the stages that keep `in_flight` bytes on their way, as far as shared memory allows.

    Of `stages - 1` buffers, one is being used. Without `cp.async`, which sm_80 brought, the tile stays as it is.
    """
    if compute_capability(device) < 80 or steps < 2 or not step_bytes or not _loads_whole_vectors(plan):
        return tile
    # To change a value's layout between threads, Triton may pass the whole tile through shared memory too.
    widest = max(dtypes.bits(value.shape.dtype) for value in plan.spans if plan.has_columns(value)) // 8
    free = architecture(device).shared_kib * 1024 - _RESERVED_BYTES - tile.rows * tile.columns * widest
    stages = min(2 + ceil_div(in_flight, step_bytes), 1 + free // step_bytes, 1 + steps, _MOST_STAGES)
    return tile._replace(stages=stages) if stages >= _LEAST_STAGES else tile


def _loads_whole_vectors(plan: LoopPlan) -> bool:
    """A copy of less needs an address for every few elements, and those spill. One of under 4 bytes does not exist."""
    region = plan.region
    full = (value for value in region.body.parameters if region.space.is_full(region.apparent_map(value)))
    return all(
        digit.size * dtypes.bits(value.shape.dtype) % VECTOR_BITS == 0
        for value in full
        for digit in storage_digits(value.shape, region.apparent_map(value))[-1:]
    )


def _bytes(plan: LoopPlan, tile: Tile, loads: Iterable[Instruction]) -> int:
    sides = {ROW: tile.rows, COLUMN: tile.columns}
    return sum(plan.bits_loaded(value) // 8 * math.prod(sides[axis] for axis in plan.spans[value]) for value in loads)
