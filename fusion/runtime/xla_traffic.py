"""Kernels and memory traffic, counted from the optimised HLO of an XLA:GPU compile."""

from typing import Any, NamedTuple

from fusion.hlo import opcodes
from fusion.hlo.errors import FusionError
from fusion.hlo.ir import Instruction
from fusion.hlo.parser import parse

_LAUNCH_NOTHING = ("bitcast", "constant", "get-tuple-element", "parameter", "tuple")
_READ_WHAT_THEY_RETURN = ("dynamic-slice", "gather", "slice")


class Cost(NamedTuple):
    kernels: int
    traffic: int  # bytes across kernel boundaries; what one kernel reads twice counts once
    scratch: int  # bytes


def compiled_cost(compiled: Any) -> Cost:
    """Of what `jitted.lower(...).compile()` returns. The program must have no loop or branch."""
    kernels = [i for i in parse(compiled.as_text()).entry.instructions if i.opcode not in _LAUNCH_NOTHING]
    if flow := [kernel for kernel in kernels if kernel.opcode in opcodes.CONTROL_FLOW]:
        raise FusionError(f"traffic cannot be counted through the {flow[0].opcode} {flow[0].name}")
    traffic = sum(map(_bytes_moved, kernels))
    return Cost(len(kernels), traffic, compiled.memory_analysis().temp_size_in_bytes)


def _bytes_moved(kernel: Instruction) -> int:
    if kernel.opcode != "fusion":
        return kernel.shape.bytes + sum(operand.shape.bytes for operand in set(kernel.operands))
    body = kernel.callees[0]
    # The share of each value that is needed: less than all where only a gather or a slice reads it.
    share = dict.fromkeys(body.instructions, 0.0) | {body.root: 1.0}
    written = kernel.shape.bytes
    for instruction in reversed(body.instructions):
        for position, operand in enumerate(instruction.operands):
            needed = share[instruction]
            if position == 0 and instruction.opcode in _READ_WHAT_THEY_RETURN:
                needed *= instruction.shape.size / max(operand.shape.size, 1)
            elif position == 0 and instruction is body.root and instruction.opcode == "scatter":
                if operand.opcode == "parameter":  # updated in place
                    written = instruction.operands[-1].shape.bytes
                    needed = written / max(operand.shape.bytes, 1)
            elif instruction.opcode == "broadcast":
                needed *= instruction.shape.size / max(operand.shape.size, 1)
            share[operand] = min(share[operand] + needed, 1.0)
    return written + round(sum(share[parameter] * parameter.shape.bytes for parameter in body.parameters))
