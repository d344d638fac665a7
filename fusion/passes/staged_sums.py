"""A sum in two stages, restated as one. GroupNorm's backward pass sums over positions, scales, and sums a group.

`Σ_c g[c] * Σ_p x[p, c]` becomes `Σ_pc g[c] * x[p, c]`, which is a reduction along the whole row.
"""

from collections.abc import Mapping, Sequence

from fusion.hlo import dtypes, opcodes, reducers
from fusion.hlo.builder import Builder
from fusion.hlo.ir import Instruction
from fusion.hlo.shape import Shape

_LONGEST_CHAIN, _MOST_FOLLOWED = 8, 48
_LARGEST_GROUP = 256


def restated_staged_sum(
    builder: Builder, outer: Instruction, original: Instruction, users: Mapping[Instruction, Sequence[Instruction]]
) -> Instruction | None:
    """`original` is `outer` in the computation that `users` describes."""
    if not _is_a_sum(outer) or not 1 < outer.operands[0].shape.size // max(outer.shape.size, 1) <= _LARGEST_GROUP:
        return None
    if outer.shape.size < 2 or not (path := _path_to_a_sum(original.operands[0], _LONGEST_CHAIN)):
        return None
    chain, written = [outer.operands[0]], [original.operands[0]]
    for number in path[:-1]:
        if chain[-1].opcode != written[-1].opcode:  # another rule has restated it
            return None
        chain.append(chain[-1].operands[number])
        written.append(written[-1].operands[number])
    inner = chain[-1]
    if (
        inner.opcode != "reduce"
        or inner.dimensions != written[-1].dimensions
        or len(chain) < 2
        or not _returns(original, inner.operands[0].shape.size, users)
    ):
        return None
    x, summed = inner.operands[0], sorted(inner.dimensions)
    extra = tuple(x.shape.dims[axis] for axis in summed)
    terms = builder.transpose(x, [*(axis for axis in range(x.shape.rank) if axis not in summed), *summed])
    if all(len(users[value]) == 1 for value in written):  # so that the report counts the first stage as fused
        terms.name = inner.name
    for step, number in zip(chain[-2::-1], path[-2::-1], strict=True):
        dims = step.shape.dims + extra
        if step.opcode in ("broadcast", "reshape"):
            terms = builder.reshape(terms, dims)
            continue
        operands = [
            terms if place == number else builder.broadcast(operand, dims, range(operand.shape.rank))
            for place, operand in enumerate(step.operands)
        ]
        terms = builder.add(step.opcode, Shape(step.shape.dtype, dims), *operands)
    rank = chain[0].shape.rank
    kept, group = [axis for axis in range(rank) if axis not in outer.dimensions], sorted(outer.dimensions)
    positions = list(range(rank, rank + len(extra)))
    # The row's columns should be in the order of memory.
    terms = builder.transpose(
        terms, kept + (group + positions if summed[-1] == x.shape.rank - 1 else positions + group)
    )
    return builder.reduce(terms, outer.operands[1], range(len(kept), terms.shape.rank), outer.callees[0])


def _is_a_sum(value: Instruction) -> bool:
    is_plain = value.opcode == "reduce" and reducers.combiner(value) == "add" and not value.is_annotated
    return is_plain and reducers.starts_neutral(value) and value.shape.dtype in dtypes.WIDE_FLOATS | dtypes.HALVES


def _path_to_a_sum(value: Instruction, most: int) -> list[int]:
    """The number of the operand to follow at each linear step, and a last entry for the sum itself."""
    if _is_a_sum(value):
        return [0] if value.operands[0].shape.size > value.shape.size else []
    is_view = value.opcode in ("broadcast", "reshape") and value.shape.size == value.operands[0].shape.size
    is_view &= list(value.dimensions) == sorted(value.dimensions)
    widens = value.opcode == "convert" and dtypes.widens_exactly(value.operands[0].shape.dtype, value.shape.dtype)
    if most and not value.is_annotated and (is_view or widens or value.opcode in ("multiply", "negate")):
        for number, operand in enumerate(value.operands):
            if value.operands.count(operand) == 1 and (rest := _path_to_a_sum(operand, most - 1)):
                return [number, *rest]
    return []


def _returns(total: Instruction, size: int, users: Mapping[Instruction, Sequence[Instruction]]) -> bool:
    """Whether a sum is broadcast back to this size, so that it can close a diamond."""
    found = [total]
    for value in found:
        if value.shape.size == size:
            return True
        if len(found) < _MOST_FOLLOWED:
            found += [
                u
                for u in users[value]
                if (u.opcode in opcodes.VIEWS or u.opcode in opcodes.ELEMENTWISE) and u not in found
            ]
    return False
