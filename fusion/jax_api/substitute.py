"""A jaxpr with each region replaced by a kernel call. Every other equation stays as it was."""

from collections import defaultdict
from typing import Any

import jax.extend.core as jex

from fusion.hlo.ir import post_order
from fusion.jax_api.flatten import Atom, flatten
from fusion.jax_api.kernel_call import KernelCall, kernel_p
from fusion.jax_api.translate import Translation
from fusion.passes.plan import Fusion, Plan
from fusion.passes.simplify import simplify_computation
from fusion.runtime import jax_internals

# Their jaxprs run as ordinary device code. Those of a custom reducer or a Pallas kernel do not.
_WITH_BODIES = ("cond", "jit", "remat2", "scan", "shard_map", "while")


class Substitution:
    """Records in `plan` what it fuses and what it misses."""

    def __init__(self, plan: Plan, interpreted: bool) -> None:
        self._plan, self._interpreted = plan, interpreted

    def apply(self, closed: Any, partitioned: bool) -> Any:
        """Takes an open or a closed jaxpr, and returns the same object if nothing in it fuses.

        XLA would gather a `partitioned` program's operands for a custom call, so that is left to XLA.
        """
        before = len(self._plan.fusions)
        original = getattr(closed, "jaxpr", closed)
        jaxpr = flatten(original)
        equations = [self._within(equation, partitioned) for equation in jaxpr.eqns]
        if not partitioned:
            equations = self._with_kernels(jaxpr, equations)
        if len(self._plan.fusions) == before:
            return closed
        fused = jax_internals.without_dead_code(jaxpr.replace(eqns=equations))
        return fused if original is closed else jex.ClosedJaxpr(fused, closed.consts)

    def _within(self, equation: jex.JaxprEqn, partitioned: bool) -> jex.JaxprEqn:
        if equation.primitive.name not in _WITH_BODIES or jax_internals.is_placed(equation):
            return equation

        def visit(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(visit, value))
            return self.apply(value, partitioned) if isinstance(value, jex.Jaxpr | jex.ClosedJaxpr) else value

        fused: jex.JaxprEqn = equation.replace(params={key: visit(value) for key, value in equation.params.items()})
        return fused

    def _with_kernels(self, jaxpr: jex.Jaxpr, equations: list[jex.JaxprEqn]) -> list[jex.JaxprEqn]:
        translation = Translation(jaxpr)
        computation, survivors = simplify_computation(translation.computation)
        atoms: defaultdict[str, list[Atom]] = defaultdict(list)  # all that have an instruction's value
        for atom, instruction in translation.atoms:
            atoms[survivors[instruction].name].append(atom)
        producers = {variable: equation for equation in equations for variable in equation.outvars}
        for fusion in self._plan.add_computation(computation):
            kernel = self._kernel_equation(fusion, atoms, producers)
            producers |= dict.fromkeys(kernel.outvars, kernel)
        return _in_order(equations, producers)

    def _kernel_equation(
        self, fusion: Fusion, atoms: dict[str, list[Atom]], producers: dict[jex.Var, jex.JaxprEqn]
    ) -> jex.JaxprEqn:
        indices, outputs = zip(
            *((i, v) for i, name in enumerate(fusion.match.results) for v in atoms[name]), strict=True
        )
        call = KernelCall(fusion, self._plan.device, self._interpreted, indices, tuple(v.aval for v in outputs))
        kernel: jex.JaxprEqn = producers[outputs[0]].replace(
            invars=[atoms[name][0] for name in fusion.match.operands],
            outvars=list(outputs),
            primitive=kernel_p,
            params={"call": call},
        )
        return kernel


def _in_order(equations: list[jex.JaxprEqn], producers: dict[jex.Var, jex.JaxprEqn]) -> list[jex.JaxprEqn]:
    """The equations that `producers` keeps, each after its inputs, and effects in their original order."""
    effectful = [equation for equation in equations if equation.effects]
    previous_effect = dict(zip(effectful[1:], effectful, strict=False))

    def predecessors(equation: jex.JaxprEqn) -> list[jex.JaxprEqn]:
        found = [producers.get(atom) for atom in equation.invars if isinstance(atom, jex.Var)]
        return [earlier for earlier in (previous_effect.get(equation), *found) if earlier]

    return list(post_order((producers[e.outvars[0]] if e.outvars else e for e in equations), predecessors))
