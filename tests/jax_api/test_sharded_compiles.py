"""XLA:GPU's compile for four absent H100s."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fusion
from fusion.bench.absent_gpu import absent_h100s
from tests.jax_api.sharded_cases import AUTOMATIC_CASES, BOTH, CASES, ON_BOTH_KINDS, mesh_of
from tests.jax_api.support import collectives, cross_entropy, triton_calls

pytestmark = pytest.mark.offline_gpu


def compiled_for(function, types):
    return fusion.jit(function, device="h100", strict=True, convolutions=True).lower(*types).compile()


def largest_operand(call):
    return max(operand.shape.size for operand in call.operands)


@pytest.mark.parametrize(("kind", "name"), ON_BOTH_KINDS)
def test_kernels_run_per_shard_and_nothing_is_gathered(kind, name):
    case, mesh = AUTOMATIC_CASES[name], mesh_of(absent_h100s(4), kind)
    with jax.set_mesh(mesh):
        compiled = compiled_for(case.function, case.types(mesh))
    assert collectives(compiled) == case.collectives
    if case.kernel_rows:
        shard = NamedSharding(mesh, case.specs[0]).shard_shape(case.arguments[0].shape)
        sizes = [operand.shape.size for operand in triton_calls(compiled)[0].operands]
        assert np.prod(shard) in sizes if "attention" in name else max(sizes) == np.prod(shard)
    else:
        assert not triton_calls(compiled)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_custom_partitioning_is_for_automatic_meshes_only(kind):
    case = CASES["rows"]
    text = fusion.jit(case.function, device="h100").lower(*case.types(mesh_of(absent_h100s(4), kind))).as_text()
    assert ("CustomSPMDPartitioning" in text) == (kind == AxisType.Auto)
    assert ("sdy.manual_computation" in text) == (kind == AxisType.Explicit)


@pytest.mark.parametrize("route", ["automatic", "explicit", "shard_map"])
def test_a_data_parallel_gradient_overwrites_each_shard_of_logits(route):
    mesh = mesh_of(absent_h100s(4), AxisType.Explicit if route == "explicit" else AxisType.Auto)

    def gradient(x, head, labels):
        return jax.grad(lambda x: cross_entropy(x @ head, labels))(x)

    specs = (P(BOTH), P(), P(BOTH))
    if route == "shard_map":
        gradient = jax.shard_map(gradient, mesh=mesh, in_specs=specs, out_specs=P(BOTH))
    shapes = [((64, 16), np.float32), ((16, 512), np.float32), ((64,), np.int32)]
    types = [
        jax.ShapeDtypeStruct(*s, sharding=NamedSharding(mesh, spec)) for s, spec in zip(shapes, specs, strict=True)
    ]
    with jax.set_mesh(mesh):
        compiled = compiled_for(gradient, types)
    (call,) = triton_calls(compiled)
    assert largest_operand(call) == 16 * 512 and "output_to_operand_aliasing" in call.attributes
    assert not collectives(compiled)


def test_partial_products_are_added_before_they_are_reduced_across_devices():
    mesh = mesh_of(absent_h100s(4), AxisType.Auto)
    x = jax.ShapeDtypeStruct((64, 128), np.float32, sharding=NamedSharding(mesh, P(None, BOTH)))
    w = jax.ShapeDtypeStruct((128, 32), np.float32, sharding=NamedSharding(mesh, P(BOTH)))

    def function(x, y, v, w):
        return jax.nn.softmax(x @ v + y @ w)

    def reduced_bytes(compiled):
        instructions = (i for each in fusion.parse(compiled.as_text()).computations for i in each.instructions)
        sums = (i for i in instructions if i.opcode in ("all-reduce", "all-reduce-start"))
        return sum(operand.shape.bytes for i in sums for operand in i.operands)

    ours = compiled_for(function, (x, x, w, w))
    assert triton_calls(ours)
    assert reduced_bytes(ours) == reduced_bytes(jax.jit(function).lower(x, x, w, w).compile()) == 64 * 32 * 4
