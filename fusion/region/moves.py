"""Instructions that move elements, in a region: slices, pads, concatenations, reverses and gathers.

A dimension that such an instruction moves gets a private axis in its operand's map. Whatever lies behind it is then
computed as usual, with the moved index along that axis and under a mask where the index is out of range. In
`softmax(tanh(x)[:, 1:])` the slice has the map `[row, column]`, and the tanh and `x` have `[row, index1_1_40]`.

A slice of a result goes the other way: it is a crop. Its operand lies on the region's axes, and it has the private one.
"""

from fusion.hlo import opcodes
from fusion.hlo.indexing import index_dimensions, moves_of, stays
from fusion.hlo.ir import Instruction
from fusion.region.axes import AxisMap, Digit, Digits, flatten

_PREFIX = "index"


def is_private(axis: str) -> bool:
    return axis.startswith(_PREFIX)


def depth_of(axis_map: AxisMap) -> int:
    """How many moves lie between a value with this map and the region's own axes."""
    return max((int(d.axis[len(_PREFIX)]) for digits in axis_map for d in digits if is_private(d.axis)), default=0)


def private_digits(outer: AxisMap, dimension: int, size: int) -> Digits:
    """A new axis for a dimension. Its name owes nothing to the program, so two slices of one value share their code."""
    return flatten([(Digit(f"{_PREFIX}{depth_of(outer) + 1}_{dimension}_{size}", size),)])


def operand_maps(instruction: Instruction, axis_map: AxisMap) -> list[AxisMap]:
    """The maps of the operands of an instruction that moves elements."""
    maps: list[AxisMap] = [() for _ in instruction.operands]  # a pad's value and a dynamic slice's starts are scalars
    for number, moves in moves_of(instruction).items():
        dims = instruction.operands[number].shape.dims
        maps[number] = tuple(
            axis_map[move.along or 0] if stays(move, size, instruction) else private_digits(axis_map, axis, size)
            for axis, (move, size) in enumerate(zip(moves, dims, strict=True))
        )
    if instruction.opcode == "gather":
        places = zip(index_dimensions(instruction), instruction.operands[1].shape.dims, strict=True)
        vector = instruction.operands[0].shape.rank  # a number that no dimension of the data has
        maps[1] = tuple(
            private_digits(axis_map, vector, size) if axis is None else axis_map[axis] for axis, size in places
        )
    return maps


def moved_dimensions(instruction: Instruction) -> set[int]:
    """Those of the result along which some operand is not read as it is."""
    if instruction.opcode not in opcodes.MOVES:
        return set()
    return {
        move.along
        for number, moves in moves_of(instruction).items()
        for move, size in zip(moves, instruction.operands[number].shape.dims, strict=True)
        if move.along is not None and not stays(move, size, instruction)
    }
