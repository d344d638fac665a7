"""A name for a region, for reports and kernel names. Nothing is decided by it."""

from fusion.hlo import opcodes, reducers
from fusion.hlo.ir import Instruction, post_order
from fusion.match.candidate import Candidate


def pattern_name(match: Candidate) -> str:
    region = match.region
    if region.contractions:
        return "convolution" if region.windowed else "attention-backward" if match.is_backward else "attention"
    instructions = region.body.instructions
    present = {instruction.opcode for instruction in instructions}
    reductions = [instruction for instruction in instructions if instruction.opcode == "reduce"]
    sums = [r for r in reductions if reducers.combiner(r) == "add" and not region.is_partial(r)]
    summed = [_nearby_operations(reduce.operands[0]) for reduce in sums]
    sums_over_rows = any(region.is_partial(r) and region.keeps_columns(r) for r in reductions)
    exponentials = sum(any(i.opcode in ("exponential", "exp2") for i in operations) for operations in summed)
    squares = sum(any(map(_is_square, operations)) for operations in summed)
    is_norm = squares and present & {"rsqrt", "sqrt", "power"}
    if exponentials and is_norm:
        return "chain"
    if exponentials and "log" not in present:
        return "softmax" if len(sums) == exponentials else "softmax-backward"
    if exponentials:
        has_labels = any(instruction.opcode in ("gather", "scatter") for instruction in match.covered)
        if has_labels or (len(sums) > exponentials and not all(map(region.keeps_columns, region.body.results))):
            return "cross-entropy"
        return "log-softmax" if any(map(region.keeps_columns, region.body.results)) else "logsumexp"
    if is_norm:
        is_centred = "subtract" in present and len(sums) > squares
        is_backward = sums_over_rows or len(sums) > squares * (2 if is_centred else 1)
        return ("layer-norm" if is_centred else "rms-norm") + ("-backward" if is_backward else "")
    return "norm-backward" if sums_over_rows else "normalization"


def _nearby_operations(value: Instruction) -> list[Instruction]:
    """The value, and what it merely moves, converts or masks."""

    def inputs_of(instruction: Instruction) -> tuple[Instruction, ...]:
        passes_on = instruction.opcode in opcodes.VIEWS or instruction.opcode in ("convert", "select")
        return instruction.operands if passes_on else ()

    return list(post_order([value], inputs_of))


def _is_square(instruction: Instruction) -> bool:
    return instruction.opcode == "multiply" and instruction.operands[0] is instruction.operands[1]
