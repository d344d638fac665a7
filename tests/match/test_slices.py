"""A slice of a generated value, restated, has the slice's own values."""

import numpy as np
import pytest

from fusion.hlo.module import Module
from fusion.passes.restate import restate
from fusion.target.support import Decision
from fusion.verify.xla import compile_reference
from tests.snippets import module

GENERATED = """
    at = s32[] parameter(0)
    loaded = f32[9] parameter(1)
    zero = s32[] constant(0)
    down = f32[7,9] iota(), iota_dimension=0
    across = f32[9] iota(), iota_dimension=0
    spread = f32[7,9] broadcast(SOURCE), dimensions={1}
    ten = f32[] constant(10)
    tens = f32[7,9] broadcast(ten), dimensions={}
    scaled = f32[7,9] multiply(down, tens)
    places = f32[7,9] add(scaled, spread)
    turned = f32[9,7] transpose(places), dimensions={1,0}
    whole = f32[9,1,7] reshape(turned)
"""


def restated(root, source="across"):
    hlo = module(GENERATED.replace("SOURCE", source) + f"ROOT window = {root}")
    return hlo, Module.of(restate(hlo.entry, lambda _: Decision()).computation)


@pytest.mark.parametrize("start", [-3, 2, 50])
@pytest.mark.parametrize(
    "root",
    [
        "f32[3,1,3] slice(whole), slice={[2:9:3], [0:1], [1:4]}",
        "f32[1,1,7] slice(whole), slice={[8:9], [0:1], [0:7]}",
        "f32[4,1,2] dynamic-slice(whole, at, zero, at), dynamic_slice_sizes={4,1,2}",
    ],
)
def test_the_window_has_the_same_values(root, start):
    before, after = restated(root)
    assert not any("slice" in instruction.opcode for instruction in after.entry.instructions)
    arguments = [np.int32(start), np.zeros(9, np.float32)]
    np.testing.assert_array_equal(compile_reference(after)(arguments), compile_reference(before)(arguments))


def test_a_slice_of_loaded_data_stays():
    _, after = restated("f32[1,1,7] slice(whole), slice={[8:9], [0:1], [0:7]}", source="loaded")
    assert after.entry.root.opcode == "slice"
