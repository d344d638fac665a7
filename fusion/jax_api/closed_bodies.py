"""The reductions in jaxprs that no kernel may enter, which a report still has to list."""

import jax.extend.core as jex

from fusion.compat import jax_internals
from fusion.hlo.reducing import reduces
from fusion.jax_api.translate import Translation
from fusion.match.remarks import Missed, Obstacle, RemarkCode
from fusion.plan.plan import FusionPlan


def record_closed_bodies(plan: FusionPlan, equation: jex.JaxprEqn) -> None:
    """Add those inside `equation` to the plan's misses."""
    pending = _bodies(equation)
    while pending:
        body = pending.pop()
        pending += [inner for each in body.eqns for inner in _bodies(each)]
        computation = Translation(body, partitioned=False).computation
        if found := [Missed(each, _obstacle(equation)) for each in computation.instructions if reduces(each)]:
            plan.missed += found
            plan.computations.append(computation)


def _obstacle(equation: jex.JaxprEqn) -> Obstacle:
    name = equation.primitive.name
    if name == "compute_on" or jax_internals.is_placed(equation):
        reason = f"it is inside a {name} with a placement or XLA metadata, which a kernel would lose"
        return Obstacle(RemarkCode.ANNOTATED, reason)
    return Obstacle(RemarkCode.NESTED, f"it is inside a {name}, which JAX lowers by its own rule")


def _bodies(equation: jex.JaxprEqn) -> list[jex.Jaxpr]:
    """Those that XLA runs as they are. A solver's other jaxprs serve its derivatives."""
    name, params = equation.primitive.name, equation.params
    if name in ("pallas_call", "fusion_call"):  # a kernel already, and a `fusion.jit` with a report of its own
        return []
    values = [params["jaxprs"].solve] if name == "custom_linear_solve" else params.values()
    flat = [each for value in values for each in (value if isinstance(value, tuple) else (value,))]
    opened = (each.jaxpr if isinstance(each, jex.ClosedJaxpr) else each for each in flat)
    return [each for each in opened if isinstance(each, jex.Jaxpr)]
