"""Attention: a region whose rows one dot produces and another contracts."""

from collections.abc import Collection, Iterator
from functools import cached_property

from fusion.hlo import opcodes
from fusion.hlo.dots import sides
from fusion.hlo.ir import Computation, Instruction, past_views, post_order
from fusion.match.boundary import Boundary
from fusion.match.builder import RegionBuilder
from fusion.match.candidate import Proposal
from fusion.match.epilogue import add_epilogue
from fusion.match.remarks import Obstacle, RemarkCode
from fusion.match.roles import Roles, Use, elementwise_uses
from fusion.region.axes import COLUMN, DEPTH, ROW, WIDTH, AxisMap, Digits, Space, after_view, extent, laid_over
from fusion.target.products import sum_length

_LARGEST_HEAD = 256  # a tile of results has to stay in registers
_MOST_RECOMPUTED = 400  # instructions for one mask: loading it instead would rule out skipping
_QUERIES_IN_A_TILE = 64


class _RolesBetweenDots(Roles):
    """Nothing of the scores' size is worth storing, and a dot can read what the kernel computes."""

    most_recomputed = _MOST_RECOMPUTED

    def pays_to_absorb(self, producer: Instruction) -> bool:
        return True

    def must_be_stored(self, instruction: Instruction, but_for: Collection[str] = ()) -> bool:
        return super().must_be_stored(instruction, ("dot", *but_for))


class AttentionFinder:
    def __init__(self, computation: Computation, roles: Roles) -> None:
        self._computation, self._row_roles = computation, roles

    @cached_property
    def _roles(self) -> Roles:
        roles = self._row_roles
        return _RolesBetweenDots(self._computation, roles.graph, roles.helpers, roles.is_supported)

    def around(self, seed: Instruction, rows_alone: RegionBuilder) -> Proposal | Obstacle | None:
        """None unless there is an exponential between two dots; otherwise the region, or what prevents it."""
        if not any(map(_is_exponential, rows_alone.members)):
            return None
        growth = RegionBuilder(seed, self._roles)
        members = growth.members

        def origins(member: Instruction) -> list[Instruction]:
            return [source for source, _ in members[member].sources] if member in members else []

        def is_full(value: Instruction) -> bool:
            return value in members and growth.space.is_full(members[value].axis_map)

        for member in sorted(filter(is_full, members), key=self._roles.graph.position.__getitem__):
            if not (contraction := next(self._contractions((member, members[member].axis_map), growth.space), None)):
                continue
            between = list(filter(is_full, post_order([member], origins)))
            in_exponents = list(filter(members.__contains__, post_order(filter(_is_exponential, between), origins)))
            loads = [use for value in in_exponents for use in members[value].sources]
            if not (dots := [use for use in loads if use[0].opcode == "dot" and growth.space.is_full(use[1])]):
                continue
            scores = min(dots, key=lambda use: (-sum_length(use[0]), self._roles.graph.position[use[0]]))
            # A loss's gradient, `(softmax - labels) @ w.T` after `x @ w`, has the same outline.
            is_shifted = any(value.opcode in ("add", "subtract") and value not in in_exponents for value in between)
            if is_shifted and {*map(past_views, scores[0].operands)} & {*map(past_views, contraction[0].operands)}:
                return None
            found = self._between(growth, scores, *contraction, {dot for dot, _ in dots})
            return found if isinstance(found, Obstacle) or seed in found[0].covered else None
        return None

    def _contractions(self, member: Use, space: Space) -> Iterator[tuple[Instruction, Use]]:
        """The dots that sum a member over exactly its columns, each with the operand that it gets."""
        graph, pending = self._roles.graph, [member]
        for value, axis_map in pending:
            for user in graph.users[value]:
                if user.opcode == "dot" and len(set(user.operands)) == len(user.operands) == 2:
                    contracted = sides(user)[user.operands.index(value)].contracted
                    summed = [digits for axis, digits in enumerate(axis_map) if axis in contracted]
                    if (extent(summed, ROW), extent(summed, COLUMN)) == (1, space.columns):
                        yield user, (value, axis_map)
                elif user.shape.size == value.shape.size and self._roles.is_recomputed(user):
                    moved = after_view(user, axis_map) if user.opcode in opcodes.VIEWS else axis_map
                    pending += [(user, moved)] if moved is not None and len(user.operands) == 1 else []

    def _between(
        self, growth: RegionBuilder, scores: Use, second: Instruction, weights: Use, in_exponents: set[Instruction]
    ) -> Proposal | Obstacle:
        first, space = scores[0], growth.space
        for dot in (first, second):
            if obstacle := self._roles.obstacle(dot):
                return obstacle
            if dot in self._roles.graph.claimed:
                return Obstacle(RemarkCode.USED_ELSEWHERE, f"{dot.name} is already part of another kernel", dot)
        factors, (result_map, summands) = _score_operands(*scores), _contraction_maps(second, weights)
        if sorted(extent(axis_map, COLUMN) for _, axis_map in factors) != [1, space.columns]:
            reason = f"the softmax runs along axes that both operands of {first.name} have"
            return Obstacle(RemarkCode.AXIS_MISMATCH, reason, first)
        for dot, size in ((first, sum_length(first)), (second, extent(result_map, WIDTH))):
            if size > _LARGEST_HEAD:
                reason = f"{dot.name} has heads of {size}, and a kernel holds at most {_LARGEST_HEAD}"
                return Obstacle(RemarkCode.LARGE_HEAD, reason, dot)
        outline = Boundary(space.rows, self._roles)
        outline.own(first, scores[1], factors)
        statistics = self._add_rows(outline, growth)
        outline.own(second, result_map, summands)
        (values,) = (use for use in summands if use != weights)
        self._add_scales(outline, space, [*factors, values])
        from_scores = next((value for value, _ in outline.trace([values]) if value in outline.owned), None)
        if late := from_scores or outline.unloadable([(second, result_map), *statistics]):
            reason = f"it needs {late.name}, which may have to wait for the kernel's own results"
            return Obstacle(RemarkCode.OUTSIDE_DEPENDENCY, reason, late)
        results = outline.results([*add_epilogue(outline, second), *statistics])
        return self._use_elsewhere(outline, space, results, in_exponents) or (outline.candidate(results),)

    def _add_rows(self, outline: Boundary, growth: RegionBuilder) -> list[Use]:
        """Take over the code between the dots, and return its row statistics. A mask can be computed twice."""
        statistics = []
        for instruction in sorted(growth.members, key=self._roles.graph.position.__getitem__):
            member = growth.members[instruction]
            outline.decided[instruction, member.axis_map] = member.uses
            follows = any(source in outline.owned for source, _ in member.sources)
            if not growth.is_terminal(instruction) and (follows or instruction.opcode == "reduce"):
                outline.own(instruction, member.axis_map, member.uses)
                if follows and growth.space.is_per_row(member.axis_map):
                    statistics.append((instruction, member.axis_map))
        return statistics

    def _add_scales(self, outline: Boundary, space: Space, operands: list[Use]) -> None:
        """Take in `q * scale`. Keys and values are read once per tile of queries, so theirs only with one tile."""
        for operand in operands:
            rereads = space.rows // extent(operand[1], ROW) if extent(operand[1], COLUMN) > 1 else 1
            while rereads <= _QUERIES_IN_A_TILE and (scaled := list(filter(self._is_scaled, outline.loads([operand])))):
                outline.decided |= {use: elementwise_uses(*use) for use in scaled}

    def _is_scaled(self, use: Use) -> bool:
        value, roles = use[0], self._roles
        if value.opcode not in ("multiply", "divide") or len(roles.graph.users[value]) > 1:
            return False
        return roles.is_available(value) and any(past_views(operand).shape.size == 1 for operand in value.operands)

    def _use_elsewhere(
        self, outline: Boundary, space: Space, results: list[Use], in_exponents: set[Instruction]
    ) -> Obstacle | None:
        if wide := [use for use in results if extent(use[1], COLUMN) > 1]:
            kept, inputs_of = wide[-1][0], outline.trace(wide[-1:])
            what = "probabilities" if any(_is_exponential(value) for value, _ in inputs_of) else "scores"
            reason = f"the {what} ({kept.name}) are used elsewhere too: returned, or saved for a backward pass"
            return Obstacle(RemarkCode.USED_ELSEWHERE, reason, kept)
        for value, axis_map in outline.loads(results):
            if value.opcode == "dot" and space.is_full(axis_map) and value not in in_exponents:
                reason = f"the probabilities are used with another product, {value.name}, as in a backward pass"
                return Obstacle(RemarkCode.USED_ELSEWHERE, reason, value)
        return None


def _is_exponential(instruction: Instruction) -> bool:
    return instruction.opcode in ("exponential", "exp2")


def _in_order(*placed: tuple[tuple[int, ...], AxisMap]) -> AxisMap:
    """A map from groups of axes, each with its digits."""
    by_axis: dict[int, Digits] = {}
    for axes, digits in placed:
        by_axis |= zip(axes, digits, strict=True)
    return tuple(by_axis[axis] for axis in sorted(by_axis))


def _score_operands(dot: Instruction, axis_map: AxisMap) -> list[Use]:
    uses, done = [], len(sides(dot)[0].batch)
    for operand, side in zip(dot.operands, sides(dot), strict=True):
        depth = laid_over(DEPTH, [operand.shape.dims[axis] for axis in side.contracted])
        batch, free = axis_map[: len(side.batch)], axis_map[done : done + len(side.free)]
        uses.append((operand, _in_order((side.batch, batch), (side.free, free), (side.contracted, depth))))
        done += len(side.free)
    return uses


def _contraction_maps(dot: Instruction, weights: Use) -> tuple[AxisMap, list[Use]]:
    """The map of the dot, and the uses of its operands."""
    order = 1 if dot.operands[0] is weights[0] else -1
    (ours, theirs), values = sides(dot)[::order], dot.operands[::order][1]
    batch, contracted, free = (tuple(weights[1][axis] for axis in axes) for axes in ours)
    width = laid_over(WIDTH, [values.shape.dims[axis] for axis in theirs.free])
    values_map = _in_order((theirs.batch, batch), (theirs.contracted, contracted), (theirs.free, width))
    lhs, rhs = (free, width)[::order]
    return batch + lhs + rhs, [weights, (values, values_map)][::order]
