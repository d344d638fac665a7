"""The IR to HLO text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fusion.hlo.ir import CALLEE_LISTS, Computation, Instruction
from fusion.hlo.names import Names

_TRAILING_ATTRIBUTES = ("metadata", "backend_config")


def print_computations(computations: Sequence[Computation], entry: Computation) -> Iterator[str]:
    # Passes name the computations that they add without a view of the whole module.
    taken = Names([entry.name])
    names = {c: c.name if c is entry else taken.fresh(c.name) for c in computations}
    for computation in computations:
        lines = [f"{'ENTRY ' if computation is entry else ''}%{names[computation]} {{"]
        for instruction in computation.instructions:
            lines.append(f"  {'ROOT ' if instruction is computation.root else ''}{_line(instruction, names)}")
        lines.append(f"}}{print_attributes(computation.attributes)}\n")
        yield "\n".join(lines)


def print_instruction(instruction: Instruction) -> str:
    """One line for people to read, without its metadata."""
    bare = replace(instruction, attributes={k: v for k, v in instruction.attributes.items() if k != "metadata"})
    return _line(bare, {callee: callee.name for callee in instruction.callees})


def _line(instruction: Instruction, names: Mapping[Computation, str]) -> str:
    attributes = {key: value for key, value in instruction.attributes.items() if key not in _TRAILING_ATTRIBUTES}
    for key, callees in instruction.called.items():
        listed = ", ".join(f"%{names[callee]}" for callee in callees)
        attributes[key] = f"{{{listed}}}" if key in CALLEE_LISTS else listed
    if instruction.control_predecessors:
        attributes["control-predecessors"] = f"{{{_references(instruction.control_predecessors)}}}"
    arguments = instruction.literal or _references(instruction.operands)
    tail = print_attributes({**attributes, **instruction.attributes})
    return f"%{instruction.name} = {instruction.shape} {instruction.opcode}({arguments}){tail}"


def _references(instructions: tuple[Instruction, ...]) -> str:
    return ", ".join(f"%{instruction.name}" for instruction in instructions)


def print_attributes(attributes: Mapping[str, str]) -> str:
    return "".join(f", {key}={value}" for key, value in attributes.items())
