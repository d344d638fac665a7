"""One form for all the regions that compute the same, so that 32 layers make one kernel."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from fusion.hlo import reducers
from fusion.hlo.ir import Computation, Instruction, post_order
from fusion.hlo.names import Names
from fusion.region.region import Region


@dataclass(frozen=True, slots=True)
class CanonicalRegion:
    """Equal if the kernels are. Its names owe nothing to the program, so every process emits the same source."""

    pattern: str
    structure: Hashable = field(repr=False)
    region: Region = field(compare=False, repr=False)


def canonical(pattern: str, region: Region) -> tuple[CanonicalRegion, list[int]]:
    """The canonical form, and for each of its parameters the number that it has in `region`."""
    names, numbers = Names(), list[int]()
    new: dict[Instruction, Instruction] = {}
    for instruction in post_order([region.body.root], lambda value: value.operands):
        copy = new[instruction] = instruction.rewired(new)
        copy.name = names.fresh(copy.opcode)
        if copy.opcode == "parameter":
            copy.literal = str(len(numbers))
            numbers.append(int(instruction.literal))
    maps = {copy.name: region.map_of(original) for original, copy in new.items() if copy.opcode != "tuple"}
    structure = tuple(
        (
            (copy.name, copy.shape, maps.get(copy.name), copy.literal, copy.implied_rounding),
            tuple(operand.name for operand in copy.operands),
            tuple([item for item in copy.attributes.items() if item[0] != "metadata"]),
            (reducers.combiner(copy) or tuple(copy.callees)) if copy.called else None,
        )
        for copy in new.values()
    )
    body = Computation("region", list(new.values()), new[region.body.root])
    return CanonicalRegion(pattern, structure, Region(body, maps)), numbers
