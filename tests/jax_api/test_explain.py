"""`fused.explain` against the route through HLO text."""

import inspect
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import fusion
from hlo_fixtures import programs
from tests.jax_api.support import normal


def summary(report):
    fusions = [(f.pattern, f.schedule, f.reductions, f.rows, f.row_length, f.dtype) for f in report.fusions]
    return sorted(fusions), sorted(missed.code for missed in report.missed)


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_both_routes_find_the_same_fusions(name):
    function, arguments = programs.PROGRAMS[name]
    from_text = fusion.explain(
        fusion.load(Path(programs.__file__).with_name(f"{name}.hlo")), "sm_90", convolutions=True
    )
    assert summary(fusion.jit(function, convolutions=True, device="sm_90").explain(*arguments)) == summary(from_text)
    assert from_text.fusions


def model(x, axis):
    probabilities = jax.nn.softmax(x, axis)
    return jnp.sort(probabilities).sum()


def test_the_report_names_the_users_lines():
    report = fusion.jit(model, device="a100", static_argnames="axis").explain(normal(4, 16), axis=1)
    first = inspect.getsourcelines(model)[1]
    assert isinstance(report, fusion.Report) and json.loads(report.to_json())["device"] == "sm_80"
    assert [entry.source for entry in (*report.fusions, *report.missed)] == [f"{__file__}:{first + i}" for i in (1, 2)]
    assert f"test_explain.py:{first + 1}" in str(report)


def test_the_report_shows_itself_in_a_notebook():
    page = fusion.jit(model, static_argnums=1).explain(normal(4, 16), 1)._repr_html_()
    assert "softmax" in page and "test_explain.py" in page
