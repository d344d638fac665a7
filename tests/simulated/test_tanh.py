"""Each of NVIDIA's tanh paths. The simulator's tanh is accurate, so this shows the packing and the conversions."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from tests.simulated.harness import Compiled

pytestmark = pytest.mark.simulated
SPECIAL = [50, -50, np.inf, -np.inf, 0, 1e-3, -1e-3, np.nan]


def with_diamond(x):
    return jnp.tanh(x), jnp.tanh(x) - jnp.tanh(x).max(-1, keepdims=True)


@pytest.mark.parametrize(
    ("dtype", "device", "fast_math", "shape", "instruction"),
    [
        (np.float32, "sm_90", False, (4, 250), None),
        (jnp.bfloat16, "sm_90", False, (4, 250), None),
        (np.float32, "sm_90", True, (4, 250), "f32"),
        (np.float16, "sm_90", True, (4, 250), "f16x2"),
        (jnp.bfloat16, "sm_90", True, (4, 250), "bf16x2"),
        (np.float16, "sm_75", True, (4, 250), "f16x2"),
        (jnp.bfloat16, "sm_80", True, (4, 250), "f32"),  # widened, before Hopper
        (np.float16, "sm_90", True, (2, 8), "f16x2"),  # a thread holds one element, which has no partner
        (jnp.bfloat16, "sm_90", True, (2, 8), "bf16x2"),
    ],
)
def test_a_path_gives_tanh(dtype, device, fast_math, shape, instruction):
    x = np.linspace(-4, 4, np.prod(shape)).reshape(shape).astype(dtype)
    x[0, :8] = SPECIAL
    compiled = Compiled(with_diamond, x, device=device, fast_math=fast_math, always_tune=False)
    assert set(re.findall(r"tanh\.approx\.(\w+)", compiled.ptx)) == {instruction} - {None}
    (run,) = compiled.check()
    got = run.results[0].astype(np.float64)
    np.testing.assert_array_equal(got[0, [0, 1, 2, 3, 4, 7]], [1, -1, 1, -1, 0, np.nan])
    np.testing.assert_allclose(got, np.tanh(x.astype(np.float64)), rtol=2 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(("dtype", "name"), [(np.float16, "f16"), (jnp.bfloat16, "bf16")])
def test_the_scalar_form(dtype, name):
    """The tanh of one row's statistic is a single element."""
    x = np.linspace(-1, 0.5, 2000).astype(dtype)
    compiled = Compiled(lambda x: x * jnp.tanh(x.max()), x, fast_math=True, always_tune=False)
    assert f"tanh.approx.{name} " in compiled.ptx
    compiled.check()
