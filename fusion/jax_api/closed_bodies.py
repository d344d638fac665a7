"""The reductions in jaxprs that no kernel may enter, which a report still has to list."""

import jax.extend.core as jex

from fusion.compat import jax_internals
from fusion.hlo.reducing import reduces
from fusion.jax_api.bodies import bodies_of, with_nested
from fusion.jax_api.translate import Translation
from fusion.match.remarks import Missed, Obstacle, RemarkCode
from fusion.plan.plan import FusionPlan


def record_closed_bodies(plan: FusionPlan, equation: jex.JaxprEqn) -> None:
    """Add those inside `equation` to the plan's misses."""
    for body in with_nested(bodies_of(equation)):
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
