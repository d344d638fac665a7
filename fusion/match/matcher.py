"""Proposes the regions of a computation, or says what prevents one."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from fusion.hlo.ir import Computation, Instruction
from fusion.match.attention import match_attention
from fusion.match.builder import RegionBuilder
from fusion.match.candidate import Candidate, Proposal, is_reduction
from fusion.match.convolutions import match_convolution
from fusion.match.crops import with_crops
from fusion.match.cut import Cut
from fusion.match.dataflow import Dataflow
from fusion.match.diamonds import NO_DIAMOND, DiamondFinder
from fusion.match.padding import with_pad
from fusion.match.remarks import Obstacle, RemarkCode, axis_mismatch
from fusion.match.roles import Roles
from fusion.passes.restate import restate
from fusion.target.support import Predicate


class Scope(NamedTuple):
    """Which matrix products regions may take in, and how large a value they may leave in memory."""

    attention: bool = True
    convolutions: bool = False
    max_intermediate_bytes: int | None = None
    force: bool = False  # whether a legal proposal is taken whatever it costs

    def accounts_for(self, instruction: Instruction) -> bool:
        """Whether it has to be either fused or listed as missed."""
        return is_reduction(instruction) or (self.convolutions and instruction.opcode == "convolution")


DEFAULT_SCOPE = Scope()


class Matcher:
    """Takes a computation, and proposes regions that hold only what `is_supported` accepts. It decides nothing.

    for seed in matcher.seeds():
        for proposal in matcher.proposals(seed):
            if not isinstance(proposal, Obstacle) and pays(proposal):
                matcher.commit(proposal)  # later proposals leave its instructions alone
                break
    """

    def __init__(self, computation: Computation, is_supported: Predicate, scope: Scope = DEFAULT_SCOPE) -> None:
        self._originals = {instruction.name: instruction for instruction in computation.instructions}
        restated, helpers = restate(computation, is_supported)
        self._restated = {instruction.name: instruction for instruction in restated.instructions}
        self._graph, self._scope = Dataflow(restated), scope
        self._roles = Roles(restated, self._graph, helpers, is_supported)
        self._diamonds = DiamondFinder(restated, self._roles)

    def seeds(self) -> Iterator[Instruction]:
        """The reductions and convolutions that no commit has taken by the time that their turn comes."""
        # The largest first, so that a small diamond does not take the row arithmetic that a large one needs.
        # Convolutions last, so that an epilogue takes nothing from a norm.
        seeds = {
            seed: start
            for seed in filter(self._scope.accounts_for, self._originals.values())
            if (start := self._start(seed))
        }
        for seed in sorted(
            seeds, key=lambda seed: -seeds[seed].operands[0].shape.size if seed.opcode == "reduce" else 1
        ):
            if seeds[seed] not in self._graph.claimed and self._graph.is_live(seeds[seed]):
                yield seed

    def proposals(self, seed: Instruction) -> Iterator[Proposal | Obstacle]:
        """The ways to fuse a seed, best first, or the one obstacle that prevents them all."""
        start = self._start(seed)
        assert start
        for found in self._around(start):
            yield found if isinstance(found, Obstacle) else tuple(map(self._as_written, found))

    def commit(self, proposal: Proposal) -> None:
        for candidate in proposal:
            # A new value goes between kernels that the statistics tie together anyway.
            names = (filter(self._restated.__contains__, each) for each in (candidate.operands, candidate.results))
            operands, results = (map(self._restated.__getitem__, each) for each in names)
            self._graph.contract(operands, results)

    def _start(self, seed: Instruction) -> Instruction | None:
        """What a seed has become in the restated computation: itself, or the reduction that it now only finishes."""
        restated = self._restated.get(seed.name)
        nearby = (restated, *filter(self._roles.helpers.__contains__, restated.operands)) if restated else ()
        return next((each for each in nearby if each.opcode == seed.opcode), None)

    def _around(self, seed: Instruction) -> Iterator[Proposal | Obstacle]:
        roles = self._roles
        if seed.opcode == "convolution":
            yield roles.obstacle(seed) or (match_convolution(seed, roles),)
            return
        if isinstance(way_back := self._diamonds.way_back(seed), Obstacle):
            yield way_back
            return
        builder = RegionBuilder(seed, roles)
        cut = Cut(builder, roles)
        if not cut.has_diamond or not (results := cut.results()):
            yield _first_obstacle(way_back, builder, roles)
            return
        attention = match_attention(builder, roles) if self._scope.attention else None
        if isinstance(attention, tuple):
            yield attention
        for chosen in chain([results], cut.trimmed(results)):
            rows = replace(cut.candidate(chosen), not_attention=attention if isinstance(attention, Obstacle) else None)
            if helper := next((each for each in map(self._restated.get, rows.operands) if each in roles.helpers), None):
                yield axis_mismatch(helper.operands[0])
                return
            yield (replace(with_crops(with_pad(rows, roles), roles), is_trimmed=chosen is not results),)
            if any(each.opcode == "transpose" for each in rows.covered):  # to redo it, XLA may store a transposed copy
                return

    def _as_written(self, candidate: Candidate) -> Candidate:
        return replace(
            candidate,
            covered=tuple(self._originals[each.name] for each in candidate.covered if each.name in self._originals),
        )


def _first_obstacle(way_back: list[Instruction], builder: RegionBuilder, roles: Roles) -> Obstacle:
    """Why the instructions that would have closed the diamond are not all in the region."""
    for instruction in way_back:
        if instruction in roles.graph.claimed or not roles.graph.is_live(instruction):
            reason = f"{instruction.name} is already part of a kernel over other axes"
            return Obstacle(RemarkCode.AXIS_MISMATCH, reason, instruction)
        if instruction not in builder.members and not roles.is_recomputed(instruction):
            return builder.obstacles.get(instruction) or axis_mismatch(instruction)
    return NO_DIAMOND
