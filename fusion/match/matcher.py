"""Finds the regions of a computation, and accounts for every other reduction."""

from fusion.hlo.ir import Computation, Instruction
from fusion.match.cut import Cut
from fusion.match.dataflow import Dataflow
from fusion.match.diamonds import NO_DIAMOND, DiamondFinder
from fusion.match.growth import Growth
from fusion.match.picks import restate_picks
from fusion.match.region import Match
from fusion.match.remarks import Code, Missed, Obstacle, axis_mismatch
from fusion.match.roles import Roles
from fusion.target.support import Predicate


def find_regions(computation: Computation, is_supported: Predicate) -> tuple[list[Match], list[Missed]]:
    """Disjoint regions that can all run as kernels, holding only what `is_supported` accepts."""
    reductions = {i.name: i for i in computation.instructions if is_real_reduction(i)}
    if not reductions:
        return [], []
    originals = {instruction.name: instruction for instruction in computation.instructions}
    restated, helpers = restate_picks(computation, is_supported)
    graph = Dataflow(restated)
    roles = Roles(restated, graph, helpers, is_supported)
    finder = DiamondFinder(restated, roles)
    matches: list[tuple[int, Match]] = []
    obstacles: dict[str, Obstacle] = {}
    seeds = [instruction for instruction in restated.instructions if instruction.name in reductions]
    # The largest first, so that a small diamond does not take the row arithmetic that a large one needs.
    for seed in sorted(seeds, key=lambda reduce: -reduce.operands[0].shape.size):
        if seed in graph.claimed or not graph.is_live(seed):
            continue
        if isinstance(way_back := finder.way_back(seed), Obstacle):
            obstacles[seed.name] = way_back
            continue
        growth = Growth(seed, roles)
        cut = Cut(growth, roles)
        if not cut.has_diamond or not (results := cut.results()):
            obstacles[seed.name] = _first_obstacle(way_back, growth, roles)
            continue
        region, operands, covered = cut.region(results)
        graph.contract(operands, results)
        match = Match(
            region,
            tuple(operand.name for operand in operands),
            tuple(result.name for result in results),
            tuple(originals[instruction.name] for instruction in covered),
            tuple(reductions[instruction.name] for instruction in covered if instruction.name in reductions),
        )
        matches.append((graph.position[seed], match))
    fused = {reduce for _, match in matches for reduce in match.reductions}
    missed = [Missed(r, obstacles.get(name, NO_DIAMOND)) for name, r in reductions.items() if r not in fused]
    return [match for _, match in sorted(matches, key=lambda entry: entry[0])], missed


def is_real_reduction(instruction: Instruction) -> bool:
    """A reduce over anything but axes of size 1."""
    if instruction.opcode != "reduce":
        return False
    return any(instruction.operands[0].shape.dims[axis] != 1 for axis in instruction.dimensions)


def _first_obstacle(way_back: list[Instruction], growth: Growth, roles: Roles) -> Obstacle:
    """Why the instructions that would have closed the diamond are not all in the region."""
    for instruction in way_back:
        if instruction in roles.graph.claimed or not roles.graph.is_live(instruction):
            reason = f"{instruction.name} is already part of a kernel over other axes"
            return Obstacle(Code.AXIS_MISMATCH, reason, instruction)
        if instruction not in growth.members and not roles.is_recomputed(instruction):
            return growth.obstacles.get(instruction) or axis_mismatch(instruction)
    return NO_DIAMOND
