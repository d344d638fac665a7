"""Launching kernels on a GPU, as jax-triton custom calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import triton
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir

from fusion.compat import jax_triton_versions, jaxlib_internals
from fusion.compat.arrays import Array, numpy_dtype
from fusion.emit.kernel import ENABLE_FP_FUSION, Kernel
from fusion.kernel.expressions import Buffer
from fusion.kernel.ir import Config, Launch
from fusion.kernel.work import matrix_flops
from fusion.runtime.loading import load_source
from fusion.target.devices import ARCHITECTURES, SUPPORTED, Device, compute_capability


def attached_architecture() -> str | None:
    """That of JAX's default device, if it is a GPU."""
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return None
    capability = str(device.compute_capability)  # such as "9.0" or "gfx942"
    return capability.split(":")[0] if capability.startswith("gfx") else f"sm_{capability.replace('.', '')}"


def unknown_gpu() -> str | None:
    """Why there are no kernels for the attached GPU, if the table of devices lacks it."""
    attached = attached_architecture()
    if attached is None or attached in ARCHITECTURES:
        return None
    return f"the attached GPU is {attached}, and fusion has kernels only for {', '.join(SUPPORTED)}"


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
    """Trace the kernel's launches. They are autotuned where that is safe, unless `config` picks one configuration.

    `overwritten` gives, for each result that is written in place, the operand whose buffer it takes.
    """
    chosen = 0 if config is None and not jax_triton_versions.autotunes_safely() else config

    def launcher(launch: Launch, inputs: list[jax.Array]) -> list[jax.Array]:
        reused = {output: overwritten[output] for output in launch.outputs if overwritten and output in overwritten}
        configs = launch.configs if chosen is None else (launch.configs[chosen % len(launch.configs)],)
        arrays = dict(zip(launch.inputs, inputs, strict=True))
        # Whoever counts traffic from the compiled program would charge the call its whole operands.
        is_partial = not kernel.partly_read.keys().isdisjoint(launch.inputs)
        accessed = {"bytes_accessed": str(kernel.bytes_accessed(launch.inputs + launch.outputs))} if is_partial else {}
        flops = matrix_flops(launch, configs)
        with set_xla_metadata(**accessed, **({"flops": str(flops)} if flops else {})):
            return _call_launch(kernel.source, launch, configs, arrays, reused, device)

    return kernel.run(operands, launcher)


def _call_launch(
    source: str,
    launch: Launch,
    configs: Sequence[Config],
    inputs: Mapping[Buffer, jax.Array],
    reused: Mapping[Buffer, Buffer],
    device: Device,
) -> list[jax.Array]:
    fresh = [buffer for buffer in launch.outputs if buffer not in reused]
    operands = _operands_in_order(inputs, reused, len(fresh))
    aliased = list(range(len(fresh), len(fresh) + len(reused)))
    function = launch.function
    if reused:
        # From jax-triton 0.4, an aliased result has no parameter of its own.
        results = fresh if jax_triton_versions.uses_ffi() else [*fresh, *reused]
        function, source = _with_in_place_entry(source, launch, [*operands, *(b.name for b in results)], reused)
    programs = {tuple(each.constants.values()): each.programs for each in configs}
    arrays = jax_triton_versions.triton_call(
        list(operands.values()),
        _types(fresh),
        aliased,
        {"enable_fp_fusion": ENABLE_FP_FUSION},
        kernel=_autotuned(load_source(source)[function], configs),
        grid=lambda constants: (programs[tuple(constants[name] for name in configs[0].constants)],),
        name=launch.function,
        compute_capability=compute_capability(device) or None,
    )
    written = dict(zip([*fresh, *reused], arrays, strict=True))
    return [written[buffer] for buffer in launch.outputs]


def _operands_in_order(
    inputs: Mapping[Buffer, jax.Array], reused: Mapping[Buffer, Buffer], fresh_results: int
) -> dict[str, jax.Array]:
    """The call's operands by name, ordered so that each overwritten one has the number of the result that replaces it.

    Autotuning runs a kernel many times, so jaxlib saves each aliased operand first and restores it afterwards. It finds
    the result in a list that starts with the operands, but jax-triton gives it the number among the results. Unless the
    two numbers are equal, jaxlib sees no alias and restores nothing. Aliased results come after the fresh ones.
    """
    kept = [(buffer.name, array) for buffer, array in inputs.items() if buffer not in reused.values()]
    replaced = [(read.name, inputs[read].reshape(written.stored_dims)) for written, read in reused.items()]
    if replaced:
        kept += [(f"_unused_{number}", jax.numpy.zeros(1, np.int32)) for number in range(len(kept), fresh_results)]
    return dict(kept[:fresh_results] + replaced + kept[fresh_results:])


def _with_in_place_entry(
    source: str, launch: Launch, pointers: Sequence[str], reused: Mapping[Buffer, Buffer]
) -> tuple[str, str]:
    """The name and source of a function that takes `pointers`, and runs the launch with results over their operands."""
    name, constants = f"{launch.function}_in_place", list(launch.configs[0].constants)
    parameters = [*pointers, *(f"{constant}: tl.constexpr" for constant in constants)]
    arguments = [reused.get(buffer, buffer).name for buffer in launch.inputs + launch.outputs] + constants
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
