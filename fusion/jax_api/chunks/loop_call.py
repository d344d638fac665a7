"""One loop as a function for JAX to trace. Each device of an explicit mesh runs it on its own rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from fusion.jax_api.chunks.evaluate import Evaluator
from fusion.jax_api.chunks.scan import Arrays, scan_chunks, varying_like
from fusion.jax_api.evaluate import reduce_with
from fusion.passes.chunks.loop import Loop


def mesh_axes(aval: Any) -> list[tuple[str, ...]]:
    """The explicit axes that divide each dimension."""
    entries = [*aval.sharding.spec, *[None] * aval.ndim][: aval.ndim]
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]


@dataclass(frozen=True, slots=True, eq=False)
class LoopCall:
    """Takes a loop's operands, and gives a value for each of `output_types`."""

    loop: Loop
    evaluator: Evaluator
    stripes: int  # see `scan_chunks`
    mesh: Any
    row_axes: Sequence[tuple[str, ...]]  # the explicit axes that divide each dimension of the rows
    op_types: Sequence[Any]
    output_types: Sequence[Any]
    result_indices: Sequence[int]  # duplicates in the jaxpr are one result of the loop, so each output names its own

    def __call__(self, *operands: jax.Array) -> Arrays:
        if not (mesh := self.mesh).explicit_axes:
            return self._run(*operands)
        # On explicit axes, every reshape and pad around the loop would have to state its sharding.
        shardings = [NamedSharding(mesh, aval.sharding.spec) for aval in self.output_types]
        with jax.sharding.use_abstract_mesh(mesh):
            return list(jax.sharding.auto_axes(self._run, axes=mesh.explicit_axes, out_sharding=shardings)(*operands))

    def _run(self, *operands: jax.Array) -> Arrays:
        outputs = self._on_each_device(self.evaluator.run(self.loop.before, operands))
        results = self.evaluator.run(self.loop.after, outputs)
        return [varying_like(results[n], aval) for n, aval in zip(self.result_indices, self.output_types, strict=True)]

    def _on_each_device(self, inputs: Arrays) -> Arrays:
        """The sums cross devices once, after the loop. Mesh axes that divide a row, not the rows, are left to XLA."""
        loop = self.loop
        mesh = self.mesh
        row_axes = self.row_axes
        peers = tuple(name for names in row_axes for name in names)
        used = {name for aval in self.op_types for names in mesh_axes(aval) for name in names}
        manual = {name for name in mesh.explicit_axes if name in peers or name not in used or mesh.shape[name] == 1}

        def on_shard(*shards: jax.Array) -> Arrays:
            outputs = scan_chunks(loop, partial(self.evaluator.run, loop.body), self.stripes, shards)
            return list(map(partial(_across_devices, peers), outputs, loop.combiners))

        if not manual:
            return on_shard(*inputs)
        of_rows = PartitionSpec(*(names or None for names in row_axes))
        whole = PartitionSpec()
        per_shard: Any = jax.shard_map(
            on_shard,
            axis_names=manual,
            in_specs=tuple(of_rows if has_rows else whole for has_rows in loop.has_rows),
            out_specs=[whole if combiner else of_rows for combiner in loop.combiners],
            check_vma=False,
        )
        return list(per_shard(*inputs))


def _across_devices(peers: tuple[str, ...], output: jax.Array, combiner: str | None) -> jax.Array:
    if not combiner or not peers:
        return output
    if combiner == "add":
        total: jax.Array = lax.psum(output, peers)
        return total
    return reduce_with(combiner, lax.all_gather(output, peers), [0])
