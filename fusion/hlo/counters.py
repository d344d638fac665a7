"""How often a `while` runs, where it counts as JAX's `scan` and `fori_loop` do."""

from fusion.hlo import dtypes, literals
from fusion.hlo.ir import Computation, Instruction


def run_counts(computations: list[Computation]) -> dict[Computation, int]:
    """For one run of the last computation, which calls the others. A loop of unknown length counts once."""
    runs = dict.fromkeys(computations, 0) | {computations[-1]: 1}
    for computation in reversed(computations):
        for caller in (each for each in computation.instructions if each.called):
            counter = counter_of(caller) if caller.opcode == "while" else None
            for callee in caller.callees:
                runs[callee] += runs[computation] * (counter[1] if counter else 1)
    return runs


def counter_of(loop: Instruction) -> tuple[int, int] | None:
    """The slot that counts up from 0 in steps of 1, and the number of iterations."""
    body = loop.called["body"][0]
    condition = loop.called["condition"][0]
    test = condition.root
    is_unpacked = loop.operands[0].opcode == body.root.opcode == "tuple"
    if not is_unpacked or test.opcode != "compare" or test.attributes["direction"] != "LT":
        return None
    slot = slot_of(test.operands[0])
    length = integer_of(test.operands[1])
    if slot is None or length is None or length < 1 or integer_of(loop.operands[0].operands[slot]) != 0:
        return None
    step = body.root.operands[slot]
    counts = step.opcode == "add" and slot_of(step.operands[0]) == slot and integer_of(step.operands[1]) == 1
    return (slot, length) if counts else None


def integer_of(instruction: Instruction) -> int | None:
    is_integer = instruction.shape.dtype in dtypes.INTEGERS and not instruction.shape.dims
    value = literals.uniform_value(instruction) if is_integer else None
    return None if value is None else int(value)


def slot_of(instruction: Instruction) -> int | None:
    is_element = instruction.opcode == "get-tuple-element" and instruction.operands[0].opcode == "parameter"
    return instruction.integers("index")[0] if is_element else None
