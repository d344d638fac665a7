"""A seeded sample of the random graphs, against NumPy. `--random-cases 300` is the long run."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from tests.graphs import DotGraph, Graph, assert_values
from tests.simulated.harness import SCHEDULES, Compiled
from tests.simulated.internals import as_function

pytestmark = pytest.mark.simulated
BATCH = 10  # graphs that share a schedule


def pytest_generate_tests(metafunc):
    if "first_seed" not in metafunc.fixturenames:
        return
    firsts = range(0, metafunc.config.getoption("--random-cases") or 30, BATCH)
    metafunc.parametrize(("first_seed", "schedule"), [(first, SCHEDULES[first // BATCH % 3]) for first in firsts])


def test_random_graphs_keep_their_values(first_seed, schedule):
    scheduled = 0
    for seed in range(first_seed, first_seed + BATCH):
        graph = Graph(seed)
        scheduled += schedule in checked(Graph, seed, graph.module, graph.inputs, schedule).schedules
    assert scheduled >= BATCH / 2  # a few graphs have no diamond, or only rows of one element


def test_random_graphs_keep_their_values_in_place():
    """Each operand becomes a temporary of the results' type, so that a result can take its buffer."""
    in_place = 0
    for seed in range(380, 380 + BATCH):
        graph = Graph(seed)
        function = as_function(fusion.parse(re.sub(r"\b(bf16|f16|f32)\b", "f64", str(graph.module))))
        flipped = [np.flip(x.astype(np.float64)) for x in graph.inputs]
        compiled = checked(Graph, seed, lambda *xs, f=function: f(*temporaries(xs)), flipped, SCHEDULES[seed % 3])
        in_place += any(call.aliases for call in compiled.calls)
    assert in_place >= 2


def test_random_graphs_with_dots_keep_their_values(first_seed, schedule):
    patterns = []
    for seed in range(first_seed, first_seed + BATCH // 2):
        graph = DotGraph(seed)
        patterns += checked(DotGraph, seed, graph.module, graph.inputs, schedule).patterns
    assert "attention" in patterns


def checked(graph_type, seed, program, inputs, schedule):
    """The compiled program, once each configuration has given the values of the seed's graph."""
    with jax.enable_x64(True):
        compiled = Compiled(program, *inputs, schedule=schedule)
        runs = compiled.runs() if compiled.calls else []
    for run in runs:
        assert_values(run.results, graph_type, seed, f"configuration {run.config}")
    return compiled


def temporaries(arguments):
    """Flipped copies. Without the barrier, a kernel would read the arguments backwards and need no copy."""
    return [jax.lax.optimization_barrier(jnp.flip(x)) for x in arguments]
