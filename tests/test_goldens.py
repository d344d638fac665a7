"""Each fixture against the rewritten module and the kernels beside it. `make goldens` updates them."""

from pathlib import Path

import pytest

import fusion
from fusion.cli.main import main, parse_arguments
from fusion.plan.pipeline import plan_module
from fusion.runtime.interpret import interpret
from fusion.schedule.tiling import Kind
from fusion.verify.verify import verify_plan
from tests.kernels import kernel_of
from tests.modules import assert_same_values
from tests.products.checks import EVERYTHING

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "hlo_fixtures"
INPUTS = sorted(file.stem for file in FIXTURES.glob("*.hlo") if not file.name.endswith(".golden.hlo"))
DEVICE = fusion.get_device("sm_90", triton_version="3.9")


def load(name):
    return fusion.load(FIXTURES / f"{name}.hlo")


@pytest.mark.parametrize("name", INPUTS)
def test_the_rewritten_module(name, golden):
    golden(FIXTURES / f"{name}.golden.hlo", str(fusion.rewrite(load(name), DEVICE, convolutions=True)))


@pytest.mark.parametrize("name", [name for name in INPUTS if name != "transformer_block"])  # too big for a CPU
@pytest.mark.slow
def test_the_rewritten_module_gives_the_same_values(name):
    assert_same_values(load(name), fusion.rewrite(load(name), DEVICE, convolutions=True))


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.slow
def test_the_kernels_verify(name):
    verdicts = list(verify_plan(plan_module(load(name), fusion.get_device(), scope=EVERYTHING), interpret))
    assert bool(verdicts) == (name != "wrong_axis")
    assert [verdict.mismatch for _, verdict in verdicts if verdict.mismatch] == []


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("masked_softmax", Kind.RESIDENT),
        ("rms_norm_backward", Kind.RESIDENT),
        ("softmax", Kind.STREAMED),
        ("layer_norm", Kind.SPLIT),
        ("causal_attention", Kind.STREAMED),
        ("grouped_convolution", Kind.STREAMED),
    ],
)
def test_the_emitted_source(name, kind, golden):
    found = plan_module(load(name), DEVICE, kind, EVERYTHING).fusions[0]
    source = kernel_of(found).source
    golden(FIXTURES / f"{name}.{kind}.golden.txt", source)
    assert max(map(len, source.splitlines())) <= 120


def test_the_emitted_source_of_a_backward_pass(golden):
    _, *backward = plan_module(load("attention_gradients"), DEVICE).fusions
    golden(FIXTURES / "attention_gradients.golden.txt", "\n".join(kernel_of(each).source for each in backward))


@pytest.mark.parametrize("stage", ["region", "schedule", "kernel"])
@pytest.mark.parametrize("name", ["softmax", "rms_norm_backward", "causal_attention", "grouped_convolution"])
def test_the_printed_stages(name, stage, golden, capsys):
    assert (
        main(parse_arguments(["fusion", "emit", str(FIXTURES / f"{name}.hlo"), "--convolutions", "--stage", stage]))
        == 0
    )
    golden(FIXTURES / "stages" / f"{name}.{stage}.golden.txt", capsys.readouterr().out)
