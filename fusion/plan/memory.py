"""An estimate of which values reach memory, for the limit on their size."""

from dataclasses import replace

from fusion.hlo import opcodes
from fusion.hlo.ir import Computation, Instruction, post_order
from fusion.match.storage import FUSED_BY_XLA
from fusion.passes.simplify import simplify_computation
from fusion.plan.planner import Planner
from fusion.plan.settings import Settings

_REPEATED_BY_XLA = opcodes.VIEWS | opcodes.GENERATORS | {"convert", "slice"}


def stored_values(computation: Computation, settings: Settings | None) -> set[str]:
    """The names of what our kernels and XLA's read or write. `settings` says how to fuse; None, that only XLA does.

    XLA is taken to store any value that has several readers, unless it is free to repeat.
    """
    computation, survivors = simplify_computation(computation)
    by_name = {instruction.name: instruction for instruction in computation.instructions}
    kernel_operands: dict[Instruction, list[Instruction]] = {}  # by the kernel's result
    if settings:
        for fusion in Planner(settings).add_computation(computation):
            operands = [by_name[name] for name in fusion.match.operands]
            by_name |= {name: replace(by_name[like], name=name) for name, like in fusion.match.new_values.items()}
            kernel_operands |= {by_name[name]: operands for name in fusion.match.results}
    stored = set(computation.results)
    readers = dict[Instruction, int]()
    for value in reversed(list(post_order([computation.root], lambda i: kernel_operands.get(i, i.operands)))):
        is_fusible = value not in kernel_operands and value.opcode in FUSED_BY_XLA
        if not is_fusible or (readers.get(value, 0) > 1 and value.opcode not in _REPEATED_BY_XLA):
            stored.add(value)
        if value in kernel_operands or not (is_fusible or value.opcode == "reduce"):
            stored.update(kernel_operands.get(value, value.operands))
        for operand in set(kernel_operands.get(value, value.operands)):
            readers[operand] = readers.get(operand, 0) + (1 if value in stored else readers.get(value, 1))
    return {original.name for original, survivor in survivors.items() if survivor in stored}
