"""The compiler takes any region with dots, and not only those that the matcher proposes."""

import numpy as np

import fusion
from fusion.emit.emitter import emit_kernel
from fusion.region.axes import COLUMN, DEPTH, ROW, WIDTH, Digit
from fusion.region.region import Region
from fusion.runtime.interpret import interpret
from fusion.schedule.schedule import choose_schedule
from tests.jax_api.support import normal

TEXT = """
HloModule by_hand

ENTRY body {
  q = f32[50,8] parameter(0)
  k = f32[37,8] parameter(1)
  g = f32[50,24] parameter(2)
  scores = f32[50,37] dot(q, k), lhs_contracting_dims={1}, rhs_contracting_dims={1}
  weights = f32[50,37] sine(scores)
  ROOT total = f32[37,24] dot(weights, g), lhs_contracting_dims={0}, rhs_contracting_dims={0}
}
"""


def test_two_dots_that_are_parallel_over_the_keys():
    query, key, depth, width = Digit(ROW, 50), Digit(COLUMN, 37), Digit(DEPTH, 8), Digit(WIDTH, 24)
    axes = {"q": (query, depth), "k": (key, depth), "g": (query, width), "total": (key, width)}
    axes |= dict.fromkeys(["scores", "weights"], (query, key))
    region = Region(fusion.parse(TEXT).entry, {name: tuple((d,) for d in digits) for name, digits in axes.items()})
    schedule = choose_schedule(region, fusion.get_device("gfx90a"))
    assert (schedule.region.space.rows, schedule.length) == (37, 50)
    q, k, g = normal(50, 8), normal(37, 8, seed=1), normal(50, 24, seed=2)
    (total,) = interpret(emit_kernel("by_hand", schedule), [q, k, g])
    np.testing.assert_allclose(total, np.sin(q @ k.T).T @ g, atol=2e-5)
