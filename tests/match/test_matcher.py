"""The matcher on graph shape alone: its predicate is a stub."""

import pytest

from fusion import Decision
from fusion.match.matcher import Matcher
from fusion.match.remarks import Missed, Obstacle
from tests.snippets import module

HEAD = """
x = f32[8,16] parameter(0)
zero = f32[] constant(0)
sums = f32[8] reduce(x, zero), dimensions={1}, to_apply=add_f32
"""
SPREAD = HEAD + "spread = f32[8,16] broadcast(sums), dimensions={0}\n"
DIAMOND = SPREAD + "centred = f32[8,16] subtract(x, spread)\n"


def match(text, refused=("dot", "custom-call", "all-reduce", "concatenate", "gather", "scatter")):
    """Commits the first proposal for each seed."""
    matcher = Matcher(module(text).entry, lambda i: Decision("the stub says no" if i.opcode in refused else ""))
    candidates, missed = [], []
    for seed in matcher.seeds():
        if isinstance(proposal := next(matcher.proposals(seed)), Obstacle):
            missed.append(Missed(seed.instruction, proposal))
        else:
            matcher.commit(proposal)
            candidates += proposal
    return candidates, [each for each in missed if not any(each.instruction in c.covered for c in candidates)]


def only_region(text):
    (found,), missed = match(text)
    assert missed == []
    return found


def only_obstacle(text, **options):
    found, (missed,) = match(text, **options)
    assert found == []
    return missed.obstacle


def test_the_plain_diamond():
    found = only_region(DIAMOND)
    assert (found.operands, found.results, found.region.space) == (("x",), ("centred",), (8, 16))


def test_it_asks_only_the_predicate_it_is_handed():
    assert only_region(DIAMOND + "ROOT z = c64[8,16] complex(centred, centred)").results == ("z",)


def test_a_refused_consumer_stops_the_region():
    (found,), _ = match(DIAMOND + "ROOT e = f32[8,16] exponential(centred)", refused=["exponential"])
    assert found.results == ("centred",)


@pytest.mark.parametrize(
    ("opcode", "code", "blocker"),
    [
        ("subtract", "unsupported-op", "centred"),
        ("broadcast", "unsupported-op", "spread"),
        ("reduce", "unsupported-reducer", "sums"),
    ],
)
def test_a_refusal_inside_the_diamond_stops_the_fusion(opcode, code, blocker):
    obstacle = only_obstacle(DIAMOND, refused=[opcode])
    assert (obstacle.code, obstacle.blocker.name) == (code, blocker)
    assert "the stub says no" in obstacle.reason


def test_producers_consumers_and_siblings_join():
    found = only_region("""
        a = f32[8,16] parameter(0)
        b = f32[8,16] parameter(1)
        x = f32[8,16] add(a, b)
        zero = f32[] constant(0)
        sums = f32[8] reduce(x, zero), dimensions={1}, to_apply=add_f32
        spread = f32[8,16] broadcast(sums), dimensions={0}
        centred = f32[8,16] subtract(x, spread)
        y = f32[8,16] tanh(centred)
        peaks = f32[8] reduce(a, zero), dimensions={1}, to_apply=maximum_f32
        column_sums = f32[16] reduce(y, zero), dimensions={0}, to_apply=add_f32
        total = f32[] reduce(y, zero), dimensions={0,1}, to_apply=add_f32
        unrelated = f32[8,16] negate(a)
        ROOT all = tuple(x, y, peaks, column_sums, total, unrelated)
    """)
    assert found.operands == ("a", "b")
    assert found.results == ("x", "y", "peaks", "column_sums", "total")


def test_a_consumer_behind_a_dot_stays_outside():
    found = only_region(f"""{DIAMOND}
        w = f32[16,16] parameter(1)
        product = f32[8,16] dot(centred, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
        ROOT residual = f32[8,16] add(centred, product)
    """)
    assert found.results == ("centred",)


def test_a_diamond_that_waits_for_its_own_result_is_not_convex():
    obstacle = only_obstacle(f"""{SPREAD}
        detour = f32[8,16] custom-call(sums), custom_call_target="f"
        both = f32[8,16] add(x, detour)
        ROOT centred = f32[8,16] subtract(both, spread)
    """)
    assert obstacle.code == "outside-dependency"


def test_two_regions_never_wait_for_each_other():
    found, _ = match(f"""{DIAMOND}
        y = f32[16,8] parameter(1)
        y_sums = f32[16] reduce(y, zero), dimensions={{1}}, to_apply=add_f32
        y_spread = f32[16,8] broadcast(y_sums), dimensions={{0}}
        y_centred = f32[16,8] subtract(y, y_spread)
        from_x = f32[16,8] custom-call(centred), custom_call_target="f"
        from_y = f32[8,16] custom-call(y_centred), custom_call_target="f"
        x_late = f32[8,16] add(centred, from_y)
        y_late = f32[16,8] add(y_centred, from_x)
        ROOT both = tuple(x_late, y_late)
    """)
    assert [region.results for region in found] == [("centred", "x_late"), ("y_centred",)]


def test_a_mask_shared_with_other_layers_is_recomputed():
    found = only_region(f"""{DIAMOND}
        i = s32[8,16] iota(), iota_dimension=0
        j = s32[8,16] iota(), iota_dimension=1
        causal = pred[8,16] compare(i, j), direction=GE
        y = f32[8,16] select(causal, centred, x)
        ROOT both = tuple(y, causal)
    """)
    assert (found.operands, found.results) == (("x",), ("y",))


def test_an_intermediate_that_a_later_loop_can_redo_is_not_stored():
    found = only_region(f"""{DIAMOND}
        y = f32[8,16] tanh(centred)
        cotangent = f32[8,16] custom-call(y), custom_call_target="f"
        ROOT gradient = f32[8,16] multiply(cotangent, centred)
    """)
    assert found.results == ("sums", "y")


def test_a_product_that_only_an_outside_reduction_reads_is_left_to_it():
    (found,), _ = match(f"""{DIAMOND}
        cotangent = f32[8,16] parameter(1)
        product = f32[8,16] multiply(centred, cotangent)
        grouped = f32[8,4,4] reshape(product)
        gradient = f32[4] reduce(grouped, zero), dimensions={{0,1}}, to_apply=add_f32
        y = f32[8,16] tanh(centred)
        ROOT both = tuple(y, gradient)
    """)
    assert (found.operands, found.results) == (("x",), ("sums", "y"))


def test_a_narrow_mask_is_loaded_rather_than_the_wide_bits_behind_it():
    found = only_region(f"""{DIAMOND}
        half = u32[4,16] parameter(1)
        bits = u32[8,16] concatenate(half, half), dimensions={{0}}
        keep = pred[8,16] convert(bits)
        ROOT y = f32[8,16] select(keep, centred, x)
    """)
    assert found.operands == ("x", "keep")


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (HEAD, "no-diamond"),
        (SPREAD, "no-diamond"),
        (DIAMOND.replace("16", "8").replace("dimensions={0}", "dimensions={1}"), "axis-mismatch"),
        (DIAMOND.replace("subtract(x, spread)", "subtract(x, spread), sharding={replicated}"), "annotated"),
        (DIAMOND.replace("8", "0"), "empty"),
        (
            DIAMOND.replace(
                "spread = f32[8,16] broadcast(sums)",
                "global = f32[8] all-reduce(sums), to_apply=add_f32\nspread = f32[8,16] broadcast(global)",
            ),
            "unsupported-op",
        ),
    ],
)
def test_why_it_did_not_match(text, code):
    assert only_obstacle(text).code == code


def test_clipping_by_the_global_norm_is_cross_tensor():
    found, missed = match("""
        x = f32[8,16] parameter(0)
        y = f32[8,16] parameter(1)
        zero = f32[] constant(0)
        x_total = f32[] reduce(x, zero), dimensions={0,1}, to_apply=add_f32
        y_total = f32[] reduce(y, zero), dimensions={0,1}, to_apply=add_f32
        total = f32[] add(x_total, y_total)
        spread = f32[8,16] broadcast(total), dimensions={}
        ROOT clipped = f32[8,16] divide(x, spread)
    """)
    assert (found, [entry.obstacle.code for entry in missed]) == ([], ["cross-tensor"] * 2)


def test_a_long_chain_needs_no_recursion():
    links = "\n".join(f"v{i + 1} = f32[8,16] tanh(v{i})" for i in range(5000))
    found = only_region(f"{DIAMOND} v0 = f32[8,16] tanh(centred)\n{links}")
    assert 100 < len(found.covered) < 200
