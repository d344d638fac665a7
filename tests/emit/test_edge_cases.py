"""Faults that users have reported in kernels like ours, under each schedule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from fusion.compat import models, triton_internals
from fusion.kernel.ir import Config
from fusion.plan.pipeline import plan_module
from fusion.runtime.compile import compile_launch
from fusion.runtime.loading import load_source
from tests.kernels import KINDS, kernel_of, lowered, run_fused
from tests.snippets import module

INF, NAN = np.inf, np.nan


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(params=["interpreted", pytest.param("on the GPU", marks=pytest.mark.gpu)])
def fused(request, kind):
    """Runs a function, or a module, whose reductions must all fuse under the schedule."""

    def run(program, *arguments, fast_math=False):
        arguments = [a if isinstance(a, np.ndarray) else np.array(a, np.float32) for a in arguments]
        device, runner = fusion.get_device(fast_math=fast_math), None
        if request.param != "interpreted":
            from fusion.runtime import gpu

            device = fusion.get_device(gpu.attached_architecture(), fast_math=fast_math)
            runner = lambda kernel, inputs: gpu.run_on_gpu(kernel, inputs, 0, device=device)  # noqa: E731
        hlo = lowered(program, *arguments) if callable(program) else program
        outcome = run_fused(hlo, arguments, kind, device, runner)
        assert [each.schedule.kind for each in outcome.plan.fusions] == [kind]
        assert not outcome.plan.missed
        return outcome.results[0] if len(outcome.results) == 1 else outcome.results

    return run


def standardize(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def test_a_fully_masked_block_does_not_poison_the_running_max(fused):
    got = fused(jax.nn.softmax, [[-INF] * 8192 + [0] * 8192, [-INF] * 16384])
    np.testing.assert_array_equal(got, [[0] * 8192 + [1 / 8192] * 8192, [NAN] * 16384])


def test_a_row_masked_by_where_gives_zeros(fused):
    mask = np.array([[False] * 4, [False, True, False, True]])
    got = fused(lambda x, mask: jax.nn.softmax(x, where=mask), [[1, 2, 3, 4], [INF, 0, NAN, 0]], mask)
    np.testing.assert_array_equal(got, [[0, 0, 0, 0], [0, 0.5, 0, 0.5]])


def test_logsumexp_of_infinities(fused):
    got = fused(lambda x: jax.nn.logsumexp(x, -1), [[0, INF, 1], [-INF] * 3, [NAN, 0, 0], [-INF, 3, -INF]])
    np.testing.assert_array_equal(got, [INF, -INF, NAN, 3])


def test_the_max_is_subtracted_from_the_very_same_product(fused):
    np.testing.assert_array_equal(fused(lambda x: jax.nn.softmax(0.1 * x), [1e12, 0, -1e12]), [1, 0, 0])


def test_the_compiler_does_not_contract_that_product(kind):
    device, shape = fusion.get_device(), jax.ShapeDtypeStruct((4, 64), jnp.float32)
    (found,) = plan_module(lowered(lambda x: 0.1 * x - (0.1 * x).max(-1, keepdims=True), shape), device, kind).fusions
    kernel = kernel_of(found)
    ptx = compile_launch(kernel, kernel.launches[-1], kernel.launches[-1].configs[0], device).assembly
    assert "mul.rn.f32" in ptx  # without .rn, ptxas would be free to contract
    assert "fma" not in ptx


def test_a_broadcast_along_the_other_axis_is_no_row_diamond(kind):
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    run = run_fused(lowered(lambda x: x - x.sum(1)[None, :], x), [x], kind)
    assert [missed.obstacle.code for missed in run.plan.missed] == ["axis-mismatch"]
    np.testing.assert_array_equal(run.results[0], x - x.sum(1)[None, :])


def test_padding_lanes_stay_out_of_reductions(fused):
    np.testing.assert_allclose(fused(standardize, [1, 2, 3]), [-1.2247449, 0, 1.2247449], rtol=1e-6)


@pytest.mark.parametrize("start", ["constant(5)", "parameter(1)"])
def test_an_initial_value_counts_once(fused, start):
    hlo = module(f"""
        x = f32[2,7] parameter(0)
        start = f32[] {start}
        sums = f32[2] reduce(x, start), dimensions={{1}}, to_apply=add_f32
        spread = f32[2,7] broadcast(sums), dimensions={{0}}
        ROOT y = f32[2,7] multiply(x, spread)
    """)
    np.testing.assert_array_equal(fused(hlo, *[np.ones((2, 7), np.float32), 5][: len(hlo.entry.parameters)]), 12)


@pytest.mark.parametrize("repeats", [1, 501])
def test_the_variance_does_not_cancel(fused, repeats):
    variance = fused(lambda x: x.var(-1), [10000, 10001, 10002, 10003] * repeats)
    np.testing.assert_allclose(variance, 1.25, rtol=0 if repeats == 1 else 1e-4)


def test_offsets_past_two_to_the_31(kind):
    """Runs only the last programs, on addresses whose earlier rows are never touched, and so never backed."""
    rows, width = 2**23 + 16, 256
    hlo = lowered(
        lambda x: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True)), jax.ShapeDtypeStruct((rows, width), jnp.bfloat16)
    )
    (found,) = plan_module(hlo, fusion.get_device(), kind).fusions
    kernel = kernel_of(found)
    arrays = {}
    for launch in kernel.launches:
        for buffer in launch.inputs + launch.outputs:
            arrays.setdefault(buffer, np.zeros(buffer.shape.bytes, np.uint8))
    arrays[kernel.operands[0]].view(jnp.bfloat16)[-width:] = -3
    for launch in kernel.launches:
        config: Config = launch.configs[0]
        last_few = kernel.source.replace("tl.program_id(0)", f"(tl.program_id(0) + {config.programs - 4})")
        buffers = [(arrays[buffer].ctypes.data, buffer.shape.dtype) for buffer in launch.inputs + launch.outputs]

        def within_bounds(addresses, is_store):
            spans = [(array.ctypes.data, array.nbytes) for array in arrays.values()]
            assert all(any(0 <= int(address) - start < size for start, size in spans) for address in addresses[::97])

        triton_internals.interpret_function(
            load_source(last_few)[launch.function],
            4,
            buffers,
            config.constants,
            {},
            models.instruction_model,
            within_bounds,
        )
    np.testing.assert_array_equal(arrays[kernel.results[0]].view(jnp.bfloat16)[-width:].astype(np.float32), -1)


def test_the_grid_has_one_dimension(kind):
    hlo = lowered(jax.nn.softmax, jax.ShapeDtypeStruct((4, 65536, 64), jnp.float32))
    (found,) = plan_module(hlo, fusion.get_device(), kind).fusions
    kernel, splits = kernel_of(found), found.schedule.tiling.parts
    assert "program_id(1)" not in kernel.source
    assert all(c.programs * c.tile.rows == 4 * 65536 * splits for launch in kernel.launches for c in launch.configs)


@pytest.mark.gpu
def test_more_rows_than_a_grid_has_in_y():
    assert bool((fusion.jit(jax.nn.softmax)(jnp.zeros((4, 65536, 64))) == 1 / 64).all())


@pytest.mark.parametrize("fast_math", [False, True])
def test_tanh_saturates(fused, fast_math):
    def with_diamond(x):
        return jnp.tanh(x), jnp.tanh(x) - jnp.tanh(x).max(-1, keepdims=True)

    np.testing.assert_array_equal(fused(with_diamond, [50, -50, INF, NAN], fast_math=fast_math)[0], [1, -1, 1, NAN])


@pytest.mark.parametrize(
    "rounding", [lambda x: jax.lax.reduce_precision(x, 8, 7), lambda x: x.astype(jnp.bfloat16).astype(jnp.float32)]
)
def test_a_rounding_that_the_user_wrote_is_kept(fused, rounding):
    np.testing.assert_array_equal(fused(lambda x: jax.nn.softmax(rounding(x)), [256, 257]), [0.5, 0.5])


def test_a_max_propagates_nan(fused):
    np.testing.assert_array_equal(fused(lambda x: x - x.max(-1, keepdims=True), [NAN, 6, 8]), [NAN] * 3)


@pytest.mark.parametrize("kind", KINDS[1:])  # the row does not fit in registers
def test_a_sum_of_f16_does_not_overflow(fused):
    assert np.isfinite(fused(jax.grad(lambda x: jax.nn.log_softmax(x).sum()), np.zeros(65536, np.float16))).all()


def test_a_sum_of_f16_accumulates_in_f32(fused):
    hlo = module("""
        x = f16[4100] parameter(0)
        zero = f16[] constant(0)
        total = f16[] reduce(x, zero), dimensions={0}, to_apply=add_f16
        spread = f16[4100] broadcast(total), dimensions={}
        ROOT y = f16[4100] divide(x, spread)
    """)
    np.testing.assert_array_equal(fused(hlo, np.full(4100, 32, np.float16)), np.float16(1 / 4100))
