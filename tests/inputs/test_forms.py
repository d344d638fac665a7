"""One program in every form gives one report, and a damaged form names its fault."""

import gzip
import io
import re
import sys

import jax
import jax.numpy as jnp
import pytest

import fusion
from fusion.compat.jaxlib_internals import text_to_proto
from fusion.inputs import reading
from tests.hlo.samples import FIXTURES, module

TEXT = (FIXTURES / "softmax.hlo").read_text(encoding="utf-8")


def wrapped(message):
    """As field 1 of another message, with a field after it."""
    length, varint = len(message), b""
    while length >= 0x80:
        length, varint = length >> 7, varint + bytes([length & 0x7F | 0x80])
    return b"\n" + varint + bytes([length]) + message + b"\x1a\x00"


def scaled_softmax(x):
    return jax.nn.softmax(x * 2)


@pytest.fixture(scope="module")
def lowered():
    return jax.jit(scaled_softmax).lower(jax.ShapeDtypeStruct((6, 37), jnp.float32))


@pytest.fixture
def load(tmp_path):
    def load_bytes(data):
        (tmp_path / "saved").write_bytes(data)
        return fusion.load(tmp_path / "saved")

    return load_bytes


def outline(parsed):
    return [(f.pattern, f.shape, f.dtype, f.reductions, f.bytes_after) for f in fusion.explain(parsed).fusions]


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: ("// saved\n" + text).replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "tabs": lambda text: text.replace("  ", "\t").replace(" = ", "\t=\t").encode(),
    "comments": lambda text: ("/* a\nb */ // c\n" + text.replace("\n", " // d {\n")).encode(),
    "latin-1 comment": lambda text: ("// modèle\n" + text).encode("latin-1"),
    "leading newline": lambda text: ("\n" + text.rstrip()).encode(),
    "fence": lambda text: f"The HloModule below (it fails):\n\n```llvm\n{text}```\n\nThanks {{name}}!".encode(),
    "label": lambda text: f"I0101 12:00:00 service.cc:9] compiling {text}I0101 12:00:01 done".encode(),
    "python string": lambda text: f'hlo = """{text.strip()}"""\nprint(hlo)\n'.encode(),
    "trailer that quotes it": lambda text: f"{text}\nCheck failed at\n  x = f32[] negate(y)\n".encode(),
    "no-break spaces": lambda text: text.replace(" = ", "\xa0=\xa0").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


@pytest.mark.parametrize("way", SAVED)
def test_how_text_was_saved_changes_nothing(load, way):
    assert str(load(SAVED[way](TEXT))) == str(fusion.parse(TEXT))


@pytest.mark.parametrize("name", ["model", "model.pb", "model.mlir", "model.gz", "mödel (1).HLO.txt"])
def test_the_suffix_changes_nothing(tmp_path, name):
    (tmp_path / name).write_text(TEXT, encoding="utf-8")
    assert str(fusion.load(tmp_path / name)) == str(fusion.parse(TEXT))


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(TEXT.encode()))))
    loaded = fusion.load("-")
    assert (loaded.file, str(loaded)) == ("<stdin>", str(fusion.parse(TEXT)))


def bytecode(lowered):
    written = io.BytesIO()
    lowered.compiler_ir().operation.write_bytecode(written)
    return written.getvalue()


FORMS = {
    "stablehlo, as Windows saves it": lambda low: (
        ("// mine\n" + low.as_text()).replace("\n", "\r\n").encode("utf-8-sig")
    ),
    "stablehlo bytecode": bytecode,
    "module proto": lambda low: low.compiler_ir("hlo").as_serialized_hlo_module_proto(),
    "dumped proto, gzipped": lambda low: gzip.compress(wrapped(text_to_proto(low.as_text("hlo")))),
    "snapshot": lambda low: wrapped(wrapped(text_to_proto(low.as_text("hlo")))),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_fusions(load, lowered, form):
    assert outline(load(FORMS[form](lowered))) == outline(fusion.parse(lowered.as_text("hlo"))) != []


def test_stablehlo_keeps_the_users_line(load, lowered):
    [entry] = fusion.explain(load(lowered.as_text(debug_info=True).encode())).fusions
    assert entry.source == f"{__file__}:{scaled_softmax.__code__.co_firstlineno + 1}"


def test_a_large_constant_in_a_proto_keeps_its_data(load):
    values = ", ".join(map(str, range(500)))
    assert values in str(load(text_to_proto(module(f"c = s32[500] constant({{{values}}})"))))


def test_a_fault_in_stablehlo_gets_its_line_and_a_caret(load, lowered):
    text = lowered.as_text().replace("stablehlo.exponential %", "stablehlo.exponential %lost")
    with pytest.raises(fusion.HloError, match="undeclared SSA value") as caught:
        load(text.encode())
    shown, caret = caught.value.excerpt.splitlines()
    assert "%lost" in text.splitlines()[caught.value.line - 1]
    assert shown[len(caret) - 1 :].startswith("%lost")


def test_stablehlo_from_a_newer_jax_names_the_way_round(load, lowered):
    with pytest.raises(fusion.HloError, match=r"'stablehlo.future' is unknown to jaxlib .*as_text"):
        load(lowered.as_text().replace("stablehlo.exponential", "stablehlo.future").encode())


DAMAGED = {
    "short gzip": (lambda: gzip.compress(TEXT.encode())[:-30], "gzip file is cut short"),
    "bad gzip": (lambda: b"\x1f\x8b" + bytes(50), "gzip file is damaged"),
    "short proto": (lambda: wrapped(text_to_proto(TEXT))[:700], "HLO proto, which may be cut short"),
    "utf-16": (lambda: TEXT.encode("utf-16"), "UTF-16"),
    "picture": (lambda: b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not UTF-8 text"),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_file_names_its_cause(load, damage):
    make, cause = DAMAGED[damage]
    with pytest.raises(fusion.HloError, match=f"saved:1:1: .*{re.escape(cause)}"):
        load(make())


def test_a_missing_file(tmp_path):
    with pytest.raises(fusion.FusionError, match="lost: No such file"):
        fusion.load(tmp_path / "lost")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit_holds_before_and_after_decompression(load, monkeypatch, pack):
    monkeypatch.setattr(reading, "MOST_BYTES", 2**20)
    assert load(pack(TEXT.encode().ljust(2**20))).name == "jit_softmax"
    with pytest.raises(fusion.HloError, match="more than 1 MiB, which is the limit"):
        load(pack(TEXT.encode().ljust(2**20 + 1)))


@pytest.mark.corpus
def test_corpus_forms(request):
    paths = sorted((request.config.getoption("--corpus") / "forms").glob("jax*"))
    optimized = [path for path in paths if "compiled" in path.name or "after_optimizations" in path.name]
    first, *others = (outline(fusion.load(path)) for path in paths if path not in optimized)
    assert sum(reductions for _, _, _, reductions, _ in first) == 4
    assert others and all(other == first for other in others) and optimized
    for path in optimized:
        report = fusion.explain(fusion.load(path))
        assert report.optimized and not report.fusions, path
        assert {missed.code for missed in report.missed} == {"already-split"}, path
        assert sum(missed.opcode == "reduce" for missed in report.missed) == 4, path
