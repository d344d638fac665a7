"""The axes along which an instruction can be computed piece by piece."""

from dataclasses import replace

from fusion.hlo import reducers
from fusion.hlo.ir import Instruction
from fusion.hlo.links import KEPT, REDUCED, Link, aligned_links, indexing_of, links
from fusion.passes.restate.picks import as_pick

# Not HLO's. On an instruction that is opaque to kernels, these say how it indexes its operands:
STANDS_FOR = "stands_for"  # as this opcode does, with that opcode's attributes
WORKS_ALONG = "works_along"  # it needs these axes whole, and treats the elements of all others alike


def is_sharding_hint(instruction: Instruction) -> bool:
    """A loop leaves these out, because they describe the whole value."""
    return instruction.attributes.get("custom_call_target") == '"Sharding"' and len(instruction.operands) == 1


def is_movable(instruction: Instruction) -> bool:
    """Whether its arrays are plain, and nothing ties it to its place."""
    if instruction.opcode == "get-tuple-element":
        return bool(divisible_links(instruction.operands[0]))
    shapes = [*(instruction.shape.elements or [instruction.shape]), *(each.shape for each in instruction.operands)]
    is_free = is_sharding_hint(instruction) or not instruction.is_annotated
    return is_free and all(s.is_array and s.size and not s.dynamic_dims for s in shapes)


def divisible_links(instruction: Instruction) -> list[Link]:
    """The links that are kept, and those along which the pieces' reductions can be combined."""
    if not is_movable(instruction):
        return []
    if WORKS_ALONG in instruction.attributes or is_sharding_hint(instruction):
        found = aligned_links(instruction, instruction.integers(WORKS_ALONG))
    elif "equation" in instruction.attributes and STANDS_FOR not in instruction.attributes:  # opaque, from JAX
        found = []
    else:
        found = links(_unveiled(instruction))
    for in_array, in_indices in counted_axes(instruction).items():
        found = [_walking(link, in_array) if link.operands[1] == in_indices else link for link in found]
    is_sum = instruction.opcode == "dot" or (instruction.opcode == "reduce" and reducers.starts_neutral(instruction))
    return [link for link in found if link.kind is KEPT or (link.kind is REDUCED and is_sum)]


def counted_axes(instruction: Instruction) -> dict[int, int]:
    """For `logits[arange(n), labels]` and its gradient: the axis of the indices that each iota among them counts.

    The keys are the axes of the array that those iotas index.
    """
    instruction = _unveiled(instruction)
    if instruction.opcode not in ("gather", "scatter") or not (pick := as_pick(instruction)):
        return {}
    array = instruction.operands[0].shape.dims
    indices = instruction.operands[1].shape.dims
    [vector_axis] = instruction.integers("index_vector_dim")
    long_in_array = [axis for axis, size in enumerate(array) if size != 1 and axis != pick.axis]
    long_in_indices = [axis for axis, size in enumerate(indices) if size != 1 and axis != vector_axis]
    pairs = zip(long_in_array, long_in_indices, strict=True)
    return {axis: counted for axis, counted in pairs if axis in indexed_axes(instruction)}


def indexed_axes(instruction: Instruction) -> tuple[int, ...]:
    return indexing_of(_unveiled(instruction)).indexed


def _unveiled(instruction: Instruction) -> Instruction:
    opcode = instruction.attributes.get(STANDS_FOR)
    return replace(instruction, opcode=opcode) if opcode else instruction


def _walking(link: Link, in_array: int) -> Link:
    """The link of an axis of the indices, once an iota is known to take it along an axis of the array."""
    return Link(KEPT, in_array if link.kind is REDUCED else link.result, (in_array, *link.operands[1:]))
