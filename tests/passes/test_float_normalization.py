"""float_normalization with stub predicates. Nothing here knows of diamonds."""

import ml_dtypes
import numpy as np
import pytest

import fusion
from fusion import float_normalization
from fusion.hlo.dtypes import NARROW_FLOATS
from fusion.verify.xla import compile_reference
from tests.snippets import module, named


def normalized(text, others="", supported=("broadcast", "select")):
    """Also checks that the result is valid, keeps its signature, and is a fixed point."""
    before = module(text, others)
    printed = str(before)
    after = float_normalization(before, lambda instruction: instruction.opcode in supported)
    assert str(before) == printed
    assert str(float_normalization(after, lambda instruction: instruction.opcode in supported)) == str(after)
    assert [p.shape for p in after.entry.parameters] == [p.shape for p in before.entry.parameters]
    assert after.entry.root.shape == before.entry.root.shape
    return fusion.parse(str(after))


def outline(computation):
    return [f"{instruction.shape.dtype} {instruction.opcode}" for instruction in computation.instructions]


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f8e4m3fn", "f8e5m2"])
def test_refused_operations_are_widened_with_no_rounding_between_them(dtype):
    result = normalized(f"x = {dtype}[8] parameter(0)  e = {dtype}[8] exponential(x)  ROOT y = {dtype}[8] divide(e, x)")
    assert outline(result.entry) == [
        f"{dtype} parameter",
        "f32 convert",
        "f32 exponential",
        "f32 divide",
        f"{dtype} convert",
    ]


def test_what_the_predicate_accepts_stays_narrow():
    text = "x = bf16[8] parameter(0)  e = bf16[8] exponential(x)  ROOT y = bf16[8] add(e, x)"
    assert outline(normalized(text, supported=["add"]).entry)[2:] == ["f32 exponential", "bf16 convert", "bf16 add"]


def test_a_reducer_is_cloned_and_widened():
    result = normalized("""
        x = bf16[8] parameter(0)
        zero = bf16[] constant(0)
        total = bf16[] reduce(x, zero), dimensions={0}, to_apply=add_bf16
        ROOT shared = bf16[] all-reduce(total), to_apply=add_bf16
    """)
    total, shared = named(result)["total"], named(result)["shared"]
    assert outline(total.callees[0]) == ["f32 parameter", "f32 parameter", "f32 add"]
    assert outline(shared.callees[0]) == ["bf16 parameter", "bf16 parameter", "bf16 add"]


def test_a_reduce_of_several_arrays_is_widened():
    pair = """pair {
        a = bf16[] parameter(0)  i = s32[] parameter(1)  b = bf16[] parameter(2)  j = s32[] parameter(3)
        half = bf16[] constant(0.5)
        weighted = bf16[] multiply(b, half)
        ROOT both = tuple(add(a, weighted), add(i, j))
    }"""
    text = """
        x = bf16[8] parameter(0)  n = s32[8] parameter(1)  a = bf16[] constant(0)  i = s32[] constant(0)
        ROOT y = (bf16[], s32[]) reduce(x, n, a, i), dimensions={0}, to_apply=pair
    """
    assert str(named(normalized(text, pair))["y"].shape) == "(f32[], s32[])"


def test_called_computations_are_normalized_inside_their_signatures():
    body = "body { x = f16[8] parameter(0)  ROOT y = f16[8] exponential(x) }"
    forever = "forever { x = f16[8] parameter(0)  ROOT yes = pred[] constant(true) }"
    result = normalized(
        "x = f16[8] parameter(0)  ROOT y = f16[8] while(x), condition=forever, body=body", body + forever
    )
    assert outline(result.entry) == ["f16 parameter", "f16 while"]
    assert outline(result.entry.root.called["body"][0]) == [
        "f16 parameter",
        "f32 convert",
        "f32 exponential",
        "f16 convert",
    ]


@pytest.mark.parametrize(
    "operation",
    [
        "dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
        "convolution(x, x), dim_labels=bf_io->bf",
        "all-reduce(x), to_apply=add_bf16",
    ],
)
def test_dots_convolutions_and_collectives_are_left_alone(operation):
    result = normalized(f"x = bf16[8,8] parameter(0)  ROOT y = bf16[8,8] {operation}")
    assert {instruction.shape.dtype for instruction in result.entry.instructions} <= NARROW_FLOATS


def test_the_converts_that_the_user_wrote_are_kept():
    result = normalized("""
        x = f32[2] parameter(0)
        down = bf16[2] convert(x)
        doubled = bf16[2] add(down, down)
        ROOT up = f32[2] convert(doubled)
    """)
    assert {"down", "up"} <= set(named(result))
    np.testing.assert_array_equal(compile_reference(result)([np.float32([256, 257])])[0], [512, 512])


@pytest.mark.parametrize(
    "peak",
    [
        "peak = bf16[] reduce(z, least), dimensions={0}, to_apply=maximum_bf16",
        "m = bf16[] reduce(z, least), dimensions={0}, to_apply=maximum_bf16\n"
        "wide = f32[] convert(m)  peak = bf16[] convert(wide)",
        "wide = f32[2] convert(z)  start = f32[] convert(least)\n"
        "m = f32[] reduce(wide, start), dimensions={0}, to_apply=maximum_f32  peak = bf16[] convert(m)",
    ],
)
def test_a_value_stays_equal_to_itself_inside_its_own_max(peak):
    result = normalized(f"""
        x = bf16[2] parameter(0)
        z = bf16[2] multiply(x, x)
        least = bf16[] constant(-inf)
        {peak}
        spread = bf16[2] broadcast(peak), dimensions={{}}
        ROOT shifted = bf16[2] subtract(z, spread)
    """)
    assert compile_reference(result)([np.array([1.23e6, 0], ml_dtypes.bfloat16)])[0][0] == 0
