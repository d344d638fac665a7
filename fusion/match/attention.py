"""Attention: a softmax whose rows one dot produces, with all the kernels that keep its scores out of memory."""

from fusion.hlo import opcodes, reducers
from fusion.hlo.ir import Instruction, past_converts, post_order
from fusion.hlo.literals import splat_value
from fusion.match.attention_kernels import AttentionKernels
from fusion.match.builder import RegionBuilder
from fusion.match.candidate import Proposal
from fusion.match.remarks import Obstacle, RemarkCode
from fusion.match.roles import Roles
from fusion.match.scores import LARGEST_HEAD, Scores, dots_behind, queries_per_key
from fusion.match.shift_invariance import remove_tests, tests_for_the_max
from fusion.target.products import sum_length


def match_attention(rows: RegionBuilder, roles: Roles) -> Proposal | Obstacle | None:
    """None unless these rows have an exponential between two dots; otherwise the kernels, or what prevents them."""
    members, space, position = rows.members, rows.space, roles.graph.position
    restated = [use for member in members.values() for use in member.uses if use[0] in roles.helpers]
    traced = post_order(
        restated, lambda use: (use[0] in roles.helpers and roles.recomputed_from(*use, space.rows)) or []
    )
    exponentials = [
        use for use in (*((value, m.axis_map) for value, m in members.items()), *traced) if _is_exponential(use[0])
    ]
    if not (dots := dots_behind(exponentials, space, roles, set())):
        return None
    first = min(dots, key=lambda use: (-sum_length(use[0]), position[use[0]]))
    reduces = [value for value in members if value.opcode == "reduce" and not rows.is_terminal(value)]
    statistics = [(reduce, members[reduce].uses[0][1]) for reduce in reduces]
    scores = Scores(first, statistics, space, roles, loaded=())
    if shared := _dots_needed_elsewhere(scores):
        scores = Scores(first, statistics, space, roles, shared)
    if not _mixes_values(scores):
        return None
    found = _objection_to_dots(scores) or _kernels(scores)
    # The gradient of a norm can have a GELU's exponential between two dots. That is no attention that we missed.
    is_softmax = any(reducers.combiner(each) == "maximum" or _sums_exponentials(each) for each in scores.statistics)
    return found if is_softmax or not isinstance(found, Obstacle) else None


def _dots_needed_elsewhere(scores: Scores) -> set[Instruction]:
    """Further inner dots, such as that of a learned bias, whose results XLA has to compute anyway."""
    users = scores.roles.graph.users
    from_first = set(post_order(scores.inner[:1], lambda value: filter(scores.wide.__contains__, users[value])))
    behind = post_order(
        scores.escapes.keys() - from_first, lambda value: filter(scores.wide.__contains__, value.operands)
    )
    return set(behind) & set(scores.inner)


def _mixes_values(scores: Scores) -> bool:
    """A loss's gradient, `(softmax - labels) @ w.T` after `x @ w`, has the same outline, but brings no new array."""
    dots = [*scores.outer, *(reader for reader in scores.escapes.values() if reader.opcode == "dot")]
    factors = set(map(_array_behind, scores.inner[0].operands))

    def is_shifted(dot: Instruction) -> bool:
        after_exponential = post_order(
            dot.operands, lambda v: v.operands if v in scores.wide and not _is_exponential(v) else ()
        )
        return any(value in scores.wide and value.opcode in ("add", "subtract") for value in after_exponential)

    reads_other_arrays = any(
        factors.isdisjoint(map(_array_behind, dot.operands)) or not is_shifted(dot) for dot in dots
    )
    return reads_other_arrays or (bool(dots) and len(scores.inner) > 1)


def _array_behind(operand: Instruction) -> Instruction:
    """Past converts, and past the mask with which a loop over chunks leaves rows out of a sum."""
    operand = past_converts(operand)
    is_masked = operand.opcode == "select" and splat_value(operand.operands[2]) == 0
    return _array_behind(operand.operands[1]) if is_masked else operand


def _objection_to_dots(scores: Scores) -> Obstacle | None:
    roles, first = scores.roles, scores.inner[0]
    for dot in (first, *(reader for reader in scores.escapes.values() if reader.opcode == "dot")):
        if obstacle := roles.obstacle(dot):
            return obstacle
        if dot in roles.graph.claimed:
            return Obstacle(RemarkCode.USED_ELSEWHERE, f"{dot.name} is already part of another kernel", dot)
    if not queries_per_key(*scores.use_of(first), scores.space):
        return Obstacle(
            RemarkCode.AXIS_MISMATCH, f"the softmax runs along axes that both operands of {first.name} have", first
        )
    for dot in scores.outer:
        operands = (post_order([use], lambda each: scores.inputs_of(each) or []) for use in scores.uses_of(dot))
        if all(any(value in scores.wide for value, _ in traced) for traced in operands):
            reason = f"both operands of {dot.name} come from the scores, so one may have to wait for the other"
            return Obstacle(RemarkCode.OUTSIDE_DEPENDENCY, reason, dot)
    for dot in (first, *scores.outer):
        if (size := sum_length(dot) if dot is first else scores.head_size(dot)) > LARGEST_HEAD:
            return Obstacle(
                RemarkCode.LARGE_HEAD, f"{dot.name} has heads of {size}, and a kernel holds at most {LARGEST_HEAD}", dot
            )
    return None


def _kernels(scores: Scores) -> Proposal | Obstacle:
    tests = tests_for_the_max(scores)
    dropped = remove_tests(scores)
    kernels = AttentionKernels(scores, dropped)
    if kernels.has_backward_pass and (test := next((each for each in tests if each not in dropped), None)):
        reason = f"{test.name} compares the scores with their max, and recomputed scores might differ in the last bit"
        return Obstacle(RemarkCode.USED_ELSEWHERE, reason, test)
    return kernels.proposal()


def _sums_exponentials(reduce: Instruction) -> bool:
    return _is_exponential(past_converts(reduce.operands[0]))


def _is_exponential(instruction: Instruction) -> bool:
    return instruction.opcode in opcodes.EXPONENTIALS
