"""Both front ends give the unchunked program's values, and keep no whole logits."""

import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from tests.chunks import losses
from tests.chunks.checks import assert_within_the_rule, chunked, instructions, module_of, references, run_rewritten
from tests.chunks.losses import OTHERS, TRAPS, WORDS, with_gradients
from tests.tables import sampled

pytestmark = pytest.mark.filterwarnings("error:max_intermediate_bytes")


def check_both_front_ends(function, arguments, limit, **options):
    wanted, jitted = references(function, arguments), chunked(function, limit, **options)
    lowered = jitted.lower(*arguments)
    assert_within_the_rule(lowered.compile()(*arguments), wanted)
    rewritten, results = run_rewritten(module_of(function, arguments), limit, arguments)
    assert_within_the_rule(results, wanted)
    for module in (rewritten, fusion.parse(lowered.as_text("hlo"))):
        assert max(each.shape.size for each in instructions(module)) < arguments[2].size * WORDS / 2
    return results


@pytest.mark.parametrize("name", sampled(OTHERS, [*TRAPS, *list(OTHERS)[:6]]))
@pytest.mark.slow
def test_rows_that_the_chunk_does_not_divide(name):
    check_both_front_ends((TRAPS | OTHERS)[name], losses.arguments(4, 13), limit=11 * WORDS * 4)


@pytest.mark.parametrize("name", list(TRAPS)[1:3])
def test_our_kernels_run_inside_the_loop(name, launches):
    function, arguments = TRAPS[name], losses.arguments(2, 7, jnp.bfloat16)
    jitted = chunked(function, 5 * WORDS * 4, interpret=True)
    assert_within_the_rule(jitted(*arguments), references(function, arguments))
    assert len(launches) >= jitted.explain(*arguments).chunked[0].chunks > 1


@pytest.mark.parametrize("chunks", [1, 8, 64])
@pytest.mark.slow
def test_the_error_does_not_grow_with_the_number_of_chunks(chunks):
    function, arguments = with_gradients(losses.weighted), losses.arguments(4, 32, jnp.bfloat16)
    limit, wanted = 128 * WORDS * 2 // chunks, references(function, arguments)
    jitted = chunked(function, limit, interpret=True)
    assert [entry.chunks for entry in jitted.explain(*arguments).chunked] == [chunks] * (chunks > 1)
    assert_within_the_rule(jitted(*arguments), wanted)
    assert_within_the_rule(run_rewritten(module_of(function, arguments), limit, arguments)[1], wanted)


@pytest.mark.parametrize("ignored", [26, 52])
def test_whole_chunks_of_ignored_labels(ignored):
    arguments = losses.arguments(4, 13)
    arguments[2].reshape(-1)[:ignored] = -100
    loss, of_x, of_head = check_both_front_ends(with_gradients(losses.ignoring), arguments, 11 * WORDS * 4)
    assert not of_x.reshape(52, -1)[:ignored].any()
    assert (loss == 0) == (not of_head.any()) == (ignored == 52)


def test_rows_that_a_slice_drops_cannot_spoil_a_sum():
    """In the loop, the dropped rows are divided by the zero that stands for their weight."""

    def scaled(x, head, labels, weights):
        return jnp.einsum("btv,btd->vd", (x @ head)[:, 1:] / (1 + weights[:, 1:, None]), x[:, 1:])

    [total] = check_both_front_ends(scaled, losses.arguments(4, 13), 11 * WORDS * 4)
    assert np.isfinite(total).all()


def test_a_shift_that_leaves_one_token_of_each_sequence_fuses_without_a_limit(launches):
    function, arguments = with_gradients(losses.language_model, has_aux=True), losses.arguments(5, 2)
    assert_within_the_rule(chunked(function, None, interpret=True)(*arguments), references(function, arguments))
    assert launches


@pytest.mark.parametrize(("batch", "length"), [(1, 37), (37, 2)])
def test_a_single_sequence_and_single_rows_of_each(batch, length):
    function = with_gradients(losses.language_model, has_aux=True)
    check_both_front_ends(function, losses.arguments(batch, length), 8 * WORDS * 4)
