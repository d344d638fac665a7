"""A dot that contracts nothing, as `einsum("bhqk,h->bhqk")` gives, restated as a multiplication."""

from fusion.hlo import dtypes
from fusion.hlo.builder import Builder
from fusion.hlo.dots import sides
from fusion.hlo.ir import Instruction
from fusion.target.products import product_objection


def restated_outer_product(builder: Builder, dot: Instruction) -> Instruction | None:
    if dot.integers("lhs_contracting_dims") or "algorithm" in dot.attributes or dot.is_annotated:
        return None
    dtype, types = dot.shape.dtype, {operand.shape.dtype for operand in dot.operands}
    if product_objection(dot) or not all(each == dtype or dtypes.widens_exactly(each, dtype) for each in types):
        return None
    factors, done = [], len(sides(dot)[0].batch)
    for operand, side in zip(dot.operands, sides(dot), strict=True):
        ordered = builder.convert(builder.transpose(operand, side.batch + side.free), dtype)
        kept = [*range(len(side.batch)), *range(done, done + len(side.free))]
        factors.append(builder.broadcast(ordered, dot.shape.dims, kept))
        done += len(side.free)
    return builder.add("multiply", dot.shape, *factors)
