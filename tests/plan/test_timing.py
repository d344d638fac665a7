"""The estimated time of single kernels, and the verdicts on proposals that have to win."""

import jax
import jax.numpy as jnp
import pytest
from jax.nn import softmax

import fusion
from fusion.kernel.lower import lower
from fusion.kernel.work import work_of
from fusion.match.dataflow import Dataflow
from fusion.plan.judge import Judge
from fusion.plan.neighbourhood import Neighbourhood
from fusion.plan.timing import cannot_pay
from fusion.plan.xla.estimate import estimate
from fusion.target.devices import ARCHITECTURES, get_device
from fusion.target.rates import LAUNCH_SECONDS, rates
from tests.products.attentions import attend, causal, masked

H100 = get_device("h100")


def plan_of(function, *shapes, dtype=jnp.bfloat16):
    arguments = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    return fusion.jit(function, device="sm_90", force=True).explain(*arguments)._plan


def test_every_architecture_has_rates_and_triton_is_below_the_library():
    for speed in (rates(get_device(name)) for name in ARCHITECTURES):
        assert 0 < speed.triton_flops("bf16") < speed.library_flops("bf16")
        assert speed.triton_flops("f32") <= speed.triton_flops("tf32") <= speed.triton_flops("f16")


def test_a_kernel_takes_the_longest_of_its_three_times():
    def busy(function, *shapes):
        [fused] = plan_of(function, *shapes).fusions
        return fused.cost.seconds - LAUNCH_SECONDS

    assert busy(softmax, (32768, 1024)) == pytest.approx(4 * 2**25 / 3e12, rel=0.01)
    assert busy(attend, *[(4, 16, 4096, 128)] * 3) == pytest.approx(4 * 64 * 4096**2 * 128 / 450e12, rel=0.01)
    assert busy(lambda x: softmax(jnp.sin(jnp.cos(x))), (32768, 1024)) > 2 * busy(softmax, (32768, 1024))


def test_a_sample_of_the_programs_stands_for_all():
    [fused] = plan_of(masked(causal), *[(4, 16, 4096, 128)] * 3).fusions
    [launch] = lower("attention", fused.schedule).launches
    whole = work_of(launch, launch.configs[0])
    assert whole.flops["bf16"] / (4 * 64 * 4096**2 * 128) == pytest.approx(0.5, abs=0.02)
    assert work_of(launch, launch.configs[0], 64).flops == pytest.approx(whole.flops, rel=0.05)


def test_a_tie_is_not_enough_for_a_proposal_that_must_win():
    plan = plan_of(softmax, (32768, 1024))
    judge = Judge(plan.computations[0], H100)
    assert not judge.compare(plan.fusions).loses
    assert judge.compare(plan.fusions, must_win=True).loss().reason.startswith("a kernel would save too little time")
    assert judge.compare(plan.fusions, must_win=True).loses


def test_slow_arithmetic_rules_a_proposal_out_before_it_is_scheduled():
    def obstacle(function, precision):
        with jax.default_matmul_precision(precision):
            plan = plan_of(function, *[(1, 8, 4096, 256)] * 3, dtype=jnp.float32)
        return cannot_pay(tuple(each.match for each in plan.fusions), H100)

    assert "matrix products alone" in obstacle(attend, "highest").reason
    assert obstacle(attend, "default") is None
    assert obstacle(masked(causal), "highest") is None  # it skips blocks


def test_xla_is_known_to_put_a_bias_and_a_relu_into_its_dot():
    def traffic(activation):
        plan = plan_of(lambda x, w, b: activation(x @ w + b), (65536, 64), (64, 512), (512,))
        [computation] = plan.computations
        nodes, _ = Neighbourhood(Dataflow(computation), {}, computation.results).nodes(lambda dot: 0)
        return estimate(nodes, rates(H100), False).traffic

    assert traffic(jax.nn.relu) == pytest.approx(2 * 65536 * (64 + 512), rel=0.01)
    assert traffic(jax.nn.gelu) == pytest.approx(2 * 65536 * (64 + 3 * 512), rel=0.01)
