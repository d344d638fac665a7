"""A region around a matrix product, and the elementwise code that follows the product: its epilogue."""

import heapq

from fusion.hlo import opcodes
from fusion.hlo.ir import Instruction
from fusion.match.body import Piece, cut_out, read_outside, trace
from fusion.match.dataflow import Downstream
from fusion.match.roles import Roles, Use, elementwise_uses
from fusion.region.axes import AxisMap, Space, after_view

_LONGEST_EPILOGUE = 40  # instructions


class Outline:
    def __init__(self, space: Space, roles: Roles) -> None:
        self.space, self._roles, self._graph = space, roles, roles.graph
        self.owned: dict[Instruction, AxisMap] = {}  # computed here, and nowhere else
        self.decided: dict[Use, list[Use] | None] = {}  # the roles decide the rest
        self._downstream = Downstream(self._graph)

    def own(self, instruction: Instruction, axis_map: AxisMap, uses: list[Use]) -> None:
        self.owned[instruction], self.decided[instruction, axis_map] = axis_map, uses
        self._downstream.add(instruction)

    def inputs_of(self, use: Use) -> list[Use] | None:
        return self.decided[use] if use in self.decided else self._roles.recomputed_from(*use, self.space.rows)

    def loads(self, uses: list[Use]) -> list[Use]:
        return [use for use in trace(uses, self.inputs_of) if self.inputs_of(use) is None]

    def unloadable(self, uses: list[Use]) -> Instruction | None:
        """A value that these uses would load, but that is not there before the kernel runs."""
        for value, _ in self.loads(uses):
            if value in self.owned or value in self._roles.helpers or self._downstream.may_contain(value):
                return value
        return None

    def add_epilogue(self, product: Instruction) -> list[Use]:
        """Own what follows the product element by element, and return its uses, the product's first."""
        members, position, users = [product], self._graph.position, self._graph.users
        pending = sorted(position[user] for user in users[product] if user in position)
        while pending and len(members) < _LONGEST_EPILOGUE:
            user = self._graph.instructions[heapq.heappop(pending)]
            if user not in self.owned and self._try_user(user, next(o for o in user.operands if o in members)):
                members.append(user)
                for later in filter(position.__contains__, users[user]):
                    heapq.heappush(pending, position[later])
        # XLA's own loops and reductions can do the last steps without storing them.
        for last in members[:0:-1]:
            rest = [member for member in members if member is not last]
            is_loose = not self._roles.must_be_stored(last) and not any(user in members for user in users[last])
            if is_loose and self._stored_bytes(rest) < self._stored_bytes(members):
                members = rest
                del self.decided[last, self.owned.pop(last)]
        return [(member, self.owned[member]) for member in members]

    def results(self, uses: list[Use]) -> list[Use]:
        """Of what is owned and needed for `uses`, what leaves the kernel."""
        leaving = read_outside(uses, self.inputs_of, self.owned, self._graph) & self.owned.keys()
        return [(value, self.owned[value]) for value in sorted(leaving, key=self._graph.position.__getitem__)]

    def piece(self, results: list[Use]) -> Piece:
        return cut_out(self.space, results, self.inputs_of, self._roles)

    def _try_user(self, user: Instruction, member: Instruction) -> bool:
        if user.shape.size != member.shape.size or user in self._graph.claimed or user in self._roles.helpers:
            return False
        if user.opcode in opcodes.VIEWS and len(self._graph.users[member]) == 1:
            axis_map, uses = after_view(user, self.owned[member]), [(member, self.owned[member])]
        elif user.opcode in opcodes.ELEMENTWISE and user.shape.dims == member.shape.dims:
            axis_map, uses = self.owned[member], elementwise_uses(user, self.owned[member])
        else:
            return False
        if axis_map is None or self._roles.obstacle(user) or self.unloadable(uses):
            return False
        self.own(user, axis_map, uses)
        return True

    def _stored_bytes(self, members: list[Instruction]) -> int:
        leaving = (m for m in members if m is self._graph.root or not self._graph.users[m].keys() <= set(members))
        return sum(member.shape.bytes for member in leaving)
