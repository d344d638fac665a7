"""Batch-norm instructions, against XLA's own results for them."""

import numpy as np
import pytest

import fusion
from fusion.compat.jaxlib_internals import compile_hlo_for_cpu
from fusion.verify.xla import compile_reference
from tests.hlo.samples import module

X, F = "f32[3,5,16]", "f32[5]"
FORMS = {
    "training": (f"({X}, {F}, {F})", [X, F, F]),
    "inference": (X, [X, F, F, F, F]),
    "grad": (f"({X}, {F}, {F})", [X, F, F, F, X]),
}


def norm(kind, attributes="epsilon=0.01, feature_index=1"):
    shape, operands = FORMS[kind]
    parameters = [f"p{number} = {operand} parameter({number})" for number, operand in enumerate(operands)]
    names = ", ".join(f"p{number}" for number in range(len(operands)))
    return module(*parameters, f"ROOT norm = {shape} batch-norm-{kind}({names}), {attributes}", before="")


@pytest.mark.parametrize(("kind", "reductions"), [("training", [2]), ("inference", []), ("grad", [2])])
def test_it_fuses_and_keeps_its_values(kind, reductions):
    original = fusion.parse(norm(kind))
    rewritten = fusion.rewrite(original)
    assert [entry.reductions for entry in fusion.explain(original).fusions] == reductions
    assert "batch-norm" not in str(rewritten)
    generator = np.random.default_rng(0)
    inputs = [generator.uniform(0.5, 2, p.shape.dims).astype(np.float32) for p in original.entry.parameters]
    for ours, xlas in zip(
        compile_reference(rewritten)(inputs), compile_hlo_for_cpu(str(original))(inputs), strict=True
    ):
        np.testing.assert_allclose(ours, xlas, rtol=1e-5, atol=1e-5)


def test_narrow_floats_are_summed_in_f32_and_keep_their_type_and_layout():
    text = norm("training").replace("f32", "bf16").replace("= (bf16[3,5,16]", "= (bf16[3,5,16]{0,1,2}")
    rewritten = fusion.rewrite(fusion.parse(text))
    sums = [i for computation in rewritten.computations for i in computation.instructions if i.opcode == "reduce"]
    assert [each.shape.dtype for each in sums] == ["f32", "f32"]
    assert str(rewritten.entry.root.shape) == "(bf16[3,5,16]{0,1,2}, bf16[5], bf16[5])"


def test_one_with_a_sharding_stays():
    text = norm("inference", "epsilon=0.01, feature_index=1, sharding={replicated}")
    assert "batch-norm-inference" in str(fusion.rewrite(fusion.parse(text)))


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ("feature_index=1", "epsilon="),
        ("epsilon=1, feature_index=3", "out of range"),
        ("epsilon=1, feature_index=0", r"dimensions \[3\], not f32\[5\]"),
    ],
)
def test_a_malformed_one_is_refused(attributes, cause):
    with pytest.raises(fusion.HloError, match=cause):
        fusion.parse(norm("grad", attributes))
