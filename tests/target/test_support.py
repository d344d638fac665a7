"""The predicate on single instructions. Nothing here knows of diamonds."""

import ast
from pathlib import Path

import pytest

from fusion import get_device, is_triton_supported_instruction
from fusion.hlo import opcodes
from fusion.target import table
from tests.snippets import module


def decide(text, device="sm_90", **options):
    return is_triton_supported_instruction(module(text).entry.root, get_device(device, **options))


def unary(opcode, dtype):
    return f"x = {dtype}[8] parameter(0)  ROOT y = {dtype}[8] {opcode}(x)"


def binary(opcode, dtype):
    return f"x = {dtype}[8] parameter(0)  ROOT y = {dtype}[8] {opcode}(x, x)"


def reduction(opcode, dtype):
    operands = f"x = {dtype}[8] parameter(0)  start = {dtype}[] constant(0)"
    return f"{operands}  ROOT y = {dtype}[] reduce(x, start), dimensions={{0}}, to_apply={opcode}_{dtype}"


@pytest.mark.parametrize(
    "text",
    [
        binary("add", "bf16"),
        unary("exponential", "f32"),
        unary("logistic", "f64"),
        binary("shift-left", "u8"),
        reduction("add", "f32"),
        reduction("maximum", "f16"),
    ],
)
def test_supported(text):
    decision = decide(text)
    assert decision
    assert decision.reason == ""


@pytest.mark.parametrize(
    "text", [unary("exponential", "bf16"), binary("divide", "f16"), binary("add", "f8e5m2"), reduction("add", "bf16")]
)
def test_narrow_floats_are_judged_as_they_stand(text):
    decision = decide(text)
    assert not decision
    assert "float_normalization" in decision.reason


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (binary("add", "c64"), "complex"),
        (binary("add", "s4"), "no s4 type"),
        (binary("add", "f8e3m4"), "no f8e3m4 type"),
        (unary("exponential", "s32"), "no exponential for s32"),
        (unary("frobnicate", "f32"), "does not know"),
        ("x = f32[<=8] parameter(0)  ROOT y = f32[<=8] negate(x)", "dynamic"),
        ("x = f32[8]{0:T(128)} parameter(0)  ROOT y = f32[8] negate(x)", "tiled"),
        ("ROOT c = f32[2] constant({1, 2})", "loaded from memory"),
        ("ROOT c = f32[2] constant({...})", "loaded from memory"),
        ("x = f32[8] parameter(0)  ROOT y = pred[8] compare(x, x), direction=LT, type=TOTALORDER", "TOTALORDER"),
        ("x = f32[8] parameter(0)  ROOT y = u8[8,4] bitcast-convert(x)", "reinterpret"),
        ("x = f64[8] parameter(0)  ROOT y = f8e5m2[8] convert(x)", "rounded twice"),
        ("x = f32[8] parameter(0)  y = f64[8] parameter(1)  ROOT z = f32[8] add(x, y)", "mixes types"),
    ],
)
def test_refusals_that_widening_would_not_mend(text, reason):
    decision = decide(text)
    assert not decision
    assert reason in decision.reason
    assert "float_normalization" not in decision.reason


@pytest.mark.parametrize(
    "root", ["ROOT r = f32[] subtract(a, b)", "ROOT r = f32[] add(a, a)", "ROOT r = f32[] copy(b)"]
)
def test_a_reducer_needs_a_neutral_value(root):
    reducer = f"odd_f32 {{ a = f32[] parameter(0)  b = f32[] parameter(1)  {root} }}"
    assert (
        "neutral value"
        in is_triton_supported_instruction(module(reduction("odd", "f32"), reducer).entry.root, "h100").reason
    )


@pytest.mark.parametrize(
    ("text", "device", "triton_version", "supported"),
    [
        (unary("copy", "f8e4m3fn"), "sm_80", "3.9", False),
        (unary("copy", "f8e4m3fn"), "sm_89", "3.9", True),
        (unary("copy", "f8e5m2"), "sm_75", "3.6", True),
        (unary("copy", "f8e5m2"), "sm_75", "3.9", False),
        (unary("copy", "f8e4m3fnuz"), "sm_90", "3.9", False),
        (unary("copy", "f8e4m3fnuz"), "gfx942", "3.9", True),
        (binary("maximum", "bf16"), "sm_90", "3.6", False),
        (binary("maximum", "bf16"), "sm_90", "3.9", True),
        (reduction("maximum", "bf16"), "sm_90", "3.6", False),
        (binary("add", "f32"), "sm_70", "3.9", False),
    ],
)
def test_the_device_and_its_triton_matter(text, device, triton_version, supported):
    assert bool(decide(text, device, triton_version=triton_version)) is supported


def test_every_opcode_has_an_entry_or_a_refusal():
    ours = {*table.SUPPORTED_TYPES, *table.REFUSED_OPCODES}
    assert not table.SUPPORTED_TYPES.keys() & table.REFUSED_OPCODES.keys()
    assert ours >= opcodes.PURE | opcodes.COLLECTIVES | opcodes.CONTROL_FLOW
    from jaxlib._hlo import HloOpcode

    spellings = {
        "clz": "countleadingzeros",
        "cos": "cosine",
        "dotgeneral": "dot",
        "exp": "exponential",
        "expm1": "exponentialminusone",
        "log1p": "logplusone",
        "optimizationbarrier": "optbarrier",
        "populationcount": "popcnt",
        "sin": "sine",
    }
    xla = {name[1:].lower() for name in dir(HloOpcode) if name.startswith("k")}
    assert {spellings.get(name, name) for name in xla} <= {opcode.replace("-", "") for opcode in ours}


def test_no_support_test_imports_the_matcher():
    for file in Path(__file__).parent.glob("*.py"):
        imported = [node.module for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        assert not [name for name in imported if name.startswith(("fusion.match", "fusion.passes"))], file
