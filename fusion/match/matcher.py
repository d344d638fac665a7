"""Finds the regions of a computation, and accounts for every other reduction."""

from typing import NamedTuple

from fusion.hlo.ir import Computation, Instruction
from fusion.match.attention import AttentionFinder
from fusion.match.body import Piece
from fusion.match.builder import RegionBuilder
from fusion.match.candidate import Candidate
from fusion.match.convolutions import match_convolution
from fusion.match.cut import Cut
from fusion.match.dataflow import Dataflow
from fusion.match.diamonds import NO_DIAMOND, DiamondFinder
from fusion.match.remarks import Missed, Obstacle, RemarkCode, axis_mismatch
from fusion.match.roles import Roles
from fusion.passes.restate import restate
from fusion.target.support import Predicate


class Scope(NamedTuple):
    """Which matrix products regions may take in."""

    attention: bool = True
    convolutions: bool = False

    def accounts_for(self, instruction: Instruction) -> bool:
        """Whether it has to be either fused or listed as missed."""
        if instruction.opcode == "reduce":  # one over axes of size 1 only is a reshape
            return any(instruction.operands[0].shape.dims[axis] != 1 for axis in instruction.dimensions)
        return self.convolutions and instruction.opcode == "convolution"


DEFAULT_SCOPE = Scope()


def find_regions(
    computation: Computation, is_supported: Predicate, scope: Scope = DEFAULT_SCOPE
) -> tuple[list[Candidate], list[Missed]]:
    """Disjoint regions that can all run as kernels, holding only what `is_supported` accepts."""
    candidates = {i.name: i for i in computation.instructions if scope.accounts_for(i)}
    if not candidates:
        return [], []
    originals = {instruction.name: instruction for instruction in computation.instructions}
    restated, helpers = restate(computation, is_supported)
    graph = Dataflow(restated)
    search = _Search(restated, Roles(restated, graph, helpers, is_supported), scope)
    matches: list[tuple[int, Candidate]] = []
    obstacles: dict[str, Obstacle] = {}
    seeds = [instruction for instruction in restated.instructions if instruction.name in candidates]
    # The largest first, so that a small diamond does not take the row arithmetic that a large one needs.
    # Convolutions last, so that an epilogue takes nothing from a norm.
    for seed in sorted(seeds, key=lambda seed: -seed.operands[0].shape.size if seed.opcode == "reduce" else 1):
        if seed in graph.claimed or not graph.is_live(seed):
            continue
        found, not_attention = search.around(seed)
        if isinstance(found, Obstacle):
            obstacles[seed.name] = found
            continue
        graph.contract(found.operands, found.results)
        covered = tuple(originals[instruction.name] for instruction in found.covered)
        match = Candidate(
            found.region,
            tuple(operand.name for operand in found.operands),
            tuple(result.name for result in found.results),
            covered,
            tuple(i for i in covered if i.name in candidates and i.opcode == "reduce"),
            not_attention,
        )
        matches.append((graph.position[seed], match))
    fused = {instruction for _, match in matches for instruction in match.covered}
    missed = [Missed(i, obstacles.get(name, NO_DIAMOND)) for name, i in candidates.items() if i not in fused]
    return [match for _, match in sorted(matches, key=lambda entry: entry[0])], missed


class _Search:
    def __init__(self, computation: Computation, roles: Roles, scope: Scope) -> None:
        self._roles, self._diamonds = roles, DiamondFinder(computation, roles)
        self._attention = AttentionFinder(computation, roles) if scope.attention else None

    def around(self, seed: Instruction) -> tuple[Piece | Obstacle, Obstacle | None]:
        """The seed's region or what prevents one; and what keeps that region from being attention."""
        roles = self._roles
        if seed.opcode == "convolution":
            return roles.obstacle(seed) or match_convolution(seed, roles), None
        if isinstance(way_back := self._diamonds.way_back(seed), Obstacle):
            return way_back, None
        growth = RegionBuilder(seed, roles)
        cut = Cut(growth, roles)
        if not cut.has_diamond or not (results := cut.results()):
            return _first_obstacle(way_back, growth, roles), None
        attention = self._attention.around(seed, growth) if self._attention else None
        return (attention, None) if isinstance(attention, Piece) else (cut.piece(results), attention)


def _first_obstacle(way_back: list[Instruction], growth: RegionBuilder, roles: Roles) -> Obstacle:
    """Why the instructions that would have closed the diamond are not all in the region."""
    for instruction in way_back:
        if instruction in roles.graph.claimed or not roles.graph.is_live(instruction):
            reason = f"{instruction.name} is already part of a kernel over other axes"
            return Obstacle(RemarkCode.AXIS_MISMATCH, reason, instruction)
        if instruction not in growth.members and not roles.is_recomputed(instruction):
            return growth.obstacles.get(instruction) or axis_mismatch(instruction)
    return NO_DIAMOND
