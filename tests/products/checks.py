"""Holding a whole program to the numerics rule."""

import jax
import numpy as np

import fusion
from fusion.emit.emitter import emit_kernel
from fusion.hlo.ir import Module
from fusion.match.matcher import Scope
from fusion.passes.inline import inline
from fusion.plan.pipeline import plan_module
from fusion.runtime.compile import compile_launch
from fusion.verify.references import as_computed, in_float64
from fusion.verify.tolerance import compare
from fusion.verify.verify import sum_epsilon
from fusion.verify.xla import compile_reference

EVERYTHING = Scope(attention=True, convolutions=True)


def module_of(function, *arguments):
    """Lowered for CUDA, since JAX refuses some dot algorithms on a CPU."""
    lowered = jax.jit(function, keep_unused=True).trace(*arguments).lower(lowering_platforms=("cuda",))
    return fusion.parse(lowered.as_text("hlo"))


def plan_of(function, *arguments, device="sm_90", kind=None):
    return plan_module(module_of(function, *arguments), fusion.get_device(device), kind, EVERYTHING)


def worst_share(results, module, arguments, device="sm_90"):
    """The greatest error of any result, as a share of what docs/numerics.md allows."""
    entry, device, arguments = inline(module).entry, fusion.get_device(device), list(map(np.asarray, arguments))
    baseline, exact = (
        compile_reference(Module.of(body))(arguments) for body in (as_computed(entry, device), in_float64(entry))
    )
    sides = zip(map(np.asarray, jax.tree.leaves(results)), baseline, exact, strict=True)
    return max(compare(*map(np.atleast_1d, each), sum_epsilon(entry, device)).worst for each in sides)


def compiled_kernels(plan, every_config=False):
    for fused in plan.fusions:
        kernel = emit_kernel(fused.pattern, fused.schedule)
        for launch in kernel.launches:
            for config in launch.configs if every_config else launch.configs[:1]:
                yield compile_launch(kernel, launch, config, plan.device)
