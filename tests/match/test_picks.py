"""Label gathers and their scatters, in the ways that JAX programs spell them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels import KINDS, lowered, run_fused

ROWS, CLASSES = 6, 45
LOGITS = np.random.default_rng(0).normal(size=(ROWS, CLASSES)).astype(np.float32)
LABELS = np.array([0, CLASSES - 1, -1, 7, CLASSES, -CLASSES - 1], np.int32)  # two are out of range


def along_axis(mode):
    return lambda z, labels: jnp.take_along_axis(z, labels[:, None], -1, mode=mode)[:, 0]


PICKS = {
    "fill": along_axis("fill"),
    "clip": along_axis("clip"),
    "arange": lambda z, labels: z[jnp.arange(ROWS), labels],
    "vmap": lambda z, labels: jax.vmap(lambda row, label: row[label])(z, labels),
    "batched": lambda z, labels: jnp.take_along_axis(z.reshape(2, 3, -1), labels.reshape(2, 3, 1), -1).ravel(),
    "leading": lambda z, labels: jnp.take_along_axis(z.T, labels[None], 0)[0],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spelling", PICKS)
@pytest.mark.slow
def test_the_loss_and_its_gradient_are_one_kernel(spelling, kind):
    def losses_and_gradient(logits, labels):
        losses, pullback = jax.vjp(lambda z: jax.nn.logsumexp(z, -1) - PICKS[spelling](z, labels), logits)
        return losses, *pullback(jnp.ones(ROWS))

    run = run_fused(lowered(losses_and_gradient, LOGITS, LABELS), [LOGITS, LABELS], kind)
    (fused,) = run.plan.fusions
    assert {"gather", "scatter"} <= {instruction.opcode for instruction in fused.match.covered}
    for got, want in zip(run.results, jax.jit(losses_and_gradient)(LOGITS, LABELS), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def test_labels_may_be_an_iota():
    def diagonal(logits):
        return jax.nn.log_softmax(logits)[jnp.arange(ROWS), jnp.arange(ROWS)]

    run = run_fused(lowered(diagonal, LOGITS), [LOGITS])
    assert "gather" in {instruction.opcode for instruction in run.plan.fusions[0].match.covered}
    np.testing.assert_allclose(run.results[0], diagonal(LOGITS), rtol=1e-5)


@pytest.mark.parametrize(
    "pick",
    [
        lambda z, labels: z[jnp.arange(ROWS)[::-1], labels],
        lambda z, labels: z[labels % ROWS, labels],
        lambda z, labels: z[0, labels],
    ],
)
def test_a_gather_from_other_rows_stays_outside(pick):
    def loss(logits, labels):
        return pick(jax.nn.log_softmax(logits), labels)

    run = run_fused(lowered(loss, LOGITS, LABELS), [LOGITS, LABELS])
    assert "gather" not in {instruction.opcode for instruction in run.plan.fusions[0].match.covered}
    np.testing.assert_allclose(run.results[0], jax.jit(loss)(LOGITS, LABELS), rtol=1e-5)
