"""Kernels whose results take their operands' memory. A store that overtakes another warp's load is a race."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import workloads
from tests.simulated.harness import SCHEDULES, Compiled, normal

pytestmark = pytest.mark.simulated


def read_again(x):
    """The first result is stored by a pass that is not the last to read `x`."""
    centred = x - x.max(-1, keepdims=True)
    return centred, x * jnp.square(centred + 1).max(-1, keepdims=True)


def temporary(x):
    """A value that XLA computes, since no row kernel holds a dot."""
    return jnp.dot(jnp.eye(len(x), dtype=x.dtype), x, precision="highest")


def writes_in_place(compiled):
    return any(call.aliases for call in compiled.calls)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_donated_cotangent_becomes_the_gradient(schedule):
    function, arguments = partial(workloads.gradients, workloads.rms_norm), normal((40, 300), (40, 300), 300)
    compiled = Compiled(function, *arguments, schedule=schedule, donate_argnums=0)
    assert compiled.schedules == [schedule] and writes_in_place(compiled)
    compiled.check()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_operand_lasts_until_its_last_read(schedule):
    compiled = Compiled(lambda x: read_again(temporary(x)), *normal((3, 2500)), schedule=schedule)
    assert compiled.schedules == [schedule] and writes_in_place(compiled)
    compiled.check()


def test_two_results_take_two_buffers():
    def function(x, residual, scale):
        return workloads.add_rms_norm(temporary(x), temporary(residual), scale)

    compiled = Compiled(function, *normal((7, 1000), (7, 1000), dtype=jnp.bfloat16), *normal(1000))
    assert [len(call.aliases) for call in compiled.calls] == [2] and compiled.configs > 1
    compiled.check()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_temporary_whose_row_is_summed_again(schedule):
    """A row whose sum is not finite is read once more, which must be before anything overwrites it."""
    x, w = normal((4, 3), (3, 2500))
    x[1, 0], x[2, 1] = np.inf, np.nan
    compiled = Compiled(lambda x, w: jax.nn.log_softmax(jnp.dot(x, w, precision="highest")), x, w, schedule=schedule)
    assert writes_in_place(compiled) or schedule == "split"
    for run in compiled.check():
        assert np.isnan(run.results).any(axis=1).tolist() == [False, True, True, False]


@pytest.mark.parametrize("shape", [(3, 5), (1, 40), (300, 2)])
def test_a_tile_with_fewer_elements_than_threads(shape):
    """Several threads then hold one element, and none may store it before the others have loaded it."""
    Compiled(jax.nn.softmax, *normal(shape), donate_argnums=0).check()
