"""Attention's gradients from their compiled kernels. `--exhaustive` adds every trap and every form of softmax."""

import pytest

from tests.products.attentions import Program, bf16, causal, f16, f32, heads, masked
from tests.products.checks import module_of, shares_of
from tests.products.gradients import EVERY_PROGRAM, FORMS, TRAPS, inputs, trained
from tests.simulated.harness import Compiled
from tests.tables import sampled

pytestmark = pytest.mark.simulated

SAMPLE = [("heads by tile", bf16, "sm_90"), ("bias [1,H,Q,K]", f16, "sm_80"), ("softmax, by hand", f32, "sm_90")]


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        others = [(name, bf16, "sm_90") for name in (*TRAPS, *FORMS)]
        metafunc.parametrize(("name", "dtype", "device"), sampled(others, SAMPLE))


def check(program, dtype, device, kinds=("gaussian", "peaked", "offset"), **options):
    """Returns the runs on the last kind of input."""
    step, data = trained(program), inputs(program, dtype)
    compiled = Compiled(step, *data["gaussian"], device=device, **options)
    assert compiled.patterns[:3] == ["attention", "attention-backward", "attention-backward"]
    shares = shares_of(module_of(step, *data["gaussian"]), device, gradients=len(program.shapes))
    for kind in kinds:
        for run in (runs := compiled.runs(*data[kind])):
            assert max(shares(run.results, data[kind])) <= 1, (kind, run.config)
    return runs


def test_values_and_gradients_meet_the_numerics_rule(name, dtype, device):
    check(EVERY_PROGRAM[name], dtype, device, always_tune=(name, dtype, device) not in SAMPLE)


def test_the_loops_agree_on_their_blocks_in_every_configuration():
    assert len(check(TRAPS["mask with // and %"], bf16, "sm_90", ["peaked"])) > 1


def test_long_causal_attention_does_little_more_than_half_of_the_matrix_work():
    length, head = 1024, 16
    (run,) = check(
        Program(masked(causal), heads(length, length, head, count=1)), bf16, "sm_90", ["gaussian"], always_tune=False
    )
    unmasked = (2 + 7) * 2 * length * length * head  # two dots forward, and seven backward
    assert 0.5 < run.counts.matrix_flops / unmasked <= 0.6
