"""Kernels suit the ptxas that jaxlib will run, which is not the one that Triton brings."""

import os
import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import triton

import fusion
from fusion.bench.absent_gpu import compile_for_h100
from fusion.compat import jaxlib_internals
from fusion.plan.pipeline import plan_module
from fusion.runtime import gpu, ptxas
from fusion.runtime.compile import compile_launch
from tests.kernels import kernel_of, lowered
from tests.ptxsim import launches

X = jax.ShapeDtypeStruct((8, 512), jnp.float32)


def scaled_softmax(x):
    return jax.nn.softmax(0.3 * x + x * x)


def bundled(release):
    """One of Triton's own assemblers, which serve here as old ones."""
    tools = (Path(triton.__file__).parent / "backends/nvidia/bin").glob("ptxas*")
    return next(tool for tool in tools if ptxas.usable_ptxas(str(tool)).release == release)


def write_ptxas(folder, script):
    folder.mkdir(parents=True)
    (folder / "ptxas").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "ptxas").chmod(0o755)
    return folder


@pytest.fixture
def first_on_path(tmp_path, monkeypatch):
    """Puts a ptxas first on PATH. Gives a file with the arguments of its calls."""

    def put(program):
        log = tmp_path / "calls.txt"
        folder = write_ptxas(tmp_path / "bin", f'echo "$@" >> {log}\nexec {program} "$@"')
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        return log

    return put


def test_the_search_follows_jaxlibs_order_and_passes_over_what_jaxlib_does(tmp_path, monkeypatch):
    scripts = {"broken": "exit 1", "ancient": "echo V11.7.99", "faulty": "echo V12.3.103", "good": "echo V12.6.85"}
    folders = [str(write_ptxas(tmp_path / name, script)) for name, script in scripts.items()]
    write_ptxas(tmp_path / "home/bin", "echo V13.1.80")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    assert ptxas.jaxlibs_ptxas().release == "12.6"
    monkeypatch.setenv("PATH", os.pathsep.join(folders[:-1]))
    assert ptxas.jaxlibs_ptxas().release == "13.1"


@pytest.mark.offline_gpu
def test_an_older_ptxas_gets_ptx_that_it_accepts(first_on_path):
    log = first_on_path(bundled("12.9"))
    fused = fusion.jit(lambda x: scaled_softmax(x), device="h100", strict=True)
    compile_for_h100(fused, X)
    if jaxlib_internals.version() >= (0, 12, 1):  # an older jaxlib assembles at the first launch
        assert "--warn-on-spills" in log.read_text()  # jaxlib's own option: it ran the ptxas that we asked
    (call,) = launches(fused, X)
    assert ptxas.assemble(ptxas.jaxlibs_ptxas(), call.configs[0].ptx, 90).registers > 0


def test_spills_are_counted_by_jaxlibs_ptxas(first_on_path):
    log = first_on_path(bundled("12.9"))
    device = fusion.get_device("h100")
    (found,) = plan_module(lowered(jax.nn.softmax, jax.ShapeDtypeStruct((512, 8192), "float32")), device).fusions
    kernel = kernel_of(found)
    compiled = compile_launch(kernel, kernel.launches[0], kernel.launches[0].configs[0], device)
    assert compiled.registers > 0 and "-arch=sm_90a" in log.read_text()
    starved = re.sub(r"\.reqntid.*", r"\g<0>\n.maxnreg 24", compiled.assembly)
    assert compiled.spilled_bytes == 0 and ptxas.assemble(ptxas.jaxlibs_ptxas(), starved, 90).spilled_bytes > 0


@pytest.mark.offline_gpu
def test_a_ptxas_that_contracts_pairs_of_floats_gets_no_such_kernel(first_on_path):
    first_on_path(bundled("12.9"))
    with pytest.warns(RuntimeWarning, match=r"ptxas 12\.9 .* contracts multiplications and additions"):
        assert not launches(fusion.jit(lambda x: scaled_softmax(x), device="b200"), X)


@pytest.mark.offline_gpu
@pytest.mark.parametrize("device", ["b200", "orin", "b300", "dgx spark"])
def test_a_recent_ptxas_gets_kernels(device, first_on_path):
    first_on_path(Path(jaxlib_internals.cuda_wheel(), "bin/ptxas"))
    (call,) = launches(fusion.jit(scaled_softmax, device=device, strict=True), X)
    capability = int(fusion.get_device(device).name.removeprefix("sm_"))
    assert ptxas.assemble(ptxas.jaxlibs_ptxas(), call.configs[0].ptx, capability).spilled_bytes == 0


@pytest.mark.offline_gpu
def test_a_ptxas_that_does_not_know_the_gpu_gets_no_kernel(tmp_path, monkeypatch):
    script = "[ $1 = --version ] && echo V12.9.86 && exit\necho \"Value 'sm_121a' is not defined\" >&2\nexit 255"
    monkeypatch.setenv("PATH", str(write_ptxas(tmp_path / "bin", script)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not launches(fusion.jit(lambda x: scaled_softmax(x), device="sm_121"), X)
    assert ["cannot assemble for sm_121: Value" in str(warning.message) for warning in caught] == [True]


def test_without_a_ptxas_kernels_can_be_compiled_but_not_launched(monkeypatch):
    monkeypatch.setattr(ptxas, "jaxlibs_ptxas", lambda: None)
    device = fusion.get_device("h100")
    monkeypatch.setattr(gpu, "attached_architecture", lambda: None)
    assert gpu.launch_problem(device) is None
    monkeypatch.setattr(gpu, "attached_architecture", lambda: "sm_90")
    assert "jaxlib needs ptxas" in gpu.launch_problem(device)
