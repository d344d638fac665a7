"""Which operands of a kernel leave a buffer that a result can take, with no copy added by XLA."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import jax.extend.core as jex

from fusion.hlo.ir import post_order
from fusion.jax_api.flatten import Atom

# XLA may give their results the buffers of their operands.
_VIEWS = frozenset(
    """
    bitcast_convert_type broadcast_in_dim convert_element_type copy device_put expand_dims layout_constraint name
    optimization_barrier pvary reshape reshard sharding_constraint squeeze stop_gradient transpose
    """.split()  # noqa: SIM905
)
# XLA may recompute any other reader inside a later loop, which keeps the operand alive.
_RUN_ONCE = ("conv_general_dilated", "dot_general", "fusion_region")


class Liveness:
    def __init__(self, jaxpr: jex.Jaxpr, donated: Collection[jex.Var] | None) -> None:
        """`donated` is None for a jaxpr that is not the whole program, whose outputs may have buffers already."""
        self._donated = donated
        self._producers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}
        self._positions = {equation: position for position, equation in enumerate(jaxpr.eqns)}
        self._owners: dict[jex.Var, Atom] = {}
        self._readers: defaultdict[jex.Var, list[jex.JaxprEqn]] = defaultdict(list)
        for equation in jaxpr.eqns:
            if _is_view(equation):
                self._owners |= zip(equation.outvars, map(self._owner, equation.invars), strict=True)
            else:
                for owner in self._buffers(equation.invars):
                    self._readers[owner].append(equation)
        self._outputs = self._buffers(jaxpr.outvars)

    def may_reuse(self, kernel: jex.JaxprEqn, operand: Atom, results: Sequence[jex.Var]) -> bool:
        """`results` are the outputs of `kernel` that have one value."""
        owner = self._owner(operand)
        if not isinstance(owner, jex.Var) or _bytes(owner) != _bytes(results[0]) or not self._dies_in(kernel, owner):
            return False
        is_temporary = owner in self._producers and not any(jex.jaxprs_in_params(self._producers[owner].params))
        if not any(result in self._outputs for result in results):
            return is_temporary
        if self._donated is None:
            return False
        # An output lands in a donated buffer of its size, which may be in use when a temporary is written.
        homes = [variable for variable in self._donated if _bytes(variable) == _bytes(owner)]
        rivals = [output for output in self._outputs if _bytes(output) == _bytes(owner)]
        return homes == [owner] and len(rivals) == 1 if homes else is_temporary

    def _dies_in(self, kernel: jex.JaxprEqn, owner: jex.Var) -> bool:
        others = list(self._readers[owner])
        others.remove(kernel)
        if owner in self._outputs or kernel in others or any(e.primitive.name not in _RUN_ONCE for e in others):
            return False
        first = min(map(self._positions.__getitem__, [kernel, *others]))

        def inputs(equation: jex.JaxprEqn) -> list[jex.JaxprEqn]:
            found = (self._producers.get(atom) for atom in equation.invars if isinstance(atom, jex.Var))
            return [producer for producer in found if producer and self._positions[producer] >= first]

        return set(others) <= set(post_order([kernel], inputs))

    def _owner(self, atom: Atom) -> Atom:
        return self._owners.get(atom, atom) if isinstance(atom, jex.Var) else atom

    def _buffers(self, atoms: Sequence[Atom]) -> list[jex.Var]:
        return [owner for owner in map(self._owner, atoms) if isinstance(owner, jex.Var)]


def _is_view(equation: jex.JaxprEqn) -> bool:
    return equation.primitive.name in _VIEWS and [*map(_bytes, equation.invars)] == [*map(_bytes, equation.outvars)]


def _bytes(atom: Atom) -> object:
    """None for what is no array; symbolic for one of symbolic size."""
    aval = atom.aval
    return aval.size * aval.dtype.itemsize if hasattr(aval, "size") and hasattr(aval, "dtype") else None
