"""Finding the gradient through a softmax's max, which is zero if the result does not depend on that shift.

Without `stop_gradient`, JAX routes a cotangent to the scores that equal their row's max. A kernel that recomputes the
scores might find none that does, and would divide by a count of 0. So the test has to go, and it may go only if the
term is zero as a rational function of its inputs. That is tried at random points of a large prime field, on a few
columns: by the Schwartz-Zippel lemma, a function that is not zero passes with a chance of about 1e-50.
"""

import math
import random
from collections.abc import Mapping
from fractions import Fraction
from functools import reduce

from fusion.hlo import dtypes, opcodes, reducers
from fusion.hlo.ir import Instruction, past_converts, post_order
from fusion.hlo.literals import splat_value
from fusion.hlo.softmax_sums import is_softmax_sum
from fusion.match.cluster import Cluster
from fusion.match.operands import Use, elementwise_uses
from fusion.region.axes import ROW, AxisMap, axis_sizes, before_view, laid_over

_PRIME = 2**61 - 1
_TRIALS = 3
_DEEPEST = 80

Point = dict[str, int]  # an index along each axis but the rows


def tests_for_the_max(cluster: Cluster) -> list[Instruction]:
    """The full comparisons of the scores with their max."""
    maxima = {value for value in cluster.statistics if reducers.combiner(value) in ("maximum", "minimum")}
    tests = (value for value in cluster.full if value.opcode == "compare")
    return [test for test in tests if not maxima.isdisjoint(map(past_converts, test.operands))]


def remove_tests(cluster: Cluster) -> set[Instruction]:
    """Make the scores do without the tests for the max that they can. Returns the instructions that nothing needs now.

    As written, the term also cancels the rounding errors that a row has in common. It keeps doing so if the softmax's
    own weights spread it, in place of the test. Where those may all be zero, the term is dropped.
    """
    terms = _vanishing_terms(cluster)
    dropped = _needed_only_by(terms, cluster)
    tests = [test for test in tests_for_the_max(cluster) if test in dropped]
    sums = (past_converts(total.operands[0]) for total in cluster.statistics if is_softmax_sum(total))
    weights = [value for value in sums if value.opcode in opcodes.EXPONENTIALS]
    if len(tests) == len(weights) == 1 and (overrides := _spread_by(weights[0], tests[0], cluster)):
        cluster.overrides |= overrides
        return set(tests)
    cluster.overrides |= {cluster.use_of(total): [kept] for total, kept in terms.items()}
    return dropped


def _spread_by(weights: Instruction, test: Instruction, cluster: Cluster) -> dict[Use, list[Use]]:
    """The weights replace the test: in its count, and in the products with it, which `restate` made selects."""
    users = cluster.graph.users[test]
    products = [user for user in users if user.opcode == "select" and splat_value(user.operands[2]) == 0]
    indicator, *others = [user for user in users if user not in products] or [test]
    is_alike = all(cluster.full.get(user) == cluster.full.get(weights) for user in users)
    if others or indicator.opcode != "convert" or indicator.shape.dtype not in dtypes.FLOATS or not is_alike:
        return {}
    if any(product.shape.dtype != indicator.shape.dtype for product in products):
        return {}
    spread = {cluster.use_of(each): [cluster.use_of(indicator), cluster.uses_of(each)[1]] for each in products}
    return spread | {cluster.use_of(indicator): [cluster.use_of(weights)]}


def _needed_only_by(kept_terms: Mapping[Instruction, Use], cluster: Cluster) -> set[Instruction]:
    """The instructions that only the other terms of these sums need."""
    graph = cluster.graph
    dropped: set[Instruction] = set()
    pending = [operand for total in kept_terms for operand in total.operands]
    while pending:
        value = pending.pop()
        readers = (u for u in graph.users[value] if u not in kept_terms or kept_terms[u][0] is value)
        is_removable = value.opcode in opcodes.ELEMENTWISE | opcodes.VIEWS or value in cluster.statistics
        if is_removable and value not in dropped and value is not graph.root and dropped.issuperset(readers):
            dropped.add(value)
            pending += value.operands
    return dropped


def _vanishing_terms(cluster: Cluster) -> dict[Instruction, Use]:
    """For each full sum that adds such a term and nothing with it, its other operand."""
    if not (tests := tests_for_the_max(cluster)):
        return {}
    users = cluster.graph.users
    found = {}

    def readers(value: Instruction) -> list[Instruction]:
        return [] if value.opcode == "add" else [user for user in users[value] if user in cluster.full]

    tested = set(post_order(tests, readers))
    for total in (value for value in tested if value.opcode == "add"):
        for term, other in (cluster.uses_of(total), cluster.uses_of(total)[::-1]):
            if term[0] in tested and all(_Trial(cluster, seed).is_zero(term) for seed in range(_TRIALS)):
                found[total] = other
    return found


class _Trial:
    """Evaluates a use in the field. What is not rational, such as an exponential, is an unknown with a random value."""

    def __init__(self, cluster: Cluster, seed: int) -> None:
        self._cluster = cluster
        self._random = random.Random(seed)
        maps = [axis_map for value in cluster.members for _, axis_map in cluster.uses_of(value)]
        self._lengths = axis_sizes(maps)
        # The axes get other lengths in each trial, so that no identity can depend on one.
        self._sizes = {axis: self._random.randrange(2, 6) for axis in sorted(self._lengths) if axis != ROW}
        self._known: dict[tuple[Use, tuple[int, ...]], int] = {}

    def is_zero(self, use: Use) -> bool:
        return self._value(use, dict.fromkeys(self._sizes, 0), _DEEPEST) == 0

    def _value(self, use: Use, point: Point, depth: int) -> int:
        key = use, tuple(point[axis] for axis in sorted(_axes(use[1])))
        if key not in self._known:
            value = self._computed(use, point, depth - 1) if depth else None
            self._known[key] = self._random.randrange(1, _PRIME) if value is None else value % _PRIME
        return self._known[key]

    def _computed(self, use: Use, point: Point, depth: int) -> int | None:
        value = use[0]
        opcode = value.opcode
        if (number := splat_value(value)) is not None:
            return _in_field(Fraction(number)) if math.isfinite(number) else None
        if value.shape.dtype not in dtypes.FLOATS or (uses := self._inputs(use)) is None:
            return None
        if opcode in ("dot", "reduce"):
            factors = uses if opcode == "dot" else uses[:1]
            points = [point]
            for axis in _axes(uses[0][1]) - _axes(use[1]):
                points = [each | {axis: index} for each in points for index in range(self._sizes[axis])]
            return sum(math.prod(self._value(factor, each, depth) for factor in factors) for each in points)
        x, *others = (self._value(operand, point, depth) for operand in uses)
        match opcode:
            case "add" | "multiply":
                return reduce(int.__add__ if opcode == "add" else int.__mul__, others, x)
            case "subtract":
                return x - others[0]
            case "negate":
                return -x
            case "divide":
                return x * pow(others[0], -1, _PRIME) if others[0] else None
            case "power":
                exponent = splat_value(value.operands[1])
                return pow(x, int(exponent or 0), _PRIME) if x and exponent in range(-8, 9) else None
            case "select":
                return x * others[0] + (1 - x) * others[1]
        return x

    def _inputs(self, use: Use) -> list[Use] | None:
        value, axis_map = use
        cluster = self._cluster
        if value.opcode in opcodes.VIEWS:
            earlier = before_view(value, axis_map)
            return None if earlier is None else [(value.operands[0], earlier)]
        if value.opcode in ("add", "subtract", "multiply", "divide", "negate", "power", "select", "convert", "copy"):
            return elementwise_uses(value, axis_map)
        is_sum = value.opcode == "reduce" and reducers.combiner(value) == "add" and reducers.starts_neutral(value)
        if (is_sum or value.opcode == "dot") and cluster.is_member(use):
            uses = cluster.uses_of(value)
            return uses if cluster.space.covers_rows(axis_map) else None
        return self._summed_head(value, axis_map) if is_sum and value not in cluster.members else None

    def _summed_head(self, total: Instruction, axis_map: AxisMap) -> list[Use] | None:
        """Where the division comes after the second dot, the sum's cotangent is a sum over the head of `dO * O`."""
        operand = total.operands[0]
        cluster = self._cluster
        dims = [operand.shape.dims[axis] for axis in sorted(total.dimensions)]
        heads = (axis for dot in cluster.outer for axis in _axes(cluster.members[dot].axis_map) - _axes(axis_map))
        if (head := next((axis for axis in heads if self._lengths[axis] == math.prod(dims)), None)) is None:
            return None
        kept = iter(axis_map)
        summed = iter(laid_over(head, dims))
        return [
            (operand, tuple(next(summed if axis in total.dimensions else kept) for axis in range(operand.shape.rank)))
        ]


def _axes(axis_map: AxisMap) -> set[str]:
    return {digit.axis for digits in axis_map for digit in digits} - {ROW}


def _in_field(number: Fraction) -> int:
    return number.numerator * pow(number.denominator, -1, _PRIME)
