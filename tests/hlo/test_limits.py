import pytest

import fusion
from fusion.hlo import limits
from tests.hlo.samples import module

SCALAR = "t0 = f32[] parameter(0)"
PAST = {
    "tuple shapes": (lambda: module(f"x = {'(' * 5000}{')' * 5000} parameter(0)"), "nest more than 100 deep"),
    "instructions": (lambda: module(SCALAR, f"y = {'negate(' * 5000}t0{')' * 5000}"), "nest more than 100 deep"),
    "computations": (lambda: module("y = f32[] call(), to_apply={ " * 5000), "nest more than 100 deep"),
    "brackets": (lambda: module(f"c = f32[1] constant({'{' * 20000}"), "nest more than 10,000 deep"),
    "inferred depth": (lambda: module(SCALAR, *(f"t{n + 1} = tuple(t{n})" for n in range(200))), "100 deep"),
    "inferred width": (lambda: module(SCALAR, *(f"t{n + 1} = tuple(t{n}, t{n})" for n in range(60))), "100,000 parts"),
    "rank": (lambda: module(f"x = f32[{','.join('1' * 65)}] parameter(0)"), "at most 64 dimensions"),
    "elements": (lambda: module("x = f32[4294967296,4294967296] parameter(0)"), "2^63 elements"),
    "count": (lambda: module(*["x = f32[] constant(0)"] * (limits.MOST_INSTRUCTIONS + 1)), "1,000,000 instructions"),
}


@pytest.mark.parametrize("limit", PAST)
def test_past_a_limit_the_refusal_states_it(limit):
    make, cause = PAST[limit]
    with pytest.raises(fusion.HloError) as caught:
        fusion.parse(make())
    assert cause in caught.value.cause


def test_nesting_up_to_the_limit_goes_all_the_way():
    shape = "(" * limits.MOST_NESTING + "f32[]" + ")" * limits.MOST_NESTING
    parsed = fusion.parse(module(f"x = {shape} parameter(0)", f"y = {shape} copy(x)"))
    assert shape in str(fusion.rewrite(parsed))
