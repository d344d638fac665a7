"""One of two `jax.distributed` processes, each with two CPU devices. Takes the coordinator's port and its rank."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding

from tests.jax_api.sharded_cases import CASES, mesh_of
from tests.jax_api.support import interpreted

PROGRAMS = [(AxisType.Explicit, "weight gradient"), (AxisType.Explicit, "reduced axis"), (AxisType.Auto, "rows")]


def main(port, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    for kind, name in PROGRAMS:
        case, mesh = CASES[name], mesh_of(jax.devices(), kind)
        arguments = [
            jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)
            for x, spec in zip(case.arguments, case.specs, strict=True)
        ]
        want = jax.device_get(jax.jit(case.function)(*case.arguments))
        with jax.set_mesh(mesh):
            fused = interpreted(case.function)
            assert fused.explain(*arguments).fusions
            got = fused(*arguments)
        for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            for shard in ours.addressable_shards:
                np.testing.assert_allclose(shard.data, theirs[shard.index], rtol=1e-5, atol=1e-5)
    jax.distributed.shutdown()
    print(f"{len(PROGRAMS)} programs agree")


if __name__ == "__main__":
    main(*sys.argv[1:])
