"""Each kind of bad input gets its place, its cause and a caret."""

import pickle

import pytest

import fusion
from fusion.hlo.excerpt import excerpt
from fusion.hlo.verifier import verify_module
from tests.hlo.samples import FIXTURES, REDUCERS, module

X, ZERO = "x = f32[4,8] parameter(0)", "zero = f32[] constant(0)"
MUTUAL = "f { y = f32[] call(), to_apply=^g }\ng { y = f32[] call(), to_apply=f }"

# A `^` marks where the error must point.
SYNTAX = {
    "empty": ("^", "the file is empty"),
    "only comments": ("^// nothing\n\n", "every line is a comment"),
    "prose": ("^Dear reader, this is no program.", "not HLO text"),
    "python": ("^def f(x):\n  return x", "not HLO text"),
    "json": ('^{"a": 1}', "not HLO text"),
    "after a preamble": ("I0101 compiling (a\n\n```\n" + module("y = f32[] negate(^z)") + "```", "unknown operand"),
    "log prefix": (
        "^" + "".join(f"I0101 12:00:{n} a.cc:9] {s}\n" for n, s in enumerate(module(X).split("\n"))),
        "prefix",
    ),
    "quoted reply": ("Thanks.\n^> " + module(X).replace("\n", "\n> "), "prefix such as '> '"),
    "colour codes": ("^\x1b[1m" + module(X).replace(" test", " test // \x1b[0m"), "colour codes"),
    "colour codes later": (module("^\x1b[1m" + X), "colour codes"),
    "jaxpr": ("^{ lambda ; a:f32[3]. let b:f32[3] = exp a in (b,) }", "jaxpr"),
    "lazy tensor ir": ("^IR {\n  %0 = f32[] prim::Constant(), value=1\n}", "XLA_SAVE_TENSORS_FMT=hlo"),
    "mlir": ("^module @f {\n}", "fusion.load"),
    "a second module after prose": (module(X) + "And after:\n^" + module(X), "a second module"),
    "a brace too early": (module(X, "}", "y ^= f32[4,8] negate(x)"), "expected '{'"),
    "prose in the middle": (module(X).replace("ENTRY", "^...\nENTRY"), "expected a computation"),
    "repr": ("^" + repr(module(X)), "quoted string"),
    "text proto": ('^hlo_module {\n name: "f"', "proto in text form"),
    "utf-16": ("^H\0l\0o\0", "UTF-16"),
    "two modules": (module(X) + "^" + module(X), "a second module"),
    "cut in a computation": ("HloModule m\nENTRY e {\n  x = f32[] parameter(0)^\n", "the file ends"),
    "cut in an operand": ("HloModule m\nENTRY e {\n  xy = f32[] parameter(0)\n  n = f32[] negate(x^", "the file ends"),
    "cut after a reducer": (f"HloModule m, entry_computation_layout={{(f32[8])->f32[8]}}{REDUCERS[:-1]}^", "ENTRY"),
    "open string": (module(f'{X}, metadata={{op_name=^"a}}'), "string is never closed"),
    "open comment": (module(X, "^/* and so on"), "comment is never closed"),
    "wrong bracket": (module(f"{X}, sharding={{devices=^[2}}"), "'[' is closed by '}'"),
    "unknown operand": (module(X, "y = f32[4,8] negate(^z)"), "unknown operand 'z'"),
    "operand of another computation": (module(X, "y = f32[] negate(^c)"), "unknown operand 'c'"),
    "cycle": (module("a = f32[] negate(^b)", "b = f32[] negate(a)"), "cycle"),
    "own operand": (module("a = f32[] negate(^a)"), "cycle"),
    "recursion": (module("x = f32[] parameter(0)", "y = f32[] call(x), to_apply=^main"), "calls itself"),
    "mutual recursion": (MUTUAL, "recursion"),
    "unknown computation": (module(X, "y = f32[] call(x), to_apply=^lost"), "unknown computation 'lost'"),
    "name twice": (module(X, "^x = f32[] constant(1)"), "already defined"),
    "two roots": (module(f"ROOT {X}", f"^ROOT {ZERO}"), "only one ROOT"),
    "two entries": (module(X) + f"^ENTRY other {{ {X} }}", "only one ENTRY"),
    "unknown type": (module("x = ^f33[4] parameter(0)"), "unknown element type 'f33'"),
    "negative size": (module("x = f32[^-4] parameter(0)"), "not the size of a dimension"),
    "bad layout": (module("x = f32[4,8]{^1,1} parameter(0)"), "layout must name each"),
    "operand's written shape": (module(X, "y = f32[4,8] negate(^f32[4,9] x)"), "'x' is f32[4,8], not f32[4,9]"),
}
MEANING = {
    "y = f32[4,8] add(x, zero)": "operand shapes disagree",
    "y = f32[4,9] negate(x)": "is written as f32[4,9] but gives f32[4,8]",
    "y = f32[4,8] add(x)": "takes 2 operand(s), not 1",
    "y = f32[4] reduce(x, zero), dimensions={2}, to_apply=sum": "axis 2 is out of range for f32[4,8]",
    "y = f32[4] reduce(x, zero), dimensions={-1}, to_apply=sum": "axis -1 is out of range",
    "y = f32[4] reduce(x, zero), dimensions={1,1}, to_apply=sum": "names an axis twice",
    "y = f32[4] reduce(x, zero), dimensions={1}": "needs one computation in to_apply=",
    "y = f32[8] reduce(x, zero), dimensions={1}, to_apply=sum": "but gives f32[4]",
    "y = f32[4,8,2] broadcast(x), dimensions={0,3}": "axis 3 is out of range",
    "y = f32[8,4,2] broadcast(x), dimensions={0,1}": "cannot turn f32[4,8] into f32[8,4,2]",
    "y = f32[33] reshape(x)": "cannot turn",
    "y = s32[4] convert(x)": "cannot turn",
    "y = (f32[4,8]) bitcast(x)": "cannot turn",
    "y = f32[4] transpose(x), dimensions={0}": "must name each of the 2 axes",
    "y = pred[4,8] compare(x, x)": "direction=",
    "y = s32[4] iota(), iota_dimension=1": "out of range",
    "y = f32[] get-tuple-element(x), index=0": "must name an element",
    "y = f32[] call(x), to_apply=sum": "'sum' takes (f32[], f32[]) but is given (f32[4,8])",
    "y = s8[] constant(300)": "not a value of type s8",
    "y = f32[] parameter(2)": "has number 2 where 1 is due",
}
CASES = SYNTAX | {line: (module(X, ZERO, f"^{line}"), cause) for line, cause in MEANING.items()}


def error_of(text):
    with pytest.raises(fusion.HloError) as caught:
        fusion.parse(text, "model.hlo")
    return caught.value


@pytest.mark.parametrize("case", CASES)
def test_place_and_cause(case):
    marked, cause = CASES[case]
    before = marked[: marked.index("^")].split("\n")
    error = error_of(marked.replace("^", ""))
    assert str(error).startswith(f"model.hlo:{len(before)}:{len(before[-1]) + 1}: ")
    assert cause in error.cause


def test_the_caret_is_under_the_fault():
    assert error_of(module(X, "y = f32[4,8] negate(z)")).excerpt.splitlines() == [
        "  12 |   y = f32[4,8] negate(z)",
        "     |                       ^",
    ]


@pytest.mark.parametrize(
    ("text", "line", "column", "shown", "indent"),
    [
        ("a\n\n\tb!\r\nc", 3, 3, " b!", 2),
        ("模型!", 1, 3, "模型!", 4),
        ("\x1b[2J!", 1, 5, r"\x1b[2J!", 7),
        ("a\n" + "x" * 9999 + "!" + "y" * 9999, 2, 10000, "..." + "x" * 60 + "!" + "y" * 39 + "...", 63),
    ],
    ids=["tab", "wide", "escape", "long"],
)
def test_the_caret_follows_what_is_shown(text, line, column, shown, indent):
    assert excerpt(text, line, column) == f"  {line} | {shown}\n    | {' ' * indent}^"


def test_a_real_file_is_refused_wherever_it_is_cut():
    text = (FIXTURES / "softmax.hlo").read_text(encoding="utf-8").rstrip()
    assert all(error_of(text[:length]).line <= text.count("\n", 0, length) + 1 for length in range(0, len(text), 3))


def test_a_message_stays_short_whatever_it_quotes():
    error = error_of(module(f"y = f32[] negate({'z' * 100_000})"))
    assert error.cause.startswith("unknown operand") and len(f"{error}{error.excerpt}") < 1000


def test_an_error_survives_a_process_boundary():
    error = error_of("nonsense")
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.excerpt) == (str(error), error.excerpt)


def test_the_verifier_catches_a_pass_that_misorders_instructions():
    parsed = fusion.parse(module(X, "y = f32[4,8] negate(x)"))
    parsed.entry.instructions.reverse()
    with pytest.raises(fusion.HloError, match="not defined before it"):
        verify_module(parsed)
