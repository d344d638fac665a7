import pytest

from fusion.passes.simplify import simplify
from tests.snippets import module, named


def opcodes(text, others=""):
    return [instruction.opcode for instruction in simplify(module(text, others)).entry.instructions]


KEEPDIMS = """
    x = f32[8] parameter(0)
    column = f32[8,1] reshape(x)
    same = f32[8,1] broadcast(column), dimensions={0,1}
    flat = f32[8] reshape(same)
    ROOT spread = f32[8,4] broadcast(flat), dimensions={0}
"""


def test_a_keepdims_chain_collapses():
    assert opcodes(KEEPDIMS) == ["parameter", "broadcast"]


@pytest.mark.parametrize(
    ("start", "expected"), [("0", ["parameter", "reshape"]), ("5", ["parameter", "constant", "reduce"])]
)
def test_a_reduce_over_one_element_goes_unless_its_start_counts(start, expected):
    reduce = "ROOT y = f32[8] reduce(x, start), dimensions={1}, to_apply=add_f32"
    assert opcodes(f"x = f32[8,1] parameter(0)  start = f32[] constant({start})  {reduce}") == expected


def test_duplicates_merge_although_their_reducers_are_distinct():
    twin = "twin { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] add(b, a) }"
    text = """
        x = f32[8] parameter(0)
        zero = f32[] constant(0)
        also_zero = f32[] constant(0)
        a = f32[] reduce(x, zero), dimensions={0}, to_apply=add_f32, metadata={op_name="a"}
        b = f32[] reduce(x, also_zero), dimensions={0}, to_apply=twin
        c = f32[] reduce(x, zero), dimensions={0}, to_apply=maximum_f32
        ROOT all = tuple(a, b, c)
    """
    assert [value.name for value in simplify(module(text, twin)).entry.results] == ["a", "a", "c"]


@pytest.mark.parametrize(
    "definition",
    [
        "f32[8] constant({...})",
        "f32[8] rng(zero, zero), distribution=rng_uniform",
        'f32[8] custom-call(), custom_call_target="next"',
        "f32[8] broadcast(zero), dimensions={}, sharding={replicated}",
    ],
)
def test_look_alikes_are_not_duplicates(definition):
    text = f"zero = f32[] constant(0)  a = {definition}  b = {definition}  ROOT both = tuple(a, b)"
    assert [value.name for value in simplify(module(text)).entry.results] == ["a", "b"]


def test_a_change_of_layout_is_not_an_identity():
    text = "x = f32[4,6]{1,0} parameter(0)  y = f32[4,6]{0,1} reshape(x)  ROOT z = f32[24] bitcast(y)"
    assert opcodes(text) == ["parameter", "reshape", "bitcast"]


def test_dead_code_goes_but_side_effects_stay():
    text = """
        x = f32[8] parameter(0)
        dead = f32[8] negate(x)
        logged = () custom-call(x), custom_call_target="log", custom_call_has_side_effect=true
        ROOT y = f32[8] abs(x)
    """
    assert list(named(simplify(module(text)))) == ["x", "logged", "y"]


def test_it_reaches_the_bodies_of_control_flow():
    text = """
        x = f32[8] parameter(0)
        index = s32[] parameter(1)
        ROOT y = f32[8,4] conditional(index, x), branch_computations={branch}
    """
    (branch,) = simplify(module(text, f"branch {{ {KEEPDIMS} }}")).entry.root.callees
    assert [instruction.opcode for instruction in branch.instructions] == ["parameter", "broadcast"]
