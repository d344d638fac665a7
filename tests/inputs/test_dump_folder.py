import os
import subprocess
import sys

import pytest

import fusion
from tests.hlo.samples import diamond, layers, module

PROGRAM = """
import jax
def normalise(x): return jax.nn.softmax(x)
jax.jit(normalise)(jax.numpy.ones((4, 300)) + 1)
"""


def test_a_folder_that_xla_filled(tmp_path, caplog):
    flags = f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text --xla_dump_hlo_as_proto"
    environment = {**os.environ, "XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
    loaded = fusion.load(tmp_path)
    assert loaded.file.endswith("jit_normalise.before_optimizations.txt")
    assert [entry.pattern for entry in fusion.explain(loaded).fusions] == ["softmax"]
    assert loaded.file in caplog.text and "name a file for another" in caplog.text


def test_reductions_count_for_more_than_size(tmp_path):
    (tmp_path / "a.before_optimizations.txt").write_text(module(*(f"c{n} = f32[] constant(0)" for n in range(99))))
    (tmp_path / "b.before_optimizations.txt").write_text(diamond())
    (tmp_path / "c.after_optimizations.txt").write_text(layers(8, 8, 8))
    assert fusion.load(tmp_path).file.endswith("b.before_optimizations.txt")


def test_an_optimised_module_serves_if_there_is_no_other(tmp_path):
    (tmp_path / "m.cpu_after_optimizations.txt").write_text(diamond())
    (tmp_path / "m.cpu_after_optimizations-buffer-assignment.txt").write_text("allocation 0: reduce( reduce(")
    assert fusion.load(tmp_path).file.endswith("m.cpu_after_optimizations.txt")


def test_a_folder_without_a_module(tmp_path):
    (tmp_path / "notes.txt").write_text("nothing")
    with pytest.raises(fusion.FusionError, match=r"holds no HLO module.*--xla_dump_to"):
        fusion.load(tmp_path)
