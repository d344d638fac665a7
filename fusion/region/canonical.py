"""One form for all the regions that compute the same, so that 32 layers make one kernel."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from fusion.hlo import reducers
from fusion.hlo.ir import Computation, Instruction, post_order
from fusion.hlo.names import Names
from fusion.hlo.rewriting import Rewriter, copy_with
from fusion.region.region import Region


@dataclass(frozen=True, slots=True)
class CanonicalRegion:
    """Equal if the kernels are. Its names owe nothing to the program, so every process emits the same source."""

    pattern: str
    structure: Hashable = field(repr=False)
    region: Region = field(compare=False, repr=False)


def canonical(pattern: str, region: Region) -> tuple[CanonicalRegion, list[int]]:
    """The canonical form, and for each of its parameters the number that it has in `region`."""
    names = Names()
    numbers: list[int] = []

    def rename(copy: Instruction, _: Rewriter) -> None:
        copy.name = names.fresh(copy.opcode)
        if copy.opcode == "parameter":
            numbers.append(int(copy.literal))
            copy.literal = str(len(numbers) - 1)

    originals = list(post_order([region.body.root], lambda value: value.operands))
    body = copy_with(Computation("region", originals, region.body.root), rename)
    pairs = zip(originals, body.instructions, strict=True)
    maps = {copy.name: region.map_of(original) for original, copy in pairs if copy.opcode != "tuple"}
    structure = tuple(
        (
            (copy.name, copy.shape, maps.get(copy.name), copy.literal, copy.implied_rounding),
            tuple(operand.name for operand in copy.operands),
            tuple([item for item in copy.attributes.items() if item[0] != "metadata"]),
            (reducers.combiner(copy) or tuple(copy.callees)) if copy.called else None,
        )
        for copy in body.instructions
    )
    return CanonicalRegion(pattern, structure, Region(body, maps)), numbers
