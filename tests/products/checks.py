"""Holding a whole program to the numerics rule."""

from unittest import mock

import jax
import numpy as np

import fusion
from fusion.emit.emitter import emit_kernel
from fusion.hlo.module import Module
from fusion.match.matcher import Scope
from fusion.passes.inline import inline
from fusion.plan.pipeline import plan_module
from fusion.runtime.compile import compile_launch
from fusion.verify import tolerance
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
    return max(shares_of(module, device)(results, arguments))


def shares_of(module, device="sm_90", gradients=0):
    """A function of results and arguments, which gives that share for each result. The last ones are `gradients`."""
    entry, device = inline(module).entry, fusion.get_device(device)
    references = [compile_reference(Module.of(body)) for body in (as_computed(entry, device), in_float64(entry))]

    def shares(results, arguments):
        wanted = (reference(list(map(np.asarray, arguments))) for reference in references)
        sides = zip(map(np.asarray, jax.tree.leaves(results)), *wanted, strict=True)
        rules = [_share] * (len(entry.results) - gradients) + [_share_of_a_gradient] * gradients
        epsilon = sum_epsilon(entry, device)
        return [rule(*map(np.atleast_1d, each), epsilon) for rule, each in zip(rules, sides, strict=True)]

    return shares


def _share(ours, baseline, exact, epsilon):
    return compare(ours, baseline, exact, epsilon).worst


def _share_of_a_gradient(ours, baseline, exact, epsilon):
    """Its elements are sums that cancel, so their size says little of their error, and all of them form one sample."""
    with mock.patch.object(tolerance, "_LEAST_SAMPLE", exact.size):
        return _share(ours, baseline, exact, epsilon)


def compiled_kernels(plan, every_config=False):
    for fused in plan.fusions:
        kernel = emit_kernel(fused.pattern, fused.schedule)
        for launch in kernel.launches:
            for config in launch.configs if every_config else launch.configs[:1]:
                yield compile_launch(kernel, launch, config, plan.device)
