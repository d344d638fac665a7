"""Attention under both schedules and every configuration. `--exhaustive` adds every spelling."""

import random

import numpy as np
import pytest

from tests.products.attentions import PROGRAMS, Program, attend, bf16, f16, f32, heads, masked
from tests.simulated.harness import PRODUCT_SCHEDULES, Compiled
from tests.tables import sampled

pytestmark = pytest.mark.simulated

# A type and a device, and the instruction that multiplies there.
SETTINGS = {
    "bf16": (bf16, "sm_90", "wgmma.mma_async"),
    "tf32": (f32, "sm_90", ".tf32.tf32"),
    "f16 on Ampere": (f16, "sm_80", "mma.sync"),
    "f32 on Turing": (f32, "sm_75", "fma.rn.f32"),
}
SAMPLE = [
    ("library, causal", "bf16", "streamed"),
    ("library, bias and mask", "bf16", "split"),
    ("library, lengths", "f16 on Ampere", "streamed"),
    ("one query, many keys", "bf16", "split"),
    ("logsumexp too", "tf32", "split"),
    ("causal, aligned right", "tf32", "streamed"),
    ("matmuls", "f32 on Turing", "split"),
    ("clipped", "bf16", "streamed"),
]


def pytest_generate_tests(metafunc):
    if "setting" in metafunc.fixturenames:
        chooser = random.Random(0)
        others = [
            (name, chooser.choice(list(SETTINGS)), chooser.choice(PRODUCT_SCHEDULES[: 3 - program.sweeps]))
            for name, program in PROGRAMS.items()
        ]
        metafunc.parametrize(("name", "setting", "schedule"), sampled(others, SAMPLE))


def test_a_spelling_meets_the_numerics_rule(name, setting, schedule):
    program, (dtype, device, instruction) = PROGRAMS[name], SETTINGS[setting]
    compiled = Compiled(program.function, *program.arguments(dtype), schedule=schedule, device=device)
    assert (compiled.patterns, compiled.schedules) == (["attention"], [schedule])
    assert (len(compiled.calls) > 1) == (schedule == "split")
    assert instruction in compiled.ptx or (name, setting, schedule) not in SAMPLE
    compiled.check()


def test_hidden_blocks_are_neither_loaded_nor_multiplied():
    """With heads of 128, as in large models."""
    arguments = Program(attend, heads(128, 512, 128, count=1)).arguments(bf16)
    compiled = Compiled(masked(lambda query, key: key < 100), *arguments, schedule="streamed")
    assert compiled.configs > 1
    for run in compiled.check():
        assert 0 < run.counts.matrix_flops <= 2 * 2 * 128**3
        assert run.counts.loaded_bytes <= sum(x.nbytes for x in arguments) * 0.6


@pytest.mark.parametrize("schedule", PRODUCT_SCHEDULES)
def test_the_paths_that_ordinary_values_never_take(schedule):
    """The first row sees no key, so it needs the skipped blocks. Then the unnormalised sums overflow."""
    function = masked(lambda query, key: query > key)
    q, k, v = Program(function, heads(20, 200, count=1)).arguments(bf16)
    compiled = Compiled(function, q, k, v, schedule=schedule, always_tune=False)
    for run in compiled.check():
        np.testing.assert_allclose(run.results[0, 0, 0].astype(f32), v[0, 0].astype(f32).mean(0), atol=2e-3)
    for run in compiled.runs(0 * q, k, np.full_like(v, 2.0**127)):
        np.testing.assert_allclose(run.results.astype(f32), 2.0**127, rtol=2**-7)
