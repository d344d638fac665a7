"""Cutting a grown region out: which members stay, which values leave it, and its body."""

from fusion.hlo import reducers
from fusion.hlo.builder import Builder
from fusion.hlo.ir import Instruction, post_order
from fusion.hlo.literals import format_scalar, uniform_value
from fusion.match.axes import AxisMap
from fusion.match.growth import Growth
from fusion.match.region import Region
from fusion.match.roles import Roles, Use

_MOST_REDONE_OUTSIDE = 10  # instructions, for one value


class Cut:
    def __init__(self, growth: Growth, roles: Roles) -> None:
        self._growth, self._roles, self._graph = growth, roles, roles.graph
        self._space = growth.space
        self._in_order = sorted(growth.members, key=self._graph.position.__getitem__)
        self.after_reduction: set[Instruction] = set()
        for instruction in self._in_order:
            if any(s.opcode == "reduce" or s in self.after_reduction for s in self._inner_sources(instruction)):
                self.after_reduction.add(instruction)
        # A sibling that has nothing to do with any reduction is better off in XLA's loops.
        wanted = [i for i in self._in_order if i.opcode == "reduce" or i in self.after_reduction]
        self._members = set(post_order(wanted, self._inner_sources))

    @property
    def has_diamond(self) -> bool:
        return any(self._is_full(instruction) for instruction in self.after_reduction)

    def results(self) -> list[Instruction]:
        """The members that the rest of the computation reads."""
        members = [instruction for instruction in self._in_order if instruction in self._members]
        inside = {use[0] for use in self._trace(members) if self._behind(use) is not None}
        # A recomputed instruction with a user outside stays outside too, and reads its operands there.
        read_outside: set[Instruction] = set()
        for value in sorted(inside, key=self._graph.position.__getitem__, reverse=True):
            if value is self._graph.root or any(
                user not in inside or (user in read_outside and user not in self._members)
                for user in self._graph.users[value]
            ):
                read_outside.add(value)
        intermediates = {source for member in members for source in self._inner_sources(member)}
        under_extremum = set(post_order(filter(_is_extremum, members), self._inner_sources))
        results: dict[Instruction, None] = {}
        for member in members:
            if member in read_outside:
                instead = None
                if member in intermediates:
                    instead = self._redone_from(member, results, under_extremum, member.shape.bytes)
                elif self._only_feeds_loops(member):  # it would be computed just to be written and read back
                    instead = self._redone_from(member, results, under_extremum, 2 * member.shape.bytes)
                results |= dict.fromkeys([member] if instead is None else instead)
        return sorted(results, key=self._graph.position.__getitem__)

    def region(self, results: list[Instruction]) -> tuple[Region, list[Instruction], list[Instruction]]:
        """The region that computes `results`, its operands, and the instructions that it covers."""
        builder = Builder()
        copies: dict[Use, Instruction] = {}
        maps: dict[str, AxisMap] = {}
        operands: list[Instruction] = []
        covered: dict[Instruction, None] = {}
        for use in sorted(self._trace(results), key=lambda use: self._graph.position[use[0]]):
            instruction, axis_map = use
            if (behind := self._behind(use)) is None:
                copy = builder.parameter(len(operands), instruction.shape, instruction.name)
                operands.append(instruction)
            elif instruction.opcode == "constant" and instruction.shape.dims:
                value = uniform_value(instruction)
                assert value is not None
                scalar = builder.scalar(instruction.shape.dtype, format_scalar(value))
                maps[scalar.name] = ()
                copy = builder.add("broadcast", instruction.shape, scalar, name=instruction.name, dimensions="{}")
            else:
                copy = builder.keep(instruction.rewired({earlier[0]: copies[earlier] for earlier in behind}))
                copy.name = builder.names.fresh(instruction.name)
            if behind is not None and instruction not in self._roles.helpers:
                covered[instruction] = None
            copies[use], maps[copy.name] = copy, axis_map
        body = builder.build("region", *(copies[self._use(result)] for result in results))
        return Region(self._space, body, maps), operands, list(covered)

    def _only_feeds_loops(self, value: Instruction) -> bool:
        """Whether its users could all have joined a region, only not this one."""
        users = self._graph.users
        readers = post_order([value], lambda i: users[i] if i is value or self._roles.is_recomputed(i) else ())
        return all(i.shape.size <= value.shape.size and not self._roles.obstacle(i) for i in readers)

    def _redone_from(
        self, value: Instruction, results: dict[Instruction, None], under_extremum: set[Instruction], most_bytes: int
    ) -> list[Instruction] | None:
        """The row statistics from which later loops can redo `value`, if that beats storing it."""
        if not self._is_full(value) or self._roles.must_be_stored(value):
            return None

        def is_redone(instruction: Instruction) -> bool:
            return instruction in self._members and self._is_full(instruction) and instruction not in results

        cone = list(post_order([value], lambda i: self._sources(i) if is_redone(i) else []))
        redone = [instruction for instruction in cone if is_redone(instruction)]
        read = [instruction for instruction in cone if not is_redone(instruction)]
        # XLA may round a redone product differently, and a value must stay equal to itself inside its own max.
        if len(redone) > _MOST_REDONE_OUTSIDE or not under_extremum.isdisjoint(redone):
            return None
        if sum(i.shape.bytes for i in read if i.shape.size == value.shape.size) > most_bytes:
            return None
        return [instruction for instruction in read if instruction in self._members]

    def _use(self, member: Instruction) -> Use:
        return member, self._growth.members[member].axis_map

    def _is_full(self, member: Instruction) -> bool:
        return self._space.is_full(self._growth.members[member].axis_map)

    def _sources(self, member: Instruction) -> list[Instruction]:
        return [source for source, _ in self._growth.members[member].sources]

    def _inner_sources(self, member: Instruction) -> list[Instruction]:
        return [source for source in self._sources(member) if source in self._growth.members]

    def _behind(self, use: Use) -> list[Use] | None:
        """The operands of a use that the region computes; None for one that it loads."""
        if use[0] in self._members and use == self._use(use[0]):
            return self._growth.members[use[0]].uses
        return self._roles.recomputed_from(*use, self._space.rows)

    def _trace(self, members: list[Instruction]) -> list[Use]:
        return list(post_order(map(self._use, members), lambda use: self._behind(use) or []))


def _is_extremum(instruction: Instruction) -> bool:
    return instruction.opcode == "reduce" and reducers.combiner(instruction) in ("maximum", "minimum")
