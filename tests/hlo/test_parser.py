import math

import pytest

import fusion
from fusion.hlo.literals import is_elided, uniform_value
from fusion.hlo.shape import Shape
from tests.hlo.samples import CORNERS, module


def by_name(text):
    return {instruction.name: instruction for instruction in fusion.parse(text).entry.instructions}


def test_structure():
    parsed = fusion.parse(CORNERS)
    assert (parsed.name, parsed.entry.name, parsed.entry.root.name) == ("corners", "main", "out")
    assert [computation.name for computation in parsed.computations] == ["sum", "more", "step", "main"]
    assert [parameter.name for parameter in parsed.entry.parameters] == ["x", "image", "filter", "ragged"]


def test_operands_callees_and_control_predecessors_are_resolved():
    found = by_name(CORNERS)
    assert found["total"].operands == (found["x"], found["zero"])
    assert found["total"].dimensions == (1,)
    assert {key: group[0].name for key, group in found["loop"].called.items()} == {"condition": "more", "body": "step"}
    assert found["share"].control_predecessors == (found["table"],)


@pytest.mark.parametrize(
    ("name", "attribute", "value"),
    [
        ("x", "sharding", "{devices=[2,4]<=[4,2]T(1,0)}"),
        ("conv", "dim_labels", "b01f_01io->b01f"),
        ("conv", "window", "{size=3x3 pad=1_1x1_1}"),
        ("total", "metadata", r'{op_name="a \"}\" b" stack_frame_id=1}'),
        ("out", "custom_call_target", '"f{"'),
        ("out", "backend_config", '{"k":["//", "/*"]}'),
    ],
)
def test_attributes_are_kept_as_written(name, attribute, value):
    assert by_name(CORNERS)[name].attributes[attribute] == value


def test_shapes():
    found = by_name(CORNERS)
    assert found["table"].shape == Shape("f32", (2, 2), (0, 1))
    assert found["ragged"].shape == Shape("f32", (8,), (0,), "T(128)", "<=8")
    assert found["loop"].shape == Shape.tuple_of([Shape("s32"), Shape("f32", (4, 8), (1, 0))])


def test_each_instruction_knows_its_place_in_the_file():
    lines = CORNERS.splitlines()
    for name, instruction in by_name(CORNERS).items():
        written = lines[instruction.location.line - 1][instruction.location.column - 1 :]
        assert written.removeprefix("ROOT ").startswith(f"{name} =")


def test_constants():
    found = by_name(module("a = f32[] constant(-inf)", "b = s8[2] constant({7, 7})", "c = f32[99] constant({...})"))
    assert [uniform_value(found[name]) for name in "abc"] == [-math.inf, 7, None]
    assert [is_elided(found[name]) for name in "abc"] == [False, False, True]


def test_shorthand_with_nested_instructions_and_inferred_shapes():
    root = fusion.parse("f { t = (f32[3], s32[]) parameter(0)  ROOT r = add(t#0, f32[3] negate(t#0)) }").entry.root
    assert root.shape == Shape("f32", (3,))
    assert [operand.opcode for operand in root.operands] == ["get-tuple-element", "negate"]
    assert root.operands[1].operands[0] is root.operands[0]


def test_an_opcode_from_a_newer_xla_passes_through():
    text = str(fusion.parse(module("x = f32[3] parameter(0)", "y = s8[9] made-up(x, x), knob={a=[1,2]}")))
    assert "ROOT %y = s8[9] made-up(%x, %x), knob={a=[1,2]}" in text


def test_a_long_chain_and_a_long_line():
    chain = [f"v{n + 1} = f32[] negate(v{n})" for n in range(5000)]
    wide = f"ROOT t = tuple({', '.join(f'v{n}' for n in range(5000))})"
    assert len(fusion.parse(module("v0 = f32[] parameter(0)", *chain, wide)).entry.root.operands) == 5000
