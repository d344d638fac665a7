"""Launching kernels on a GPU, as jax-triton custom calls."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import triton
from jax.extend.core import Primitive
from jax.interpreters import mlir

from fusion.emit.kernel import ENABLE_FP_FUSION, Buffer, Config, Kernel, Launch
from fusion.runtime import jaxlib_internals
from fusion.runtime.arrays import Array, numpy_dtype
from fusion.runtime.loading import load_source
from fusion.target.devices import Device, compute_capability


def attached_architecture() -> str | None:
    """That of JAX's default device, if it is a GPU."""
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return None
    capability = str(device.compute_capability)  # such as "9.0" or "gfx942"
    return capability.split(":")[0] if capability.startswith("gfx") else f"sm_{capability.replace('.', '')}"


def missing_plugin(platform: str) -> str | None:
    """What to install to compile for `cuda` or `rocm`; None if it is there."""
    if jaxlib_internals.has_triton_call(platform):
        return None
    name, extra = ("CUDA", "cuda13") if platform == "cuda" else ("ROCm", "rocm7-local")
    return f"compiling for a {name} GPU needs JAX's {name} plugin: pip install 'jax[{extra}]=={jax.__version__}'"


def call_kernel(
    kernel: Kernel,
    operands: Sequence[jax.Array],
    device: Device,
    config: int | None = None,
    overwritten: Mapping[Buffer, Buffer] | None = None,
) -> list[jax.Array]:
    """Trace the kernel's launches. They are autotuned, unless `config` picks one configuration.

    `overwritten` gives, for each result that is written in place, the operand whose buffer it takes.
    """

    def launcher(launch: Launch, inputs: list[jax.Array]) -> list[jax.Array]:
        reused = {output: overwritten[output] for output in launch.outputs if overwritten and output in overwritten}
        # The autotuner runs a kernel many times, and cannot be relied on to restore what it overwrote.
        chosen = 0 if reused and config is None else config
        configs = launch.configs if chosen is None else (launch.configs[chosen % len(launch.configs)],)
        return _call_launch(
            kernel.source, launch, configs, dict(zip(launch.inputs, inputs, strict=True)), reused, device
        )

    return kernel.run(operands, launcher)


def _call_launch(
    source: str,
    launch: Launch,
    configs: Sequence[Config],
    inputs: dict[Buffer, Any],
    reused: Mapping[Buffer, Buffer],
    device: Device,
) -> list[jax.Array]:
    triton_call, function = _jax_triton().triton_call, launch.function
    inputs |= {read: inputs[read].reshape(written.stored_dims) for written, read in reused.items()}
    options: dict[str, Any] = {"enable_fp_fusion": ENABLE_FP_FUSION}
    if "out_type" in inspect.signature(triton_call).parameters:  # from jax-triton 0.4, which aliases through refs
        outputs = [buffer for buffer in launch.outputs if buffer not in reused]
        options = {"out_type": _types(outputs), "backend_options": options}
        references = {written: jax.new_ref(inputs[read]) for written, read in reused.items()}
        inputs |= {reused[written]: reference for written, reference in references.items()}
        if reused:
            function, source = _with_in_place_entry(source, launch, reused)
    else:
        outputs, references = list(launch.outputs), {}
        aliases = {launch.inputs.index(read): outputs.index(written) for written, read in reused.items()}
        options |= {"out_shape": _types(outputs), "input_output_aliases": aliases}
    programs = {tuple(each.constants.values()): each.programs for each in configs}
    results = triton_call(
        *inputs.values(),
        kernel=_autotuned(load_source(source)[function], configs),
        grid=lambda constants: (programs[tuple(constants[name] for name in configs[0].constants)],),
        name=launch.function,
        compute_capability=compute_capability(device) or None,
        **options,
    )
    arrays = dict(zip(outputs, results, strict=True)) | {buffer: ref[...] for buffer, ref in references.items()}
    return [arrays[buffer] for buffer in launch.outputs]


def _with_in_place_entry(source: str, launch: Launch, reused: Mapping[Buffer, Buffer]) -> tuple[str, str]:
    """The name and the source of a function that takes one pointer for an operand and the result that replaces it."""
    name, constants = f"{launch.function}_in_place", list(launch.configs[0].constants)
    buffers = launch.inputs + launch.outputs
    parameters = [b.name for b in buffers if b not in reused] + [f"{constant}: tl.constexpr" for constant in constants]
    arguments = [reused.get(buffer, buffer).name for buffer in buffers] + constants
    entry = f"@triton.jit\ndef {name}({', '.join(parameters)}):\n    {launch.function}({', '.join(arguments)})\n"
    return name, f"{source}\n\n{entry}"


def _types(buffers: Sequence[Buffer]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(buffer.stored_dims, numpy_dtype(buffer.shape.dtype)) for buffer in buffers]


def kernel_function(kernel: Kernel, device: Device, **options: Any) -> Callable[..., list[jax.Array]]:
    """`call_kernel` for `jax.jit`, deferred until lowering: jax 0.12 fails on jax-triton 0.4's rule for dead code."""
    lower = mlir.lower_fun(lambda *arrays: call_kernel(kernel, arrays, device, **options), multiple_results=True)
    return lowered_by(lower, [(result.stored_dims, result.shape.dtype) for result in kernel.results])


def lowered_by(
    lower: Callable[..., Any], results: Sequence[tuple[tuple[int, ...], str]]
) -> Callable[..., list[jax.Array]]:
    """A function that JAX knows only by its results' dimensions and types, and by how to lower it."""
    primitive = Primitive("region")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: [jax.core.ShapedArray(dims, numpy_dtype(dtype)) for dims, dtype in results])
    mlir.register_lowering(primitive, lower)
    return lambda *arrays: list(primitive.bind(*arrays))


def run_on_gpu(kernel: Kernel, operands: Sequence[Array], config: int, *, device: Device) -> list[Array]:
    with jax.enable_x64(True):
        results = jax.jit(kernel_function(kernel, device, config=config))(*operands)
        return [np.asarray(result) for result in results]


def _autotuned(function: Any, configs: Sequence[Config]) -> Any:
    choices = [triton.Config(c.constants, **c.options) for c in configs]
    return triton.autotune(choices, key=[])(function)


def _jax_triton() -> Any:
    import jax_triton  # late, because before 0.4 it refuses to load without a GPU plugin

    return jax_triton
