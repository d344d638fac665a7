"""A region on an explicit mesh, where each value's type says how it is sharded."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from fusion.hlo.ir import Instruction
from fusion.jax_api.shard import Launcher, Shard, precedence
from fusion.region.axes import Digit
from fusion.region.factors import Factors
from fusion.region.region import Region


class _MeshAxes:
    """The division that follows one value's sharding."""

    def __init__(self, region: Region, factors: Factors, value: Instruction, sharding: Any) -> None:
        self._axes: dict[Digit, tuple[str, ...]] = {}
        self.counts: dict[Digit, int] = {}
        for digits, entry in zip(region.map_of(value), sharding.spec, strict=False):
            pending = list(factors.of_dimension(digits))
            for axis in (entry,) if isinstance(entry, str) else entry or ():
                if (size := sharding.mesh.shape[axis]) == 1:
                    continue
                factor = pending[0]
                count = self.counts.get(factor, 1) * size
                if factor not in factors.divisible or factor.size % count:
                    break
                self.counts[factor] = count
                self._axes[factor] = (*self._axes.get(factor, ()), axis)
                if count == factor.size:
                    del pending[0]

    def index(self, factor: Digit) -> jax.Array:
        return lax.axis_index(self._axes[factor])

    def peers(self, factors: Sequence[Digit]) -> dict[str, Any]:
        return {"axis_name": tuple(axis for factor in factors for axis in self._axes[factor])}

    def spec(self, pieces: Sequence[Digit]) -> PartitionSpec:
        return PartitionSpec(*map(self._axes.get, pieces))


def run_on_explicit_mesh(
    region: Region, operands: Sequence[jax.Array], launcher: Launcher, mesh: Any, result_types: Sequence[Any]
) -> list[jax.Array]:
    """The results have the shardings that the division gives them; the caller moves them if it wants others."""
    factors = Factors(region)
    parameters = region.body.parameters
    results = region.body.results
    division = _division(region, factors, [*map(jax.typeof, operands), *result_types])
    operand_specs = tuple(division.spec(factors.of_value(value)) for value in parameters)
    per_shard: Any = jax.shard_map(
        lambda *arrays: Shard(region, factors, division, launcher).run(arrays),
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=operand_specs,
        out_specs=[division.spec(factors.of_value(result)) for result in results],
        check_vma=False,
    )
    inputs = zip(operands, parameters, operand_specs, strict=True)
    outputs: list[jax.Array] = per_shard(*(reshaped(x, factors.dims(v), mesh, spec) for x, v, spec in inputs))
    return outputs


def shard_of(region: Region, types: Sequence[Any], launcher: Launcher) -> Shard:
    """`types` are those of the operands and then of the results."""
    factors = Factors(region)
    return Shard(region, factors, _division(region, factors, types), launcher)


def _division(region: Region, factors: Factors, types: Sequence[Any]) -> _MeshAxes:
    typed = zip([*region.body.parameters, *region.body.results], types, strict=True)
    candidates = [(value, _MeshAxes(region, factors, value, aval.sharding)) for value, aval in typed]
    return max(candidates, key=lambda entry: precedence(region, entry[0], entry[1].counts))[1]


def reshaped(array: jax.Array, dims: Sequence[int], mesh: Any, spec: PartitionSpec) -> jax.Array:
    sharding = NamedSharding(mesh, spec)
    moved: jax.Array = jax.sharding.reshard(lax.reshape(array, dims, out_sharding=sharding), sharding)
    return moved
