import numpy as np
import pytest

import fusion
from fusion.hlo.verifier import verify_module
from fusion.passes.inline import inline
from fusion.verify.xla import compile_reference
from tests.hlo.samples import REDUCERS, module

CALLEES = """
square {
  x = f32[3] parameter(0)
  ROOT y = f32[3] multiply(x, x)
}
pair {
  second = f32[3] parameter(1)
  x = f32[3] parameter(0)
  y = f32[3] call(x), to_apply=square
  difference = f32[3] subtract(y, second), metadata={source_file="inner.py" source_line=2}
  ROOT both = (f32[3], f32[3]) tuple(difference, x)
}
"""
X = "x = f32[3] parameter(0)"


def inlined(text, **options):
    original = fusion.parse(text)
    before = str(original)
    result = inline(original, **options)
    verify_module(result)
    assert str(original) == before
    return result


def opcodes(computation):
    return [instruction.opcode for instruction in computation.instructions]


def chain(depth, calls):
    lines = ["f0 { x = f32[] parameter(0)  y = negate(x) }"]
    for n in range(depth):
        second = f"b = call(a), to_apply=f{n}" if calls == 2 else "b = negate(a)"
        lines.append(f"f{n + 1} {{ x = f32[] parameter(0)  a = call(x), to_apply=f{n}  {second} }}")
    return "\n".join(lines)


def test_nested_and_shared_calls_keep_their_values():
    lines = ("y = call(x), to_apply=square", "p = call(y, x), to_apply=pair", "ROOT q = call(p#0, p#1), to_apply=pair")
    result = inlined(module(X, *lines, before=CALLEES))
    assert result.computations == [result.entry] and "call" not in opcodes(result.entry)
    x = np.array([1, 2, 3], np.float32)
    np.testing.assert_array_equal(compile_reference(result)([x]), [(x**4 - x) ** 2 - x**2, x**4 - x])


def test_an_instruction_with_no_source_line_takes_its_callers():
    call = 'p = call(x, x), to_apply=pair, metadata={source_file="outer.py" source_line=9}'
    sources = {i.opcode: i.source for i in inlined(module(X, call, before=CALLEES)).entry.instructions}
    assert (sources["multiply"], sources["subtract"]) == ("outer.py:9", "inner.py:2")


def test_calls_inside_a_loop_inside_a_call():
    loop = """
    never { x = f32[3] parameter(0)  no = pred[] constant(false) }
    body { x = f32[3] parameter(0)  y = call(x), to_apply=square }
    looping { x = f32[3] parameter(0)  w = while(x), condition=never, body=body }
    """
    result = inlined(module(X, "y = call(x), to_apply=looping", before=CALLEES + loop))
    assert opcodes(result.entry.root.called["body"][0]) == ["parameter", "multiply"]


@pytest.mark.parametrize(
    "lines",
    [
        ["y = f32[3] call(x), to_apply=square, sharding={replicated}"],
        ['y = f32[3] call(x), to_apply=square, frontend_attributes={_xla_compute_type="host"}'],
        ["y = f32[3] call(x), to_apply=square, control-predecessors={x}"],
        ["y = f32[3] call(x), to_apply=square", "z = f32[3] negate(x), control-predecessors={y}"],
    ],
)
def test_a_call_that_says_where_or_when_it_runs_stays(lines):
    assert "call" in opcodes(inlined(module(X, *lines, before=CALLEES)).entry)


def test_a_change_of_layout_at_the_call_becomes_a_copy():
    flat = "flat { m = f32[2,3]{0,1} parameter(0)  ROOT v = f32[6]{0} bitcast(m) }"
    result = inlined(module("m = f32[2,3]{1,0} parameter(0)", "v = f32[6]{0} call(m), to_apply=flat", before=flat))
    [values] = compile_reference(result)([np.arange(6, dtype=np.float32).reshape(2, 3)])
    assert values.tolist() == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize(
    ("attributes", "opens"),
    [
        ("kind=kLoop", True),
        ('kind=kCustom, backend_config={"fusion_config":{"kind":"__ynn_fusion"}}', True),
        ('kind=kCustom, backend_config={"fusion_backend_config":{"kind":"__triton"}}', False),
        ("kind=kLoop, sharding={replicated}", False),
    ],
)
def test_xlas_fusions_open_only_on_request(attributes, opens):
    text = module(X, f"y = f32[3] fusion(x), calls=square, {attributes}", before=CALLEES)
    assert inlined(text).entry.root.opcode == "fusion"
    assert inlined(text, open_fusions=True).entry.root.opcode == ("multiply" if opens else "fusion")


def test_a_fusion_whose_body_does_not_fit_stays_closed():
    text = module(X, "y = f32[3] fusion(x), kind=kLoop, calls=sum", before=REDUCERS)
    assert inlined(text, open_fusions=True).entry.root.opcode == "fusion"


def test_calls_may_nest_deeper_than_pythons_stack():
    assert opcodes(inlined(chain(3000, calls=1)).entry) == ["parameter"] + ["negate"] * 3001


def test_a_module_that_doubles_at_each_level_is_refused_before_it_grows():
    with pytest.raises(fusion.HloError, match=r"bomb\.hlo:81:\d+: .*past 1,000,000 instructions"):
        inline(fusion.parse(chain(80, calls=2), "bomb.hlo"))
