"""Everything that is computed from attention's scores, forward and backward."""

import math
from collections.abc import Collection, Iterable

from fusion.hlo import dtypes, opcodes, reducers
from fusion.hlo.dots import is_well_formed, sides
from fusion.hlo.indexing import moves_of
from fusion.hlo.ir import Instruction, past_converts, past_views, post_order
from fusion.match.dot_maps import inner_operands, outer_maps
from fusion.match.roles import Roles, Use, elementwise_uses, moved_uses
from fusion.region.axes import (
    COLUMN,
    DEPTH,
    ROW,
    WIDTH,
    AxisMap,
    Digit,
    Space,
    after_view,
    before_view,
    extent,
    flatten,
)
from fusion.region.moves import depth_of
from fusion.target.products import sum_length

LARGEST_HEAD = 256  # a tile of results has to stay in registers
_MOST_VALUES, _MOST_INNER_DOTS = 400, 4
_LEAST_QUERIES = 16  # that share their keys, for a further dot to be worth computing in the kernel
_MOST_RECOMPUTED = 400  # instructions for one mask: loading it instead would rule out skipping
_MOST_ABSORBED = 60  # instructions for one full-size operand; a generator of random bits has more
_QUERIES_IN_A_TILE = 64


class Scores:
    """Takes the dot that makes the scores, and follows everything of their size to where it is reduced.

    A value of that size is called wide. None has to be stored, since a kernel can recompute any of them from the
    inner dots and the row statistics. For attention with its gradients, in the usual letters:

        inner       Q Kᵀ and dO Vᵀ
        statistics  the max, the sum, and rowsum(P dP)
        outer       P V, Pᵀ dO, dS K and dSᵀ Q
        sums        the gradient of a bias, if there is one
        escapes     nothing, unless P or dS is a result itself
    """

    def __init__(
        self, first: Use, statistics: Iterable[Use], space: Space, roles: Roles, loaded: Collection[Instruction]
    ) -> None:
        """`statistics` are the row reductions that are known already. No dot in `loaded` becomes an inner one."""
        self.space, self.roles, self._graph, self._loaded = space, roles, roles.graph, loaded
        self.maps: dict[Instruction, AxisMap] = {}  # of the wide values, and of all that reduces them
        self.decided: dict[Use, list[Use] | None] = {}
        self.wide: set[Instruction] = set()
        self.inner: list[Instruction] = []
        self.statistics: list[Instruction] = []
        self.outer: list[Instruction] = []
        self.sums: list[Instruction] = []
        self.escapes: dict[Instruction, Instruction] = {}  # wide values, each with a reader that no kernel can be
        self._heads: dict[tuple[Instruction, int], str] = {}  # the axis of each thin array
        self._pending: list[Instruction] = []
        self._searched: set[Use] = set()
        self._add_inner(*first)
        for reduce, operand_map in statistics:
            self._add_reduce(reduce, operand_map)
        reached = []
        while self._pending:
            self._follow(followed := self._pending.pop(), to_dots=False)
            reached.append(followed)
        for value in reached:  # last, since an inner dot such as dO Vᵀ gives two outer ones the same head
            self._follow(value, to_dots=True)
        for group in (self.statistics, self.outer, self.sums):
            group.sort(key=self._graph.position.__getitem__)
        for dot in self.inner + self.outer:
            self._take_in_scales([use for use in self.uses_of(dot) if use[0] not in self.wide])

    def use_of(self, value: Instruction) -> Use:
        return value, self.maps[value]

    def uses_of(self, value: Instruction) -> list[Use]:
        """The operands of a wide value, or of something that reduces one."""
        return self.decided[self.use_of(value)] or []

    def inputs_of(self, use: Use) -> list[Use] | None:
        """What a kernel reads to compute a use, and None if it should load it. A reduction counts as computed."""
        if use not in self.decided:
            value, axis_map = use
            is_computed = value not in self.maps and self._is_worth_computing(value, axis_map)
            recomputed = None if value in self.maps else self.roles.recomputed_from(*use, self.space.rows)
            if (
                value.opcode in opcodes.MOVES | {"reduce"}
                and not self.space.is_full(axis_map)
                and self._has_head(axis_map)
            ):
                recomputed = self._window(use)
            self.decided[use] = elementwise_uses(*use) if is_computed else recomputed
        return self.decided[use]

    def _has_head(self, axis_map: AxisMap) -> bool:
        return any(digit.axis in self._heads.values() for digit in flatten(axis_map))

    def _window(self, use: Use) -> list[Use] | None:
        """Keys are read many times, so of all moves a kernel takes only a plain window of what lies in memory."""
        value = use[0]
        if value.opcode not in ("dynamic-slice", "slice") or value in self._graph.claimed or self.roles.obstacle(value):
            return None
        if not self.roles.is_in_memory(past_views(value.operands[0])) or depth_of(use[1]):
            return None
        return moved_uses(*use) if all(move.stride == 1 for move in moves_of(value)[0]) else None

    def head_size(self, outer: Instruction) -> int:
        return math.prod(digit.size for digit in flatten(self.maps[outer]) if digit.axis not in (ROW, COLUMN))

    def key_digits(self) -> set[Digit]:
        """The digits of the row index that the keys, and the like operands of the other inner dots, depend on."""
        keys = [use for dot in self.inner for use in self.uses_of(dot) if extent(use[1], COLUMN) > 1]
        traced = post_order(keys, lambda use: self.inputs_of(use) or [])
        read = (
            axis_map
            for value, axis_map in traced
            if value.opcode == "iota" or self.inputs_of((value, axis_map)) is None
        )
        return {digit for axis_map in read for digit in flatten(axis_map) if digit.axis == ROW}

    def after_cotangents(self) -> set[Instruction]:
        """What depends on an inner dot that is in no exponent, as dO Vᵀ is not: the backward pass."""
        exponentials = [value for value in self.wide if value.opcode in opcodes.EXPONENTIALS]
        in_exponents = set(post_order(exponentials, lambda value: filter(self.wide.__contains__, value.operands)))

        def readers(value: Instruction) -> list[Instruction]:
            """It follows row statistics back into the wide code."""
            if value in self.outer or value in self.sums:
                return []
            is_row_code = opcodes.ELEMENTWISE | opcodes.VIEWS
            return [
                u
                for u in self._graph.users[value]
                if u in self.maps or (value not in self.wide and u.opcode in is_row_code)
            ]

        return set(post_order((dot for dot in self.inner if dot not in in_exponents), readers))

    def _follow(self, value: Instruction, to_dots: bool) -> None:
        axis_map = self.maps[value]
        if value is self._graph.root:
            self.escapes[value] = value
        for user in (user for user in self._graph.users[value] if (user.opcode == "dot") == to_dots):
            is_free = user in self._graph.position and user not in self._graph.claimed and not self.roles.obstacle(user)
            if not (is_free and len(self.wide) < _MOST_VALUES and self._try_user(user, value, axis_map)):
                self.escapes.setdefault(value, user)

    def _try_user(self, user: Instruction, value: Instruction, axis_map: AxisMap) -> bool:
        if user in self.maps:
            return (value, axis_map) in self.uses_of(user)
        if user.opcode == "reduce":
            return user.operands[0] is value and self._add_reduce(user, axis_map)
        if user.opcode == "dot":
            return self._add_outer(user, (value, axis_map))
        if user.shape.size != value.shape.size:
            return False
        if user.opcode in opcodes.VIEWS and (moved := after_view(user, axis_map)) is not None:
            self._add_wide(user, moved, [(value, axis_map)])
        elif user.opcode in opcodes.ELEMENTWISE:
            self._add_wide(user, axis_map, elementwise_uses(user, axis_map))
            self._find_inner_dots(self.uses_of(user))
        return user in self.wide

    def _add_wide(self, value: Instruction, axis_map: AxisMap, uses: list[Use]) -> None:
        self.maps[value], self.decided[value, axis_map] = axis_map, uses
        self.wide.add(value)
        self._pending.append(value)

    def _add_inner(self, dot: Instruction, axis_map: AxisMap) -> None:
        self.inner.append(dot)
        self._add_wide(dot, axis_map, inner_operands(dot, axis_map, self._head_axis(dot.operands, sum_length(dot))))

    def _find_inner_dots(self, uses: list[Use]) -> None:
        for dot, axis_map in dots_behind(uses, self.space, self.roles, self._searched):
            if dot in self.maps or dot in self._loaded or len(self.inner) >= _MOST_INNER_DOTS:
                continue
            least = min(queries_per_key(*self.use_of(self.inner[0]), self.space), _LEAST_QUERIES)
            is_thin = sum_length(dot) <= LARGEST_HEAD and queries_per_key(dot, axis_map, self.space) >= least
            if is_thin and dot not in self._graph.claimed and not self.roles.obstacle(dot):
                self._add_inner(dot, axis_map)

    def _add_reduce(self, reduce: Instruction, operand_map: AxisMap) -> bool:
        kept = tuple(digits for axis, digits in enumerate(operand_map) if axis not in reduce.dimensions)
        is_statistic = self.space.is_per_row(kept)
        if not is_statistic and not (
            extent(kept, COLUMN) in (1, self.space.columns) and reducers.starts_neutral(reduce)
        ):
            return False
        (self.statistics if is_statistic else self.sums).append(reduce)
        self.maps[reduce], self.decided[reduce, kept] = (
            kept,
            [(reduce.operands[0], operand_map), (reduce.operands[1], ())],
        )
        return True

    def _add_outer(self, dot: Instruction, weights: Use) -> bool:
        """It has to sum over all the columns, or else leave them all in its result."""
        if len(set(dot.operands)) != 2:
            return False
        number = dot.operands.index(weights[0])
        (ours, theirs), thin = (sides(dot)[n] for n in (number, 1 - number)), dot.operands[1 - number]
        if self.space.columns not in (extent([weights[1][a] for a in axes], COLUMN) for axes in ours[1:]):
            return False
        head = self._head_axis([thin], math.prod(thin.shape.dims[axis] for axis in theirs.free))
        self.maps[dot], uses = outer_maps(dot, weights, head)
        self.decided[self.use_of(dot)] = uses
        self.outer.append(dot)
        return True

    def _head_axis(self, thin: Iterable[Instruction], size: int) -> str:
        """Dots that read one array name its head alike, so that a kernel loads that array once."""
        keys = [(past_converts(value), size) for value in thin]
        count = len(set(self._heads.values()))
        axis = next(
            (self._heads[key] for key in keys if key in self._heads), (DEPTH, WIDTH, f"head{count}")[min(count, 2)]
        )
        self._heads |= {key: self._heads.get(key, axis) for key in keys}
        return axis

    def _is_worth_computing(self, value: Instruction, axis_map: AxisMap) -> bool:
        """Whether an elementwise operand costs a kernel less to compute than XLA to store."""
        if value.opcode not in opcodes.ELEMENTWISE or not self.roles.is_available(value):
            return False
        widens = value.opcode == "convert" and dtypes.bits(value.operands[0].shape.dtype) < dtypes.bits(
            value.shape.dtype
        )
        if widens or self.roles.expands(value, _MOST_RECOMPUTED):
            return True
        if not self.space.is_full(axis_map):
            return False
        cone = []
        for each in post_order([value], self._full_size_operands):
            cone.append(each)
            if len(cone) > _MOST_ABSORBED:
                return False
        loads = [v for v in cone if not self._full_size_operands(v) and not self.roles.expands(v, _MOST_RECOMPUTED)]
        are_stored = all(each.opcode in ("parameter", "get-tuple-element", "dot") for each in loads)
        return are_stored or sum(each.shape.bytes for each in loads) <= value.shape.bytes

    def _full_size_operands(self, value: Instruction) -> list[Instruction]:
        is_computable = self.roles.is_available(value) or (
            value.opcode in opcodes.VIEWS and self.roles.is_recomputed(value)
        )
        if not is_computable or value.opcode == "reduce" or self.roles.expands(value, _MOST_RECOMPUTED):
            return []
        return [operand for operand in value.operands if operand.shape.size == value.shape.size]

    def _take_in_scales(self, operands: list[Use]) -> None:
        """Take in `q * scale`. Keys and values are read once per tile of queries, so theirs only with one tile."""
        for operand in operands:
            rereads = self.space.rows // extent(operand[1], ROW) if extent(operand[1], COLUMN) > 1 else 1

            def inputs_of(use: Use) -> list[Use]:
                if self.inputs_of(use) is None and self._is_scaled(use[0]):
                    self.decided[use] = elementwise_uses(*use)
                return [] if use[0] in self.maps else self.inputs_of(use) or []

            for _ in post_order([operand] * (rereads <= _QUERIES_IN_A_TILE), inputs_of):
                pass

    def _is_scaled(self, value: Instruction) -> bool:
        if value.opcode not in ("multiply", "divide") or len(self._graph.users[value]) > 1 or value in self.maps:
            return False
        return self.roles.is_available(value) and any(past_views(operand).shape.size == 1 for operand in value.operands)


def dots_behind(uses: Iterable[Use], space: Space, roles: Roles, searched: set[Use]) -> list[Use]:
    """The full-size dots that these uses are computed from, element by element. `searched` is skipped, and grows."""
    found, pending, limit = [], list(uses), len(searched) + _MOST_VALUES
    while pending and len(searched) < limit:
        value, axis_map = use = pending.pop()
        if use in searched or not space.is_full(axis_map):
            continue
        searched.add(use)
        if value.opcode == "dot":
            found += [use] if is_well_formed(value) else []
        elif value in roles.graph.claimed or roles.obstacle(value):
            continue
        elif value.opcode in opcodes.ELEMENTWISE:
            pending += elementwise_uses(value, axis_map)
        elif value.opcode in opcodes.VIEWS and (earlier := before_view(value, axis_map)) is not None:
            pending.append((value.operands[0], earlier))
    return found


def queries_per_key(dot: Instruction, axis_map: AxisMap, space: Space) -> int:
    """How many rows read each key; 0 unless one operand of the dot has all the columns."""
    maps = [operand_map for _, operand_map in inner_operands(dot, axis_map, DEPTH)]
    queries, keys = sorted(maps, key=lambda each: extent(each, COLUMN))
    return space.rows // extent(keys, ROW) if extent(queries, COLUMN) == 1 else 0
