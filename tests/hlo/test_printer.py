import re

import pytest

import fusion
from fusion.compat.jaxlib_internals import proto_to_text, text_to_proto
from fusion.hlo.module import Module
from fusion.inputs.reading import as_text, read_bytes
from tests.hlo.samples import CORNERS, FIXTURES, module

TEXTS = {"corners": CORNERS} | {path.name: path.read_text(encoding="utf-8") for path in sorted(FIXTURES.glob("*.hlo"))}


def as_xla_reads(text):
    """XLA fills an elided constant with whatever is in memory, so those become iotas first."""
    return proto_to_text(text_to_proto(re.sub(r"constant\(\{\.\.\.\}\)", "iota(), iota_dimension=0", text)))


@pytest.mark.parametrize("name", TEXTS)
def test_xla_reads_the_same_module_from_our_print(name):
    printed = str(fusion.parse(TEXTS[name]))
    assert as_xla_reads(printed) == as_xla_reads(TEXTS[name])
    assert str(fusion.parse(printed)) == printed


def test_computations_that_share_a_name_are_printed_apart():
    parsed = fusion.parse(module("x = f32[] parameter(0)", "y = f32[] call(x, x), to_apply=sum"))
    parsed.computations[0].name = "main"
    again = fusion.parse(str(Module.of(parsed.entry)))
    assert (again.entry.name, again.entry.root.callees[0].name) == ("main", "main.1")


@pytest.mark.corpus
@pytest.mark.parametrize("folder", ["xla_syntax", "models"])
def test_corpus_round_trip(request, folder):
    paths = sorted((request.config.getoption("--corpus") / folder).glob("*.hlo*"))
    compared = 0
    for path in paths:
        original = as_text(read_bytes(str(path)))
        printed = str(fusion.load(path))
        assert str(fusion.parse(printed)) == printed, path
        try:
            expected = as_xla_reads(original)
        except RuntimeError:  # syntax that is newer than this jaxlib
            continue
        assert as_xla_reads(printed) == expected, path
        compared += 1
    assert compared > 0.9 * len(paths) > 0
