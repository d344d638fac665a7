"""Kernels with moves in them, as they are compiled. The simulator faults on any access outside a buffer."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import softmax

import fusion
from tests.neighbours import PROGRAMS, arguments_of, attend
from tests.ptxsim.memory import Memory
from tests.simulated.harness import SCHEDULES, Compiled, normal

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize(("place", "name"), list(enumerate(PROGRAMS))[1::2])
def test_values(place, name):
    schedule = None if "attention" in name else SCHEDULES[place % 3]
    Compiled(PROGRAMS[name][0], *arguments_of(name, jnp.bfloat16), schedule=schedule, always_tune=False).check()


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda x: softmax(x[:, 8:72]), normal((16, 128))),
        (lambda x: softmax(lax.slice(x, (0, 1), (16, 128), (2, 2))), normal((16, 128))),
        (lambda x, n: softmax(x[n]), [*normal((3, 16, 64)), np.int32(1)]),
        (lambda table, rows: softmax(table[rows]), [*normal((64, 64)), np.arange(3, 51, 3, dtype=np.int32)]),
        (
            lambda x, y, n: softmax(y[:, :64] + lax.dynamic_update_slice_in_dim(jnp.zeros((16, 64)), x, n, 0)),
            [*normal((6, 64), (16, 128)), np.int32(3)],
        ),
        (
            lambda q, k, v: attend(q, k[1], v[0]),
            normal((16, 2, 16), (2, 64, 2, 16), (2, 64, 2, 16), dtype=jnp.bfloat16),
        ),
    ],
    ids=["slice", "strided slice", "dynamic slice", "gather", "update of zeros", "stacked cache"],
)
def test_the_declared_bytes_are_those_that_the_kernel_touches(function, arguments, monkeypatch):
    touched = {}

    def recording(method, size_of):
        def record(memory, offsets, size_or_values, stamps):
            if "shared" not in memory.name and "local" not in memory.name:
                touched.setdefault(memory, set()).update((offsets[:, None] + np.arange(size_of(size_or_values))).flat)
            return method(memory, offsets, size_or_values, stamps)

        return record

    monkeypatch.setattr(Memory, "load", recording(Memory.load, int))
    monkeypatch.setattr(Memory, "store", recording(Memory.store, lambda values: values.shape[1]))
    Compiled(function, *arguments, always_tune=False).check()
    lowered = fusion.jit(function, device="sm_90").trace(*arguments).lower(lowering_platforms=("cuda",))
    (declared,) = set(re.findall(r'bytes_accessed = "(\d+)"', lowered.as_text()))
    assert int(declared) == sum(map(len, touched.values()))
