"""Growing a region around one reduction, through consumers, siblings and producers."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass

from fusion.hlo import opcodes, reducers
from fusion.hlo.ir import Instruction, post_order
from fusion.match.dataflow import Downstream
from fusion.match.remarks import Obstacle, RemarkCode, axis_mismatch
from fusion.match.roles import Roles, Use, elementwise_uses, moved_uses
from fusion.region import axes
from fusion.region.axes import ROW, AxisMap, Digit, Space
from fusion.region.moves import depth_of
from fusion.region.reductions import ReducedDigits

MOST_MEMBERS = 160  # bounds the time to compile a kernel
_MOST_BETWEEN_MOVES = 24


@dataclass(frozen=True, slots=True)
class Member:
    """An instruction that the region computes once. Unless it is a copy, nothing else computes it."""

    axis_map: AxisMap
    uses: list[Use]  # its operands
    sources: list[Use]  # the members and loaded values behind its operands
    is_copy: bool = False  # whether it is computed outside too, for code that has to run before this kernel


class RegionBuilder:
    """Takes a seed reduction, and gives the `members` of the largest region over its rows and columns.

    It follows consumers in program order and producers in reverse, and gives each an axis map. From a softmax's max
    it reaches the subtraction, the exponential, the sum and the division. `obstacles` says why others stayed out.
    """

    def __init__(self, seed: Instruction, roles: Roles) -> None:
        self._roles, self._graph = roles, roles.graph
        operand = seed.operands[0].shape
        self.space = Space(seed.shape.size, math.prod(operand.dims[axis] for axis in seed.dimensions))
        self.members: dict[Instruction, Member] = {}
        self.obstacles: dict[Instruction, Obstacle] = {}  # of the consumers that could not join
        self._loads: dict[Instruction, set[AxisMap]] = {}
        self._summed_rows = Digit(ROW, self.space.rows)
        self._downstream = Downstream(self._graph)
        self._consumers: list[tuple[int, AxisMap]] = []  # positions, earliest first
        self._producers: list[int] = []  # negated positions, so the latest comes first
        self._try_producer(seed, axes.laid_over(ROW, seed.shape.dims))
        self._grow()

    def _grow(self) -> None:
        while len(self.members) < MOST_MEMBERS and (self._consumers or self._producers):
            if self._consumers:
                position, operand_map = heapq.heappop(self._consumers)
                consumer = self._graph.instructions[position]
                if consumer not in self.members and (obstacle := self._try_consumer(consumer, operand_map)):
                    self.obstacles.setdefault(consumer, obstacle)
            else:
                producer = self._graph.instructions[-heapq.heappop(self._producers)]
                if len(self._loads.get(producer, ())) == 1 and self._is_wanted(producer):
                    self._try_producer(producer, *self._loads[producer])

    def is_terminal(self, instruction: Instruction) -> bool:
        """A reduction other than along the row ends after the kernel, so nothing in the region can read it."""
        return instruction.opcode == "reduce" and not self.space.is_per_row(self.members[instruction].axis_map)

    def _is_wanted(self, producer: Instruction) -> bool:
        if not self._roles.is_available(producer) or producer.opcode == "transpose":
            return False
        return producer.opcode == "reduce" or self._roles.pays_to_absorb(producer)

    def _try_producer(self, producer: Instruction, axis_map: AxisMap) -> None:
        if depth_of(axis_map):  # behind a slice of one element it covers all rows, but is still only a part
            return
        if producer.opcode == "reduce":
            operand, init = producer.operands
            if not self.space.is_per_row(axis_map):
                return
            operand_map = axes.reduced_map(axis_map, operand.shape.dims, producer.dimensions, self.space.columns)
            if operand_map is not None:
                self._join(producer, axis_map, [(operand, operand_map), (init, ())])
        elif self.space.is_full(axis_map) or self.space.is_per_row(axis_map):
            uses = elementwise_uses(producer, axis_map)
            if self._join(producer, axis_map, uses) and self._is_worth_copying(producer, uses):
                self._join(producer, axis_map, uses, is_copy=True)

    def _is_worth_copying(self, producer: Instruction, uses: list[Use]) -> bool:
        """A norm's backward pass cannot own `x - mean`, which the forward pass needs, but it can subtract again."""
        new_loads = {
            value for value, _ in self._behind(uses)[0] if value not in self._loads and value not in self.members
        }
        extra = sum(value.shape.bytes for value in new_loads if value.shape.size >= producer.shape.size)
        is_large = producer.shape.size > self.space.rows
        return is_large and extra <= 2 * producer.shape.bytes and self._roles.is_worth_recomputing(producer)

    def _try_consumer(self, consumer: Instruction, open_map: AxisMap) -> Obstacle | None:
        if consumer.opcode in opcodes.MOVES:
            return self._join(consumer, open_map, moved_uses(consumer, open_map))
        if not self._roles.is_available(consumer):
            return self._roles.obstacle(consumer) if consumer.opcode in opcodes.ELEMENTWISE else None
        operand_map = axes.close(open_map, self.space.columns)
        if operand_map is None or depth_of(operand_map):
            return axis_mismatch(consumer)
        if not (self.space.is_full(operand_map) or self.space.is_per_row(operand_map)):
            return axis_mismatch(consumer)
        if consumer.opcode == "reduce":
            return self._try_reduction(consumer, operand_map) if self.space.is_full(operand_map) else None
        if consumer.opcode != "transpose":
            return self._join(consumer, operand_map, elementwise_uses(consumer, operand_map))
        axis_map = axes.after_view(consumer, operand_map)
        assert axis_map is not None
        is_coalesced = all(digit.stride == 1 for digit in axes.storage_digits(consumer.shape, axis_map)[-1:])
        return self._join(consumer, axis_map, [(consumer.operands[0], operand_map)]) if is_coalesced else None

    def _try_reduction(self, reduce: Instruction, operand_map: AxisMap) -> Obstacle | None:
        operand, init = reduce.operands
        kept = tuple(digits for axis, digits in enumerate(operand_map) if axis not in reduce.dimensions)
        folded = ReducedDigits.of(operand_map, reduce.dimensions)
        has_partials = folded.has_partials(self.space, self._summed_rows) and reducers.starts_neutral(reduce)
        if not self.space.is_per_row(kept) and not has_partials:
            return None
        obstacle = self._join(reduce, kept, [(operand, operand_map), (init, ())])
        if not obstacle and not folded.columns and folded.rows[0].size < self._summed_rows.size:
            self._summed_rows = folded.rows[0]
        return obstacle

    def _join(
        self, instruction: Instruction, axis_map: AxisMap, uses: list[Use], is_copy: bool = False
    ) -> Obstacle | None:
        sources, moves = self._behind(uses)
        if obstacle := self._conflict(instruction, axis_map, sources, is_copy):
            return obstacle
        self.members[instruction] = Member(axis_map, uses, sources, is_copy)
        self._loads.pop(instruction, None)
        if not is_copy:
            self._downstream.add(instruction)
        if not self.is_terminal(instruction):
            self._offer_users(instruction, axis_map)
        if self.space.is_full(axis_map):
            self._offer_moves(instruction, axis_map)
        for move in moves:
            self._offer_users(*move)  # siblings can share the read
        for source, source_map in sources:
            if source not in self.members:
                if source not in self._loads and self.space.is_full(source_map):
                    self._offer_users(source, source_map)  # siblings can share the read
                self._loads.setdefault(source, set()).add(source_map)
                heapq.heappush(self._producers, -self._graph.position[source])
        return None

    def _behind(self, uses: Iterable[Use]) -> tuple[list[Use], list[Use]]:
        """The members and loads behind these uses, and the full-size moves that are recomputed on the way."""
        sources, moves = [], []

        def inputs_of(use: Use) -> list[Use]:
            is_owned = use[0] in self.members and not depth_of(use[1])  # at moved indices it is computed again
            earlier = None if is_owned else self._roles.recomputed_from(*use, self.space.rows)
            if earlier is None:
                sources.append(use)
            elif (use[0].opcode in opcodes.MOVES or use[0].opcode == "reduce") and self.space.is_full(use[1]):
                moves.append(use)
            return earlier or []

        for _ in post_order(uses, inputs_of):
            pass
        return sources, moves

    def _conflict(
        self, instruction: Instruction, axis_map: AxisMap, sources: list[Use], is_copy: bool
    ) -> Obstacle | None:
        if instruction in self._loads and (
            self._loads[instruction] != {axis_map} or not self.space.covers_rows(axis_map)
        ):
            return axis_mismatch(instruction)
        loaded: dict[Instruction, AxisMap] = {}
        for source, source_map in sources:
            if source in self.members:
                if self.members[source].axis_map != source_map or self.is_terminal(source):
                    return axis_mismatch(instruction)
                continue
            # The same tensor along other axes is the mark of a look-alike, such as x[i,j] - rowmax[j].
            known = self._loads.get(source, {loaded.get(source, source_map)})
            if (source in self._roles.helpers and source.opcode != "reduce") or (
                self.space.is_full(source_map) and source_map not in known
            ):
                return axis_mismatch(instruction)
            loaded[source] = source_map
            if source not in self._loads and self._downstream.may_contain(source):
                return _detour(instruction, source)
        if is_copy:
            return None
        after = Downstream(self._graph)
        after.add(instruction)
        for source in self._loads:
            if source is not instruction and after.may_contain(source):
                return _detour(instruction, source)
        return None

    def _offer_users(self, value: Instruction, axis_map: AxisMap) -> None:
        """Queue whatever reads `value`, directly or through recomputed instructions."""
        pending, seen = [(value, axis_map)], set()
        while pending:
            value, axis_map = pending.pop()
            for user in self._graph.users[value]:
                if user in self.members or (user, axis_map) in seen or user not in self._graph.position:
                    continue
                seen.add((user, axis_map))
                if user.shape.dims and not value.shape.dims and user.opcode not in opcodes.VIEWS:
                    continue  # as an initial value or a scalar bound it says nothing about the user's axes
                if user.opcode in opcodes.MOVES:
                    continue
                if not self._roles.is_recomputed(user):
                    heapq.heappush(self._consumers, (self._graph.position[user], axis_map))
                elif user.opcode not in opcodes.VIEWS:
                    pending.append((user, axis_map))
                elif (user_map := axes.after_view(user, axis_map)) is not None:
                    pending.append((user, user_map))

    def _offer_moves(self, member: Instruction, axis_map: AxisMap) -> None:
        """Queue the moves that give the member's shape again, such as RoPE's concatenation of two halves."""
        pending = [member]
        for value in pending:
            for user in self._graph.users[value]:
                is_move = user.opcode in opcodes.MOVES and user.opcode != "gather"
                is_between = user.opcode in opcodes.ELEMENTWISE and (
                    value.shape.dims != member.shape.dims or self._roles.is_recomputed(user)
                )
                if (
                    not (is_move or is_between)
                    or user in pending
                    or user in self._graph.claimed
                    or self._roles.obstacle(user)
                ):
                    continue
                if is_move and user.shape.dims == member.shape.dims:
                    heapq.heappush(self._consumers, (self._graph.position[user], axis_map))
                elif len(pending) < _MOST_BETWEEN_MOVES:
                    pending.append(user)


def _detour(instruction: Instruction, source: Instruction) -> Obstacle:
    reason = f"{instruction.name} also needs {source.name}, which may have to wait for this kernel's results"
    return Obstacle(RemarkCode.OUTSIDE_DEPENDENCY, reason, instruction)
