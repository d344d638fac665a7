"""Rows that are divided among devices, such as a vocabulary."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import xla_client

import fusion
from benchmarks import vocabulary_parallel
from fusion.jax_api import options
from fusion.plan.settings import Settings
from fusion.schedule.tiling import Kind
from tests.jax_api.support import assert_same, interpreted, normal, operations, triton_calls

WORDS = 96
LABELS = np.array([0, 23, 24, 47, 48, 71, 72, 95], np.int32)  # both ends of every shard
COLUMNS = P(None, "words")


def chosen(values, labels):
    return jnp.where(labels[:, None] == jnp.arange(values.shape[1]), values, 0).sum(-1)


def plain(x, labels):
    return -chosen(jax.nn.log_softmax(x), labels)


def with_z_loss(x, labels):
    return (total := jax.nn.logsumexp(x, -1)) - chosen(x, labels) + 1e-2 * total**2


def smoothed(x, labels):
    return -((0.9 * jax.nn.one_hot(labels, WORDS) + 0.1 / WORDS) * jax.nn.log_softmax(x)).sum(-1)


def focal(x, labels):
    """The gradient waits for the label's logit."""
    return (1 - jnp.exp(-(loss := plain(x, labels)))) ** 2 * loss


def entropy(x, _):
    return -(jax.nn.softmax(x) * jax.nn.log_softmax(x)).sum(-1)


def with_gradient(loss):
    def both(x, labels):
        losses, backward = jax.vjp(lambda x: loss(x, labels), x)
        return losses, *backward(jnp.ones_like(losses))

    return both


def tempered(x, _):
    return jnp.exp((x - x.max(-1, keepdims=True)) / 0.7).sum(-1)


def residual_and_norm(x, _):
    return (summed := x + jnp.tanh(x)), jax.nn.standardize(summed, algorithm="stable")


PROGRAMS = {  # with the kernels that a device runs
    "a loss alone": (plain, 1),
    "a loss": (with_gradient(plain), 2),
    "a z-loss": (with_gradient(with_z_loss), 2),
    "label smoothing": (with_gradient(smoothed), 2),
    "a focal loss": (with_gradient(focal), 3),
    "entropy": (entropy, 2),
    "a temperature": (tempered, 1),
    "a norm": (residual_and_norm, 3),
}


@pytest.fixture(scope="module")
def mesh():
    return Mesh(xla_client.make_cpu_client(num_devices=4).devices(), ("words",), axis_types=(AxisType.Explicit,))


def on_mesh(mesh, call, x):
    with jax.set_mesh(mesh):
        return jax.block_until_ready(call(jax.device_put(x, NamedSharding(mesh, COLUMNS)), LABELS))


def with_special_rows():
    x = 3 * normal(8, WORDS)
    x[:4, 48:72] = x[4, :24] = -np.inf  # whole shards, which hold none of these rows' labels
    x[5, 48:72] = -np.inf  # and one that does
    x[6, :24] -= 1e4
    x[7] += 1e4
    return x


@pytest.mark.parametrize("name", PROGRAMS)
def test_values(name, mesh, launches):
    (function, kernels), x = PROGRAMS[name], 3 * normal(8, WORDS)
    assert_same(on_mesh(mesh, interpreted(function), x), jax.jit(function)(x, LABELS))
    assert len(launches) == 4 * kernels


@pytest.mark.parametrize(
    ("loss", "kind"),
    [(plain, Kind.STREAMED), (plain, Kind.SPLIT), (with_z_loss, Kind.RESIDENT)],
    ids=lambda each: getattr(each, "__name__", None),
)
def test_a_shard_of_nothing_but_minus_infinity(loss, kind, mesh, launches, monkeypatch):
    monkeypatch.setattr(options, "Settings", lambda *given, **named: Settings(*given, **named, forced_kind=kind))
    x, function = with_special_rows(), with_gradient(loss)
    got, want = on_mesh(mesh, interpreted(function), x), jax.jit(function)(x, LABELS)
    assert np.isinf(want[0]).tolist() == [row == 5 for row in range(8)] and np.isfinite(want[1]).all()
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    assert len(launches) == 8


@pytest.mark.parametrize("function", [jax.nn.softmax, lambda x: jax.nn.logsumexp(x, -1)], ids=["softmax", "logsumexp"])
def test_rows_that_are_not_finite(function, mesh, launches):
    x = with_special_rows()
    x[0], x[1, 30], x[2, 80], x[3, 0] = -np.inf, np.inf, np.nan, np.nan
    got = on_mesh(mesh, interpreted(lambda x, _: function(x)), x)
    np.testing.assert_allclose(got, function(x), rtol=1e-5, atol=1e-30)
    assert launches


def test_an_accuracy_shares_the_kernel_of_the_loss(mesh, launches):
    def function(x, labels):
        return plain(x, labels), x.argmax(-1)

    x = with_special_rows()
    x[0], x[1, [30, 31, 80]], x[2, [50, 80]], x[3, 90] = -np.inf, 99, np.nan, np.nan  # ties, and NaN after the max
    assert on_mesh(mesh, interpreted(function), x)[1].tolist() == x.argmax(-1).tolist()
    assert len(launches) == 4
    with jax.set_mesh(mesh):
        lowered = interpreted(function).lower(jax.device_put(x, NamedSharding(mesh, COLUMNS)), LABELS)
    assert operations(lowered)["stablehlo.all_reduce"] == 4  # the max, the sum, the label's logit and the position


@pytest.mark.parametrize("index_type", [np.uint32, np.uint8, np.int8])
@pytest.mark.parametrize("search", [jax.lax.argmax, jax.lax.argmin])
def test_a_nan_wins_in_every_type_of_index(search, index_type, mesh, launches):
    def function(x, _):
        return jax.nn.logsumexp(x, 1), search(x, 1, index_type)

    x = normal(8, WORDS)
    x[np.arange(8), LABELS] = np.nan
    x[0] = -abs(normal(WORDS))
    assert on_mesh(mesh, interpreted(function), x)[1].tolist() == search(x, 1, index_type).tolist()
    assert launches


@pytest.mark.parametrize("extremum", [jnp.max, jnp.min])
def test_an_extremum_keeps_a_nan_and_the_order_of_negative_numbers(extremum, mesh, launches):
    def function(x, _):
        return x - extremum(x, 1, keepdims=True)

    x = normal(8, WORDS) - 9
    x[np.arange(4), LABELS[::2]] = np.nan
    x[4, 30] = -np.inf
    np.testing.assert_array_equal(on_mesh(mesh, interpreted(function), x), function(x, None))
    assert launches


def test_the_report_counts_the_kernels(mesh):
    (entry,) = on_mesh(mesh, interpreted(with_gradient(plain)).explain, normal(8, WORDS)).fusions
    assert any("runs 2 kernels" in note for note in entry.notes)
    assert 3 <= entry.bytes_after / (8 * WORDS * 4) < 3.5  # the logits are read twice


@pytest.mark.offline_gpu
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_the_compiled_loss_moves_less_and_exchanges_only_row_statistics(kind):
    tokens, words = 1024, 2**17
    theirs, ours = (
        vocabulary_parallel.compiled(jit, kind, tokens, words)
        for jit in (jax.jit, partial(fusion.jit, device="h100", strict=True))
    )
    before, after = map(vocabulary_parallel.counted, (theirs, ours))
    assert after.traffic <= 0.8 * before.traffic and after.scratch <= before.scratch + 2**20
    assert 0 < after.exchanged <= 4 * tokens * 4
    assert ["output_to_operand_aliasing" in call.attributes for call in triton_calls(ours)] == [False, True]
