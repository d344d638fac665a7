"""The message that we encode for jaxlib, against jaxlib itself."""

import zlib
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from fusion.bench.absent_gpu import compile_for_h100
from fusion.compat import jaxlib_internals
from fusion.compat.triton_call import Choice, encode_call

pytestmark = pytest.mark.offline_gpu

CHOICES = [
    Choice("kernel", "// some PTX\n" * 2000, 90, 8, 200_000, 2**31 - 1, "large"),
    Choice("kernel", "// other PTX", 121, 1, 0, 1, "small"),
]


def jaxlibs_call(choice, buffers):
    from jaxlib import gpu_triton

    kernel = gpu_triton.TritonKernel(
        choice.name, choice.warps, 1, choice.shared_bytes, choice.code, "", choice.compute_capability
    )
    pointers = [gpu_triton.create_array_parameter(0, 16)] * buffers
    return gpu_triton.TritonKernelCall(kernel, choice.programs, 1, 1, pointers)


@pytest.mark.parametrize("choice", CHOICES, ids=lambda choice: choice.description)
def test_one_configuration_has_the_bytes_that_jaxlib_writes(choice):
    assert encode_call("name", [choice], 3, []) == jaxlibs_call(choice, 3).to_proto("name", b"")


def test_an_autotuned_call_has_the_bytes_that_jaxlib_writes():
    from jaxlib import gpu_triton

    saved = [(0, 3, 5 * 2**32), (1, 2, 128)]
    calls = [(jaxlibs_call(choice, 4), choice.description) for choice in CHOICES]
    theirs = gpu_triton.TritonAutotunedKernelCall("name", calls, saved)
    assert encode_call("name", CHOICES, 4, saved) == theirs.to_proto("name", b"")


def test_jaxlib_takes_a_code_object_from_the_call():
    """The CUDA plugin shares this code with the ROCm one, and runs it while XLA compiles an FFI call."""
    if jaxlib_internals.version() < (0, 11, 2):
        pytest.skip("this jaxlib has no field for a code object")

    def compile_call(choice):
        x = jax.ShapeDtypeStruct((8,), jnp.float32)
        call = jax.ffi.ffi_call("triton_kernel_call_ffi", x)
        opaque = zlib.compress(encode_call("name", [choice], 2, []))
        compile_for_h100(jax.jit(lambda array: call(array, opaque=opaque)), x)

    with pytest.raises(jax.errors.JaxRuntimeError, match="ptxas"):
        compile_call(replace(CHOICES[1], code="not PTX"))
    compile_call(replace(CHOICES[1], code=b"\x7fELF"))
