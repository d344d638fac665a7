"""Is a reduction broadcast back over a tensor like its own input?"""

from collections import deque
from collections.abc import Callable

from fusion.hlo import opcodes
from fusion.hlo.ir import Computation, Instruction, post_order
from fusion.match.remarks import Obstacle, RemarkCode
from fusion.match.roles import Roles

NO_DIAMOND = Obstacle(RemarkCode.NO_DIAMOND, "its result is never broadcast back over its input")

# A statistic is still the same statistic after one of these, whether or not a kernel can hold it.
_CARRIES_STATISTICS = (
    opcodes.ELEMENTWISE
    | opcodes.VIEWS
    | opcodes.INDEXING
    | opcodes.COLLECTIVES
    | {"reduce", "custom-call", "opt-barrier", "get-tuple-element"}
)
_WALK_LIMIT = 400
_ORIGIN_LIMIT = 48


class DiamondFinder:
    """Takes a `reduce`, and gives the path on which its result returns to the size of its input, or the obstacle.

    In `x / sum(x)` that path is the sum, its broadcast and the division. `sum(x) + 1` has none.
    """

    def __init__(self, computation: Computation, roles: Roles) -> None:
        self._roles, self._users = roles, computation.users()
        self._spreading: set[Instruction] = set()  # values that reach a broadcast
        for instruction in reversed(computation.instructions):
            grows = instruction.opcode == "broadcast" and instruction.shape.size > instruction.operands[0].shape.size
            if grows or (instruction in self._spreading and instruction.opcode in _CARRIES_STATISTICS):
                self._spreading.update(instruction.operands)

    def way_back(self, reduce: Instruction) -> list[Instruction] | Obstacle:
        """The fusible instructions that lead from `reduce` back to the size of its input, or what is in the way."""
        size = reduce.operands[0].shape.size
        if size == 0:
            return Obstacle(RemarkCode.EMPTY, "its input has no elements")
        if reduce not in self._spreading:
            return NO_DIAMOND
        blocked = crossing = None
        pending: deque[tuple[Instruction, Obstacle | None]] = deque([(reduce, self._roles.obstacle(reduce))])
        seen: set[tuple[Instruction, bool]] = set()
        came_from: dict[Instruction, list[Instruction]] = {reduce: []}
        while pending and len(seen) < _WALK_LIMIT:
            value, earlier = pending.popleft()
            for user in self._users[value]:
                if user.opcode not in _CARRIES_STATISTICS or user.shape.size > size or (user, not earlier) in seen:
                    continue
                seen.add((user, not earlier))
                if other := self._other_tensor(reduce, value, user):
                    reason = f"{user.name} combines it with {other.name}, a reduction of another tensor"
                    crossing = crossing or Obstacle(RemarkCode.CROSS_TENSOR, reason, user)
                    continue
                obstacle = earlier or self._obstacle_at(user)
                if obstacle is None:
                    came_from[user] = [value]
                if user.shape.size < size or user.opcode in opcodes.VIEWS:
                    pending.append((user, obstacle))
                elif user.opcode not in opcodes.ELEMENTWISE:
                    continue
                elif obstacle is None:
                    return list(post_order([user], came_from.__getitem__))
                else:
                    blocked = blocked or obstacle
        return blocked or crossing or NO_DIAMOND

    def _obstacle_at(self, instruction: Instruction) -> Obstacle | None:
        if instruction.opcode == "reduce":
            reason = f"{instruction.name} reduces it again before it is broadcast back"
            return Obstacle(RemarkCode.STAGED_REDUCTION, reason, instruction)
        if instruction.opcode in opcodes.MOVES:
            reason = f"{instruction.name} is not supported here: it moves the result to the positions of other rows"
            return Obstacle(RemarkCode.UNSUPPORTED_OP, reason, instruction)
        return self._roles.obstacle(instruction)

    def _other_tensor(self, reduce: Instruction, value: Instruction, user: Instruction) -> Instruction | None:
        """A whole-tensor reduction of unrelated data that `user` joins to the scalar `value`."""
        joins = user.opcode in opcodes.BINARY or user.opcode == "concatenate"
        if not joins or value.shape.size > 1 or user not in self._spreading:
            return None
        for operand in user.operands[:_ORIGIN_LIMIT]:
            if operand is value:
                continue
            for other in _origins(operand, lambda origin: origin.shape.size == 1):
                if other.opcode == "reduce" and _data(other).isdisjoint(_data(reduce)):
                    return other
        return None


def _data(reduce: Instruction) -> set[Instruction]:
    size = reduce.operands[0].shape.size
    return set(_origins(reduce.operands[0], lambda origin: origin.shape.size == size))


def _origins(value: Instruction, admits: Callable[[Instruction], bool]) -> list[Instruction]:
    """The nearest values that `value` is computed from, element by element."""
    found = [value]
    for origin in found:
        if len(found) < _ORIGIN_LIMIT and (origin.opcode in opcodes.ELEMENTWISE or origin.opcode in opcodes.VIEWS):
            found += [o for o in origin.operands if admits(o) and o not in found and o.opcode != "broadcast"]
    return found
