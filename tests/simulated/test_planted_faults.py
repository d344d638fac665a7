"""The simulator notices each kind of fault that it promises to, when that is planted in a right kernel."""

import functools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ptxsim import Counts, Fault, Unsupported, run_launch
from tests.simulated.harness import Compiled, normal

pytestmark = pytest.mark.simulated

PROGRAMS = {
    "short rows": (jax.nn.softmax, [(301, 100)], np.float32),
    "several warps a row": (jax.nn.standardize, [(7, 1500)], np.float32),
    "in place": (lambda x, w: jax.nn.softmax(x @ w), [(24, 4), (4, 2003)], np.float32),
    "attention": (jax.nn.dot_product_attention, [(1, 64, 1, 64), (1, 330, 1, 64), (1, 330, 1, 64)], jnp.bfloat16),
}


@functools.cache
def right_kernel(name):
    function, shapes, dtype = PROGRAMS[name]
    compiled = Compiled(function, *normal(*shapes, dtype=dtype), always_tune=False)
    compiled.check()
    return compiled


def results_with(name, pattern, replacement):
    compiled = right_kernel(name)
    assert re.search(pattern, compiled.ptx), "the kernel has no such instruction to spoil"
    return compiled.run(edit=functools.partial(re.sub, pattern, replacement)).results


# A program, a pattern in its PTX, the replacement, and the message.
FAULTS = {
    "dropped barrier": ("several warps a row", r"bar\.sync\s+0;", "", "race in shared memory"),
    "dropped store mask": ("short rows", r"@%p\d+ st\.global", "st.global", "race in result|out of bounds"),
    "dropped load mask": ("several warps a row", r"@%p\d+ ld\.global", "ld.global", "out of bounds"),
    "shifted load": ("short rows", r"(ld\.global.*) \+ 0 \]", r"\1 + 2 ]", "misaligned|out of bounds"),
    "store to an operand": ("short rows", r"_param_1\]", "_param_0]", "which no result aliases"),
    "dropped cp.async wait": ("attention", r"cp\.async\.wait_group\s+\d+;", "", "unfinished cp.async"),
    "dropped wgmma wait": ("attention", r"wgmma\.wait_group.*;", "", "without waiting|unfinished wgmma"),
    "every program is 0": ("in place", r"%ctaid\.x", "0", "race in operand"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_stops_the_run(fault):
    name, pattern, replacement, message = FAULTS[fault]
    with pytest.raises(Fault, match=message):
        results_with(name, pattern, replacement)


def test_a_wrong_shuffle_changes_the_values():
    wrong = results_with("short rows", ", 1, 31, -1", ", 0, 31, -1")
    assert not np.allclose(wrong, right_kernel("short rows").run().results, rtol=1e-2)


def test_what_is_not_stored_is_nan():
    assert np.isnan(results_with("several warps a row", r"(@%p\d+ )?st\.global.*;", "")).all()


def test_an_unknown_instruction_is_refused():
    with pytest.raises(Unsupported, match=r"unknown PTX instruction ex3\.approx"):
        results_with("short rows", r"ex2\.approx", "ex3.approx")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": (1, 65536, 1)}, "has a grid of"),
        ({"warps": 3}, "compiled for"),
        ({"shared_bytes": 228 * 1024}, "bytes of shared memory"),
        ({"shared_bytes": 0}, "out of bounds.*shared memory"),
        ({"parameters": ()}, "parameters and is given 2"),
    ],
)
def test_a_launch_that_does_not_suit_its_kernel_is_refused(change, message):
    compiled = right_kernel("several warps a row")
    (call,) = compiled.calls
    with pytest.raises(Fault, match=message):
        run_launch(call, replace(call.configs[0], **change), compiled.arguments, Counts())
