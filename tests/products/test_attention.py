"""Attention's values in the interpreter, and what it loads. `--exhaustive` runs every program in a second type."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import fusion
from fusion.runtime.interpret import interpret
from fusion.schedule.tiling import Kind
from fusion.verify.verify import verify_plan
from tests.jax_api.support import interpreted, normal
from tests.kernels import run_fused
from tests.products.attentions import (
    PROGRAMS,
    SETTINGS,
    Program,
    attend,
    bf16,
    causal,
    f16,
    f32,
    heads,
    masked,
    positions,
)
from tests.products.checks import module_of, plan_of, worst_share
from tests.products.random_attentions import random_axes, random_mask
from tests.tables import sampled


def pytest_generate_tests(metafunc):
    if "setting" in metafunc.fixturenames:
        chooser = random.Random(7)
        sample = [(name, chooser.choice(list(SETTINGS))) for name in PROGRAMS]
        others = [(name, chooser.choice([other for other in SETTINGS if other != used])) for name, used in sample]
        metafunc.parametrize(("name", "setting"), sampled(others, sample))
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--random-cases") or 12))


@pytest.mark.slow
def test_a_spelling_becomes_one_kernel_and_meets_the_numerics_rule(name, setting):
    program, (dtype, device) = PROGRAMS[name], SETTINGS[setting]
    arguments, fused = program.arguments(dtype), interpreted(program.function, device=device)
    module = module_of(program.function, *arguments)
    for report in (fused.explain(*arguments), fusion.explain(module, device)):
        (entry,) = report.fusions
        assert (entry.pattern, report.missed) == ("attention", [])
        assert ("assumes finite inputs" in str(report)) == program.skips
        assert ("moves a rounding" in str(report)) == (program.sweeps == 1)
    assert worst_share(fused(*arguments), module, arguments, device) <= 1


@pytest.mark.slow
def test_skipping_changes_no_value_under_a_random_mask(seed):
    chooser = random.Random(seed)
    function = masked(random_mask(chooser), chooser.choice([-1e9, -1e30, -np.inf]))
    arguments = Program(function, heads(chooser.randint(1, 200), chooser.randint(130, 300), count=1)).arguments(f32)
    module, kind = module_of(function, *arguments), chooser.choice([Kind.STREAMED, Kind.SPLIT])
    run = run_fused(module, arguments, kind, fusion.get_device("gfx90a"))
    assert [(each.pattern, each.schedule.kind) for each in run.plan.fusions] == [("attention", kind)]
    assert worst_share(run.results, module, arguments, "gfx90a") <= 1


@pytest.mark.slow
def test_axes_in_a_random_order(seed):
    program = random_axes(random.Random(seed))
    function, arguments = program.function, program.arguments(f32)
    fused = interpreted(function, device="gfx90a")
    assert [entry.pattern for entry in fused.explain(*arguments).fusions] == ["attention"]
    assert worst_share(fused(*arguments), module_of(function, *arguments), arguments, "gfx90a") <= 1


def share_of_keys_loaded(function, length, *others):
    arguments = [*Program(function, heads(length, length, count=1)).arguments(bf16), *others]
    run = run_fused(module_of(function, *arguments), arguments)
    tiles = -(-length // run.plan.fusions[0].schedule.tiles[0].rows)
    (keys,) = (count for buffer, count in run.loads.items() if buffer.name == "k_ptr")
    return keys / (tiles * arguments[1].size)


def heads_last(**options):
    return lambda q, k, v: nn.dot_product_attention(*(x.swapaxes(1, 2) for x in (q, k, v)), **options)


@pytest.mark.parametrize(
    ("function", "length", "most"),
    [
        (heads_last(is_causal=True), 2048, 0.54),
        (masked(causal, -np.inf), 1000, 0.6),
        (masked(lambda q, k: (q >= k) & ((q - k < 128) | (k < 4))), 1024, 0.3),
        (masked(lambda q, k: q // 256 == k // 256), 1024, 0.25),
        (masked(lambda q, k: k > 4200), 4500, 0.08),
    ],
)
def test_hidden_blocks_are_not_loaded(function, length, most):
    assert 0 < share_of_keys_loaded(function, length) <= most


def test_a_window_of_constant_positions_is_skipped_too():
    def windowed(q, k, v, places):
        return attend(q, k, v, lambda s: jnp.where(abs(places[:, None] - places) <= 64, s, -1e9))

    assert share_of_keys_loaded(windowed, 1024, np.arange(1024, dtype=np.int32)) <= 0.25


@pytest.mark.parametrize("fill", [-1e9, float(np.finfo(np.float32).min), -np.inf])
def test_the_padded_queries_of_a_batch_do_not_take_the_rare_path(fill):
    """They see no key. A finite fill gives them the mean of the values, for which the hidden keys are read once."""

    def padded(q, k, v, is_real):
        return attend(q, k, v, lambda s: jnp.where(is_real[:, None] & is_real, s, fill))

    arguments = [*Program(padded, heads(64, 512, count=1)).arguments(bf16), np.arange(512) < 40]
    arguments[0] = np.tile(arguments[0], (1, 1, 8, 1))
    run = run_fused(module_of(padded, *arguments), arguments)
    (keys,) = (count for buffer, count in run.loads.items() if buffer.name == "k_ptr")
    blocks = 512 // run.plan.fusions[0].schedule.tiles[0].rows * 8
    assert keys // (64 * 16) == (1 if fill == -np.inf else blocks)
    assert worst_share(run.results, module_of(padded, *arguments), arguments) <= 1


@pytest.mark.parametrize("size", [30, 300, 3e3, 1e7])
def test_large_scores_keep_their_digits_when_the_scale_is_folded(size):
    """All the scores of a row lie near `size`, so that many keys have weight."""

    def scaled(q, k, v):
        return nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=f32) * 0.3).astype(bf16) @ v

    q, k, v = arguments = Program(scaled, heads(64, 128, count=1)).arguments(bf16)
    q[..., 0], k[..., 0] = size, 3.25
    assert worst_share(interpreted(scaled)(q, k, v), module_of(scaled, *arguments), arguments) <= 1


def test_a_fill_above_the_limit_hides_nothing():
    assert share_of_keys_loaded(masked(causal, -1e8), 512) == 1


def test_whole_blocks_are_not_masked():
    def padded(q, k, v, is_real):
        return attend(q, k, v, lambda s: jnp.where(is_real, s, -1e9))

    arguments = [*Program(padded, heads(64, 512, count=1)).arguments(bf16), np.arange(512) < 300]
    run = run_fused(module_of(padded, *arguments), arguments)
    (count,) = (count for buffer, count in run.loads.items() if buffer.shape.dtype == "pred")
    assert count == 512 + 64  # once to decide the blocks, and again for the one block that is partly real


@pytest.mark.parametrize("kind", [Kind.STREAMED, Kind.SPLIT])
@pytest.mark.parametrize(
    ("function", "first_row"),
    [
        (masked(jnp.greater, -1e9), "mean"),
        (masked(jnp.greater, float(np.finfo(np.float32).min)), "mean"),
        (masked(jnp.greater, -np.inf), np.nan),
        (partial(attend, weights=lambda s: nn.softmax(s, where=jnp.greater(*positions(s)))), 0),
        (masked(jnp.greater, -np.inf, weights=lambda s: jnp.nan_to_num(nn.softmax(s))), 0),
    ],
)
def test_a_row_with_no_visible_key_is_as_unfused(function, first_row, kind):
    q, k, v = arguments = Program(function, heads(70, 300, count=1)).arguments(f32)
    (got,) = run_fused(module_of(function, *arguments), arguments, kind, fusion.get_device("gfx90a")).results
    np.testing.assert_allclose(got[0, 0, 0], v[0, 0].mean(0) if first_row == "mean" else first_row, atol=1e-6)
    np.testing.assert_allclose(got, function(q, k, v), atol=1e-5)


def test_a_block_of_nothing_but_minus_infinity_leaves_the_max_alone():
    def biased(q, k, v, bias):
        return attend(q, k, v, lambda s: s + bias)

    q, k, v = Program(biased, heads(4, 256, count=1)).arguments(f32)
    bias = np.where(np.arange(256) < 128, -np.inf, 0).astype(np.float32)
    got = interpreted(biased, device="gfx90a")(0 * q, k, v, bias)
    np.testing.assert_allclose(got[0, 0, 0], v[0, 0, 128:].mean(0), atol=1e-6)


def test_values_whose_unnormalised_sum_overflows():
    q, k, v = Program(attend, heads(4, 100, count=1)).arguments(f32)
    np.testing.assert_allclose(interpreted(attend, device="gfx90a")(0 * q, k, np.full_like(v, 3e38)), 3e38, rtol=1e-5)


def test_f16_weights_that_are_renormalised_do_not_underflow():
    def without_first_key(q, k, v):
        def weights(scores):
            is_first = positions(scores)[1] == 0
            kept = nn.softmax(scores + 30.0 * is_first) * ~is_first
            return kept / kept.sum(-1, keepdims=True)

        return attend(q, k, v, weights=weights)

    arguments = Program(without_first_key, heads(4, 40)).arguments(f16)
    assert (
        worst_share(interpreted(without_first_key)(*arguments), module_of(without_first_key, *arguments), arguments)
        <= 1
    )


@pytest.mark.parametrize(("precision", "want"), [("highest", 1 + 2**-12), ("float32", 1 + 2**-12), ("default", 1)])
def test_tf32_only_where_the_precision_allows(precision, want):
    q, v = np.zeros((1, 1, 16, 16), np.float32), np.full((1, 1, 16, 16), 1 + 2**-12, np.float32)
    with jax.default_matmul_precision(precision):
        assert np.all(np.asarray(interpreted(attend)(q, q, v)) == np.float32(want))


def test_tf32_rounds_where_the_matrix_units_would_truncate():
    q, v = np.zeros((1, 1, 16, 16), np.float32), np.full((1, 1, 16, 16), 1 + 2**-10 - 2**-14, np.float32)
    for device in ("sm_90", "gfx942"):
        assert np.all(np.asarray(interpreted(attend, device=device)(q, q, v)) == np.float32(1 + 2**-10))


@pytest.mark.parametrize(("device", "want"), [("sm_90", 1), ("sm_80", 1 + 2**-10), ("gfx942", 1 + 2**-10)])
def test_a_tf32_tie_goes_where_the_device_takes_it(device, want):
    q, v = np.zeros((1, 1, 16, 16), np.float32), np.full((1, 1, 16, 16), 1 + 2**-11, np.float32)
    assert np.all(np.asarray(interpreted(attend, device=device)(q, q, v)) == np.float32(want))


@pytest.mark.parametrize("name", ["library, bias and mask", "logsumexp too", "dropout", "clipped", "library, lengths"])
@pytest.mark.parametrize("kind", [Kind.STREAMED, Kind.SPLIT])
@pytest.mark.slow
def test_verify_passes_with_infinities_and_nans_too(name, kind):
    plan = plan_of(PROGRAMS[name].function, *PROGRAMS[name].arguments(bf16), kind=kind)
    assert [verdict.mismatch for _, verdict in verify_plan(plan, interpret)] == [""]


def test_vmap_and_grad_see_the_unfused_function():
    q, k, v = (normal(3, *shape, seed=seed) for seed, shape in enumerate(heads(9, 20)))
    fused = interpreted(attend, device="gfx90a")
    np.testing.assert_allclose(jax.vmap(fused)(q, k, v), jax.vmap(attend)(q, k, v), atol=1e-5)
    losses = (lambda *qkv, f=f: jnp.sin(jax.vmap(f)(*qkv)).sum() for f in (fused, attend))
    ours, theirs = (jax.grad(loss, (0, 1, 2))(q, k, v) for loss in losses)
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bf16, f16, f32])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_spelling_meets_the_numerics_rule_on_the_gpu(name, dtype):
    from fusion.runtime.gpu import attached_architecture

    function, arguments = PROGRAMS[name].function, PROGRAMS[name].arguments(dtype)
    results = fusion.jit(function, strict=True)(*arguments)
    assert worst_share(results, module_of(function, *arguments), arguments, attached_architecture()) <= 1
