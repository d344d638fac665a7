"""Lowering for ROCm. No part of it runs the ROCm plugin, so the tests only pretend that one is installed."""

import hashlib
import subprocess
import sys
import warnings
import zlib
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import fusion
from fusion.compat import jaxlib_internals
from fusion.jax_api import options
from fusion.runtime import gpu
from fusion.target.devices import COMPILE_ONLY, SUPPORTED
from tests.jax_api.support import ROOT, assert_same, normal, operations
from tests.ptxsim.calls import Message
from tests.ptxsim.lowering import opaque_of, triton_operations

X = jax.ShapeDtypeStruct((8, 512), jnp.float32)
LAUNCHABLE = [name for name in SUPPORTED if name.startswith("gfx") and name not in COMPILE_ONLY]

IN_ANOTHER_PROCESS = """
from fusion.compat import jaxlib_internals
from tests.runtime.test_amd import *

jaxlib_internals.has_triton_call = lambda _: True
jaxlib_internals.rocm_plugin_version = lambda: (0, 11, 2)
print(softmax_digest())
"""


@pytest.fixture(autouse=True)
def rocm_plugin(monkeypatch):
    monkeypatch.setattr(jaxlib_internals, "has_triton_call", lambda _: True)
    monkeypatch.setattr(jaxlib_internals, "rocm_plugin_version", lambda: (0, 11, 2))
    yield
    options._warn_once.cache_clear()


def for_rocm(jitted):
    return jitted.trace(X).lower(lowering_platforms=("rocm",))


def softmax_digest():
    text = for_rocm(fusion.jit(jax.nn.softmax, device="mi300x", strict=True)).as_text()
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize("device", LAUNCHABLE)
def test_the_call_holds_the_code_object_and_names_no_file(device):
    (call,) = triton_operations(for_rocm(fusion.jit(jax.nn.softmax, device=device, strict=True)).compiler_ir())
    kernel = Message(zlib.decompress(opaque_of(call))).message(1).message(1)
    (code,) = kernel.message(11).fields[1]
    assert code.startswith(b"\x7fELF") and device.encode() in code
    assert kernel.text(4) == hashlib.sha256(code).hexdigest()


@pytest.mark.slow
def test_another_process_lowers_the_same_program():
    printed = subprocess.check_output([sys.executable, "-c", IN_ANOTHER_PROCESS], cwd=ROOT, text=True)
    assert printed.strip() == softmax_digest()


def assert_xla_runs_after_one_warning(words, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (jax.nn.softmax, jax.nn.log_softmax):
            assert operations(for_rocm(fusion.jit(function, **settings))) == operations(for_rocm(jax.jit(function)))
    assert [words in str(warning.message) for warning in caught] == [True]
    strict = fusion.jit(jax.nn.softmax, strict=True, **settings)
    assert strict.explain(X).fusions
    with pytest.raises(fusion.FusionError, match=words):
        for_rocm(strict)


@pytest.mark.parametrize("device", ["gfx1100", "gfx1201", "gfx1250"])
def test_a_gpu_with_warps_of_32_threads_is_compile_only(device):
    assert_xla_runs_after_one_warning(f"{device} is compile-only", device=device)


def test_an_attached_compile_only_gpu_runs_no_kernel(monkeypatch):
    card = SimpleNamespace(platform="gpu", compute_capability="gfx1201", core_count=32)
    monkeypatch.setattr(gpu, "jax", SimpleNamespace(local_devices=lambda: [card]))
    assert_xla_runs_after_one_warning("gfx1201 is compile-only")
    assert not gpu.can_run(fusion.get_device("gfx1201"))  # so `fusion verify` interprets
    x = normal(6, 24)
    assert_same(fusion.jit(jax.nn.softmax, interpret=True, strict=True)(x), jax.jit(jax.nn.softmax)(x))


def test_a_plugin_that_reads_code_from_a_file_gets_no_kernel(monkeypatch):
    monkeypatch.setattr(jaxlib_internals, "rocm_plugin_version", lambda: (0, 10, 2))
    assert_xla_runs_after_one_warning("need JAX's ROCm plugin 0.11.2 or later", device="mi300x")
