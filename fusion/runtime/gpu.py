"""Launching kernels on a GPU, as jax-triton custom calls."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
import triton

from fusion.emit.kernel import ENABLE_FP_FUSION, Config, Kernel, Launch
from fusion.hlo.errors import FusionError
from fusion.runtime.arrays import Array, numpy_dtype
from fusion.runtime.loading import load_source
from fusion.target.devices import Device, compute_capability

_NUM_STAGES = 1  # row kernels have no dot to pipeline loads into


def attached_architecture() -> str | None:
    """That of JAX's default device, if it is a GPU."""
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return None
    capability = str(device.compute_capability)  # such as "9.0" or "gfx942"
    return capability.split(":")[0] if capability.startswith("gfx") else f"sm_{capability.replace('.', '')}"


def call_kernel(
    kernel: Kernel, operands: Sequence[jax.Array], device: Device, config: int | None = None
) -> list[jax.Array]:
    """Trace the kernel's launches. They are autotuned, unless `config` picks one configuration."""

    def launcher(launch: Launch, inputs: list[jax.Array]) -> list[jax.Array]:
        configs = launch.configs if config is None else (launch.configs[config % len(launch.configs)],)
        programs = {tuple(each.constants.values()): each.programs for each in configs}
        outputs = [jax.ShapeDtypeStruct(b.stored_dims, numpy_dtype(b.shape.dtype)) for b in launch.outputs]
        triton_call = _jax_triton().triton_call
        options: dict[str, Any] = {"enable_fp_fusion": ENABLE_FP_FUSION}
        if "out_type" in inspect.signature(triton_call).parameters:  # from jax-triton 0.4
            options = {"out_type": outputs, "backend_options": options}
        else:
            options["out_shape"] = outputs
        results: list[jax.Array] = triton_call(
            *inputs,
            kernel=_autotuned(load_source(kernel.source)[launch.function], configs),
            grid=lambda constants: (programs[tuple(constants[name] for name in configs[0].constants)],),
            name=launch.function,
            compute_capability=compute_capability(device) or None,
            **options,
        )
        return results

    return kernel.run(operands, launcher)


def run_on_gpu(kernel: Kernel, operands: Sequence[Array], config: int, *, device: Device) -> list[Array]:
    with jax.enable_x64(True):
        results = jax.jit(lambda *arrays: call_kernel(kernel, arrays, device, config))(*operands)
        return [np.asarray(result) for result in results]


def _autotuned(function: Any, configs: Sequence[Config]) -> Any:
    choices = [triton.Config(c.constants, num_warps=c.tile.warps, num_stages=_NUM_STAGES) for c in configs]
    return triton.autotune(choices, key=[])(function)


@cache
def _jax_triton() -> Any:
    try:
        import jax_triton
    except ImportError as error:
        raise FusionError(
            "compiling for a GPU needs JAX's GPU plugin: pip install 'jax[cuda13]', or 'jax[rocm7-local]' for AMD"
        ) from error
    return jax_triton
