"""rewrite, emit and support."""

import ast
import errno
import json
import os

import pytest

import fusion
from tests.hlo.samples import ALL_REDUCE, FIXTURES, HOSTILE_METADATA, diamond, layers

SOFTMAX = FIXTURES / "softmax.hlo"


def test_rewrite_prints_the_rewritten_module(cli):
    assert cli("rewrite", SOFTMAX) == (0, str(fusion.rewrite(fusion.load(SOFTMAX))), "")


def test_rewrite_runs_only_the_named_passes(cli):
    assert "kCustom" not in cli("rewrite", SOFTMAX, "--passes", "inline,simplify").out
    outcome = cli("rewrite", SOFTMAX, "--passes", "inline,magic")
    assert outcome.status == 2 and "unknown pass 'magic'" in outcome.err


def test_rewrite_through_a_link_keeps_the_link_and_the_permissions(cli, saved, tmp_path):
    path, link = saved(diamond()), tmp_path / "link"
    path.chmod(0o640)
    link.symlink_to(path)
    assert cli("rewrite", SOFTMAX, "-o", link) == (0, "", "")
    assert link.is_symlink() and "kCustom" in path.read_text() and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("command", [("rewrite", "-o"), ("explain", "--html")])
@pytest.mark.parametrize("failure", ["bad input", "full disk"])
def test_a_failure_loses_nothing(cli, saved, tmp_path, monkeypatch, command, failure):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if failure == "full disk":
        monkeypatch.setattr(os, "fsync", full_disk)
    (tmp_path / "out").write_text("precious")
    path = saved(diamond()[:-9] if failure == "bad input" else diamond())
    assert cli(command[0], path, command[1], tmp_path / "out").status == 2
    assert (tmp_path / "out").read_text() == "precious"
    assert sorted(os.listdir(tmp_path)) == ["model.hlo", "out"]


def test_emit_writes_a_file_for_each_fusion(cli, saved, tmp_path):
    outcome = cli("emit", saved(layers(8, 8, 16)), "-o", tmp_path / "new" / "kernels")
    files = sorted((tmp_path / "new" / "kernels").iterdir())
    assert sorted(outcome.out.splitlines()) == list(map(str, files)) and len(files) == 3
    assert all("@triton.jit" in file.read_text() for file in files)


def test_names_from_the_input_reach_emitted_code_only_as_identifiers(cli, saved, tmp_path):
    text = (
        diamond(metadata=HOSTILE_METADATA).replace("total", "import").replace("share", "tl").replace("stat", "a-b..c")
    )
    cli("emit", saved(text.replace("HloModule test", "HloModule _..-..")), "-o", tmp_path / "out")
    [file] = (tmp_path / "out").iterdir()
    assigned = {n.id for n in ast.walk(ast.parse(file.read_text())) if isinstance(getattr(n, "ctx", None), ast.Store)}
    assert file.stem.isidentifier() and "tl" not in assigned and "import os" not in file.read_text()


@pytest.mark.parametrize(
    ("stage", "device", "mark"),
    [("ttir", "sm_90", "tt.func"), ("asm", "sm_80", ".target sm_80"), ("asm", "gfx942", "amdgcn")],
)
def test_emit_compiled_stages(cli, saved, stage, device, mark):
    assert mark in cli("emit", saved(diamond()), "--stage", stage, "--device", device).out


def test_emit_says_when_there_is_nothing(cli, saved):
    outcome = cli("emit", saved(diamond(ALL_REDUCE)))
    assert (outcome.status, outcome.out) == (0, "") and "Nothing fuses" in outcome.err


def test_support_for_a_device(cli):
    header, *rows = (line.split() for line in cli("support", "--device", "h100").out.splitlines())
    table = {row[0]: dict(zip(header, row, strict=True)) for row in rows if len(row) == len(header)}
    assert [table["exponential"][dtype] for dtype in ("f32", "bf16", "s32")] == ["yes", "widen", "-"]
    assert table["add"]["device"] == "sm_90" and ["all-reduce:"] in [row[:1] for row in rows]


def test_support_for_one_op_across_devices(cli):
    entries = json.loads(cli("support", "--op", "tanh", "--dtype", "bf16", "--fast-math", "--json").out)["entries"]
    by_device = {entry["device"]: entry for entry in entries}
    assert by_device["sm_90"]["supported"] and not by_device["sm_80"]["supported"]
    assert "float_normalization" in by_device["sm_80"]["reason"]


@pytest.mark.parametrize("option", ["--op", "--dtype"])
def test_support_refuses_an_unknown_name(cli, option):
    outcome = cli("support", option, "nonsense")
    assert outcome.status == 2 and "'nonsense'" in outcome.err
