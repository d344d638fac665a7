"""A loop over chunks as plain data, which each front end turns into its own kind of loop."""

import math
from dataclasses import dataclass

from fusion.hlo.ir import Computation, Instruction
from fusion.passes.chunks.rows import ChunkAxes

LOOP = "loop-over-chunks"  # not HLO's: the opcode that stands for a loop until a front end builds it


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    """Three computations that together give the values of `results` from those of `operands`.

    `before` maps the operands to the loop's inputs, and `after` the loop's outputs to the results. In between,
    `body` runs on each chunk. Where the chunk does not divide the rows, the last one overlaps the one before it:
    with 10 rows in chunks of 4, they start at 0, 4 and 6. So the body's first parameter says which rows of the chunk
    are new. The others are the inputs.
    """

    seed: Instruction
    rows: ChunkAxes  # of the seed. An array with rows starts with these dimensions, and its chunk with one.
    shards: int  # how many devices divide the rows; each runs the loop on its own
    chunk: int  # rows at a time
    operands: tuple[Instruction, ...]
    before: Computation
    has_rows: tuple[bool, ...]  # for each input; the others are passed whole
    body: Computation
    combiners: tuple[str | None, ...]  # for each output, how the chunks' parts combine; None if it has rows
    after: Computation
    results: tuple[Instruction, ...]
    ops: tuple[Instruction, ...]  # the instructions that the body repeats

    @property
    def row_count(self) -> int:
        """On each device."""
        return math.prod(self.rows.dims) // self.shards

    @property
    def trips(self) -> int:
        return -(-self.row_count // self.chunk)
