"""Regions that grow from dots: their values at small sizes, and which of them the judge takes at real ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import fusion
from fusion.runtime.interpret import interpret
from fusion.verify.verify import verify_plan
from tests.jax_api.support import cross_entropy, interpreted
from tests.modules import assert_same_values
from tests.products.attentions import SETTINGS, Program, attend, bf16, causal, f32, heads
from tests.products.chains import CHAINS, biased_by_pairs, gated_mlp, mlp, rms_norm, weighted
from tests.products.checks import module_of, shares_of
from tests.products.gradients import inputs, trained
from tests.tables import sampled

WITH_GRADIENTS = [
    *("sigmoid, grouped", "decays", "mlp, many rows", "dot, norm", "softmax gate"),
    *("bias of many images", "heads of 512"),
]


def array(*shape, dtype=bf16):
    return jax.ShapeDtypeStruct(shape, dtype)


def reports(function, *arguments, **options):
    return [
        fusion.jit(function, strict=True, **options).explain(*arguments),
        fusion.explain(module_of(function, *arguments), **options),
    ]


def patterns(function, *arguments, **options):
    """The same from both front ends."""
    of_jax, of_hlo = ([each.pattern for each in report.fusions] for report in reports(function, *arguments, **options))
    assert of_jax == of_hlo
    return of_jax


def check(function, arguments, device, gradients=0):
    fused = interpreted(function, device=device, force=True)
    report = fused.explain(*arguments)
    assert any(each.compute_types for each in report.fusions), str(report)
    shares = shares_of(module_of(function, *arguments), device, gradients)(fused(*arguments), arguments)
    assert max(shares) <= 1, shares
    return report


@pytest.mark.parametrize(
    ("name", "setting"), sampled([(name, "f32") for name in CHAINS], [(name, "bf16") for name in CHAINS])
)
def test_values_meet_the_numerics_rule(name, setting):
    program = CHAINS[name]
    dtype, device = SETTINGS[setting]
    report = check(program.function, program.arguments(dtype), device)
    assert ("skips" in str(report)) == program.skips
    assert not report.missed


@pytest.mark.parametrize(
    ("name", "setting"), sampled([(name, "tf32") for name in CHAINS], [(name, "bf16") for name in WITH_GRADIENTS])
)
@pytest.mark.slow
def test_so_do_gradients(name, setting):
    program = CHAINS[name]
    dtype, device = SETTINGS[setting]
    check(trained(program), inputs(program, dtype)["gaussian"], device, gradients=len(program.shapes))


@pytest.mark.parametrize("name", sampled(CHAINS, ["sigmoid, causal", "norm, mlp", "dot, norm"]))
def test_the_rewritten_module_keeps_its_values_and_verifies(name):
    module = module_of(CHAINS[name].function, *CHAINS[name].arguments(f32))
    assert_same_values(module, fusion.parse(str(fusion.rewrite(module, force=True))))
    verdicts = list(verify_plan(fusion.explain(module, force=True)._plan, interpret))
    assert verdicts and [verdict.mismatch for _, verdict in verdicts if verdict.mismatch] == []


def test_a_block_that_is_skipped_is_not_loaded():
    program = CHAINS["sigmoid, causal"]
    q, k, v = program.arguments(bf16)
    v[..., -1, :] = np.nan
    assert np.isfinite(interpreted(program.function, force=True)(q, k, v)[..., :64, :]).all()


@pytest.mark.parametrize(
    "weights",
    [lambda s: nn.sigmoid(s * jnp.tri(150)), lambda s: s * jnp.tri(150) + 1e-3, lambda s: s / jnp.tri(150)],
    ids=["before a sigmoid", "before a shift", "as a divisor"],
)
def test_a_mask_that_leaves_a_term_skips_nothing(weights):
    arguments = Program(attend, heads(150, 150)).arguments(bf16)
    for report in reports(weighted(weights), *arguments, force=True):
        assert [each.pattern for each in report.fusions] == ["dot-chain"] and "skips" not in str(report)


QKV = [array(4, 16, 2048, 64)] * 3
TOKENS = 2**17


def step(function, count):
    return trained(Program(function, [()] * count))


@pytest.mark.parametrize(
    ("function", "arguments", "wanted"),
    [
        (weighted(nn.sigmoid, causal), QKV, ["dot-chain"]),
        (step(weighted(nn.sigmoid, causal), 3), [*QKV, QKV[0]], ["dot-chain"] * 2),
        (mlp, [array(TOKENS, 64), array(64, 256), array(256), array(256, 64)], ["dot-chain"]),
        (lambda x, w: rms_norm(x) @ w, [array(TOKENS, 128), array(128, 384)], ["rms-norm-dot"]),
        (lambda x, w: rms_norm(x) @ w, [array(TOKENS, 512), array(512, 64)], ["rms-norm-dot"]),
        (lambda x, w: rms_norm(x @ w), [array(TOKENS, 128), array(128, 128)], ["dot-rms-norm"]),
        (lambda x, g, u: nn.sigmoid(x @ g) * (x @ u), [array(TOKENS, 128), *[array(128, 128)] * 2], ["dot"]),
        (attend, [array(4, 16, 2048, 576), array(4, 16, 2048, 576), array(4, 16, 2048, 128)], ["attention"]),
        (attend, [array(8, 16, 4096, 128), *[array(8, 16, 77, 128)] * 2], ["attention"]),
        (
            jax.grad(lambda *qkv: jnp.square(attend(*qkv)).sum(), (0, 1, 2)),
            [array(4, 16, 2048, 64, dtype=f32)] * 3,
            ["attention", "attention-backward", "attention-backward"],
        ),
    ],
    ids=[
        *("sigmoid", "sigmoid + grad", "narrow mlp", "norm, widening", "norm, narrowing", "dot, norm", "gate"),
        *("deep heads", "few keys", "squared loss"),
    ],
)
def test_what_pays_is_fused(function, arguments, wanted):
    assert patterns(function, *arguments) == wanted


def test_a_bias_that_is_used_elsewhere_is_not_taken_for_the_scores():
    arguments = [*[array(1, 16, 1024, 32)] * 3, array(1024, 1024, 128), array(128, 16)]
    for report in reports(biased_by_pairs, *arguments):
        assert [len(each.compute_types) for each in report.fusions if each.pattern == "attention"] == [2]
    cotangents = [arguments[0], array(16, 1024, 1024, dtype=f32)]
    assert patterns(step(biased_by_pairs, 5), *arguments, *cotangents).count("attention-backward") == 3


def test_a_large_mlp_and_a_language_head_keep_their_library_calls():
    weights = array(4096, 14336), array(4096, 14336), array(14336, 4096)
    assert patterns(step(gated_mlp, 4), array(8192, 4096), *weights, array(8192, 4096)) == []
    loss = jax.grad(lambda x, head, labels: cross_entropy(rms_norm(x) @ head, labels), (0, 1))
    for report in reports(loss, array(8192, 2048), array(2048, 128256), array(8192, dtype=jnp.int32)):
        assert report.fusions and not any(each.compute_types for each in report.fusions)


def test_small_chains_and_those_that_are_turned_off_stay_with_xla():
    program = CHAINS["sigmoid, causal"]
    assert patterns(program.function, *program.arguments(bf16)) == []
    assert patterns(weighted(nn.sigmoid), *QKV, attention=False, force=True) == []


def test_a_declined_chain_gets_a_remark():
    arguments = array(8192, 768), array(768, 3072), array(3072, 768)
    for report in reports(lambda x, up, down: nn.relu(x @ up) @ down, *arguments):
        assert [(each.opcode, each.code) for each in report.missed] == [("dot", "not-profitable")]
        assert "chain of products" in str(report) and "chain of products" in report.to_html()
        assert "0 of 0 reductions" in str(report)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHAINS)
def test_values_and_gradients_meet_the_numerics_rule_on_the_gpu(name):
    from fusion.runtime.gpu import attached_architecture

    program = CHAINS[name]
    step = trained(program) if name in WITH_GRADIENTS else program.function
    arguments = inputs(program, bf16)["gaussian"] if name in WITH_GRADIENTS else program.arguments(bf16)
    gradients = len(program.shapes) if name in WITH_GRADIENTS else 0
    results = fusion.jit(step, strict=True, force=True)(*arguments)
    assert max(shares_of(module_of(step, *arguments), attached_architecture(), gradients)(results, arguments)) <= 1
