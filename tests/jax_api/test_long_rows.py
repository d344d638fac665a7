"""Random programs with their gradients, through `fusion.jit`, at sizes that reach every schedule."""

import random
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from benchmarks.neighbours import DIAMONDS, NEIGHBOURS, SINKS, SOURCES, Inputs
from fusion.emit.emitter import emit_kernel
from fusion.schedule.tiling import Kind
from tests.jax_api.support import assert_same, interpreted, normal

# A row is split where it overflows the registers and there are too few rows to fill the device.
SHAPES = {Kind.RESIDENT: (6, 301), Kind.STREAMED: (136, 40001), Kind.SPLIT: (4, 40001)}
ONLINE = ["softmax", "log-softmax", "layer norm"]  # their sums can share the sweep of an earlier statistic
READERS = SINKS | {
    "weighted total": lambda x, new: (x * new.like(x)).sum(),
    "weighted row sum": lambda x, new: (x * new.like(x)).sum(1),
    "total": lambda x, _: jnp.tanh(x).sum(),
    "greatest": lambda x, _: x.max(),
}


def pytest_generate_tests(metafunc):
    cases = metafunc.config.getoption("--random-cases")
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(cases or 2))
    if "first_seed" in metafunc.fixturenames:
        metafunc.parametrize("first_seed", range(0, cases or 20, 10))


def random_step(seed, shape, dtype):
    """A diamond with several readers, as a function that gives the results and gradients; and its arguments."""
    draw = random.Random(seed)
    steps = [NEIGHBOURS[name] for name in draw.sample(list(NEIGHBOURS), draw.randint(0, 1))]
    steps += [DIAMONDS[draw.choice(draw.choice([ONLINE, list(DIAMONDS)]))]]
    steps += [NEIGHBOURS[name] for name in draw.sample(["scale and shift", "gate", "mask"], draw.randint(0, 1))]
    readers = [READERS[name] for name in draw.sample(list(READERS), draw.randint(1, 2))]
    if draw.random() < 0.4:  # a sum over all rows may join any sweep
        readers[-1] = READERS["weighted total"]
    has_constant_cotangent = draw.random() < 0.5  # as that of a loss is
    source = SOURCES[draw.choice(["argument", "argument", "dot"])]
    if source is SOURCES["dot"]:  # with a softmax, it is attention
        readers[0] = READERS["dot"]

    def run(new):
        x = source(*shape, new)
        for step in steps:
            x = step(x, new)
        return [reader(x, new) for reader in readers]

    recorded = Inputs(dtype)
    results = jax.eval_shape(lambda: run(recorded))
    count = len(recorded.arguments)
    floats = [number for number, argument in enumerate(recorded.arguments) if argument.limit is None]
    wanted = floats[: draw.choice([1, count])]

    def with_gradients(*values):
        def forward(*chosen):
            replaced = dict(zip(wanted, chosen, strict=True))
            new = Inputs(dtype, tuple(replaced.get(number, value) for number, value in enumerate(values)))
            return run(new)

        outputs, pull_back = jax.vjp(forward, *(values[number] for number in wanted))
        cotangents = map(jnp.ones_like, outputs) if has_constant_cotangent else values[count:]
        return outputs, pull_back(list(cotangents))

    return with_gradients, [*recorded.arguments, *((result, None) for result in results)]


def test_a_total_that_joins_a_later_sweep_than_its_max(launches):
    step = jax.value_and_grad(lambda x, b: (jax.nn.softmax(x) * b).sum())
    arguments = normal(3, 40001), normal(3, 40001, seed=1)
    assert_same(interpreted(step)(*arguments), jax.jit(step)(*arguments), tolerance=1e-4)
    assert launches


@pytest.mark.slow
@pytest.mark.parametrize("kind", SHAPES)
def test_random_programs_are_planned_and_emitted(kind, first_seed):
    kinds = set()
    for seed in range(first_seed, first_seed + 10):
        step, arguments = random_step(seed, SHAPES[kind], [jnp.float32, jnp.bfloat16][seed % 2])
        report = fusion.jit(step, force=True, strict=True).explain(*(type_ for type_, _ in arguments))
        for fused in report._plan.fusions:
            compile(emit_kernel(fused.pattern, fused.schedule).source, f"seed {seed}", "exec")
            kinds.add(fused.schedule.kind)
    assert kind in kinds


@pytest.mark.slow
@pytest.mark.parametrize("kind", SHAPES)
def test_random_programs_keep_their_values(kind, seed, launches, monkeypatch):
    """In f64, so that a sum over a long row that cancels still has its digits."""
    monkeypatch.setattr("benchmarks.neighbours.f32", jnp.float64)
    generator = np.random.default_rng(seed)
    shape = SHAPES[kind]
    device = fusion.get_device()
    if kind is Kind.STREAMED:  # a few rows fill a small device, and the interpreter is slow
        shape = SHAPES[Kind.SPLIT]
        device = replace(device, processors=1)
    with jax.enable_x64():
        step, arguments = random_step(seed, shape, jnp.float64)
        values = [
            (generator.integers(limit, size=type_.shape) if limit else generator.normal(size=type_.shape)).astype(
                type_.dtype
            )
            for type_, limit in arguments
        ]
        ours = jax.tree.leaves(interpreted(step, device=device, force=True)(*values))
        for got, want in zip(ours, jax.tree.leaves(jax.jit(step)(*values)), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-8, atol=1e-9 * max(1e-2, np.abs(want).max()))
    assert launches
