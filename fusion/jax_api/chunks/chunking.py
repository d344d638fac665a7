"""A jaxpr with loops over chunks in place of the equations around each large value."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import jax.extend.core as jex

from fusion.compat import jax_internals
from fusion.hlo.ir import Instruction
from fusion.jax_api.chunks.evaluate import Evaluator
from fusion.jax_api.chunks.loop_call import LoopCall, mesh_axes
from fusion.jax_api.chunks.primitives import describe, without_split
from fusion.jax_api.flatten import flatten
from fusion.jax_api.options import Options
from fusion.jax_api.substitute import Substitution, in_order, with_bodies
from fusion.jax_api.translate import Translation
from fusion.passes.chunks.findings import Findings
from fusion.passes.chunks.loop import Loop
from fusion.passes.chunks.rewrite import NOTABLE_BYTES, Chunker
from fusion.passes.simplify import simplify_computation
from fusion.plan.memory import stored_values


class Chunking:
    """Rewrites a jaxpr before its regions are fused, and records in `findings` what it did.

    `kernels` says whether they will be: without our kernels more values reach memory, and the chunks are smaller.
    """

    def __init__(self, options: Options, devices: int | None, kernels: bool) -> None:
        self._options, self._devices = options, devices or 1
        self._settings = options.backend().settings if kernels else None
        self.findings = Findings(options.scope.max_intermediate_bytes)

    def apply(self, closed: Any) -> Any:
        """Takes an open or a closed jaxpr, and returns the same object if it needs no loop."""
        before, original = len(self.findings.chunked), getattr(closed, "jaxpr", closed)
        if self._settings and self.findings.limit:  # the scores of attention that fuses are not stacked by a scan
            jaxpr = Substitution(self._options, self._devices).prepared(original)
        else:
            jaxpr = flatten(original, self._options)
        equations = [part for equation in jaxpr.eqns for part in without_split(with_bodies(equation, self.apply))]
        jaxpr = self._with_loops(jaxpr.replace(eqns=equations))
        if len(self.findings.chunked) == before:
            return closed
        return jaxpr if original is closed else jex.ClosedJaxpr(jaxpr, closed.consts)

    def _with_loops(self, jaxpr: jex.Jaxpr) -> jex.Jaxpr:
        limit = self.findings.limit or NOTABLE_BYTES
        candidates = (each for each in jaxpr.eqns if self.findings.limit or each.primitive.name == "dot_general")
        avals: list[Any] = [variable.aval for equation in candidates for variable in equation.outvars]
        if not (large := [aval for aval in avals if _bytes(aval) > limit]):
            return jaxpr
        is_automatic = not any(aval.sharding.mesh.explicit_axes or aval.sharding.mesh.manual_axes for aval in large)
        program, stripes = _Program(jaxpr), self._devices if is_automatic else 1
        chunker = Chunker(self.findings, partial(stored_values, settings=self._settings), program.shards, stripes)
        if not (loops := chunker.apply(program.computation)[1].values()):
            return jaxpr
        calls = [program.equation_for(loop, stripes) for loop in loops]
        producers = program.producers | {variable: call for call in calls for variable in call.outvars}
        needed = [equation for equation in jaxpr.eqns if equation.effects]
        needed += [producers[atom] for atom in jaxpr.outvars if isinstance(atom, jex.Var) and atom in producers]
        return flatten(jaxpr.replace(eqns=in_order(needed, producers)), self._options)


class _Program:
    """A flat jaxpr as a computation, with the way back from an instruction's name to its variables and equation."""

    def __init__(self, jaxpr: jex.Jaxpr) -> None:
        translation = Translation(jaxpr, partitioned=False)
        self.producers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}
        self._equations: dict[str, jex.JaxprEqn] = {}
        for atom, instruction in translation.atoms:
            if isinstance(atom, jex.Var) and atom in self.producers:
                whole = instruction.operands[0] if instruction.opcode == "get-tuple-element" else instruction
                self._equations[whole.name] = self.producers[atom]
                describe(whole, self.producers[atom])
        self.computation, survivors = simplify_computation(translation.computation)
        self._atoms: defaultdict[str, list[Any]] = defaultdict(list)  # all that have an instruction's value
        for atom, instruction in translation.atoms:
            self._atoms[survivors[instruction].name].append(atom)

    def shards(self, value: Instruction) -> tuple[int, ...]:
        if not self._atoms[value.name] or not value.shape.is_array:
            return ()
        aval = self._atoms[value.name][0].aval
        return tuple(math.prod(aval.sharding.mesh.shape[name] for name in names) for names in mesh_axes(aval))

    def equation_for(self, loop: Loop, stripes: int) -> jex.JaxprEqn:
        """A call that defines the variables of the loop's results."""
        atoms, seeds = self._atoms, self._atoms[loop.seed.name]
        indices, outputs = zip(*((n, v) for n, each in enumerate(loop.results) for v in atoms[each.name]), strict=True)
        call = LoopCall(
            loop,
            Evaluator(loop.steps, self._equations),
            stripes,
            mesh=(seeds or outputs)[0].aval.sharding.mesh,
            row_axes=[mesh_axes(seeds[0].aval)[axis] if seeds else () for axis in loop.rows.own_axes],
            step_types=[atom.aval for step in loop.steps for atom in atoms[step.name]],
            output_types=[output.aval for output in outputs],
            result_indices=indices,
        )
        operands = [atoms[operand.name][0] for operand in loop.operands]
        typed = self.producers[outputs[0]].replace(invars=operands, outvars=list(outputs))
        params = {"call_jaxpr": jax_internals.traced_like(typed, call)}
        equation: jex.JaxprEqn = typed.replace(primitive=jex.primitives.closed_call_p, params=params)
        return equation


def _bytes(aval: Any) -> int:
    is_known = type(aval).__name__ == "ShapedArray" and all(isinstance(size, int) for size in aval.shape)
    return aval.size * aval.dtype.itemsize if is_known else 0
