"""Tables of cases, of which CI runs a sample and `make test-all` the rest."""

import pytest


def exhaustive(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def sampled(cases, sample):
    """The sample, and then the other cases, marked `exhaustive`. A case is one value, or a tuple of them."""
    sample = list(dict.fromkeys(sample))
    others = [case for case in dict.fromkeys(cases) if case not in sample]
    return [*sample, *(exhaustive(*case) if isinstance(case, tuple) else exhaustive(case) for case in others)]
