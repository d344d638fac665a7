"""Every reduction is fused, missed or removed, once, on both front ends."""

from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import fusion
from tests.hlo.samples import FIXTURES, diamond, module
from tests.passes.test_batch_norm import norm

_REDUCING = ("reduce", "reduce-window", "select-and-scatter", "scatter", "scan", "batch-norm")


def written_reductions(parsed):
    """By place in the text, with a count for each call that reaches one. A loop's body counts once."""
    found, bodies = Counter(), {parsed.entry}

    def visit(computation):
        for each in computation.instructions:
            overwrites = each.opcode == "scatter" and each.callees[0].root.opcode == "parameter"
            if (each.opcode in _REDUCING or each.opcode.startswith("batch-norm")) and not overwrites:
                found[each.location, each.opcode] += 1
            for callee in each.callees:
                if each.opcode == "call" or callee not in bodies:
                    bodies.add(callee)
                    visit(callee)

    visit(parsed.entry)
    return found


def assert_accounted_once(parsed):
    written, report = written_reductions(parsed), fusion.explain(parsed)
    plan = report._plan
    fused = [each for entry in plan.fusions for each in entry.match.covered]
    others = [entry.instruction for entry in (*plan.missed, *plan.removed)]
    assert [each.name for each in others] == [entry.instruction for entry in (*report.missed, *report.removed)]
    accounted = Counter((each.location, each.opcode) for each in (*fused, *others))
    assert {place: accounted[place] for place in written} == written


@pytest.mark.parametrize("name", ["transformer_block", "cross_entropy_grad", "softmax_in_loop", "rms_norm_backward"])
def test_each_reduction_of_a_fixture_is_accounted_for_once(name):
    assert_accounted_once(fusion.load(FIXTURES / f"{name}.hlo"))


def test_each_rewrite_names_what_it_removed():
    text = module(
        "x = f32[4,8,1] parameter(0)",
        "zero = f32[] constant(0)",
        "total = f32[4,1] reduce(x, zero), dimensions={1}, to_apply=sum",
        "again = f32[4,1] reduce(x, zero), dimensions={1}, to_apply=sum",
        "unit = f32[4] reduce(again, zero), dimensions={1}, to_apply=sum",
        "unused = f32[8,1] reduce(x, zero), dimensions={0}, to_apply=sum",
        "one = f32[] constant(1)",
        "plus_one = f32[4] reduce(total, one), dimensions={1}, to_apply=sum",
        "ROOT all = tuple(unit, plus_one)",
    )
    report = fusion.explain(fusion.parse(text))
    assert [
        (entry["instruction"], entry["rewrite"], entry["replaced_by"]) for entry in report.to_dict()["removed"]
    ] == [
        ("again", "duplicate", ["total"]),
        ("unit", "unit-axes", []),
        ("unused", "dead-code", []),
    ]
    assert [entry.instruction for entry in report.missed] == ["total", "plus_one"]
    assert "Removed first: 1 computed twice, 1 over axes of size 1, 1 never used." in str(report)
    assert "again (now total)" in report.to_html()


def test_a_batch_norm_is_removed_for_its_sums_or_else_missed():
    report = fusion.explain(fusion.parse(norm("training")))
    [removed], [fused] = report.removed, report.fusions
    assert (removed.rewrite, len(removed.replaced_by)) == ("batch-norm", 2)
    assert set(removed.replaced_by) <= set(fused.instructions)
    sharded = fusion.parse(norm("training", "epsilon=0.01, feature_index=1, sharding={replicated}"))
    assert [(entry.code, entry.axes) for entry in fusion.explain(sharded).missed] == [("annotated", [0, 2])]


def segment_softmax(x, ids):
    weights = jnp.exp(x - jax.ops.segment_max(x, ids, 3)[ids])
    return weights / jax.ops.segment_sum(weights, ids, 3)[ids]


def pooled(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2), (1, 2), "VALID")


def placed(x, ids):
    with set_xla_metadata(mine="1"):
        total = x.sum(1, keepdims=True)
    return x / total


# For each program, the code and the axes of its misses.
PROGRAMS = {
    "segment softmax": (segment_softmax, [("segmented", [0])] * 2),
    "segment product": (lambda x, ids: jax.ops.segment_prod(x, ids, 3), [("no-diamond", [0])]),
    "overwrite": (lambda x, ids: x.at[ids].set(x), []),
    "argmax across a softmax": (lambda x, ids: (jax.nn.softmax(x), x.argmax(0)), [("no-diamond", [0])]),
    "argmin that comes back": (lambda x, ids: x * x.argmin(0, keepdims=True), []),
    "cumsum": (lambda x, ids: x / x.cumsum(1), [("cumulative", [1])]),
    "cummax": (lambda x, ids: lax.cummax(x, 0, reverse=True), [("no-diamond", [0])]),
    "local response": (
        lambda x, ids: x / lax.reduce_window(x * x, 0.0, lax.add, (1, 3), (1, 1), "SAME"),
        [("windowed", [1])],
    ),
    "pooling and its gradient": (lambda x, ids: jax.vjp(pooled, x)[1](pooled(x)), [("no-diamond", [1])] * 2),
    "own reducer": (lambda x, ids: x / lax.reduce(x, 0.0, lax.atan2, (1,))[:, None], [("unsupported-reducer", [1])]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_both_front_ends_list_it(name):
    function, wanted = PROGRAMS[name]
    arguments = jax.ShapeDtypeStruct((6, 8), jnp.float32), jax.ShapeDtypeStruct((6,), jnp.int32)
    parsed = fusion.parse(jax.jit(function).lower(*arguments).as_text("hlo"))
    assert_accounted_once(parsed)
    for report in (fusion.explain(parsed), fusion.jit(function, device="sm_90").explain(*arguments)):
        assert [(entry.code, entry.axes) for entry in report.missed] == wanted
        assert all((entry.dtype, entry.shape) == ("f32", [6, 8]) for entry in report.missed)
        fused = sum(entry.reductions for entry in report.fusions)
        assert f"{fused} of {fused + len(wanted)} reduction" in str(report) and report.to_html()


def test_a_placed_reduction_is_listed_under_jit():
    report = fusion.jit(placed, device="sm_90").explain(jnp.ones((6, 8)), 0)
    assert [(entry.code, entry.axes) for entry in report.missed] == [("annotated", [1])]


def placed_call(x, ids):
    with set_xla_metadata(mine="1"):
        return jax.jit(lambda x: x / x.sum(1, keepdims=True))(x)


def solved(x, ids):
    return lax.custom_linear_solve(lambda v: v * v.max(), x, lambda _, v: v / v.sum(1, keepdims=True), symmetric=True)


@pytest.mark.parametrize(("function", "code"), [(placed_call, "annotated"), (solved, "nested")])
def test_a_reduction_in_a_body_that_stays_closed_is_listed_under_jit(function, code):
    report = fusion.jit(function, device="sm_90").explain(jnp.ones((6, 8)), 0)
    assert [(entry.code, entry.axes) for entry in report.missed] == [(code, [1])] and report.to_html()


def test_an_unbounded_dimension_is_not_taken_for_an_empty_one():
    [missed] = fusion.explain(fusion.parse(diamond().replace("[4", "[?"))).missed
    assert missed.code == "unsupported-op" and "f32[?,8] is a dynamic shape" in missed.reason
    assert "fixed sizes" in missed.advice


def test_a_fusion_has_the_type_of_its_row():
    beside = diamond().replace("x = f32[4,8] parameter(0)", "bits = u32[4,8] parameter(1) x = f32[4,8] parameter(0)")
    beside = (
        beside.replace("ROOT share", "share").removesuffix("}\n")
        + "noise = f32[4,8] convert(bits) ROOT y = add(share, noise) }"
    )
    [entry] = fusion.explain(fusion.parse(beside)).fusions
    assert entry.dtype == "f32" and "noise" in entry.instructions
    assert [entry.dtype for entry in fusion.explain(fusion.load(FIXTURES / "layer_norm.hlo")).fusions] == ["bf16"]
