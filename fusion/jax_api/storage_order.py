"""The order in memory of values that a kernel writes and only kernels or matrix products read.

A custom call's layouts are fixed, so XLA cannot choose them as it does for its own kernels.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax.extend.core as jex

from fusion.hlo.ir import Instruction
from fusion.jax_api.region_call import region_p
from fusion.region.axes import leaves_the_plane, storage_digits
from fusion.region.copies import with_layouts
from fusion.region.region import Region

Order = tuple[int, ...]  # axes, major to minor


def with_storage_orders(jaxpr: jex.Jaxpr) -> jex.Jaxpr:
    readers: defaultdict[jex.Var, list[jex.JaxprEqn]] = defaultdict(list)
    for equation in jaxpr.eqns:
        for atom in equation.invars:
            if isinstance(atom, jex.Var):
                readers[atom].append(equation)
    outputs = {atom for atom in jaxpr.outvars if isinstance(atom, jex.Var)}
    orders: dict[jex.Var, Order] = {}

    def reordered(equation: jex.JaxprEqn) -> jex.JaxprEqn:
        call = equation.params["call"]
        region: Region = call.fusion.region
        operands = zip(region.body.parameters, equation.invars, strict=True)
        region = with_layouts(
            region, {value: orders[a] for value, a in operands if isinstance(a, jex.Var) and a in orders}
        )
        chosen = {}
        for result, variables in zip(region.body.results, call.outputs_by_result(equation), strict=True):
            if outputs.isdisjoint(variables) and (order := _best_order(region, result, variables, readers)):
                chosen[result] = order
                orders.update(dict.fromkeys(variables, order))
        if (region := with_layouts(region, chosen)) is call.fusion.region:
            return equation
        fusion = replace(call.fusion, region=region, schedule=call.backend.settings.schedule(region))
        changed: jex.JaxprEqn = equation.replace(params={"call": replace(call, fusion=fusion)})
        return changed

    result: jex.Jaxpr = jaxpr.replace(eqns=[reordered(e) if e.primitive is region_p else e for e in jaxpr.eqns])
    return result


def _best_order(
    region: Region, result: Instruction, variables: Sequence[jex.Var], readers: Mapping[jex.Var, list[jex.JaxprEqn]]
) -> Order | None:
    """None for row-major. The minor axis always stays, so that no reader loses its contiguous accesses."""
    axis_map = region.map_of(result)
    if region.windowed or leaves_the_plane(axis_map) or not region.space.is_full(axis_map):
        return None
    wanted: set[Order | None] = set()
    for variable in variables:
        for reader in readers[variable]:
            if reader.primitive.name == "dot_general":
                # XLA transposes a product's operand unless its batch axes come first.
                batch = reader.params["dimension_numbers"][1][reader.invars[0] is not variable]
                wanted.add((*batch, *(axis for axis in range(result.shape.rank) if axis not in batch)))
            elif reader.primitive is not region_p or reader.params["call"].fusion.region.windowed:
                return None
    order, *others = wanted or {_like_an_operand(region, result)}
    return order if order and not others and order[-1] == max(order) and order != tuple(sorted(order)) else None


def _like_an_operand(region: Region, result: Instruction) -> Order | None:
    """The order in which the result could take an operand's buffer."""
    axis_map = region.map_of(result)
    for operand in region.body.parameters:
        if operand.shape.dtype == result.shape.dtype and operand.shape.size == result.shape.size:
            stored = [region.map_of(operand)[axis] for axis in operand.shape.major_to_minor]
            place = {axis: stored.index(digits) if digits in stored else -1 for axis, digits in enumerate(axis_map)}
            order = tuple(sorted(place, key=place.__getitem__))
            laid_out = replace(result.shape, layout=order[::-1])
            if storage_digits(laid_out, axis_map) == storage_digits(operand.shape, region.map_of(operand)):
                return order
    return None
