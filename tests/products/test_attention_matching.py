"""What stays a row fusion, and what `explain` says of it."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax, nn

import fusion
from tests.jax_api.support import cross_entropy
from tests.modules import assert_same_values
from tests.products.attentions import PROGRAMS, Program, attend, bf16, f32, heads
from tests.products.checks import module_of, worst_share

ARGUMENTS = Program(attend, heads(9, 20)).arguments(f32)


def reports(function, *arguments, **options):
    return [
        fusion.jit(function, **options).explain(*arguments),
        fusion.explain(module_of(function, *arguments), **options),
    ]


def returning(part):
    def function(q, k, v):
        scores = q @ k.mT
        probabilities = nn.softmax(scores)
        parts = {"scores": scores, "probabilities": probabilities, "mean": probabilities.mean(1)}
        return probabilities @ v, parts.get(part, probabilities @ (v + 1))

    return function


def total(q, k, v):
    return attend(q, k, v).sum()


def values_from_the_max(q, k, v):
    scores = q @ k.mT
    return nn.softmax(scores) @ (v * scores.max(-1).mean())


def expected_score(q, k, _):
    scores = q @ k.mT
    return jnp.einsum("bhqk,bhqk->bhq", nn.softmax(scores), scores)


def in_three_passes(q, k, v):
    return nn.softmax(jnp.matmul(q, k.mT, precision=lax.DotAlgorithmPreset.TF32_TF32_F32_X3)) @ v


@pytest.mark.parametrize(
    ("function", "code", "words"),
    [
        (returning("probabilities"), "used-elsewhere", "the probabilities"),
        (returning("scores"), "used-elsewhere", "the scores"),
        (returning("mean"), "used-elsewhere", "the probabilities"),
        (expected_score, "axis-mismatch", "not those of a matrix"),
        (in_three_passes, "unsupported-op", "dot_tf32_tf32_f32_x3"),
    ],
)
def test_the_row_fusion_is_kept_with_a_reason(function, code, words):
    for report in reports(function, *ARGUMENTS):
        assert "attention" not in {entry.pattern for entry in report.fusions}
        assert report.fusions[0].not_attention == code
        assert words in str(report) and words in report.to_html()


@pytest.mark.parametrize(
    ("function", "patterns"),
    [
        (returning("another product"), ["attention"]),
        (values_from_the_max, ["attention"] * 2),
        (partial(attend, weights=partial(nn.softmax, axis=-2)), ["attention"] * 2),
        (jax.grad(total), ["attention", "attention-backward"]),
        (jax.value_and_grad(total, 2), ["attention", "attention-backward"]),
        (jax.value_and_grad(total, (0, 1, 2)), ["attention", "attention-backward", "attention-backward"]),
    ],
)
def test_every_dot_that_reads_the_scores_gets_a_kernel(function, patterns):
    for report in reports(function, *ARGUMENTS):
        assert [entry.pattern for entry in report.fusions] == patterns
    results = fusion.jit(function, interpret=True, strict=True)(*ARGUMENTS)
    assert worst_share(results, module_of(function, *ARGUMENTS), ARGUMENTS) <= 1


def test_the_gradient_of_a_loss_is_not_mistaken_for_attention():
    x, head, labels = jnp.ones((8, 16)), jnp.ones((16, 100)), jnp.arange(8)
    for report in reports(jax.grad(lambda x, head: cross_entropy(x @ head, labels)), x, head):
        assert [(entry.compute_types, entry.notes) for entry in report.fusions] == [([], [])]


@pytest.mark.parametrize("shapes", [heads(9, 20, 257, 16), heads(9, 20, 16, 257)])
def test_a_head_may_have_any_size(shapes):
    for report in reports(attend, *Program(attend, shapes).arguments(bf16)):
        assert [entry.pattern for entry in report.fusions] == ["attention"]


@pytest.mark.parametrize(
    "weights",
    [partial(nn.softmax, axis=1), nn.standardize],
    ids=["heads", "norm"],
)
def test_a_look_alike_is_not_attention(weights):
    function, arguments = partial(attend, weights=weights), Program(attend, heads(20, 20)).arguments(f32)
    for report in reports(function, *arguments):
        assert [entry.pattern == "attention" for entry in report.fusions] == [False]


def test_attention_can_be_turned_off():
    for report in reports(attend, *ARGUMENTS, attention=False):
        assert [(entry.pattern, entry.notes, entry.compute_types) for entry in report.fusions] == [("softmax", [], [])]
    module = module_of(attend, *ARGUMENTS)
    outside = [[i.opcode for i in fusion.rewrite(module, attention=on).entry.instructions] for on in (True, False)]
    assert [opcodes.count("dot") for opcodes in outside] == [0, 2]


def test_both_forward_passes_of_a_rematerialised_step_fuse():
    step = jax.value_and_grad(lambda *qkv: jnp.sin(jax.checkpoint(attend)(*qkv)).sum(), (0, 1, 2))
    for report in reports(step, *ARGUMENTS):
        assert [entry.pattern for entry in report.fusions].count("attention") == 2


def test_a_norm_of_the_queries_joins_attention_and_one_of_the_keys_does_not():
    def normed(q, k, v):
        return nn.standardize(attend(nn.standardize(q), nn.standardize(k), v))

    for report in reports(normed, *ARGUMENTS):
        assert [entry.pattern for entry in report.fusions].count("layer-norm") == 2
        assert len(report.fusions) == 3 and not report.missed


@pytest.mark.parametrize("name", ["library, lengths", "self-attention", "causal, cached", "logsumexp too", "gated"])
def test_the_rewritten_module_keeps_its_values(name):
    module = module_of(PROGRAMS[name].function, *PROGRAMS[name].arguments(f32))
    rewritten = fusion.parse(str(fusion.rewrite(module)))
    assert [i.opcode for i in rewritten.entry.instructions if i.opcode in ("dot", "fusion", "reduce")] == ["fusion"]
    assert_same_values(module, rewritten)


@pytest.mark.parametrize("dtype", [f32, bf16])
def test_flax(dtype):
    nnx = pytest.importorskip("flax.nnx")

    def function(q, k, v):
        return nnx.dot_product_attention(q, k, v, mask=nnx.make_causal_mask(q[..., 0, 0]))

    arguments = Program(function, ((2, 150, 2, 16),) * 3).arguments(dtype)
    fused = fusion.jit(function, interpret=True, strict=True)
    assert [entry.pattern for entry in fused.explain(*arguments).fusions] == ["attention"]
    assert worst_share(fused(*arguments), module_of(function, *arguments), arguments) <= 1
