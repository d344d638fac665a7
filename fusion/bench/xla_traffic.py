"""Kernels and memory traffic, counted from the optimised HLO of an XLA:GPU compile."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fusion.hlo import opcodes
from fusion.hlo.errors import FusionError
from fusion.hlo.ir import Computation, Instruction
from fusion.hlo.parser import parse

_LAUNCH_NOTHING = ("after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple")
_READ_WHAT_THEY_RETURN = ("dynamic-slice", "gather", "slice")
_UPDATE_OPERAND = {"scatter": -1, "dynamic-update-slice": 1}


class Cost(NamedTuple):
    kernels: int
    traffic: int  # bytes across kernel boundaries; what one kernel reads twice counts once
    scratch: int  # bytes


def compiled_cost(compiled: Any) -> Cost:
    """Of what `jitted.lower(...).compile()` returns. The program must have no branch, nor a loop of unknown length."""
    kernels = list(launched(parse(compiled.as_text()).entry))
    traffic = sum(times * bytes_moved(kernel) for kernel, times in kernels)
    return Cost(sum(times for _, times in kernels), traffic, compiled.memory_analysis().temp_size_in_bytes)


def launched(computation: Computation, times: int = 1) -> Iterator[tuple[Instruction, int]]:
    """Each instruction that is a kernel, with how often it runs."""
    for instruction in computation.instructions:
        if instruction.opcode == "call":
            yield from launched(instruction.callees[0], times)
        elif instruction.opcode in opcodes.CONTROL_FLOW:
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', instruction.attributes.get("backend_config", ""))
            if not trips:
                raise FusionError(f"traffic cannot be counted through the {instruction.opcode} {instruction.name}")
            yield from launched(instruction.called["body"][0], times * int(trips[1]))
        elif instruction.opcode not in _LAUNCH_NOTHING and not _only_allocates(instruction):
            yield instruction, times


def bytes_moved(kernel: Instruction) -> int:
    """A custom call is charged its whole operands and results, unless it declares `bytes_accessed`."""
    if kernel.opcode == "fusion":
        return _bytes_of_fusion(kernel.callees[0])
    if declared := re.search(r'\bbytes_accessed="(\d+)"', kernel.attributes.get("frontend_attributes", "")):
        return int(declared[1])
    return kernel.shape.bytes + sum(operand.shape.bytes for operand in set(kernel.operands))


def _bytes_of_fusion(body: Computation) -> int:
    """Slices and gathers read, and updates in place write, only what they index."""
    results = set(map(_before_bitcasts, body.root.operands if body.root.opcode == "tuple" else [body.root]))
    share = dict.fromkeys(body.instructions, 0.0) | {body.root: 1.0}  # of each value that is needed
    written = body.root.shape.bytes
    for instruction in reversed(body.instructions):
        opcode = instruction.opcode
        for position, operand in enumerate(instruction.operands):
            needed = share[instruction]
            if opcode == "broadcast" or (position == 0 and opcode in _READ_WHAT_THEY_RETURN):
                needed *= instruction.shape.size / max(operand.shape.size, 1)
            elif position == 0 and instruction in results and _updates_a_parameter(instruction):
                update = instruction.operands[_UPDATE_OPERAND[opcode]].shape.bytes
                written += update - instruction.shape.bytes
                needed = update / max(operand.shape.bytes, 1) if opcode == "scatter" else 0.0
            share[operand] = min(share[operand] + needed, 1.0)
    return written + round(sum(share[parameter] * parameter.shape.bytes for parameter in body.parameters))


def _only_allocates(instruction: Instruction) -> bool:
    return instruction.attributes.get("custom_call_target") == '"AllocateBuffer"'


def _updates_a_parameter(instruction: Instruction) -> bool:
    return instruction.opcode in _UPDATE_OPERAND and _before_bitcasts(instruction.operands[0]).opcode == "parameter"


def _before_bitcasts(instruction: Instruction) -> Instruction:
    return _before_bitcasts(instruction.operands[0]) if instruction.opcode == "bitcast" else instruction
