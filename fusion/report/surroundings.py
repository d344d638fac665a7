"""The few instructions that show why a reduction was missed."""

from collections import deque
from collections.abc import Iterable, Mapping

from fusion.hlo.ir import Computation, Instruction, post_order
from fusion.match.remarks import Missed

_MOST_SEARCHED = 2000
_MOST_OPERANDS = 3
_STEPS_PAST = 4  # beyond the blocker, or beyond a reduction that has none


class Surroundings:
    def __init__(self, computations: Iterable[Computation]) -> None:
        self._home = {i: computation for computation in computations for i in computation.instructions}
        self._users: dict[Computation, Mapping[Instruction, list[Instruction]]] = {}

    def of(self, missed: Missed) -> tuple[list[Instruction], Instruction | None]:
        """The way from the reduction to its blocker and on, with their operands, in order; and the blocker itself."""
        reduce, blocker, home = missed.instruction, missed.obstacle.blocker, self._home[missed.instruction]
        if home not in self._users:
            self._users[home] = home.users()
        users, path = self._users[home], [reduce]
        if blocker and (way := _way(reduce, blocker.name, users)):
            path, blocker = way, way[-1]  # the matcher may have looked at a copy
        elif blocker and blocker in users:  # an earlier stage of the reduction
            path = _way(blocker, reduce.name, users) or [blocker, reduce]
        shown = dict.fromkeys(operand for step in path for operand in step.operands[:_MOST_OPERANDS])
        for _ in range(_STEPS_PAST):
            path += users[path[-1]][:1]
        shown |= dict.fromkeys([*path, *([blocker] if blocker else [])])
        return list(post_order(shown, lambda i: [operand for operand in i.operands if operand in shown])), blocker


def _way(start: Instruction, name: str, users: Mapping[Instruction, list[Instruction]]) -> list[Instruction] | None:
    """The shortest chain of users from `start` to the instruction with that name, if it is near."""
    came_from: dict[Instruction, list[Instruction]] = {start: []}
    pending = deque([start])
    while pending and len(came_from) < _MOST_SEARCHED:
        if (value := pending.popleft()).name == name:
            return list(post_order([value], came_from.__getitem__))
        for user in users[value]:
            if user not in came_from:
                came_from[user] = [value]
                pending.append(user)
    return None
