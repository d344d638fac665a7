"""Small trees of elementwise operations, to find in a graph or to add to one.

`("divide", "a", ("exponential", "b"))` stands for `a / exp(b)`. A bare name stands for any value.
"""

from collections.abc import Mapping

from fusion.hlo.builder import Builder
from fusion.hlo.ir import Instruction

Term = str | tuple["Term", ...]
Bindings = Mapping[str, Instruction]

_COMMUTATIVE = ("add", "multiply")


def matches(term: Term, value: Instruction, bound: Bindings) -> list[Bindings]:
    """Each way in which the value has this form, given what some names already stand for."""
    if isinstance(term, str):
        return [{**bound, term: value}] if bound.get(term, value) is value else []
    if value.opcode != term[0] or value.is_annotated:
        return []
    found = []
    for operands in (value.operands, value.operands[::-1]) if value.opcode in _COMMUTATIVE else (value.operands,):
        ways = [bound]
        for part, operand in zip(term[1:], operands, strict=True):
            if isinstance(part, tuple) and part[0] != operand.opcode:
                break
            ways = [longer for way in ways for longer in matches(part, operand, way)]
        else:
            found += ways
    return found


def build(builder: Builder, term: Term, bound: Bindings) -> Instruction:
    if isinstance(term, str):
        return bound[term]
    operands = [build(builder, part, bound) for part in term[1:]]
    return builder.add(str(term[0]), operands[0].shape, *operands)
