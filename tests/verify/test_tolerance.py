"""The rule that results are held to."""

import numpy as np
import pytest

from fusion.verify.tolerance import compare

EPSILON = float(np.finfo(np.float32).eps)


def equally_accurate_results():
    """Ours, the baseline and the truth, with independent errors as in a sum whose terms cancel."""
    generator = np.random.default_rng(0)
    exact = generator.standard_normal(2000)
    return *((exact + 1e-3 * generator.standard_normal(exact.size)).astype(np.float32) for _ in range(2)), exact


def with_many(filler, sides):
    return [np.concatenate([side, np.full(1000, filler, side.dtype)]) for side in sides]


@pytest.mark.parametrize("filler", [np.nan, np.inf, -np.inf, 0])
def test_elements_that_cannot_err_leave_the_verdict_on_the_others_alone(filler):
    sides = equally_accurate_results()
    alone = compare(*sides, EPSILON)
    assert alone.passed
    assert compare(*with_many(filler, sides), EPSILON) == alone


@pytest.mark.parametrize("filler", [np.nan, 0])
def test_three_times_the_error_fails_among_them_too(filler):
    ours, baseline, exact = with_many(filler, equally_accurate_results())
    assert not compare((exact + 3 * (ours - exact)).astype(np.float32), baseline, exact, EPSILON).passed


def test_a_masked_element_is_not_excused_by_the_error_of_the_others():
    ours, baseline, exact = with_many(0, equally_accurate_results())
    ours[-1] = 1e-4
    comparison = compare(ours, baseline, exact, EPSILON)
    assert (comparison.passed, comparison.index) == (False, (ours.size - 1,))
