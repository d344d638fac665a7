"""Softmaxes, norms and losses, under every schedule and configuration."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import workloads
from tests.simulated.harness import SCHEDULES, Compiled, normal

pytestmark = pytest.mark.simulated
bf16 = jnp.bfloat16


def test_each_schedule_is_really_forced():
    (x,) = normal((8, 4096))
    counts = [Compiled(jax.nn.softmax, x, schedule=each, always_tune=False).check()[0].counts for each in SCHEDULES]
    assert [each.launches for each in counts] == [1, 1, 2]
    assert [each.loaded_bytes // x.nbytes for each in counts[:2]] == [1, 2]
    assert [each.stored_bytes for each in counts[:2]] == [x.nbytes] * 2


def test_a_small_region_is_offered_the_configurations_of_a_large_one():
    assert Compiled(jax.nn.softmax, *normal((2, 600))).configs > 1


# Sizes that no tile divides, and that leave the configurations different from each other.
PROGRAMS = {
    "softmax": lambda: (jax.nn.softmax, *normal((5, 4999))),
    "short softmax": lambda: (workloads.capped_causal_softmax, *normal((11, 100, 100), dtype=bf16)),
    "softmax on axis 1": lambda: (partial(jax.nn.softmax, axis=1), *normal((2, 300, 44), dtype=np.float16)),
    "layer norm": lambda: (workloads.layer_norm_with_stats, *normal((9, 1504), dtype=bf16), *normal(1504, 1504)),
    "layer norm backward": lambda: (
        partial(workloads.gradients, workloads.layer_norm),
        *normal((70, 200), (70, 200), 200, 200),
    ),
    "group norm": lambda: (workloads.group_norm_silu, *normal((2, 9, 7, 128), dtype=bf16), *normal(128, 128)),
    "cross-entropy": lambda: (
        workloads.cross_entropy,
        *normal((5, 3001), dtype=bf16),
        np.int32([0, 3000, 7, 1024, -1]),
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_rows_meet_the_numerics_rule(name, schedule):
    compiled = Compiled(*PROGRAMS[name](), schedule=schedule)
    assert compiled.schedules == [schedule]
    compiled.check()
