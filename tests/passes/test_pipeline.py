"""The passes together: where the table, float_normalization and the matcher meet."""

import json
from pathlib import Path

import pytest

import fusion
from fusion.plan.pipeline import PASSES, run_passes

FIXTURES = Path(__file__).parents[2] / "hlo_fixtures"


def rewritten(name, passes=PASSES, device="sm_90", **options):
    return run_passes(fusion.load(FIXTURES / f"{name}.hlo"), fusion.get_device(device, **options), passes)


def placed(module, opcode):
    """The types of this opcode's instructions, outside and inside fusions."""
    fused = [i for call in module.entry.instructions if call.opcode == "fusion" for i in call.callees[0].instructions]
    return tuple([i.shape.dtype for i in group if i.opcode == opcode] for group in (module.entry.instructions, fused))


def test_a_bf16_exponential_fuses_only_with_float_normalization():
    assert placed(rewritten("softmax", ["inline", "simplify", "fuse"]), "exponential") == (["bf16"], [])
    whole = rewritten("softmax")
    assert placed(whole, "exponential") == ([], ["f32"])
    assert [instruction.opcode for instruction in whole.entry.instructions] == ["parameter", "fusion"]


def test_float_normalization_alone_widens_the_whole_module():
    assert placed(rewritten("softmax", ["inline", "float_normalization"]), "exponential") == (["f32"], [])


def test_what_is_outside_fusions_keeps_its_types():
    assert placed(rewritten("transformer_block"), "tanh") == (["bf16"], [])


@pytest.mark.parametrize(
    ("device", "fast_math", "dtype"), [("sm_90", True, "bf16"), ("sm_80", True, "f32"), ("sm_90", False, "f32")]
)
def test_only_a_native_tanh_stays_narrow(device, fast_math, dtype):
    assert placed(rewritten("capped_softmax", device=device, fast_math=fast_math), "tanh") == ([], [dtype])


def test_a_fusion_is_printed_in_the_form_of_xla():
    (call,) = (i for i in rewritten("rms_norm_backward").entry.instructions if i.opcode == "fusion")
    config = json.loads(call.attributes["backend_config"])["fusion_backend_config"]
    assert (call.attributes["kind"], config["kind"]) == ("kCustom", "__triton")
    tiles = config["block_level_fusion_config"]["output_tiles"]
    assert [len(tile["sizes"]) for tile in tiles] == [shape.rank for shape in call.shape.elements]


def test_sm_70_is_refused_with_its_reason():
    report = fusion.explain(fusion.load(FIXTURES / "softmax.hlo"), fusion.get_device("v100"))
    assert not report.fusions
    assert all("sm_70" in missed.reason for missed in report.missed)


def test_rewriting_leaves_its_input_alone_and_is_idempotent():
    module = fusion.load(FIXTURES / "softmax_in_loop.hlo")
    before, once = str(module), fusion.rewrite(module, fusion.get_device())
    assert str(module) == before
    assert str(once).count("kind=kCustom") == 2
    assert str(fusion.rewrite(fusion.parse(str(once)), fusion.get_device())) == str(once)


def test_an_unknown_pass_is_named():
    with pytest.raises(fusion.FusionError, match="unknown pass 'fusion'"):
        rewritten("softmax", ["fusion"])
