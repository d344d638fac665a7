"""A sum in two stages, restated as one. GroupNorm's backward pass sums over positions, scales, and sums a group.

`Σ_c g[c] * Σ_p x[p, c]` becomes `Σ_pc g[c] * x[p, c]`, which is a reduction along the whole row.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from fusion.hlo import dtypes, opcodes, reducers
from fusion.hlo.ir import Instruction, nearest
from fusion.hlo.rewriting import Rewriter
from fusion.hlo.shape import Shape

_LONGEST_CHAIN = 8
_MOST_FOLLOWED = 48
_LARGEST_GROUP = 256
_ON_THE_WAY_BACK = opcodes.VIEWS | opcodes.ELEMENTWISE


def as_one_sum(outer: Instruction, builder: Rewriter) -> Instruction | None:
    if not _is_a_sum(outer) or outer.shape.size < 2:
        return None
    if not 1 < outer.operands[0].shape.size // outer.shape.size <= _LARGEST_GROUP:
        return None
    written = _chain_to_a_sum(builder.original.operands[0], _LONGEST_CHAIN)
    chain = [builder.values[step] for step in written]
    if len(chain) < 2 or not _returns(builder.original, written[-1].operands[0].shape.size, builder.users):
        return None
    if [step.operands for step in chain] != [tuple(map(builder.values.get, step.operands)) for step in written]:
        return None  # another pattern has restated a step
    inner = chain[-1]
    x = inner.operands[0]
    summed = sorted(inner.dimensions)
    extra = tuple(x.shape.dims[axis] for axis in summed)
    terms = builder.transpose(x, [*(axis for axis in range(x.shape.rank) if axis not in summed), *summed])
    if all(len(builder.users[step]) == 1 for step in written):  # so that the report counts the first stage as fused
        terms.name = inner.name
    for scaled, step in pairwise(reversed(chain)):
        dims = step.shape.dims + extra
        if step.opcode in ("broadcast", "reshape"):
            terms = builder.reshape(terms, dims)
            continue
        operands = [
            terms if operand is scaled else builder.broadcast(operand, dims, range(operand.shape.rank))
            for operand in step.operands
        ]
        terms = builder.add(step.opcode, Shape(step.shape.dtype, dims), *operands)
    rank = chain[0].shape.rank
    kept = [axis for axis in range(rank) if axis not in outer.dimensions]
    group = sorted(outer.dimensions)
    positions = list(range(rank, rank + len(extra)))
    columns = group + positions if summed[-1] == x.shape.rank - 1 else positions + group  # in the order of memory
    terms = builder.transpose(terms, kept + columns)
    return builder.reduce(terms, outer.operands[1], range(len(kept), terms.shape.rank), outer.callees[0])


def _is_a_sum(value: Instruction) -> bool:
    is_plain = value.opcode == "reduce" and reducers.combiner(value) == "add" and not value.is_annotated
    return is_plain and reducers.starts_neutral(value) and value.shape.dtype in dtypes.WIDE_FLOATS | dtypes.HALVES


def _chain_to_a_sum(value: Instruction, most: int) -> list[Instruction]:
    """The linear steps that lead back from this value to a sum, and then that sum."""
    if _is_a_sum(value):
        return [value] if value.operands[0].shape.size > value.shape.size else []
    is_view = value.opcode in ("broadcast", "reshape") and value.shape.size == value.operands[0].shape.size
    is_view &= list(value.dimensions) == sorted(value.dimensions)
    widens = value.opcode == "convert" and dtypes.widens_exactly(value.operands[0].shape.dtype, value.shape.dtype)
    if most and not value.is_annotated and (is_view or widens or value.opcode in ("multiply", "negate")):
        for operand in value.operands:
            if value.operands.count(operand) == 1 and (rest := _chain_to_a_sum(operand, most - 1)):
                return [value, *rest]
    return []


def _returns(total: Instruction, size: int, users: Mapping[Instruction, Sequence[Instruction]]) -> bool:
    """Whether a sum is broadcast back to this size, so that it can close a diamond."""
    spread = nearest(total, lambda value: (u for u in users[value] if u.opcode in _ON_THE_WAY_BACK), _MOST_FOLLOWED)
    return any(value.shape.size == size for value in spread)
