"""What keeps row kernels up with memory: cheap operations where they are safe, early loads, and different tiles."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from benchmarks import workloads
from fusion.kernel.analysis import may_overwrite
from fusion.kernel.expressions import Reduce
from fusion.kernel.ir import For, Phase, loads_in, walk
from fusion.plan.pipeline import plan_module
from fusion.target.devices import SUPPORTED
from tests.kernels import KINDS, kernel_of, lowered, run_fused

bf16, f32 = jnp.bfloat16, jnp.float32
Array = jax.ShapeDtypeStruct
X, WEIGHT = Array((32768, 4096), bf16), Array((4096,), f32)
NORM_BACKWARD = partial(workloads.gradients, workloads.layer_norm)


def fused(function, *arguments, device="sm_90"):
    (found,) = plan_module(lowered(function, *arguments), fusion.get_device(device)).fusions
    return found


def over(statistic):
    return lambda x: (x / statistic(x)).astype(bf16)


def length(x):
    return jnp.sqrt((x * x).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("function", "is_multiplied"),
    [
        (lambda x: jax.nn.softmax(x.astype(bf16)), True),
        (over(lambda x: jnp.maximum(length(x), 1e-12)), True),
        (over(lambda x: length(x) - 1), False),
        (over(lambda x: x.sum(-1, keepdims=True)), False),
        (lambda x: x / length(x), False),
    ],
)
def test_a_reciprocal_needs_a_known_range_and_a_narrow_result(function, is_multiplied):
    assert ("reciprocal" in kernel_of(fused(function, Array((8, 256), f32))).source) == is_multiplied


@pytest.mark.parametrize("kind", KINDS)
def test_a_divisor_whose_reciprocal_overflows_still_divides(kind):
    x = np.full((2, 40), 1e-39, np.float32)
    (got,) = run_fused(lowered(over(lambda x: x.max(-1, keepdims=True)), x), [x], kind).results
    np.testing.assert_array_equal(got.astype(np.float32), 1)


def test_a_fast_logistic_keeps_every_normal_result():
    x = np.float32([[-np.inf, -200, -87, -20, 0, 20, 200, np.inf, np.nan]])

    def function(x, y):
        return jax.nn.sigmoid(x + y - y.max(-1, keepdims=True)).astype(bf16)

    run = run_fused(lowered(function, x, x), [x, np.zeros_like(x)])
    assert "fast_dividef" in kernel_of(run.plan.fusions[0]).source
    np.testing.assert_allclose(run.results[0].astype(f32), 1 / (1 + np.exp(-x.astype(np.float64))), 2**-8, 1e-40)


def test_an_f32_loss_does_not_slow_the_exponential_of_a_narrow_gradient():
    function, labels = jax.value_and_grad(workloads.cross_entropy), Array((8192,), jnp.int32)
    assert "libdevice.exp(" not in kernel_of(fused(function, Array((8192, 4096), bf16), labels)).source
    assert "libdevice.exp(" in kernel_of(fused(function, Array((8192, 4096), f32), labels)).source


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (NORM_BACKWARD, (X, X, WEIGHT, WEIGHT)),
        (workloads.group_norm_silu, (Array((32, 64, 64, 512), bf16), *[Array((512,), f32)] * 2)),
    ],
)
def test_loops_are_pipelined_and_load_no_weights(function, arguments):
    launch = kernel_of(fused(function, *arguments)).launches[0]
    usual = [each for each in launch.body if not (isinstance(each, Phase) and each.is_rare)]
    loops = [each for each in walk(usual) if isinstance(each, For)]
    assert {load.buffer.shape.dtype for each in walk(loops) for load in loads_in(each)} == {"bf16"}
    assert all(loop.stages for loop in loops) and launch.configs[0].constants["STAGES"] >= 3


def test_a_resident_kernel_loads_its_rows_before_it_reduces():
    (launch,) = kernel_of(fused(partial(workloads.gradients, jax.nn.softmax), X, X)).launches
    nodes = [
        (node, statement) for statement in walk(launch.body) for each in statement.operands for node in each.walk()
    ]
    first = next(place for place, (node, _) in enumerate(nodes) if isinstance(node, Reduce))
    assert not any(loads_in(statement) for _, statement in nodes[first:])


def test_only_a_row_near_the_limit_is_offered_both_ways():
    found = fused(jax.nn.softmax, Array((4096, 32768), bf16))
    kernel = kernel_of(found)
    (launch,), (x,), (y,) = kernel.launches, kernel.operands, kernel.results
    assert [config.tile.columns == 32768 for config in launch.configs] == [True, False, False, False]
    assert found.cost.traffic == 2 * x.shape.bytes and may_overwrite(launch, x, y)
    assert fused(jax.nn.softmax, X).schedule.alternative is None


@pytest.mark.parametrize("device", SUPPORTED)
def test_only_devices_with_asynchronous_copies_get_a_pipeline(device):
    tiles = fused(jax.nn.softmax, Array((4096, 131072), bf16), device=device).schedule.tiles
    assert any(tile.stages > 1 for tile in tiles) == (device.startswith("sm_") and device != "sm_75")
    assert any(tile.stages == 1 for tile in tiles)


def test_rows_that_are_not_aligned_get_no_pipeline():
    assert {tile.stages for tile in fused(jax.nn.softmax, Array((4096, 100258), bf16)).schedule.tiles} == {1}


def test_hoisted_weights_leave_a_wide_backward_norm_resident():
    x, weight = Array((8192, 8192), bf16), Array((8192,), f32)
    assert fused(NORM_BACKWARD, x, x, weight, weight).schedule.kind == "resident"
