"""Choosing, value by value, the cheapest exponential that meets the numerics rule."""

from fusion.hlo import dtypes
from fusion.hlo.ir import Instruction
from fusion.hlo.literals import splat_value
from fusion.passes.float_normalization import is_discontinuous
from fusion.schedule.loops import LoopPlan


def coarse_values(plan: LoopPlan) -> set[Instruction]:
    """The f32 values whose last bits no result can show, because every way out of the kernel rounds them off.

    A fast exponential errs by about `|x|` ulps of f32. A 16-bit result or a TF32 product loses far more.
    """
    body = plan.region.body
    users, results = body.users(), set(body.results)
    shown: set[Instruction] = set()
    for value in reversed(body.instructions):
        contraction = plan.contractions.get(value)
        if value.shape.dtype in dtypes.NARROW_FLOATS or (contraction and contraction.compute_type != "f32"):
            is_shown = False
        else:
            is_shown = value in results or any(user in shown for user in users[value])
        if is_shown or (is_discontinuous(value) and not _is_a_guard(value)):
            shown.add(value)
    return {value for value in body.instructions if value.shape.dtype == "f32" and value not in shown}


def _is_a_guard(step: Instruction) -> bool:
    """A test for a sign or an infinity, which a small relative error cannot change."""
    return step.opcode in ("is-finite", "sign") or any(splat_value(operand) == 0 for operand in step.operands)
