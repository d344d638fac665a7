"""Convolutions under both schedules and every configuration. `--random-cases 100` is the long run."""

import random
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from tests.products.convolutions import convolve, layer, random_case, with_gradients
from tests.simulated.harness import PRODUCT_SCHEDULES, Compiled, normal

pytestmark = pytest.mark.simulated


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--random-cases") or 2))


@pytest.mark.parametrize(
    ("schedule", "dtype", "device", "instruction"),
    [
        ("streamed", np.float32, "sm_90", ".tf32.tf32"),
        ("split", jnp.bfloat16, "sm_90", "wgmma.mma_async"),
        ("streamed", np.float16, "sm_80", "mma.sync"),
    ],
)
def test_a_grouped_layer(schedule, dtype, device, instruction):
    arguments = normal((2, 9, 8, 64), (3, 3, 8, 64), 64, dtype=dtype)
    compiled = Compiled(layer, *arguments, schedule=schedule, device=device, convolutions=True)
    assert (compiled.patterns, compiled.schedules) == (["convolution"], [schedule])
    assert compiled.configs > 1 and instruction in compiled.ptx
    assert (len(compiled.calls) > 1) == (schedule == "split")
    compiled.check()


def test_a_long_weight_gradient_is_split():
    def gradient(*arguments):
        return with_gradients(partial(convolve, groups=2))(*arguments)[2]

    compiled = Compiled(gradient, *normal((3, 24, 24, 8), (3, 3, 4, 8), (3, 24, 24, 8)), convolutions=True)
    assert compiled.schedules == ["split"]
    compiled.check()


def test_a_random_convolution_and_its_gradients(seed):
    function, arguments, _ = random_case(random.Random(seed))
    schedule = PRODUCT_SCHEDULES[seed % 2]
    compiled = Compiled(function, *arguments, schedule=schedule, always_tune=False, convolutions=True)
    assert (compiled.patterns, compiled.schedules) == (["convolution"] * 3, [schedule] * 3)
    compiled.check()


def test_an_infinity_stays_in_its_group():
    x, w = normal((2, 9, 7, 12), (3, 3, 4, 6))
    x[0, 4, 3, 5] = np.inf
    function = partial(convolve, groups=3, precision="highest")
    for run in Compiled(function, x, w, always_tune=False, convolutions=True).runs():
        assert np.count_nonzero(~np.isfinite(run.results)) == 9 * 2
        np.testing.assert_allclose(run.results, function(x, w), atol=1e-5)
