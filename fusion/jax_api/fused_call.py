"""The call-like primitive that carries the unfused jaxpr until the platform is known.

JAX's transformations see only that jaxpr, so no kernel is ever differentiated or batched.
"""

from collections.abc import Sequence
from typing import Any

import jax.extend.core as jex
from absl import logging
from jax.interpreters import mlir

from fusion.compat import jax_internals, jaxlib_internals
from fusion.hlo.errors import FusionError
from fusion.jax_api.chunks.chunking import Chunking
from fusion.jax_api.options import Options
from fusion.jax_api.substitute import Substitution
from fusion.runtime import gpu
from fusion.target.devices import Device, is_nvidia

_GPU_PLATFORMS = ("cuda", "rocm")


def _platform_of(device: Device) -> str:
    return "cuda" if is_nvidia(device) else "rocm"


def _fused_for(context: Any, operands: Sequence[Any], jaxpr: jex.ClosedJaxpr, options: Options) -> jex.ClosedJaxpr:
    platform = "+".join(context.platforms or context.module_context.platforms)
    if not options.interpret and platform not in _GPU_PLATFORMS:
        message = f"fusion.jit: lowering for {platform}, so XLA runs the function as written"
        if options.device and (advice := gpu.missing_plugin(_platform_of(options.device))):
            logging.warning("%s; %s", message, advice)
        else:
            logging.info("%s", message)
        return _chunked(context, jaxpr, options, kernels=False)
    if not options.check_launch():
        return _chunked(context, jaxpr, options, kernels=False)
    if not options.interpret:
        if advice := gpu.missing_plugin(platform):
            raise FusionError(advice)
        if _platform_of(device := options.target()) != platform:
            raise FusionError(f"device={device.name!r} is not a {platform} GPU; name the one to compile for")
    jaxpr = _chunked(context, jaxpr, options, kernels=True)
    substitution = Substitution(options, jax_internals.lowered_device_count(context))
    fused: jex.ClosedJaxpr = substitution.apply(jaxpr, jaxlib_internals.donated_arguments(operands))
    return fused


def _chunked(context: Any, jaxpr: jex.ClosedJaxpr, options: Options, kernels: bool) -> jex.ClosedJaxpr:
    if options.scope.max_intermediate_bytes is None:
        return jaxpr
    chunking = Chunking(options, jax_internals.lowered_device_count(context), kernels)
    chunked: jex.ClosedJaxpr = chunking.apply(jaxpr)
    chunking.findings.warn(options.strict)
    return chunked


def _lower(context: Any, *operands: Any, call_jaxpr: jex.ClosedJaxpr, options: Options, **_: Any) -> Any:
    evaluate = jex.jaxpr_as_fun(_fused_for(context, operands, call_jaxpr, options))
    return mlir.lower_fun(evaluate, multiple_results=True)(context, *operands)


fused_call_p = jax_internals.call_primitive("fusion_call")
mlir.register_lowering(fused_call_p, _lower, cacheable=False)
