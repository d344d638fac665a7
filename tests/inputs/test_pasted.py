"""MLIR as other tools save it and people paste it, and files that hold several graphs."""

import re

import pytest

import fusion
from fusion.compat.jaxlib_internals import stablehlo_to_text
from fusion.inputs.convert_child import _complaint, _mlir_to_text
from fusion.inputs.mlir_cleanup import cleaned
from fusion.inputs.mlir_faults import Refusal, restated
from tests.hlo.samples import FIXTURES, diamond, module

FUNCTION = """func.func @main(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %total = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [1]
    : (tensor<4x8xf32>, tensor<f32>) -> tensor<4xf32>
  %spread = stablehlo.broadcast_in_dim %total, dims = [0] : (tensor<4xf32>) -> tensor<4x8xf32>
  %share = stablehlo.divide %x, %spread : tensor<4x8xf32>
  return %share : tensor<4x8xf32>
}"""
MODULE = f"module @m {{\n{FUNCTION}\n}}"
RENAMED = FUNCTION.replace("@main", "@share")
DIVIDE = "stablehlo.divide %x, %spread : tensor<4x8xf32>"
BROADCAST = "stablehlo.broadcast_in_dim %total, dims = [0]"
CALLER = """func.func @outer(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = call @share(%x) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}"""


@pytest.fixture
def load(tmp_path):
    def load_text(text):
        (tmp_path / "pasted").write_text(text, encoding="utf-8")
        return fusion.load(tmp_path / "pasted")

    return load_text


def shapes(parsed):
    return [entry.shape for entry in fusion.explain(parsed).fusions]


AROUND = {
    "a report": f"It fails (see below:\n```mlir\n{MODULE.replace(' = ', chr(0xA0) + '= ')}\n```\nAny ideas? }}",
    "a python string": f'text = """#loc = loc("a.py":1:1)\n{MODULE} loc(#loc)"""\nprint(text)',
    "code before and JSON after": f'```python\n#mode = "fast"\n```\n```\n{MODULE}\n{{"status": 1}}\n```',
    "no module and no main": f"Before:\n{RENAMED}\n\nThat is all.",
}


@pytest.mark.parametrize("way", AROUND)
def test_text_around_mlir_changes_nothing(load, way):
    assert shapes(load(AROUND[way])) == [[4, 8]]


# These skip the child process, which takes two seconds to clean a module.
UNTIDY = {
    "one public function": f"module {{ func.func private @idle() {{ return }}\n{RENAMED} }}",
    "one function that nothing calls": f"{RENAMED}\n{CALLER}",
    "nested modules": f"module {{ {MODULE} }}",
    "a vendor's argument": MODULE.replace("%x: tensor<4x8xf32>", "%x: tensor<4x8xf32> {v.role = #v.role<input>}"),
    "a vendor's note": MODULE.replace("%x, %spread :", "%x, %spread {tiles = [#v.tile<2>], v.type = !v.word} :"),
    "a vendor's header": MODULE.replace("@m {", '@m attributes {v.chip = #v<"x">} { "v.device"() : () -> ()'),
}


@pytest.mark.parametrize("way", UNTIDY)
def test_mlir_from_other_tools(way):
    assert shapes(fusion.parse(stablehlo_to_text(cleaned(UNTIDY[way].encode())))) == [[4, 8]]


def test_a_resource_gives_its_values_and_one_left_out_is_elided_as_in_hlo():
    weights = "".join(
        f"%{name} = stablehlo.constant dense_resource<{resource}> : tensor<2xf32>\n"
        for name, resource in {"a": "saved", "b": "__elided__", "c": "__elided__", "d": "cut_off"}.items()
    )
    four = ", ".join(["tensor<2xf32>"] * 4)
    text = f"func.func @main() -> ({four}) {{\n{weights}return %a, %b, %c, %d : {four}\n}}\n"
    text += '{-#\ndialect_resources: {\nbuiltin: {\nsaved: "0x040000000000803F000000C0"\n}\n}\n#-}'
    results = fusion.parse(_mlir_to_text(text.encode())).entry.results
    assert [each.literal for each in results] == ["{1, -2}", "{...}", "{...}", "{...}"] and len(set(results)) == 4


UNREADABLE = {
    "dialect 'tosa'.*bring": MODULE.replace("stablehlo.divide", "tosa.div"),
    "dialect 'tf'.*bring": MODULE.replace(DIVIDE, '"tf.Neg"(%x) : (tensor<4x8xf32>) -> tensor<4x8xf32>'),
    "dialect 'torch'": MODULE.replace("%x: ", "%unused: !torch.int, %x: "),
    "dialect 'arith'": MODULE.replace("stablehlo.divide", "arith.divf"),
    r"tensor<\?x8xf32> is a dynamic shape.*fixed sizes": MODULE.replace("<4x", "<?x"),
    "older syntax.*'func'.*save it again": MODULE.replace("func.func", "func"),
    "older syntax.*broadcast_dimensions": MODULE.replace(
        BROADCAST, '"stablehlo.broadcast_in_dim"(%total) {broadcast_dimensions = dense<0> : tensor<1xi64>}'
    ),
    "no part of MLIR.*colour codes": MODULE.replace("return", "\x1b[32mreturn"),
    "#loc lines": f"{MODULE} loc(#loc7)",
    "@share, @other.*@main": f"{RENAMED}\nfunc.func @other() {{ return }}",
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_what_cannot_be_read_gets_a_cause_and_a_cure(cause):
    with pytest.raises(Exception) as caught:
        stablehlo_to_text(cleaned(UNREADABLE[cause].encode()))
    error = caught.value
    message = error.cause if isinstance(error, Refusal) else restated(_complaint(str(error)).message, "jaxlib")
    assert re.search(cause, message) and not re.search("damaged|allow-?[uU]nregistered", message)


FAULTS = {
    "dialect 'tf'": (7, "```\n" + UNREADABLE["dialect 'tf'.*bring"].replace("module @m {\n", "module @m {")),
    "the file ends": (5, "Cut:\n" + "\n".join(MODULE.split("\n")[:4])),
    "a second module": (12, f"{MODULE}\nAnd after:\n{MODULE}"),
    "second module": (11, f"{MODULE}\n{diamond()}"),
    "prefix such as '\\[rank0\\]: '": (1, "".join(f"[rank0]: {line}\n" for line in MODULE.split("\n"))),
    "quoted string": (1, repr(MODULE)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_in_pasted_mlir_has_the_files_own_line(load, cause):
    line, text = FAULTS[cause]
    with pytest.raises(fusion.HloError, match=f"pasted:{line}:.*{cause}"):
        load(text)


def test_hlo_without_a_header_after_a_label(load):
    assert shapes(load("The fusion is:\n" + diamond().removeprefix("HloModule test") + "(from a dump)")) == [[4, 8]]


@pytest.mark.parametrize("line", ["result = run(module)", "shape = (4, 8)", "first = results[0]"])
def test_python_after_hlo_is_no_instruction(load, line):
    assert shapes(load(f"{diamond()}\n{line}\n")) == [[4, 8]]


def test_mlir_in_the_comments_of_hlo_is_a_comment(load):
    headless = diamond().removeprefix("HloModule test")
    assert shapes(load(f"// CHECK: module @m {{\n// CHECK: func.func @f\n{headless}// CHECK: HloModule m")) == [[4, 8]]


def test_of_several_saved_graphs_the_one_with_most_reductions_is_read(load, caplog):
    graphs = [module("x = f32[] parameter(0)"), diamond(), module("y = f32[] parameter(0)")]
    text = "".join(f"[Sync]\n  step (a.py:9)\n\n## BEGIN_GRAPH\n{graph}\n## END_GRAPH\n\n" for graph in graphs)
    loaded = load(text)
    assert shapes(loaded) == [[4, 8]] and "most reductions of 3" in caplog.text
    assert "ROOT share" in text.split("\n")[loaded.entry.root.location.line - 1]


@pytest.mark.parametrize(
    ("attributes", "pattern"), [('grad_x="false",grad_y="true"', "attention"), ('a="1"', "softmax")]
)
def test_only_attributes_that_label_a_dot_are_ignored(attributes, pattern):
    text = (FIXTURES / "causal_attention.hlo").read_text(encoding="utf-8")
    labelled = text.replace(", lhs_contracting_dims", f", frontend_attributes={{{attributes}}}, lhs_contracting_dims")
    assert [entry.pattern for entry in fusion.explain(fusion.parse(labelled)).fusions] == [pattern]
