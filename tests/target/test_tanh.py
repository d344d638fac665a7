"""The tanh table, against the compiler's output and the interpreter's model."""

import re

import numpy as np
import pytest

from fusion import get_device, is_triton_supported_instruction
from fusion.runtime.compile import compile_launch
from fusion.runtime.interpret import interpret
from fusion.schedule.tiling import Tile
from fusion.target.devices import SUPPORTED
from fusion.target.tanh import tanh_path
from tests.entries import DIMS, Entries, kernel_of

WIDENED = None
# The fast path for f32, f16 and bf16.
BEFORE_HOPPER = ("tanh.approx.f32", "tanh.approx.f16x2", WIDENED)
FROM_HOPPER = ("tanh.approx.f32", "tanh.approx.f16x2", "tanh.approx.bf16x2")
EXPECTED = {
    **dict.fromkeys(("sm_75", "sm_80", "sm_86", "sm_87", "sm_89"), BEFORE_HOPPER),
    **dict.fromkeys(("sm_90", "sm_100", "sm_103", "sm_120", "sm_121"), FROM_HOPPER),
    **dict.fromkeys(("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"), ("fast_tanhf", WIDENED, WIDENED)),
    "gfx1250": ("v_tanh_f32", "v_tanh_f16", "v_tanh_bf16"),
}
TYPES = ("f32", "f16", "bf16")


def tanh_kernel(dtype, device, tile=Tile(8, 32, 2)):  # noqa: B008
    return kernel_of(Entries(dtype).region(["tanh"]), device, tile)


def assembly(kernel, device):
    return compile_launch(kernel, kernel.launches[0], kernel.launches[0].configs[0], device).assembly


@pytest.mark.parametrize("name", SUPPORTED)
def test_each_fast_path_reaches_the_assembly(name):
    fast, plain = get_device(name, fast_math=True), get_device(name)
    library = assembly(tanh_kernel("f32", plain), plain)
    assert "tanh.approx" not in library
    for dtype, instruction in zip(TYPES, EXPECTED[name], strict=True):
        tanh = Entries(dtype).by_label["tanh"]
        assert bool(is_triton_supported_instruction(tanh, fast)) == (instruction is not WIDENED)
        assert bool(is_triton_supported_instruction(tanh, plain)) == (dtype == "f32")
        if instruction == "fast_tanhf":  # a formula: one exponential and a division, with no polynomial beside them
            text = assembly(tanh_kernel(dtype, fast), fast)
            assert "v_exp_f32" in text
            assert len(re.findall(r"^\s+v_", text, re.MULTILINE)) < len(re.findall(r"^\s+v_", library, re.MULTILINE))
        elif instruction:
            assert instruction in assembly(tanh_kernel(dtype, fast), fast)


def test_f64_always_takes_the_library():
    fast = get_device("sm_90", fast_math=True)
    assert "tanh.approx" not in assembly(tanh_kernel("f64", fast), fast)


def test_older_triton_has_no_fast_path_on_amd():
    old = get_device("gfx942", triton_version="3.5", fast_math=True)
    assert [path and path.instruction for path in (tanh_path(dtype, old) for dtype in TYPES)] == [
        "libdevice.tanh",
        None,
        None,
    ]


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_the_scalar_form_is_used_where_there_is_no_pair(dtype):
    fast = get_device("sm_90", fast_math=True)
    assert f"tanh.approx.{dtype} " in assembly(tanh_kernel(dtype, fast, Tile(1, 1, 1)), fast)
    assert f"tanh.approx.{dtype}x2 " in assembly(tanh_kernel(dtype, fast, Tile(1, 2, 1)), fast)


@pytest.mark.parametrize("name", ["sm_90", "gfx942", "gfx1250"])
def test_the_model_of_a_fast_path_saturates_and_is_not_exact(name):
    x = np.linspace(-4, 4, np.prod(DIMS), dtype=np.float32).reshape(DIMS)
    x[0, :5] = 50, -50, np.inf, np.nan, 1e-6
    (got,) = interpret(tanh_kernel("f32", get_device(name, fast_math=True)), [x, x, x, x > 0])
    np.testing.assert_array_equal(got[0, :4], [1, -1, 1, np.nan])
    np.testing.assert_allclose(got, np.tanh(x), rtol=2**-11, atol=2e-7)
    assert np.nanmax(np.abs(got / np.tanh(x + (x == 0)) - 1)[x != 0]) > 1e-5
