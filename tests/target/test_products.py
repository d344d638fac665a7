"""The table's entries for dots and convolutions."""

import pytest

from fusion import get_device, is_triton_supported_instruction
from fusion.target.devices import SUPPORTED
from fusion.target.products import compute_type
from tests.snippets import module

CONVOLUTION = "f32[2,3,6] convolution(x, w), window={size=3}, dim_labels=b0f_0io->b0f, feature_group_count=2"


def dot(lhs="f32", rhs="f32", more="", result="f32[4,5]"):
    operands = f"a = {lhs}[4,3] parameter(0)  b = {rhs}[3,5] parameter(1)"
    return module(
        f"{operands}  ROOT c = {result} dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}{more}"
    ).entry.root


def convolution(text):
    return module(f"x = f32[2,5,4] parameter(0)  w = f32[3,2,6] parameter(1)  ROOT y = {text}").entry.root


@pytest.mark.parametrize(
    ("product", "with_tf32", "without"),
    [
        (dot(), "tf32", "f32"),
        (dot(more=", operand_precision={high,high}"), "tf32", "f32"),
        (dot(more=", operand_precision={default,HIGHEST}"), "f32", "f32"),
        (dot(more=", algorithm=dot_tf32_tf32_f32"), "tf32", "f32"),
        (dot(more=", algorithm=dot_f32_f32_f32"), "f32", "f32"),
        (dot(more=", algorithm=dot_bf16_bf16_f32"), "bf16", "bf16"),
        (dot(more=", algorithm=unset"), "tf32", "f32"),
        (dot("f16", "f16", ", operand_precision={highest,highest}"), "f16", "f16"),
        (dot("bf16", "f32"), "tf32", "f32"),
        (convolution(CONVOLUTION), "tf32", "f32"),
        (convolution(f"{CONVOLUTION}, operand_precision={{highest,highest}}"), "f32", "f32"),
    ],
)
def test_the_compute_type(product, with_tf32, without):
    for name in SUPPORTED:
        assert is_triton_supported_instruction(product, name)
        has_tf32 = name == "gfx942" or (name.startswith("sm_") and name != "sm_75")
        assert compute_type(product, get_device(name)) == (with_tf32 if has_tf32 else without)


@pytest.mark.parametrize(
    ("product", "reason"),
    [
        (dot("f64", "f64", result="f64[4,5]"), "no dot for f64"),
        (dot("s8", "s8", result="s32[4,5]"), "no dot for s32"),
        (dot("f8e5m2", "f8e5m2"), "no dot for f8e5m2"),
        (dot(more=", algorithm=dot_bf16_bf16_f32_x6"), "dot_bf16_bf16_f32_x6"),
        (dot(more=", operand_precision={packed_nibble,default}"), "precision"),
        (dot(more=", sparsity=L.1@2:4"), "dense"),
        (dot(result="f32[5,4]"), "disagree"),
        (convolution(CONVOLUTION.replace("[2,3,6]", "[2,4,6]")), "disagree"),
        (convolution(CONVOLUTION.replace("count=2", "count=0")), "disagree"),
        (convolution(CONVOLUTION.replace("size=3", "size=3 stride=0")), "disagree"),
        (convolution(CONVOLUTION.replace("size=3", "size=3x3")), "each spatial axis"),
        (convolution(CONVOLUTION.replace("0io", "0ii")), "each axis once"),
        (convolution(CONVOLUTION.replace("[2,3,6]", "[2,3,6]{1,2,0}")), "channels-last"),
    ],
)
def test_refusals(product, reason):
    assert reason in is_triton_supported_instruction(product, "sm_90").reason
