"""The pipeline's stages for a jaxpr."""

from collections.abc import Collection
from dataclasses import dataclass

import jax.extend.core as jex

from fusion.hlo.ir import Computation
from fusion.jax_api.bodies import bodies_of, with_bodies, with_nested
from fusion.jax_api.chunks.chunking import with_loops
from fusion.jax_api.flatten import flatten
from fusion.jax_api.options import Backend, Options
from fusion.jax_api.scans import localize_scores
from fusion.jax_api.substitute import Substitution
from fusion.jax_api.translate import Translation, shape_of
from fusion.passes.chunks.rewrite import Chunker
from fusion.plan.plan import FusionPlan
from fusion.plan.planner import Planner


@dataclass(frozen=True, slots=True)
class JaxprFrontEnd:
    """The `FrontEnd` of `fusion.jit` and of its `explain`."""

    options: Options
    backend: Backend
    devices: int | None  # that the program runs on; None before lowering
    donated: Collection[int] | None = None  # the numbers of the donated inputs, if the jaxpr is the whole program
    explains: bool = False  # a report names the logits that a limit would remove, which takes another translation

    def flattened(self, jaxpr: jex.Jaxpr, plan: FusionPlan) -> jex.Jaxpr:
        return flatten(jaxpr, self.options)

    def localized(self, jaxpr: jex.Jaxpr, plan: FusionPlan) -> jex.Jaxpr:
        def unfused(body: jex.Jaxpr) -> set[jex.Var]:
            return Substitution(Planner(plan.settings), self.backend, self.devices).unfused(body)

        jaxpr = localize_scores(jaxpr, unfused)
        equations = [with_bodies(equation, lambda body: self.localized(body, plan)) for equation in jaxpr.eqns]
        localized: jex.Jaxpr = jaxpr.replace(eqns=equations)
        return localized

    def loop_state(self, jaxpr: jex.Jaxpr) -> int:
        total = 0
        for equation in jaxpr.eqns:
            if equation.primitive.name == "scan":
                total += sum(shape_of(atom.aval).bytes for atom in (*equation.invars, *equation.outvars))
            else:
                total += sum(map(self.loop_state, bodies_of(equation)))
        return total

    def chunked(self, jaxpr: jex.Jaxpr, chunker: Chunker) -> jex.Jaxpr:
        if chunker.findings.limit is None and not self.explains:
            return jaxpr
        return with_loops(jaxpr, chunker, self.options, self.devices or 1)

    def fused(self, jaxpr: jex.Jaxpr, planner: Planner) -> jex.Jaxpr:
        return Substitution(planner, self.backend, self.devices).apply(jaxpr, self.donated)

    def computations(self, jaxpr: jex.Jaxpr) -> list[Computation]:
        return [Translation(each, partitioned=False).computation for each in with_nested([jaxpr])]
