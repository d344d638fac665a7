"""Every use that the simulated tests make of fusion's private names."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import jax
import numpy as np

from fusion import get_device
from fusion.hlo.module import Module
from fusion.hlo.reducers import make_reducer
from fusion.jax_api.evaluate import evaluate
from fusion.passes.inline import inline
from fusion.plan import settings
from fusion.plan.judge import Verdict
from fusion.runtime import gpu
from fusion.schedule import product_tiles, row_tiles
from fusion.schedule.schedule import choose_schedule
from fusion.schedule.tiling import Kind
from fusion.verify.references import as_computed, in_float64
from fusion.verify.tolerance import compare
from fusion.verify.verify import sum_epsilon
from fusion.verify.xla import compile_reference
from tests.kernels import run_fused
from tests.ptxsim import simulate


@contextmanager
def forced(schedule, always_tune):
    """Within it, `fusion.jit` plans and lowers every region under the named schedule; None leaves it the choice.

    With `always_tune`, a small region is offered the autotuning configurations that otherwise only a large one gets.
    """

    def forced_schedule(region, device, _=None):
        return choose_schedule(region, device, schedule and Kind(schedule))

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(settings, "choose_schedule", forced_schedule))
        if schedule:  # a schedule that does not suit the size would be declined
            patches.enter_context(mock.patch.object(Verdict, "loses", False))
        for module in (row_tiles, product_tiles) if always_tune else ():
            patches.enter_context(mock.patch.object(module, "_WORTH_TUNING", 0))
        yield


def as_function(module):
    """A JAX function with the entry's instructions, which returns a list. Layouts are not kept."""
    entry = inline(module).entry

    def function(*arguments):
        return evaluate(entry, arguments)

    return function


def run_as_hlo(module, arguments, schedule):
    """The results of the kernels that `fusion emit` gives for a module, for forms that JAX does not write."""
    device = get_device()

    def run_kernel(kernel, operands):
        return [np.array(x) for x in simulate(jax.jit(gpu.kernel_function(kernel, device, config=0)), *operands)]

    run = run_fused(module, arguments, Kind(schedule), device, run_kernel)
    assert [each.schedule.kind for each in run.plan.fusions] == [schedule]
    return run.results


def numerics_rule(module, arguments, device):
    """A function that gives the greatest error of a list of results, as a share of what docs/numerics.md allows."""
    entry = inline(module).entry
    bodies, epsilon = (as_computed(entry, device), in_float64(entry)), sum_epsilon(entry, device)
    for scatter in (each for each in bodies[1].instructions if each.opcode == "scatter"):  # a gather's gradient
        scatter.called = {"to_apply": (make_reducer("add", scatter.shape.dtype),)}
    references = [compile_reference(Module.of(body))(arguments) for body in bodies]
    return lambda results: max(
        compare(*map(np.atleast_1d, sides), epsilon).worst for sides in zip(results, *references, strict=True)
    )
