"""Seeded diamonds between random neighbours, beside jax.jit: `python -m benchmarks.never_worse [--count N]`.

Every figure is counted from a compile for an absent H100. The exit status is 1 if a target is missed.
"""

import argparse
import sys
from statistics import geometric_mean
from typing import NamedTuple

import jax

import fusion
from benchmarks.neighbours import Program, program
from fusion.bench.absent_gpu import compile_for_h100
from fusion.bench.xla_traffic import Cost, compiled_cost
from fusion.match.remarks import RemarkCode

MOST_RATIO, MOST_MEAN_RATIO = 1.05, 0.8
SLACK = 8e6  # bytes that are too few to judge


class Outcome(NamedTuple):
    xla: Cost
    ours: Cost
    is_declined: bool  # in whole or in part

    @property
    def is_worse(self) -> bool:
        pairs = (self.ours.traffic, self.xla.traffic), (self.ours.scratch, self.xla.scratch)
        return any(ours > MOST_RATIO * xla + SLACK for ours, xla in pairs)


def outcome_of(each: Program) -> Outcome:
    fused = fusion.jit(each.fn, device="sm_90", strict=True)
    xla, ours = (compiled_cost(compile_for_h100(jitted, *each.types)) for jitted in (jax.jit(each.fn), fused))
    codes = {missed.code for missed in fused.explain(*each.types).missed}
    return Outcome(xla, ours, RemarkCode.NOT_PROFITABLE in codes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300, help="of programs (default %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first")
    arguments = parser.parse_args()
    if arguments.count < 1:
        parser.error("--count must be at least 1")
    print(f"Counted from compiles for an absent H100 with jax {jax.__version__}: jax.jit -> fusion.jit, in MB.")
    outcomes = []
    for seed in range(arguments.first, arguments.first + arguments.count):
        each = program(seed)
        xla, ours, is_declined = outcome = outcome_of(each)
        verdict = "WORSE" if outcome.is_worse else "declined" if is_declined else ""
        traffic = f"traffic {xla.traffic / 1e6:6.0f} -> {ours.traffic / 1e6:6.0f}"
        scratch = f"scratch {xla.scratch / 1e6:5.0f} -> {ours.scratch / 1e6:5.0f}"
        print(f"{seed:4} {traffic}  {scratch}  {verdict:8} {each.name}", flush=True)
        outcomes.append(outcome)
    worse, declined = sum(each.is_worse for each in outcomes), sum(each.is_declined for each in outcomes)
    mean = geometric_mean(each.ours.traffic / each.xla.traffic for each in outcomes)
    print(f"Of {len(outcomes)} programs, {worse} are worse than under jax.jit, and {declined} have a declined diamond.")
    print(f"Traffic over jax.jit's, geometric mean: {mean:.2f} (at most {MOST_MEAN_RATIO})")
    return int(worse > 0 or mean > MOST_MEAN_RATIO)


if __name__ == "__main__":
    sys.exit(main())
