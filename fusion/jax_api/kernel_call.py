"""The primitive that stands for one fusion in a jaxpr, and its lowering to custom calls or to the interpreter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np
from jax.interpreters import mlir

from fusion.emit.emitter import emit_kernel
from fusion.emit.kernel import Kernel
from fusion.passes.plan import Fusion
from fusion.runtime import gpu, triton_internals
from fusion.runtime.arrays import Array, numpy_dtype
from fusion.runtime.interpret import interpret
from fusion.target.devices import Device


@dataclass(frozen=True, eq=False)
class KernelCall:
    fusion: Fusion
    device: Device
    interpreted: bool
    # Duplicates in the jaxpr are one result of the kernel, so each output names its result.
    result_indices: tuple[int, ...]
    output_avals: tuple[Any, ...]

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        kernel = emit_kernel(self.fusion.pattern, self.fusion.region, self.fusion.schedule, self.device)
        results = (
            _call_interpreter(kernel, operands) if self.interpreted else gpu.call_kernel(kernel, operands, self.device)
        )
        return [results[index] for index in self.result_indices]

    def __repr__(self) -> str:
        return self.fusion.name


def _call_interpreter(kernel: Kernel, operands: Sequence[jax.Array]) -> list[jax.Array]:
    def run(*arrays: Array) -> list[Array]:
        return interpret(kernel, [np.asarray(array) for array in arrays])

    shapes = [jax.ShapeDtypeStruct(result.stored_dims, numpy_dtype(result.shape.dtype)) for result in kernel.results]
    results: list[jax.Array] = jax.pure_callback(run, shapes, *operands)
    return results


def _lower(context: Any, *operands: Any, call: KernelCall) -> Any:
    with triton_internals.LOCK:  # jax-triton compiles here
        return mlir.lower_fun(call, multiple_results=True)(context, *operands)


kernel_p = jex.Primitive("fusion_kernel")
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(lambda *_, call: list(call.output_avals))
mlir.register_lowering(kernel_p, _lower, cacheable=False)
