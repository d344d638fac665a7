"""The elementwise code that follows a dot or a convolution, and can run in its kernel."""

import heapq

from fusion.hlo import opcodes
from fusion.hlo.ir import Instruction
from fusion.match.boundary import Boundary
from fusion.match.dataflow import Dataflow
from fusion.match.roles import elementwise_uses
from fusion.region.axes import after_view

_LONGEST_EPILOGUE = 40  # instructions


def add_epilogue(boundary: Boundary, contraction: Instruction) -> None:
    """Own what follows an owned contraction element by element."""
    graph, members = boundary.graph, [contraction]
    position, users = graph.position, graph.users
    pending = sorted(position[user] for user in users[contraction] if user in position)
    while pending and len(members) < _LONGEST_EPILOGUE:
        user = graph.instructions[heapq.heappop(pending)]
        if user not in boundary.owned and _try_user(boundary, user, next(o for o in user.operands if o in members)):
            members.append(user)
            for later in filter(position.__contains__, users[user]):
                heapq.heappush(pending, position[later])
    # XLA's own loops and reductions can do the last steps without storing them.
    for last in members[:0:-1]:
        rest = [member for member in members if member is not last]
        is_loose = not boundary.roles.must_be_stored(last) and not any(user in members for user in users[last])
        if is_loose and _stored_bytes(rest, graph) < _stored_bytes(members, graph):
            members = rest
            boundary.disown(last)


def _try_user(boundary: Boundary, user: Instruction, member: Instruction) -> bool:
    graph, roles, member_map = boundary.graph, boundary.roles, boundary.owned[member]
    if user.shape.size != member.shape.size or user in graph.claimed or user in roles.helpers:
        return False
    if user.opcode in opcodes.VIEWS and len(graph.users[member]) == 1:
        axis_map, uses = after_view(user, member_map), [(member, member_map)]
    elif user.opcode in opcodes.ELEMENTWISE and user.shape.dims == member.shape.dims:
        axis_map, uses = member_map, elementwise_uses(user, member_map)
    else:
        return False
    if axis_map is None or roles.obstacle(user) or boundary.unloadable(uses):
        return False
    boundary.own(user, axis_map, uses)
    return True


def _stored_bytes(members: list[Instruction], graph: Dataflow) -> int:
    leaving = (each for each in members if each is graph.root or not graph.users[each].keys() <= set(members))
    return sum(member.shape.bytes for member in leaving)
