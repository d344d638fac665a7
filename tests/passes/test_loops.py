"""Masks sink into loops and residuals are recomputed, on both front ends. Results are compared in HLO."""

from functools import partial

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import xla_client

import fusion
from fusion.jax_api import scans
from fusion.jax_api.flatten import flatten
from fusion.jax_api.options import Options
from fusion.match.matcher import Scope
from fusion.passes.inline import inline
from fusion.passes.loops.localize import localize_scores
from fusion.passes.simplify import simplify
from fusion.verify.xla import compile_reference
from tests.jax_api.support import collectives
from tests.modules import random_inputs
from tests.passes import looped
from tests.passes.looped import KEYS, QUERIES, STEPS, arguments, scanned, trained
from tests.tables import exhaustive

OPTIONS = Options(None, False, False, False, Scope(True, False))


def module_of(step, args):
    return simplify(inline(fusion.parse(jax.jit(step, keep_unused=True).lower(*args).as_text("hlo"))))


def localized(module):
    """Whether or not its attention then fuses."""
    rewritten = localize_scores(module, lambda _: ())
    return module if rewritten is module else simplify(rewritten)


def jaxprs_of(step, args):
    closed = jax.make_jaxpr(step)(*args)
    flat = flatten(closed.jaxpr, OPTIONS)
    with jax.enable_checks(True):
        rewritten = scans.localize_scores(flat, lambda _: ())
        jex.check_jaxpr(rewritten)
    return flat, rewritten, jex.jaxpr_as_fun(jex.ClosedJaxpr(rewritten, closed.consts))


def rewritten_both_ways(step, args):
    """Also checks that every bit of the results is kept."""
    original, function = module_of(step, args), jaxprs_of(step, args)[2]
    from_hlo = fusion.parse(str(localized(original)))
    modules = from_hlo, module_of(function, args)
    for module in modules:
        assert_same_bits(original, module, args)
    return modules


def assert_same_bits(original, rewritten, args):
    for got, want in zip(compile_reference(rewritten)(args), compile_reference(original)(args), strict=True):
        assert np.isfinite(want.astype(np.float64)).all()
        np.testing.assert_array_equal(got, want)


def instructions(module, *opcodes):
    return [i for computation in module.computations for i in computation.instructions if i.opcode in opcodes]


def crossing(module, axes=(QUERIES, KEYS)):
    """The types of the arrays with both long axes that a loop or a barrier takes."""
    shapes = [shape for i in instructions(module, "while", "opt-barrier") for shape in i.shape.elements]
    return {shape.dtype for shape in shapes if any(shape.dims[n : n + 2] == axes for n in range(shape.rank))}


@pytest.mark.parametrize(
    "name", [exhaustive(name) if name.startswith(("nested", "barrier", "inner", "mask")) else name for name in STEPS]
)
@pytest.mark.slow
def test_nothing_of_the_scores_size_enters_a_loop_or_a_checkpoint(name):
    assert crossing(module_of(STEPS[name], arguments()))
    for module in rewritten_both_ways(STEPS[name], arguments()):
        assert not crossing(module)


@pytest.mark.slow
def test_random_steps(request):
    for seed in range(request.config.getoption("--random-cases") or 2):
        for module in rewritten_both_ways(*looped.random_step(seed)):
            assert not crossing(module), seed


@pytest.mark.slow
def test_only_the_row_max_is_newly_stacked_and_no_reduction_is_repeated():
    args = arguments(jnp.bfloat16)
    original = module_of(STEPS["plain"], args)

    def stacks(module):
        sizes = (i.shape.size for i in instructions(module, "dynamic-update-slice"))
        return sorted(size for size in sizes if size % (QUERIES * KEYS))

    for module in rewritten_both_ways(STEPS["plain"], args):
        assert stacks(module) == sorted([*stacks(original), looped.LAYERS * looped.BATCH * looped.HEADS * QUERIES])
        for opcode, more in {"reduce": 0, "dot": 1, "exponential": 1}.items():
            assert len(instructions(module, opcode)) == len(instructions(original, opcode)) + more


@pytest.mark.slow
def test_dropout_stacks_at_most_its_mask():
    for module in rewritten_both_ways(trained(looped.with_dropout), arguments()):
        stacks = [i.shape for i in instructions(module, "dynamic-update-slice")]
        assert {shape.dtype for shape in stacks if shape.dims[-2:] == (QUERIES, KEYS)} <= {"pred"}


@pytest.mark.slow
def test_a_stack_that_is_a_result_stays():
    for module in rewritten_both_ways(looped.with_weights_as_result, arguments(jnp.bfloat16)):
        assert crossing(module) == {"bf16"}


def test_scores_that_would_cost_as_much_to_recompute_stay_stacked():
    step = trained(looped.with_sorted_bias)
    for module in rewritten_both_ways(step, arguments()):
        assert len(instructions(module, "dot")) == len(instructions(module_of(step, arguments()), "dot"))


def test_scores_need_no_softmax():
    step = trained(looped.gated)
    assert crossing(module_of(step, arguments()))
    for module in rewritten_both_ways(step, arguments()):
        assert not crossing(module)


def test_scores_that_would_not_fuse_are_left_alone():
    module = module_of(trained(looped.gated), arguments())
    assert localize_scores(module, lambda body: set(body.instructions)) is module


def test_it_is_off_without_attention():
    step = STEPS["plain"]
    states = [fusion.jit(step, attention=on).explain(*arguments())._plan.loop_state_removed for on in (True, False)]
    assert states[0] > 0 == states[1]


def test_a_loop_that_reads_another_slice_keeps_its_stacks():
    """The backward loop of this text is no scan's: it skips the last slice, and reads the first one twice."""
    module = module_of(STEPS["plain"], arguments())
    (position,) = {i.operands[1] for i in instructions(module, "dynamic-slice") if i.operands[1].opcode == "subtract"}
    position.operands[0].opcode = "minimum"
    rewritten = localized(module)
    assert "f32" in crossing(rewritten)
    assert_same_bits(module, rewritten, arguments())


@pytest.mark.parametrize("wrap", [lambda layer: layer, jax.checkpoint])
@pytest.mark.slow
def test_sharded_types_are_kept_and_add_no_collective(wrap):
    devices = np.reshape(xla_client.make_cpu_client(num_devices=4).devices(), (2, 2))
    mesh = Mesh(devices, ("batch", "heads"), axis_types=(AxisType.Explicit,) * 2)
    specs = P(), P("batch", None, "heads"), P("batch")
    args = [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip(arguments(), specs, strict=True)]
    step = trained(scanned(wrap))
    with jax.set_mesh(mesh):
        function = jaxprs_of(step, args)[2]
        before, after = (jax.jit(each).lower(*args).compile() for each in (step, function))
        assert not crossing(module_of(function, args))
    assert collectives(after) == collectives(before)
    for got, want in zip(after(*args), jax.tree.leaves(before(*args)), strict=True):
        assert got.sharding == want.sharding
        # Unlike the reference compile of the other tests, this one may contract the two programs into different FMAs.
        np.testing.assert_allclose(got, want, rtol=0, atol=4 * np.finfo(np.float32).eps * np.abs(want).max())


@pytest.mark.corpus
def test_a_flax_model(request):
    file = request.config.getoption("--corpus") / "models" / "linen_lm_scan_remat_grad_bf16_tiny.hlo"
    original = simplify(inline(fusion.load(file)))
    rewritten = localized(original)
    axes = instructions(original, "exponential")[0].shape.dims[-2:]
    masks = partial(crossing, axes=axes)
    assert "pred" in masks(original) - masks(rewritten)
    assert_same_bits(original, rewritten, random_inputs(original))


def patterns_both_ways(step, args, **options):
    reports = fusion.jit(step, **options).explain(*args), fusion.explain(module_of(step, args), **options)
    return [[entry.pattern for entry in report.fusions] for report in reports]


def test_both_directions_then_fuse():
    for patterns in patterns_both_ways(STEPS["plain"], arguments()):
        assert patterns == ["attention", "attention-backward", "attention-backward"]


def test_scores_without_a_softmax_then_fuse():
    step = trained(looped.gated)
    assert fusion.jit(step, force=True).explain(*arguments())._plan.loop_state_removed > 0
    for patterns in patterns_both_ways(step, arguments(), force=True):
        assert len(patterns) >= 3


def test_scores_that_are_recomputed_need_no_chunks():
    scores = looped.BATCH * looped.HEADS * QUERIES * KEYS * 4
    report = fusion.jit(STEPS["plain"], max_intermediate_bytes=scores - 1).explain(*arguments())
    assert [entry.pattern for entry in report.fusions] == ["attention", "attention-backward", "attention-backward"]


def test_only_the_loop_whose_attention_fuses_is_rewritten():
    """No kernel takes a softmax whose probabilities are returned, so recomputing its scores would only cost a dot."""

    def step(*args):
        return STEPS["plain"](*args), looped.with_weights_as_result(*args)

    module, args = module_of(step, arguments()), arguments()
    assert len(instructions(fusion.rewrite(module, attention=False), "dot")) == len(instructions(module, "dot")) == 12
    for lowered in (fusion.rewrite(module), module_of(fusion.jit(step, interpret=True), args)):
        in_loops = [i for loop in instructions(lowered, "while") for i in loop.called["body"][0].instructions]
        assert sum(i.opcode == "dot" for i in in_loops) == 6
