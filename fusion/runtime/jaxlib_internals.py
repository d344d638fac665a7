"""Every use of a private jaxlib name."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxlib import _hlo, _jax, xla_client

from fusion.runtime.arrays import Array


def compile_hlo_for_cpu(text: str) -> Callable[[Sequence[Array]], list[Array]]:
    """XLA:CPU's executable for HLO text, computing what the text says and nothing faster."""
    proto = _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    stablehlo = _jax.mlir.xla_computation_to_mlir_module(_hlo.XlaComputation(proto))
    device = jax.local_devices(backend="cpu")[0]
    options: Any = xla_client.CompileOptions()
    # The algebraic simplifier changes values too: it makes `mask * NaN` zero.
    options.env_option_overrides = [
        ("xla_allow_excess_precision", False),
        ("xla_disable_hlo_passes", "algsimp"),
    ]
    options.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id]]))
    executable = device.client.compile_and_load(stablehlo, xla_client.DeviceList((device,)), options)

    def run(arguments: Sequence[Array]) -> list[Array]:
        with jax.enable_x64(True):
            results = executable.execute([jax.device_put(argument, device) for argument in arguments])
            return [np.asarray(result) for result in results]

    return run
