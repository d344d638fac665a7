"""Attention's operands, and which rows can share a tile: those that read the same keys and values."""

import math
from itertools import pairwise

from fusion.hlo.ir import Instruction, post_order
from fusion.region.axes import COLUMN, DEPTH, ROW, WIDTH, Digit, Digits, extent, flatten
from fusion.region.region import Region


class Heads:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.scores, self.contraction = region.contractions
        self.query, self.key = sorted(self.scores.operands, key=region.keeps_columns)
        lhs, rhs = self.contraction.operands
        self.weights, self.value = (lhs, rhs) if self.scores in _cone(lhs) else (rhs, lhs)
        self.depth = extent(region.map_of(self.query), DEPTH)
        self.width = extent(region.map_of(self.value), WIDTH)
        read = {d for value in _cone(self.key, self.value) for d in self.digits_read(value) if d.axis == ROW}
        edges = {1, region.space.rows, *(d.stride for d in read), *(d.stride * d.size for d in read)}
        nested = sorted(edge for edge in edges if all(edge % other == 0 or other % edge == 0 for other in edges))
        stretches = [Digit(ROW, high // low, low) for low, high in pairwise(nested)][::-1]
        # Batch and key heads, of which a program has one; and queries and the heads of a group, which it tiles.
        self.shared: Digits = flatten([tuple(s for s in stretches if any(_overlap(s, digit) for digit in read))])
        self.tiled: Digits = flatten([tuple(s for s in stretches if not any(_overlap(s, digit) for digit in read))])

    @property
    def count(self) -> int:
        return math.prod(digit.size for digit in self.shared)

    @property
    def queries(self) -> int:
        """Rows for each set of keys."""
        return self.region.space.rows // self.count

    def is_shared(self, digit: Digit) -> bool:
        """Whether all rows of a tile agree in this digit of the row index."""
        return digit.axis == ROW and any(
            digit.stride % s.stride == 0 and s.stride * s.size % (digit.stride * digit.size) == 0 for s in self.shared
        )

    def digits_read(self, value: Instruction) -> Digits:
        """The indices that a parameter or an iota depends on; none for anything else."""
        if value.opcode == "iota":
            return self.region.map_of(value)[value.integers("iota_dimension")[0]]
        return tuple(d for digits in self.region.map_of(value) for d in digits) if value.opcode == "parameter" else ()

    def spans(self) -> dict[Instruction, frozenset[str]]:
        """The axes along which each value can vary within a tile."""
        spans = {self.scores: frozenset({ROW, COLUMN}), self.contraction: frozenset({ROW, WIDTH})}
        for value in self.region.body.instructions:
            own = frozenset(digit.axis for digit in self.digits_read(value) if not self.is_shared(digit))
            inherited = [frozenset({ROW})] if value.opcode == "reduce" else [spans[o] for o in value.operands]
            spans.setdefault(value, own.union(*inherited))
        return spans


def _cone(*values: Instruction) -> list[Instruction]:
    return list(post_order(values, lambda value: value.operands))


def _overlap(a: Digit, b: Digit) -> bool:
    return a.stride < b.stride * b.size and b.stride < a.stride * a.size
