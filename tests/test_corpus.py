"""Real models and XLA's own test inputs, from the folder given with --corpus."""

import csv

import pytest

import fusion
from fusion.match.matcher import Scope
from fusion.plan.pipeline import plan_module
from fusion.runtime.interpret import interpret
from fusion.verify.verify import verify_plan
from tests.modules import assert_same_values
from tests.report.test_accounting import assert_accounted_once
from tests.tables import exhaustive

pytestmark = pytest.mark.corpus


def pytest_generate_tests(metafunc):
    corpus = metafunc.config.getoption("--corpus")
    globs = {"tiny": ["*_tiny.hlo"], "full": ["*_full.hlo", "big_train_step.hlo.gz"], "model": ["*.hlo*"]}
    for name in globs.keys() & metafunc.fixturenames:
        files = sorted(file for glob in globs[name] for file in (corpus / "models").glob(glob)) if corpus else [None]
        assert files
        metafunc.parametrize(name, files, ids=lambda file: file and file.name)
    if "case" in metafunc.fixturenames:
        cases = [(None, None)]
        if corpus:
            folder = corpus / "xla_softmax_rewriter"
            rows = csv.DictReader((folder / "EXPECTED.tsv").read_text().splitlines(), delimiter="\t")
            cases = [(folder / row["file"], row["kind"]) for row in rows]
        metafunc.parametrize(("case", "label"), cases, ids=lambda value: getattr(value, "stem", value))


def mismatches(plan):
    return [verdict.mismatch for _, verdict in verify_plan(plan, interpret) if verdict.mismatch]


def test_a_case_of_xlas_rewriter(case, label):
    plan = plan_module(fusion.load(case), fusion.get_device())
    assert len(plan.fusions) + len(plan.missed) == 1
    assert plan.fusions or (label == "semantic" and plan.missed[0].obstacle.code != "no-diamond")
    assert mismatches(plan) == []


def test_a_tiny_model_verifies_and_keeps_its_values(tiny):
    module = fusion.load(tiny)
    assert mismatches(plan_module(module, fusion.get_device())) == []
    assert_same_values(module, fusion.rewrite(module, fusion.get_device()))


def test_each_reduction_of_a_model_is_accounted_for_once(model):
    assert_accounted_once(fusion.load(model))


def test_every_reduction_of_gpt2_fuses(request):
    report = fusion.explain(fusion.load(request.config.getoption("--corpus") / "models/hf_gpt2_fwd_f32_tiny.hlo"))
    assert sorted(entry.pattern for entry in report.fusions) == ["attention"] * 2 + ["layer-norm"] * 5
    assert report.missed == []


@pytest.mark.parametrize("device", ["sm_90", "gfx942"])
@pytest.mark.parametrize("size", ["tiny", exhaustive("full")])
def test_a_grouped_convolution_and_its_gradients_fuse_and_verify(size, device, request):
    module = fusion.load(request.config.getoption("--corpus") / f"models/linen_groupconv_grad_f32_{size}.hlo")
    plan = plan_module(module, fusion.get_device(device), scope=Scope(convolutions=True))
    assert [each.pattern for each in plan.fusions] == ["convolution"] * 3
    assert {"add", "maximum"} <= {instruction.opcode for instruction in plan.fusions[0].match.covered}
    assert mismatches(plan) == []


WILD = {
    "torch_xla_saved_tensors.txt": "softmax",
    "fenced.md": "softmax",
    "function_not_main.mlir": "softmax",
    "vendor_attributes.mlir": "softmax",
    "torch_xla_layer_norm.hlo": "layer-norm",
    "attention_with_grad_attributes.hlo": "attention",
}


@pytest.mark.parametrize("name", WILD)
def test_a_file_as_people_save_it_fuses_and_verifies(name, request):
    plan = plan_module(fusion.load(request.config.getoption("--corpus") / "wild" / name), fusion.get_device())
    assert ([each.pattern for each in plan.fusions], plan.missed) == ([WILD[name]], [])
    assert mismatches(plan) == []


def test_an_export_with_a_symbolic_batch_is_refused(request):
    with pytest.raises(fusion.HloError, match=r":2:\d+: tensor<\?x96xf32> is a dynamic shape.*fixed sizes"):
        fusion.load(request.config.getoption("--corpus") / "wild/symbolic_batch.mlir")


# The parts of the first norm, whose kernels would make XLA store the embeddings that it otherwise gathers again.
DECLINED = {"hf_gpt2_grad_bf16_full.hlo": 4, "hf_llama_grad_bf16_full.hlo": 1}


def test_every_diamond_of_a_full_model_fuses_unless_it_would_lose(full):
    report = fusion.explain(fusion.load(full))
    missed = [entry for entry in report.missed if entry.code not in ("no-diamond", "cross-tensor")]
    assert [each.code for each in missed if each.opcode != "dot"] == ["not-profitable"] * DECLINED.get(full.name, 0)
    assert all(entry.estimate.seconds > 0.99 * entry.estimate.xla_seconds for entry in missed)
    assert report.fusions or "groupconv" in full.name
