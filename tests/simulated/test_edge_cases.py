"""Faults that users have reported in kernels like ours, in the compiled code of each schedule."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxlib import xla_client

from tests.jax_api.support import collectives
from tests.ptxsim import Counts, run_launch
from tests.simulated import internals
from tests.simulated.harness import PRODUCT_SCHEDULES, SCHEDULES, Compiled, normal
from tests.snippets import module

pytestmark = pytest.mark.simulated
INF, NAN = np.inf, np.nan


@pytest.fixture(params=SCHEDULES)
def schedule(request):
    return request.param


@pytest.fixture
def compiled(schedule):
    """Compiles a program that must become one region under the schedule, with the configurations of its own size."""

    def compile_program(function, *arguments, **options):
        arguments = [np.array(each, np.float32) if isinstance(each, list) else each for each in arguments]
        program = Compiled(function, *arguments, schedule=schedule, always_tune=False, **options)
        assert program.schedules == [schedule]
        return program

    return compile_program


def assert_gives(program, want, rtol=0.0):
    for run in program.runs():
        np.testing.assert_allclose(np.asarray(run.results, np.float64), want, rtol=rtol)


def test_a_fully_masked_block_does_not_poison_the_running_max(compiled):
    program = compiled(jax.nn.softmax, [[-INF] * 8192 + [0] * 8192, [-INF] * 16384])
    assert_gives(program, [[0] * 8192 + [1 / 8192] * 8192, [NAN] * 16384])


def test_the_max_is_subtracted_from_the_very_same_product(compiled):
    assert_gives(compiled(lambda x: jax.nn.softmax(0.1 * x), [1e12, 0, -1e12]), [1, 0, 0])


def test_a_broadcast_along_the_other_axis_is_no_row_diamond(schedule):
    """A real diamond follows it, so that there is a kernel to take it in by mistake."""
    x = np.arange(16, dtype=np.float32).reshape(4, 4)

    def function(x):
        crossed = x - x.sum(1)[None, :]
        return crossed - crossed.max(1, keepdims=True)

    assert_gives(Compiled(function, x, schedule=schedule, always_tune=False), function(x))


def test_padding_lanes_stay_out_of_reductions(compiled):
    program = compiled(lambda x: (x - x.mean()) / x.std(), [1, 2, 3])
    assert_gives(program, [-1.2247449, 0, 1.2247449], rtol=1e-6)


@pytest.mark.parametrize("start", ["constant(5)", "parameter(1)"])
def test_an_initial_value_counts_once(schedule, start):
    hlo = module(f"""
        x = f32[7] parameter(0)
        start = f32[] {start}
        total = f32[] reduce(x, start), dimensions={{0}}, to_apply=add_f32
        spread = f32[7] broadcast(total), dimensions={{}}
        ROOT y = f32[7] add(x, spread)
    """)
    arguments = [np.ones(7, np.float32), np.float32(5)][: 1 + ("parameter" in start)]
    np.testing.assert_array_equal(internals.run_as_hlo(hlo, arguments, schedule), 1 + 5 + 7)


def test_the_variance_does_not_cancel(compiled):
    assert_gives(compiled(lambda x: x.var(-1), [10000, 10001, 10002, 10003]), 1.25)


def test_offsets_past_two_to_the_31(compiled):
    """XLA would copy whole buffers of 4 GiB, so the test passes them on itself, and tells them apart by their size."""
    x = np.zeros((2**23 + 16, 256), np.uint16).view(jnp.bfloat16)  # only the pages that are touched take memory
    x[-1] = -4
    spec = jax.ShapeDtypeStruct(x.shape, x.dtype)
    program = compiled(lambda x: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True)), spec)
    for config in range(program.configs):
        latest = {x.size: x}
        for call in program.calls:
            operands = [latest[math.prod(shape)] for shape, _ in call.operands]
            results = run_launch(call, call.configs[config % len(call.configs)], operands, Counts(), last_programs=8)
            latest |= {each.size: each for each in results}
        np.testing.assert_array_equal(latest[x.size].reshape(x.shape)[-1].astype(np.float32), -1)


def test_more_rows_than_a_grid_has_in_y(compiled):
    x = np.zeros((4, 65536, 64), np.float32)
    program = compiled(jax.nn.softmax, x)
    for config in range(program.configs):
        np.testing.assert_array_equal(program.simulation(x, config=config, last_programs=8)[-1, -1], 1 / 64)


def test_a_fast_tanh_saturates(compiled):
    program = compiled(lambda x: jnp.tanh(x) * jnp.isnan(x).astype(x.dtype).max(), [50, -50, INF, NAN], fast_math=True)
    assert "tanh.approx" in program.ptx
    assert_gives(program, [1, -1, 1, NAN])


def test_a_rounding_that_the_user_wrote_is_kept(compiled):
    assert_gives(compiled(lambda x: jax.nn.softmax(jax.lax.reduce_precision(x, 8, 7)), [256, 257]), [0.5, 0.5])


def test_a_max_propagates_nan(compiled):
    assert_gives(compiled(lambda x: x - x.max(), [NAN, 6, 8]), [NAN] * 3)


@pytest.mark.parametrize("schedule", SCHEDULES[:1])
def test_a_max_of_zeros_is_positive_in_any_order(compiled):
    program = compiled(lambda x: x + 1 / x.max(-1, keepdims=True), [[0.0, -0.0], [-0.0, 0.0], [-0.0, -0.0]])
    assert_gives(program, [[INF] * 2, [INF] * 2, [-INF] * 2])


@pytest.mark.parametrize("schedule", SCHEDULES[1:])  # the row does not fit in registers
def test_a_sum_of_f16_does_not_overflow(compiled):
    for run in compiled(jax.grad(lambda x: jax.nn.log_softmax(x).sum()), np.zeros(65536, np.float16)).runs():
        assert np.isfinite(run.results).all()


def test_a_sum_of_f16_accumulates_in_f32(compiled):
    program = compiled(lambda x: x / jax.lax.reduce_sum(x, (0,)), np.full(4100, 32, np.float16))
    assert_gives(program, np.float16(1 / 4100))


@pytest.mark.parametrize("schedule", PRODUCT_SCHEDULES)
def test_a_dot_takes_tf32_only_where_the_precision_allows(compiled):
    q, v = np.zeros((16, 16), np.float32), np.full((16, 16), 1 + 2**-12, np.float32)
    for precision, want in (("highest", 1 + 2**-12), ("default", 1)):
        with jax.default_matmul_precision(precision):
            assert_gives(compiled(lambda q, k, v: jax.nn.softmax(q @ k.T) @ v, q, q, v), want)


def test_vmap_of_grad(compiled):
    compiled(jax.vmap(jax.grad(lambda x: (jax.nn.log_softmax(x) * jnp.arange(50.0)).sum())), *normal((3, 50))).check()


def test_rows_over_two_devices_need_no_collective(compiled):
    mesh = Mesh(xla_client.make_cpu_client(num_devices=2).devices(), "rows", axis_types=(AxisType.Explicit,))
    (x,) = normal((6, 50))
    want = jax.nn.softmax(x)
    with jax.set_mesh(mesh):
        program = compiled(jax.nn.softmax, jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows"))))
        assert program.calls[0].operands == (((3, 50), x.dtype),)
        assert not collectives(program.simulation.compiled)
        assert_gives(program, want, rtol=1e-6)
