import numpy as np
import pytest

from fusion.compat.newer_opcodes import FORMULAS
from fusion.verify.xla import compile_reference
from tests.snippets import module


@pytest.mark.parametrize("opcode", sorted(FORMULAS.keys() - {"fma"}))
def test_a_newer_opcode_runs_on_every_jaxlib(opcode):
    x = np.float32([0, 1e-20, -1e-3, 0.5, -1, 1, 1.0001, -3, 50, 1e30, np.inf, -np.inf, np.nan])
    (got,) = compile_reference(module(f"x = f32[{x.size}] parameter(0)  ROOT y = f32[{x.size}] {opcode}(x)"))([x])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, getattr(np, opcode)(x.astype(np.float64)).astype(np.float32), rtol=2**-23)


def test_negative_padding_cuts_the_edges():
    text = "x = f32[2,3] parameter(0)  c = f32[] constant(9)  ROOT y = f32[2,3] pad(x, c), padding=1_-1x-3_1_1"
    (got,) = compile_reference(module(text))([np.float32([[1, 2, 3], [4, 5, 6]])])
    assert got.tolist() == [[9, 9, 9], [9, 3, 9]]
