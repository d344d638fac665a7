"""A result takes the buffer of an operand that dies in the kernel."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from fusion.bench.absent_gpu import compile_for_h100
from fusion.compat import models, triton_internals
from fusion.compat.arrays import numpy_dtype
from fusion.emit.emitter import emit_kernel
from fusion.jax_api.front_end import JaxprFrontEnd
from fusion.jax_api.in_place import overwritten_operands
from fusion.jax_api.liveness import Liveness
from fusion.jax_api.options import Options
from fusion.jax_api.region_call import region_p
from fusion.match.matcher import Scope
from fusion.plan.pipeline import compile_program
from fusion.runtime.interpret import interpret
from fusion.runtime.loading import load_source
from fusion.schedule.schedule import choose_schedule
from fusion.schedule.tiling import Kind
from tests.jax_api.support import assert_same, cross_entropy, interpreted, normal, rms_norm_backward, triton_calls

DEVICE = fusion.get_device("h100")
X, W, LABELS = normal(256, 256), normal(256, 256, seed=1), np.arange(256, dtype=np.int32)
softmax = jax.nn.softmax


def region_calls(function, *arguments, donated=()):
    options = Options(DEVICE, fast_math=False, interpret=False, strict=True, scope=Scope(attention=False))
    backend = options.backend()
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    fused, _ = compile_program(jaxpr, JaxprFrontEnd(options, backend, 1, donated), backend.settings)
    return [equation.params["call"] for equation in fused.eqns if equation.primitive is region_p]


def logits_gradient(x, w):
    return jax.grad(lambda x: cross_entropy(x @ w, LABELS))(x)


def read_by_a_later_dot(x, w):
    return softmax(scores := x @ w) @ scores


def read_by_an_earlier_dot(x, w):
    scores = x @ w
    return softmax(scores + (scores @ w)[0]) @ w


def read_by_an_unrelated_dot(x, w):
    return softmax(scores := x @ w) @ w, scores @ x


# The function, its donated arguments, and whether a buffer is reused.
LIVENESS = {
    "the gradient over the logits": (logits_gradient, (), True),
    "a temporary, into the program's result": (lambda x, w: softmax(x @ w), (), True),
    "a donated argument": (lambda x, w: softmax(x), (0,), True),
    "read by an earlier dot": (read_by_an_earlier_dot, (), True),
    "an argument": (lambda x, w: softmax(x) @ w, (), False),
    "a view of an argument": (lambda x, w: softmax(jax.lax.optimization_barrier(x.reshape(128, -1))), (), False),
    "returned too": (lambda x, w: (softmax(scores := x @ w), scores.ravel()), (), False),
    "read by a later dot": (read_by_a_later_dot, (), False),
    "read by an unrelated dot": (read_by_an_unrelated_dot, (), False),
    "a temporary, into a buffer that its dot reads": (lambda x, w: softmax(x @ w), (0,), False),
}


@pytest.mark.parametrize("name", LIVENESS)
def test_only_a_dying_operand_is_offered(name):
    function, donated, reuses = LIVENESS[name]
    (call,) = region_calls(function, X, W, donated=donated)
    assert bool(call.reusable) == reuses


@pytest.mark.offline_gpu
@pytest.mark.parametrize("name", LIVENESS)
def test_xla_adds_no_copy(name):
    function, donated, reuses = LIVENESS[name]
    compiled = compile_for_h100(
        fusion.jit(function, device="h100", strict=True, attention=False, donate_argnums=donated), X, W
    )
    (call,) = triton_calls(compiled)
    assert ("output_to_operand_aliasing" in call.attributes) == reuses
    theirs = compile_for_h100(jax.jit(function, donate_argnums=donated), X, W)
    copies = [len(re.findall(r"f32\[\d+,\d+\]\S* copy\(", each.as_text())) for each in (compiled, theirs)]
    assert copies[0] <= copies[1]


def run_in_place(kernel, operands, overwritten):
    """As the GPU does: one address for an operand and the result that replaces it."""

    def launcher(launch, inputs):
        arrays = dict(zip(launch.inputs, inputs, strict=True))
        for buffer in launch.outputs:
            fresh = np.empty(buffer.stored_dims, numpy_dtype(buffer.shape.dtype))
            arrays[buffer] = arrays[overwritten[buffer]].reshape(fresh.shape) if buffer in overwritten else fresh
        triton_internals.interpret_function(
            load_source(kernel.source)[launch.function],
            launch.configs[0].programs,
            [(array.ctypes.data, buffer.shape.dtype) for buffer, array in arrays.items()],
            launch.configs[0].constants,
            models.LIBRARY,
            models.instruction_model,
            lambda *_: None,
        )
        return [arrays[buffer] for buffer in launch.outputs]

    return kernel.run([operand.copy() for operand in operands], launcher)


def read_again(x):
    """The first result is stored by a pass that is not the last to read `x`."""
    centred = x - x.max(-1, keepdims=True)
    return centred, x * jnp.sin(centred).sum(-1, keepdims=True)


@pytest.mark.parametrize("kind", Kind)
@pytest.mark.parametrize(
    "function", [read_again, lambda x: rms_norm_backward(*jax.lax.optimization_barrier((x[0], x[1], x[2, 0])))]
)
def test_writing_in_place_changes_no_value(function, kind):
    (call,) = region_calls(function, normal(3, 4, 512))
    region = call.fusion.region
    kernel = emit_kernel("kernel", choose_schedule(region, DEVICE, kind))
    every_pair = np.ndindex(len(kernel.operands), len(kernel.results))
    overwritten = overwritten_operands(kernel, DEVICE, every_pair)
    operands = [normal(*buffer.stored_dims, seed=seed) for seed, buffer in enumerate(kernel.operands)]
    assert overwritten
    for got, want in zip(run_in_place(kernel, operands, overwritten), interpret(kernel, operands), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    "function",
    [lambda x: softmax(x).astype(jnp.float16), lambda x: softmax(x.T)],
)
def test_a_result_of_another_type_or_order_gets_its_own_buffer(function):
    (call,) = region_calls(function, X)
    kernel = emit_kernel("kernel", call.fusion.schedule)
    assert not overwritten_operands(kernel, DEVICE, [(0, 0)])


def test_attention_can_overwrite_its_residual():
    def attention(residual, q, k, v):
        return softmax(q @ k.T) @ v + residual

    q = jax.ShapeDtypeStruct((256, 64), jnp.bfloat16)
    (found,) = fusion.jit(attention).explain(q, q, q, q)._plan.fusions
    kernel = emit_kernel(found.pattern, found.schedule)
    overwritten = [n for n in range(4) if overwritten_operands(kernel, DEVICE, [(n, 0)])]
    assert [found.match.operands[n] for n in overwritten] == ["input"]


def test_the_gradient_overwrites_logits_of_a_whole_vocabulary():
    def gradient(logits, labels):
        return jax.value_and_grad(lambda x: cross_entropy(x.astype(jnp.float32), labels))(logits)

    types = jax.ShapeDtypeStruct((1024, 128256), jnp.bfloat16), jax.ShapeDtypeStruct((1024,), jnp.int32)
    (call,) = region_calls(gradient, *types, donated=(0,))
    assert call.fusion.schedule.kind is Kind.STREAMED
    kernel = emit_kernel("kernel", call.fusion.schedule)
    assert overwritten_operands(kernel, DEVICE, call.reusable)


def attention_gradient(q, k, v):
    return jax.grad(lambda *qkv: jnp.sin(jax.nn.dot_product_attention(*qkv)).sum(), (0, 1, 2))(q, k, v)


def test_values_between_kernels_are_stored_in_the_order_that_reuses_buffers(launches):
    arguments = normal(2, 16, 6, 4), normal(2, 16, 3, 4, seed=1), normal(2, 16, 3, 4, seed=2)
    assert_same(interpreted(attention_gradient, attention=False)(*arguments), jax.jit(attention_gradient)(*arguments))
    forward, backward = launches
    reordered = [buffer.shape for buffer in forward.results if buffer.shape.layout]
    assert any(buffer.shape in reordered for buffer in backward.operands)


def test_programs_that_share_a_row_never_overwrite_what_another_may_read_again():
    """A split softmax adds up a whole row again if its sum is not finite."""
    (call,) = region_calls(softmax, jax.ShapeDtypeStruct((4, 128256), jnp.float32), donated=(0,))
    assert call.reusable and call.fusion.schedule.kind is Kind.SPLIT
    kernel = emit_kernel("kernel", call.fusion.schedule)
    overwritten = overwritten_operands(kernel, DEVICE, call.reusable)
    last_launch = kernel.source.split(f"def {kernel.launches[-1].function}(")[1]
    assert bool(overwritten) == (last_launch.count(f"tl.load({kernel.operands[0].name} ") == 1)


@pytest.mark.offline_gpu
def test_reuse_in_a_loop_adds_no_copy(monkeypatch):
    def gradient(x, w):
        def layer(y, _):
            return softmax(softmax(y @ w) @ w), None

        return jax.grad(lambda y: jnp.sin(jax.lax.scan(layer, y, length=3)[0]).sum())(x)

    def compiled():
        text = compile_for_h100(fusion.jit(gradient, device="h100", strict=True, attention=False), X[:32], W).as_text()
        return text.count("output_to_operand_aliasing"), len(re.findall(r"f32\[[\d,]+\]\S* copy\(", text))

    aliases, copies = compiled()
    monkeypatch.setattr(Liveness, "may_reuse", lambda *_: False)
    fewer_aliases, copies_without = compiled()
    assert aliases > fewer_aliases and copies <= copies_without
