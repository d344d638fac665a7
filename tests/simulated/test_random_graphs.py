"""A seeded sample of the random graphs, in f64, against NumPy. `--random-cases 300` is the long run."""

import jax
import numpy as np
import pytest

from tests.graphs import Graph
from tests.simulated.harness import SCHEDULES, Compiled

pytestmark = pytest.mark.simulated
BATCH = 10  # graphs that share a schedule


def pytest_generate_tests(metafunc):
    firsts = range(0, metafunc.config.getoption("--random-cases") or 30, BATCH)
    metafunc.parametrize(("first_seed", "schedule"), [(first, SCHEDULES[first // BATCH % 3]) for first in firsts])


@pytest.mark.filterwarnings("ignore:invalid value")
def test_random_graphs_keep_their_values(first_seed, schedule):
    scheduled = 0
    for seed in range(first_seed, first_seed + BATCH):
        graph, extended = Graph(seed), Graph(seed, np.longdouble)
        with jax.enable_x64(True):
            compiled = Compiled(graph.module, *graph.inputs, schedule=schedule)
            runs = compiled.runs() if compiled.calls else []
        scheduled += schedule in compiled.schedules
        for run in runs:
            graph_values = zip(run.results, graph.expected, extended.expected, strict=True)
            for got, *references in graph_values:
                assert_near_one(got, *references, message=f"seed {seed}, configuration {run.config}")
    assert scheduled >= BATCH / 2  # a few graphs have no diamond, or only rows of one element


def assert_near_one(got, in_f64, extended, message):
    """NumPy's f64 can be off where a graph cancels, and its extended type overflows later."""
    nearest = np.where(abs(extended - got) < abs(in_f64 - got), extended, in_f64).astype(np.float64)
    largest = abs(nearest[np.isfinite(nearest)]).max(initial=1)
    np.testing.assert_allclose(got, nearest, rtol=1e-8, atol=1e-9 * largest, err_msg=message, strict=True)
