"""Modules that XLA has already optimised."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from fusion.verify.xla import compile_reference
from tests.hlo.samples import REDUCERS, diamond, module

X, ZERO = "x = f32[4,64] parameter(0)", "zero = f32[] constant(0)"
BODIES = f"""{REDUCERS}
reducing {{ {X} {ZERO} ROOT total = f32[4] reduce(x, zero), dimensions={{1}}, to_apply=sum }}
dividing {{ {X} t = f32[4] parameter(1)  b = f32[4,64] broadcast(t), dimensions={{0}}  ROOT d = divide(x, b) }}
"""
DIVIDE = "ROOT share = f32[4,64] fusion(x, total), kind=kLoop, calls=dividing"
JOIN = "total = f32[4] reduce(parts, zero), dimensions={1}, to_apply=sum"
WINDOWS = "parts = f32[4,2] reduce-window(x, zero), window={size=1x32 stride=1x32}, to_apply=sum"
STAGES = "cut = f32[4,2,32] bitcast(x)  parts = f32[4,2] reduce(cut, zero), dimensions={2}, to_apply=sum"


def test_a_diamond_across_xlas_fusions_is_found_and_rewritten():
    parsed = fusion.parse(module(X, "total = f32[4] fusion(x), kind=kInput, calls=reducing", DIVIDE, before=BODIES))
    report, rewritten = fusion.explain(parsed), fusion.rewrite(parsed)
    assert report.optimized and "before_optimizations" in str(report)
    assert [entry.name for entry in report.fusions] == [rewritten.entry.root.name]
    x = np.random.default_rng(0).uniform(1, 2, (4, 64)).astype(np.float32)
    np.testing.assert_array_equal(compile_reference(rewritten)([x]), compile_reference(parsed)([x]))


@pytest.mark.parametrize("first_stage", [WINDOWS, STAGES], ids=["cpu", "gpu"])
def test_a_split_reduction_says_so_and_names_the_dump_to_bring(first_stage):
    parsed = fusion.parse(module(X, ZERO, first_stage, JOIN, DIVIDE, before=BODIES))
    missed = {entry.instruction: entry for entry in fusion.explain(parsed).missed}
    assert {name: entry.code for name, entry in missed.items()} == {"parts": "already-split", "total": "already-split"}
    assert missed["total"].blocker == "parts" and "before_optimizations.txt" in missed["total"].advice
    assert fusion.rewrite(parsed).entry.root.attributes["kind"] == "kLoop"


def test_stages_that_the_user_wrote_are_not_blamed_on_xla():
    report = fusion.explain(fusion.parse(module(X, ZERO, WINDOWS, JOIN)))
    assert not report.optimized and [entry.code for entry in report.missed] == ["no-diamond"] * 2


def test_a_sliding_window_is_not_a_split():
    sliding = "parts = f32[4,2] reduce-window(x, zero), window={size=1x63}, to_apply=sum"
    missed = fusion.explain(fusion.parse(module(X, ZERO, sliding, JOIN, DIVIDE, before=BODIES))).missed
    assert len(missed) == 2 and "already-split" not in [entry.code for entry in missed]


def test_our_own_output_is_reported_as_fused_and_left_alone():
    rewritten = fusion.rewrite(fusion.parse(diamond()))
    report = fusion.explain(rewritten)
    assert not report.optimized and [entry.code for entry in report.missed] == ["already-fused"]
    assert str(fusion.rewrite(rewritten)) == str(rewritten)


@pytest.mark.parametrize("columns", [16, 37, 4096])
def test_what_xla_cpu_makes_of_a_softmax_is_fused_or_called_split(columns):
    compiled = jax.jit(jax.nn.softmax).lower(jax.ShapeDtypeStruct((64, columns), jnp.float32)).compile()
    report = fusion.explain(fusion.parse(compiled.as_text()))
    assert report.optimized and {entry.code for entry in report.missed} <= {"already-split"}
    last_stages = [entry for entry in report.missed if entry.opcode == "reduce"]
    assert sum(entry.reductions for entry in report.fusions) + len(last_stages) == 2


@pytest.mark.offline_gpu
@pytest.mark.parametrize(("columns", "code"), [(1024, "already-fused"), (50257, "already-split")])
def test_what_xla_gpu_makes_of_a_softmax(columns, code):
    from fusion.bench.absent_gpu import compile_for_h100

    compiled = compile_for_h100(jax.jit(jax.nn.softmax), jax.ShapeDtypeStruct((512, columns), jnp.bfloat16))
    assert {entry.code for entry in fusion.explain(fusion.parse(compiled.as_text())).missed} == {code}
