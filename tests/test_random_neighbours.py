"""The values of the programs that `benchmarks.never_worse` counts, at small sizes."""

import jax
import numpy as np

import fusion
from benchmarks.neighbours import program, values_for
from benchmarks.never_worse import has_right_values
from fusion.plan.judge import Verdict
from tests.tables import sampled


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", sampled(range(60), range(7)))


def check(seed):
    _, function, arguments = program(seed, small=True)
    values = values_for(arguments, seed)
    fused = fusion.jit(function, interpret=True, strict=True)
    for got, want in zip(jax.tree.leaves(fused(*values)), jax.tree.leaves(jax.jit(function)(*values)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4 * max(1, np.abs(want).max()))


def test_values_match_jax_jit(seed):
    check(seed)


def test_so_do_those_of_the_most_trimmed_regions(seed, monkeypatch):
    """Only real sizes make trimming pay, so here the last variant is made to win."""
    monkeypatch.setattr(Verdict, "may_gain_by_trimming", True)
    monkeypatch.setattr(Verdict, "clearly_beats", lambda *_: True)
    check(seed)


def test_so_do_those_of_chains_of_products(seed):
    assert has_right_values(2 * seed + 1)
