"""Heads and losses as people write them. Each takes the hidden states, the head, labels and token weights."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTH, WORDS = 8, 640


def arguments(batch=4, length=16, dtype=jnp.float32, width=WIDTH, words=WORDS):
    generator = np.random.default_rng(0)
    x, head = generator.normal(size=(batch, length, width)), generator.normal(0, 0.5, (width, words))
    weights = generator.random((batch, length), np.float32)
    weights[:, :2] = 0
    return x.astype(dtype), head.astype(dtype), generator.integers(words, size=(batch, length), dtype=np.int32), weights


def upcast(x):
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def log_probabilities(logits, labels):
    return jnp.take_along_axis(jax.nn.log_softmax(upcast(logits)), labels[..., None], -1)[..., 0]


def with_gradients(loss, wanted=(0, 1), **options):
    return jax.value_and_grad(loss, wanted, **options)


def plain(x, head, labels, weights):
    return -log_probabilities(x @ head, labels).mean()


def weighted(x, head, labels, weights):
    return -4 * (log_probabilities(x @ head, labels) * weights).sum() / weights.sum()


def ignoring(x, head, labels, weights):
    """Labels of -100 are ignored."""
    counts = labels != -100
    return -jnp.where(counts, log_probabilities(x @ head, jnp.where(counts, labels, 0)), 0).sum() / jnp.maximum(
        counts.sum(), 1
    )


def language_model(x, head, labels, weights):
    """A tied, scaled and capped head with a bias; shifted labels, a z-loss and an accuracy."""
    embedding = head.T
    x = x + embedding[labels]
    logits = upcast(jnp.einsum("btd,vd->btv", x, embedding) * 0.5 + head[0])
    logits, labels, weights = (3 * jnp.tanh(logits / 3))[:, :-1], labels[:, 1:], weights[:, 1:]
    lse = jax.nn.logsumexp(logits, -1)
    losses = lse - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0] + 1e-2 * lse**2
    return (losses * weights).sum() / weights.sum(), ((logits.argmax(-1) == labels) * weights).sum()


def preference(x, head, labels, weights):
    """DPO, where the reference model has the same sizes."""
    ours = log_probabilities((x @ head)[:, :-1], labels[:, 1:])
    theirs = log_probabilities(lax.stop_gradient(x[::-1] @ head[::-1])[:, :-1], labels[:, 1:])
    chosen, rejected = jnp.split(((ours - theirs) * weights[:, 1:]).sum(-1), 2)
    return -jax.nn.log_sigmoid(0.1 * (chosen - rejected)).mean()


def distillation(x, head, labels, weights):
    """The student is shifted before its head, and the teacher after."""
    student = jax.nn.log_softmax(upcast(x[:, :-1] @ head) / 2)
    teacher = jax.nn.log_softmax(upcast(lax.stop_gradient(jnp.sin(x) @ head))[:, :-1] / 2)
    return (jnp.exp(teacher) * (teacher - student)).sum(-1).mean()


def flattened_after_the_shift(x, head, labels, weights):
    logits, labels = (x @ head)[:, :-1].reshape(-1, head.shape[1]), labels[:, 1:].ravel()
    return -jax.nn.log_softmax(upcast(logits))[jnp.arange(len(labels)), labels].mean()


def indexed_by_iotas(x, head, labels, weights):
    batch, length = labels.shape
    return -jax.nn.log_softmax(upcast(x @ head))[jnp.arange(batch)[:, None], jnp.arange(length), labels].mean()


def smoothed_one_hot(x, head, labels, weights):
    targets = 0.9 * jax.nn.one_hot(labels, head.shape[1]) + 0.1 / head.shape[1]
    return -(targets * jax.nn.log_softmax(upcast(x @ head))).sum() / labels.size


def padded_vocabulary(x, head, labels, weights):
    return -log_probabilities((x @ head)[:, 1::2, :-40], labels[:, 1::2] % (head.shape[1] - 40)).mean()


def words_first(x, head, labels, weights):
    logits = upcast(jnp.einsum("btd,dv->vtb", x, head))
    return -jnp.take_along_axis(jax.nn.log_softmax(logits, 0), labels.T[None], 0).mean()


def temperatures(x, head, labels, weights):
    """One for each sequence, and a factor for each position."""
    logits = upcast(x @ head) * (1 + weights[:, -1])[:, None, None]
    return -log_probabilities(logits * (1 + lax.broadcasted_iota(jnp.float32, logits.shape, 1) / 8), labels).mean()


def halves(x, head, labels, weights):
    (first, second), (of_first, of_second) = jnp.split(x @ head, 2), jnp.split(labels, 2)
    return -log_probabilities(first, of_first).mean() + 0.5 * log_probabilities(second, of_second).mean()


def two_tokens_ahead(x, head, labels, weights):
    logits = x @ head
    return -sum(log_probabilities(logits[:, :-n], labels[:, n:]).mean() for n in (1, 2))


def by_vmap(x, head, labels, weights):
    def of_token(x, label):
        return -jax.nn.log_softmax(upcast(x @ head))[label]

    return jax.vmap(jax.vmap(of_token))(x, labels).mean()


def with_statistics(x, head, labels, weights):
    logits = upcast(x @ head)[:, :-1]
    in_top_five = (lax.top_k(logits, 5)[1] == labels[:, 1:, None]).any(-1).sum()
    statistics = in_top_five, (logits - 100).max(), logits.mean((0, 1)), jnp.sort(logits)[..., -2]
    return -log_probabilities(logits, labels[:, 1:]).mean(), statistics


def constrained(x, head, labels, weights):
    """With a sharding constraint, a cumulative sum, and a one-hot that is written by index."""
    whole = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("a",)), jax.sharding.PartitionSpec())
    logits = upcast(lax.with_sharding_constraint(x @ head, whole)).reshape(labels.size, -1)
    targets = jnp.zeros_like(logits).at[jnp.arange(labels.size), labels.ravel()].set(1)
    return jnp.square(jnp.cumsum(jax.nn.softmax(logits) - targets, -1)).mean()


def checkpointed(x, head, labels, weights):
    return jax.checkpoint(weighted)(x, head, labels, weights)


def in_a_scan(x, head, labels, weights):
    def microbatch(total, factor):
        return jax.tree.map(jnp.add, total, with_gradients(plain)(x * factor, head, labels, weights)[1][1]), None

    return lax.scan(microbatch, jnp.zeros_like(head), jnp.arange(1, 3).astype(x.dtype))[0]


# The traps that chunked losses are known to fall into.
TRAPS = {
    "token weights and a scaled loss": with_gradients(weighted),
    "a cotangent that needs the whole loss": with_gradients(preference),
    "code between the head and the loss, and an accuracy": with_gradients(language_model, has_aux=True),
    "a frozen head": with_gradients(weighted, 0),
    "no gradient": language_model,
}
OTHERS = {
    **{
        loss.__name__.replace("_", " "): with_gradients(loss)
        for loss in (
            *(distillation, flattened_after_the_shift, indexed_by_iotas, smoothed_one_hot, padded_vocabulary),
            *(words_first, temperatures, halves, two_tokens_ahead, by_vmap, constrained, checkpointed),
        )
    },
    "with statistics": with_gradients(with_statistics, has_aux=True),
    "in a scan": in_a_scan,
}
