"""The configurations that only long rows get, on an H100 cut down so that a few short rows count as many long ones."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import workloads
from fusion.target.devices import ARCHITECTURES
from tests.simulated.harness import Compiled

pytestmark = pytest.mark.simulated

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def small_h100(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "sm_90", replace(ARCHITECTURES["sm_90"], processors=2, cache_mib=0))


def normal(*dims):
    return RANDOM.normal(size=dims).astype(jnp.bfloat16)


def test_a_row_near_the_limit_is_right_both_resident_and_streamed():
    x = normal(2, 20008)
    compiled = Compiled(jax.nn.softmax, x)
    reads = {round(run.counts.loaded_bytes / x.nbytes) for run in compiled.check()}
    assert (compiled.schedules, reads) == (["resident"], {1, 2})


def test_a_pipelined_sweep_from_the_end_of_a_ragged_row():
    compiled = Compiled(
        jax.value_and_grad(workloads.cross_entropy), normal(2, 1000), np.int32([999, 0]), schedule="streamed"
    )
    assert "cp.async" in compiled.ptx
    compiled.check()
