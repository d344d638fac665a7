"""The call-like primitive that carries the unfused jaxpr until the platform is known.

JAX's transformations see only that jaxpr, so no kernel is ever differentiated or batched.
"""

from dataclasses import dataclass
from typing import Any

import jax.extend.core as jex
from absl import logging
from jax.interpreters import mlir

from fusion.hlo.errors import FusionError
from fusion.jax_api.substitute import Substitution
from fusion.passes.plan import Plan
from fusion.runtime import gpu, jax_internals
from fusion.target.devices import Device, as_device, is_nvidia

_GPU_PLATFORMS = ("cuda", "rocm")


@dataclass(frozen=True, slots=True)
class Options:
    device: Device | None
    fast_math: bool
    interpret: bool

    def target(self) -> Device:
        return as_device(self.device or gpu.attached_architecture() or "sm_90", self.fast_math)


def _fused_for(context: Any, jaxpr: jex.ClosedJaxpr, options: Options) -> jex.ClosedJaxpr:
    platforms = tuple(context.platforms or context.module_context.platforms)
    if not options.interpret and (len(platforms) != 1 or platforms[0] not in _GPU_PLATFORMS):
        logging.info("fusion.jit: lowering for %s, so XLA runs the function as written", "+".join(platforms))
        return jaxpr
    device = options.target()
    if not options.interpret and is_nvidia(device) != (platforms[0] == "cuda"):
        raise FusionError(f"device={device.name!r} is not a {platforms[0]} GPU; name the one to compile for")
    fused: jex.ClosedJaxpr = Substitution(Plan(device), options.interpret).apply(
        jaxpr, jax_internals.is_partitioned(context)
    )
    return fused


def _lower(context: Any, *operands: Any, call_jaxpr: jex.ClosedJaxpr, options: Options, **_: Any) -> Any:
    evaluate = jex.jaxpr_as_fun(_fused_for(context, call_jaxpr, options))
    return mlir.lower_fun(evaluate, multiple_results=True)(context, *operands)


fused_call_p = jax_internals.call_primitive("fusion_call")
mlir.register_lowering(fused_call_p, _lower, cacheable=False)
