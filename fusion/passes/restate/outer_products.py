"""A dot that contracts nothing, as `einsum("bhqk,h->bhqk")` gives, restated as a multiplication."""

from fusion.hlo import dtypes
from fusion.hlo.builder import Builder
from fusion.hlo.dots import sides
from fusion.hlo.ir import Instruction
from fusion.passes.restate.finite import as_select
from fusion.target.products import product_objection


def as_multiplication(dot: Instruction, builder: Builder) -> Instruction | None:
    if dot.integers("lhs_contracting_dims") or "algorithm" in dot.attributes or product_objection(dot):
        return None
    dtype = dot.shape.dtype
    if not all(each.shape.dtype == dtype or dtypes.widens_exactly(each.shape.dtype, dtype) for each in dot.operands):
        return None
    factors = []
    done = len(sides(dot)[0].batch)
    for operand, side in zip(dot.operands, sides(dot), strict=True):
        ordered = builder.convert(builder.transpose(operand, side.batch + side.free), dtype)
        kept = [*range(len(side.batch)), *range(done, done + len(side.free))]
        factors.append(builder.broadcast(ordered, dot.shape.dims, kept))
        done += len(side.free)
    product = Instruction(dot.name, dot.shape, "multiply", tuple(factors))
    return as_select(product, builder) or builder.keep(product)
