"""Dealing out to kernels what reduces attention's scores. Each kernel recomputes the scores that it needs."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from fusion.hlo import dtypes, opcodes, reducers
from fusion.hlo.ir import Instruction, post_order
from fusion.hlo.softmax_sums import is_softmax_sum
from fusion.match import dot_rewrites
from fusion.match.boundary import Boundary, leaving
from fusion.match.candidate import Candidate, Proposal
from fusion.match.epilogue import add_epilogue
from fusion.match.output_sums import OutputSum, output_sum, with_output_sum, with_wide_output
from fusion.match.reciprocals import with_loaded_reciprocal, with_stored_reciprocal
from fusion.match.remarks import Obstacle, RemarkCode
from fusion.match.roles import Use, elementwise_uses
from fusion.match.scores import LARGEST_HEAD, Scores
from fusion.region.axes import COLUMN, ROW, Digit, Digits, after_view, extent, flatten, nested_edges, partition

_MOST_ROW_VALUES = 60  # that follow one kernel's statistics


@dataclass
class _Group:
    """The reductions, or the wide results, of one kernel."""

    members: list[Instruction] = field(default_factory=list)
    looped: Digits = ()  # what its dots sum over
    is_backward: bool = True


class _Kernel(Boundary):
    """Recomputes every wide value, and loads the reductions that other kernels own."""

    def __init__(self, scores: Scores, later: Iterable[Instruction]) -> None:
        super().__init__(scores.space.rows, scores.roles, later)
        self._scores = scores

    def inputs_of(self, use: Use) -> list[Use] | None:
        if use in self.decided:
            return self.decided[use]
        return self._scores.inputs_of(use) if use[0] in self._scores.wide or use[0] not in self._scores.maps else None


class AttentionKernels:
    """Takes the `Scores`, and gives the proposal of all their kernels, in the order in which they run.

    The first has the forward statistics and P V. With gradients, the second is parallel over queries too, and has
    the backward statistic and dQ. dK and dV follow in one that is parallel over keys, and a bias's gradient in one
    of its own. That is two dots more than flash attention's five, and needs no atomics.
    """

    def __init__(self, scores: Scores, dropped: Collection[Instruction]) -> None:
        """`dropped` are the instructions of terms that are zero."""
        self._scores, self._graph, self._dropped = scores, scores.roles.graph, dropped
        self._backward = scores.after_cotangents()
        self._totals = {dot: self._chain_to_sum(dot) for dot in scores.outer}
        self._groups = self._grouped()

    @property
    def has_backward_pass(self) -> bool:
        return len(self._groups) > 1

    def proposal(self) -> Proposal | Obstacle:
        if obstacle := self._wide_result() or self._misfit():
            return obstacle
        sums = self._output_sums()
        kernels: list[_Kernel] = []
        for group in reversed(self._groups):
            kernel = self._kernel(group, [value for later in kernels for value in later.owned], sums)
            needed = [(value, axis_map) for value, axis_map in kernel.owned.items()]
            wide = (value for value, _ in kernel.loads(needed) if value in self._scores.wide)
            if late := next(wide, None) or kernel.unloadable(needed):
                reason = f"it needs {late.name}, which may have to wait for the kernel's own results"
                return Obstacle(RemarkCode.OUTSIDE_DEPENDENCY, reason, late)
            kernels.insert(0, kernel)
        read = leaving(kernels, self._dropped, ignored={each.output[0] for each in sums if _is_narrow(each.output[0])})
        results = ([use for use in kernel.in_order() if use[0] in read] for kernel in kernels)
        candidates = [kernel.candidate(uses) for kernel, uses in zip(kernels, results, strict=True)]
        if len(candidates) > 1 and not all(map(_has_nested_digits, candidates)):
            reason = "the arrays of the backward pass divide the rows in ways that do not fit together"
            return Obstacle(RemarkCode.AXIS_MISMATCH, reason, self._scores.inner[0])
        return tuple(self._rewritten(candidates, sums))

    def _grouped(self) -> list[_Group]:
        scores, all_columns = self._scores, (Digit(COLUMN, self._scores.space.columns),)
        forward, backward = _Group([], all_columns, is_backward=False), _Group([], all_columns)
        groups, of_their_own = [forward, backward], list[_Group]()
        for value in (*scores.statistics, *scores.sums, *scores.outer, *scores.escapes):
            if value in self._dropped:
                continue
            keeps_columns = extent(scores.maps[value], COLUMN) > 1
            if value not in scores.outer and keeps_columns:
                of_their_own.append(_Group([value]))
                continue
            wanted = (
                _Group([], self._looped_rows(value))
                if keeps_columns
                else backward
                if value in self._backward
                else forward
            )
            same = (each for each in groups if (each.looped, each.is_backward) == (wanted.looped, wanted.is_backward))
            if (group := next((each for each in same if self._has_room(each, value)), None)) is None:
                groups.append(group := replace(wanted, members=[]))
            group.members.append(value)
        return [group for group in groups + of_their_own if group.members]

    def _has_room(self, group: _Group, value: Instruction) -> bool:
        """Whether the accumulators of one more dot fit into the registers."""
        dots = filter(self._scores.outer.__contains__, [*group.members, value])
        return sum(map(self._scores.head_size, dots)) <= LARGEST_HEAD

    def _chain_to_sum(self, dot: Instruction) -> list[Use]:
        """The dot, and the views and conversions that lead from it to a sum over rows, if they lead nowhere else."""
        chain, graph = [self._scores.use_of(dot)], self._graph
        while len(graph.users[chain[-1][0]]) == 1 and chain[-1][0] is not graph.root:
            (value, axis_map), (user,) = chain[-1], graph.users[chain[-1][0]]
            if user not in graph.position or user in graph.claimed or self._scores.roles.obstacle(user):
                break
            if user.opcode == "reduce" and reducers.combiner(user) == "add" and reducers.starts_neutral(user):
                kept = tuple(digits for axis, digits in enumerate(axis_map) if axis not in user.dimensions)
                is_over_rows = all(digit.axis == ROW for axis in user.dimensions for digit in axis_map[axis])
                is_of_groups = extent(axis_map, COLUMN) > 1 and user.shape.dtype in dtypes.HALVES | {"f32"}
                return [*chain, (user, kept)] if is_over_rows and is_of_groups else chain[:1]
            is_view = user.opcode in opcodes.VIEWS and user.shape.size == value.shape.size
            is_rounding = user.opcode == "convert" and user.shape.dtype in dtypes.FLOATS
            if (moved := after_view(user, axis_map) if is_view else axis_map if is_rounding else None) is None:
                break
            chain.append((user, moved))
        return chain[:1]

    def _summed_rows(self, dot: Instruction) -> Digits:
        return partition((Digit(ROW, self._scores.space.rows),), flatten(self._totals[dot][-1][1]))[1]

    def _looped_rows(self, dot: Instruction) -> Digits:
        """Of the rows that a dot sums over, those that read the same keys."""
        return partition(self._summed_rows(dot), self._scores.key_digits())[1]

    def _wide_result(self) -> Obstacle | None:
        scores = self._scores
        sums = (value for value in scores.sums if extent(scores.maps[value], COLUMN) > 1)
        wide = [*scores.escapes, *(scores.uses_of(value)[0][0] for value in sums)]
        if not (stored := [value for value in wide if value not in self._backward and value not in self._dropped]):
            return None
        kept = max(stored, key=self._graph.position.__getitem__)
        behind = post_order([kept], lambda value: filter(scores.wide.__contains__, value.operands))
        what = "probabilities" if any(value.opcode in opcodes.EXPONENTIALS for value in behind) else "scores"
        reason = f"the {what} ({kept.name}) are used elsewhere too: returned, or saved for another program"
        return Obstacle(RemarkCode.USED_ELSEWHERE, reason, kept)

    def _misfit(self) -> Obstacle | None:
        for group in self._groups:
            if group.members[0] in self._scores.outer and not group.looped:
                reason = f"{group.members[0].name} sums over no queries that share their keys"
                return Obstacle(RemarkCode.AXIS_MISMATCH, reason, group.members[0])
        return None

    def _output_sums(self) -> list[OutputSum]:
        """The backward statistics that need no sweep of their own. That pays where their kernel has a dot anyway."""
        scores, (forward, *others) = self._scores, self._groups
        outputs = [value for value in forward.members if value in scores.outer and not forward.is_backward]
        with_dots = [group for group in others if any(map(scores.outer.__contains__, group.members))]
        statistics = (value for group in with_dots for value in group.members if value in scores.statistics)
        found = {statistic: output_sum(scores, statistic, outputs) for statistic in statistics}
        # Along a row, dS cancels only if its statistic is summed from the same terms. A learned scalar needs that.
        reduces = (value for group in others for value in group.members if value.opcode == "reduce")
        if any(extent(scores.maps[value], COLUMN) == 1 and not found.get(value) for value in reduces):
            return []
        return list(filter(None, found.values()))

    def _kernel(self, group: _Group, later: list[Instruction], sums: list[OutputSum]) -> _Kernel:
        scores, kernel = self._scores, _Kernel(self._scores, later)
        replaced = {each.statistic: each.uses for each in sums}
        for value in group.members:
            kernel.own(*scores.use_of(value), replaced.get(value) or scores.uses_of(value))
        self._own_row_values(kernel, [scores.use_of(value) for value in group.members if value in scores.statistics])
        for dot in filter(scores.outer.__contains__, group.members):
            for earlier, (value, axis_map) in zip(self._totals[dot], self._totals[dot][1:], strict=False):
                kernel.own(value, axis_map, [earlier, *((operand, ()) for operand in value.operands[1:])])
            if not partition(self._summed_rows(dot), group.looped)[1]:  # or else a later launch finishes the sum
                add_epilogue(kernel, self._totals[dot][-1][0])
        return kernel

    def _own_row_values(self, kernel: _Kernel, statistics: list[Use]) -> None:
        """Own the code between the statistics and their broadcasts, such as a reciprocal or a logarithm."""
        graph, found = self._graph, dict(statistics)
        pending = list(statistics)
        for value, axis_map in pending:
            for user in graph.users[value]:
                if user in found or user not in graph.position or user.shape.size != value.shape.size:
                    continue
                moved = after_view(user, axis_map) if user.opcode in opcodes.VIEWS else axis_map
                is_row_code = user.opcode in opcodes.VIEWS or user.opcode in opcodes.ELEMENTWISE
                if is_row_code and moved is not None and len(found) < _MOST_ROW_VALUES:
                    found[user] = moved
                    pending.append((user, moved))
        for value in sorted(found, key=graph.position.__getitem__):
            if (
                value.opcode in opcodes.ELEMENTWISE
                and self._scores.roles.is_available(value)
                and value not in self._dropped
            ):
                uses = elementwise_uses(value, found[value])
                if not kernel.unloadable(uses):
                    kernel.own(value, found[value], uses)

    def _rewritten(self, candidates: list[Candidate], sums: list[OutputSum]) -> list[Candidate]:
        if self.has_backward_pass:
            candidates = self._with_reciprocals(self._with_output_sums(candidates, sums))
        # A softmax over the queries also has its only dot in a kernel that is parallel over keys.
        has_gradients = bool(self._backward) or any(value in self._scores.outer for value in self._groups[0].members)
        rounded = self._rounded_before_the_max() if self.has_backward_pass else ()
        for number, (group, candidate) in enumerate(zip(self._groups, candidates, strict=True)):
            dots = [value for value in group.members if value in self._scores.outer]
            is_backward = group.is_backward and has_gradients
            candidate = dot_rewrites.with_bf16_gradients(candidate, [dot.name for dot in dots if is_backward])
            for dot in dots:
                if (total := self._totals[dot][-1][0]) is not dot or partition(self._summed_rows(dot), group.looped)[1]:
                    candidate = dot_rewrites.with_regrouped_sum(candidate, dot.name, total.name, group.looped)
            candidate = dot_rewrites.with_kept_roundings(candidate, rounded)
            candidates[number] = replace(candidate, is_backward=is_backward)
        dropped = sorted(self._dropped, key=self._graph.position.__getitem__)
        candidates[-1] = replace(candidates[-1], covered=(*candidates[-1].covered, *dropped))
        return candidates

    def _with_output_sums(self, candidates: list[Candidate], sums: list[OutputSum]) -> list[Candidate]:
        forward, *others = candidates
        names = {each.output[0]: each.output[0].name for each in sums}
        for output in filter(_is_narrow, names):
            names[output] = self._graph.names.fresh(f"{output.name}_f32")
            forward = with_wide_output(forward, output, names[output])
        for number, group in enumerate(self._groups[1:]):
            for each in (each for each in sums if each.statistic in group.members):
                others[number] = with_output_sum(others[number], each, names[each.output[0]])
            # The statistic no longer sees the rounding of dO Vᵀ, and what it is subtracted from has to agree.
            for inner in dict.fromkeys(each.inner for each in sums):
                others[number] = dot_rewrites.with_unrounded_dot(others[number], inner.name)
        return [forward, *others]

    def _with_reciprocals(self, candidates: list[Candidate]) -> list[Candidate]:
        forward, *others = candidates
        for total in self._groups[0].members:
            if total.shape.dtype == "f32" and total.name in forward.results and is_softmax_sum(total):
                name = self._graph.names.fresh(f"{total.name}_reciprocal")
                others = [with_loaded_reciprocal(each, total, name) for each in others]
                if any(name in each.operands for each in others):
                    forward = with_stored_reciprocal(forward, total, name)
        return [forward, *others]

    def _rounded_before_the_max(self) -> set[str]:
        """A max that crosses memory in 16 bits is the scores' max only if every kernel rounds the scores alike."""
        scores = self._scores
        maxima = [value for value in scores.statistics if reducers.combiner(value) == "maximum" and _is_narrow(value)]
        cone = post_order(maxima, lambda value: filter(scores.wide.__contains__, value.operands))
        is_exact = opcodes.VIEWS | {"convert", "dot", "reduce", "select"}
        return {value.name for value in cone if _is_narrow(value) and value.opcode not in is_exact}


def _is_narrow(value: Instruction) -> bool:
    return value.shape.dtype in dtypes.NARROW_FLOATS


def _has_nested_digits(candidate: Candidate) -> bool:
    """Whether every value can be cut wherever another is, as exchanging the axes needs."""
    digits = {digit for axis_map in candidate.region.maps.values() for each in axis_map for digit in each}
    edges = (
        {e for d in digits if d.axis == axis for e in (d.stride, d.stride * d.size)} for axis in candidate.region.axes
    )
    return all(len(nested_edges(each)) == len(each) for each in edges)
