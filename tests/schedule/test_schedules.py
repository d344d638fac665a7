"""Which schedule a region gets, and how often it reads its input."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from benchmarks import workloads
from fusion.plan.pipeline import plan_module
from fusion.schedule.tiling import Kind
from tests.kernels import KINDS, kernel_of, lowered, run_fused

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(5, 203)).astype(jnp.bfloat16)
WEIGHT, LABELS = RANDOM.normal(size=203).astype(np.float32), RANDOM.integers(203, size=5, dtype=np.int32)


def log_probabilities(x):
    return jax.nn.log_softmax(x.astype(jnp.float32))


def picked_loss(x, labels):
    return -jnp.take_along_axis(log_probabilities(x), labels[:, None], -1).mean()


def one_hot_loss(x, labels):
    return -(jax.nn.one_hot(labels, x.shape[-1]) * log_probabilities(x)).sum() / len(x)


def tempered_softmax(x):
    terms = jnp.exp((x - x.max(-1, keepdims=True)).astype(jnp.float32) / 0.7)
    return terms / terms.sum(-1, keepdims=True)


# The function, its other arguments, and its reads of X when it loops.
PROGRAMS = {
    "softmax": (jax.nn.softmax, (), 2),
    "masked softmax": (lambda x, w: jax.nn.softmax(x, where=w > 0), (WEIGHT,), 2),
    "tempered softmax": (tempered_softmax, (), 2),
    "log-softmax": (jax.nn.log_softmax, (), 2),
    "layer norm": (workloads.layer_norm, (WEIGHT, WEIGHT), 2),
    "jnp.var": (lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True), (), 2),
    "rms norm": (workloads.rms_norm, (WEIGHT,), 2),
    "loss": (workloads.cross_entropy, (LABELS,), 1),
    "loss from log-softmax": (picked_loss, (LABELS,), 1),
    "one-hot loss": (one_hot_loss, (LABELS,), 1),
    "loss and gradient": (jax.value_and_grad(workloads.cross_entropy), (LABELS,), 2),
    "gradient from log-softmax": (jax.value_and_grad(picked_loss), (LABELS,), 2),
    "one-hot gradient": (jax.value_and_grad(one_hot_loss), (LABELS,), 2),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_reads_of_the_input(name, kind):
    function, others, looped_reads = PROGRAMS[name]
    run = run_fused(lowered(function, X, *others), [X, *others], kind)
    (fused,) = run.plan.fusions
    reads = 1 if kind is Kind.RESIDENT else looped_reads
    (loaded,) = [count for buffer, count in run.loads.items() if buffer.shape.dims == X.shape]
    # A loop loads each label's logit by itself, once in each program that needs it.
    picks = (
        len(X) * fused.schedule.tiling.parts
        if looped_reads == reads and "one-hot" not in name and ("loss" in name or "gradient" in name)
        else 0
    )
    assert reads * X.size <= loaded <= reads * X.size + picks
    exact = jax.tree.leaves(jax.jit(function)(X.astype(np.float32), *others))
    for got, want in zip(run.results, exact, strict=True):
        np.testing.assert_allclose(got.astype(np.float32), want, rtol=0.03, atol=0.01 * np.abs(want).max())
    if not any(map(fused.region.is_partial, fused.region.body.instructions)):
        once = sum(value.shape.bytes for value in (*fused.region.body.parameters, *fused.region.body.results))
        scratch = sum(buffer.shape.bytes for buffer in kernel_of(fused).scratch)  # written, then read
        assert fused.cost.traffic == once + (reads - 1) * X.nbytes + 2 * scratch


def norm(axes, grouped=lambda dims: dims):
    def normalize(x, scale):
        centred = (y := x.reshape(grouped(x.shape))) - y.mean(axes, keepdims=True)
        return (centred * jax.lax.rsqrt(y.var(axes, keepdims=True) + 1e-5)).reshape(x.shape) * scale

    return normalize


# The norm, the shape of its input, and that of its weight.
NORMS = {
    "layer": (norm(-1), (3, 13, 37), (37,)),
    "per head": (norm(-1), (19, 3, 20), (3, 20)),
    "adaptive": (norm(-1), (3, 21, 20), (3, 1, 20)),
    "batch": (norm((0, 1, 2)), (3, 4, 5, 6), (6,)),
    "instance": (norm((1, 2)), (3, 4, 5, 6), (6,)),
    "group, channels last": (norm((1, 3), lambda dims: (*dims[:2], 3, 4)), (3, 40, 12), (12,)),
    "group, channels first": (norm(2, lambda dims: (dims[0], 2, -1)), (3, 6, 24), (6, 1)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.slow
def test_weight_gradients_come_from_the_same_read(name, kind):
    normalize, dims, weight_dims = NORMS[name]
    function = partial(workloads.gradients, normalize)
    arguments = [
        np.random.default_rng(i).normal(size=d).astype(np.float32) for i, d in enumerate((dims, dims, weight_dims))
    ]
    run = run_fused(lowered(function, *arguments), arguments, kind)
    assert (len(run.plan.fusions), run.plan.missed) == (1, [])
    reads = sorted(count // arguments[0].size for buffer, count in run.loads.items() if buffer.shape.dims == dims)
    assert reads == ([1, 1] if kind is Kind.RESIDENT else [2, 3])
    for got, want in zip(run.results, function(*arguments), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)


def test_a_transposed_result_is_written_by_the_kernel():
    x = RANDOM.normal(size=(3, 5, 7)).astype(np.float32)
    run = run_fused(lowered(lambda x: jax.nn.softmax(x).transpose(1, 0, 2), x), [x])
    assert run.plan.fusions[0].region.body.root.opcode == "transpose"
    np.testing.assert_allclose(run.results[0], jax.nn.softmax(x).transpose(1, 0, 2), rtol=1e-6)


def only_fusion(function, *shapes, dtype=jnp.float32, device="sm_90"):
    hlo = lowered(function, *(jax.ShapeDtypeStruct(dims, dtype) for dims in shapes))
    (found,) = plan_module(hlo, fusion.get_device(device)).fusions
    return found


@pytest.mark.parametrize(
    ("dims", "kind"),
    [
        ((1, 2), "resident"),
        ((4096, 32768), "resident"),
        ((4096, 32769), "streamed"),
        ((8, 262144), "split"),
        ((2**31 + 5,), "split"),
    ],
)
def test_the_schedule_follows_the_shape(dims, kind):
    assert only_fusion(jax.nn.softmax, dims).schedule.kind == kind


def test_few_long_rows_still_fill_the_device():
    launches = kernel_of(only_fusion(jax.nn.softmax, (8, 262144))).launches
    assert min(config.programs for launch in launches for config in launch.configs) >= 128


def test_short_rows_share_a_program():
    tiles = only_fusion(jax.nn.softmax, (2**20, 32)).schedule.tiles
    assert 1 < len(tiles) <= 4
    assert all(tile.rows * tile.columns >= 1024 for tile in tiles)


@pytest.mark.parametrize("length", [64, 512, 100_000])
def test_tiles_follow_the_contiguous_axis(length):
    tiles = only_fusion(partial(jax.nn.softmax, axis=0), (length, 8192)).schedule.tiles
    assert all(tile.rows * 4 >= 128 for tile in tiles)


def test_a_program_has_at_most_1024_threads_on_amd():
    assert max(tile.warps for tile in only_fusion(jax.nn.softmax, (4096, 32768), device="gfx942").schedule.tiles) <= 16
