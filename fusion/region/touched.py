"""How much of each operand a region reads, where it slices or gathers."""

from fusion.hlo import opcodes
from fusion.hlo.ir import Instruction
from fusion.region.region import Region

_SELECTING = ("dynamic-slice", "gather", "slice")


def touched_bytes(region: Region) -> list[int]:
    """For each parameter. It is too high where windows overlap or hold part of a pad, or where indices repeat."""
    shares: dict[Instruction, float] = dict.fromkeys(region.body.instructions, 0.0)
    for value in reversed(region.body.instructions):
        is_selected = value.opcode in opcodes.MOVES or any(region.private_axes(operand) for operand in value.operands)
        for number, operand in enumerate(dict.fromkeys(value.operands)):
            share = shares[value] if is_selected and value not in region.body.results else 1.0
            # A part of a pad may hold all of its operand.
            if value.opcode == "broadcast" or (
                value.opcode in (*_SELECTING, "pad") and number == 0 and not region.is_crop(value)
            ):
                share *= value.shape.size / operand.shape.size
            shares[operand] = min(shares[operand] + share, 1.0) if region.private_axes(operand) else 1.0
    return [round(shares[parameter] * parameter.shape.bytes) for parameter in region.body.parameters]
