"""Prints the keys under which JAX's persistent cache looks up some GPU programs. Takes a folder and an order.

An executable for an absent GPU cannot be loaded, so the keys are as far as a test without one can see.
"""

import sys

import jax
from jax._src import compilation_cache
from jax.sharding import AxisType

import fusion
from fusion.bench.absent_gpu import absent_h100s, compile_for_h100
from tests.jax_api.sharded_cases import CASES, mesh_of


def main(folder, order):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    keys = []
    compilation_cache.is_cache_used = lambda _: True
    compilation_cache.get_executable_and_time = lambda key, *_: keys.append(key) or (None, None)
    compilation_cache.put_executable_and_time = lambda *_: None
    case = CASES["rows"]

    def scaled_by(factor):
        return fusion.jit(lambda x, scale: factor * case.function(x, scale), device="h100", strict=True)

    def on_mesh(kind, factor):
        return scaled_by(factor).lower(*case.types(mesh_of(absent_h100s(4), kind))).compile()

    programs = {
        "one device": lambda: compile_for_h100(scaled_by(2), *case.arguments),
        "explicit": lambda: on_mesh(AxisType.Explicit, 2),
        "automatic": lambda: on_mesh(AxisType.Auto, 2),
        "automatic, another constant inside the kernel": lambda: on_mesh(AxisType.Auto, 3),
    }
    for name in list(programs)[:: 1 if order == "forwards" else -1]:
        programs[name]()
        print(name, keys.pop())


if __name__ == "__main__":
    main(*sys.argv[1:])
