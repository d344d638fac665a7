"""Every use that the simulated tests make of fusion's private names."""

import functools
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np

from fusion.hlo.ir import Module
from fusion.jax_api import canonical
from fusion.jax_api.evaluate import evaluate
from fusion.passes import plan
from fusion.passes.inline import inline
from fusion.runtime.references import as_computed, in_float64
from fusion.runtime.tolerance import compare
from fusion.runtime.verify import sum_epsilon
from fusion.runtime.xla import compile_reference
from fusion.schedule import choose, product_tiles
from fusion.schedule.schedule import Kind


@contextmanager
def forced(schedule, always_tune):
    """Within it, `fusion.jit` plans and lowers every region under the named schedule; None leaves it the choice.

    With `always_tune`, a small region is offered the autotuning configurations that otherwise only a large one gets.
    """

    def choose_schedule(region, device, _=None):
        return choose.choose_schedule(region, device, schedule and Kind(schedule))

    with ExitStack() as patches:
        for module in (plan, canonical):
            patches.enter_context(mock.patch.object(module, "choose_schedule", choose_schedule))
        for module in (choose, product_tiles) if always_tune else ():
            patches.enter_context(mock.patch.object(module, "_WORTH_TUNING", 0))
        # Kernels are cached by region, so the forced ones get a cache of their own.
        patches.enter_context(mock.patch.object(canonical, "_emitted", functools.cache(canonical._emitted.__wrapped__)))
        yield


def as_function(module):
    """A JAX function with the entry's instructions, which returns a list. Layouts are not kept."""
    entry = inline(module).entry
    return lambda *arguments: evaluate(entry, arguments)


def numerics_rule(module, arguments, device):
    """A function that gives the greatest error of a list of results, as a share of what docs/numerics.md allows."""
    entry = inline(module).entry
    bodies, epsilon = (as_computed(entry, device), in_float64(entry)), sum_epsilon(entry, device)
    references = [compile_reference(Module.of(body))(arguments) for body in bodies]
    return lambda results: max(
        compare(*map(np.atleast_1d, sides), epsilon).worst for sides in zip(results, *references, strict=True)
    )
