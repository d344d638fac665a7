"""The element type that labels a fusion."""

from fusion.hlo import dtypes
from fusion.hlo.ir import post_order
from fusion.region.region import Region


def row_type(region: Region) -> str:
    """The type in which its rows are stored, whatever else is fused in beside them; or what its last products read.

    `region` has the types that the user wrote. Rows that are made from integers have the type that is reduced.
    """
    if region.contractions:
        last = region.outer_dots or region.contractions[-1:]
        largest = (max(product.operands, key=lambda operand: operand.shape.size) for product in last)
        return min((operand.shape.dtype for operand in largest), key=dtypes.bits)
    rows = [instruction.operands[0] for instruction in region.body.instructions if instruction.opcode == "reduce"]
    row = next((each for each in rows if each.shape.dtype in dtypes.FLOATS), rows[0])  # not a count of a mask
    stored = (
        value.shape.dtype
        for value in post_order([row], lambda instruction: instruction.operands)
        if value.opcode == "parameter" and value.shape.size == row.shape.size and value.shape.dtype in dtypes.FLOATS
    )
    return next(stored, row.shape.dtype)
