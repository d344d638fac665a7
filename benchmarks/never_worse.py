"""Seeded programs beside jax.jit: `python -m benchmarks.never_worse [--count N] [--first SEED] [--values]`.

An even seed gives a diamond between random neighbours, and an odd one a chain of matrix products. Scratch is counted
from a compile for an absent H100, and time is estimated from it. The exit status is 1 if a target is missed.
"""

import argparse
import re
import sys
from statistics import geometric_mean
from typing import Any, NamedTuple

import jax
import numpy as np

import fusion
from benchmarks.chains import chain
from benchmarks.estimate.kernels import product_flops
from benchmarks.neighbours import Program, program, values_for
from fusion.bench.absent_gpu import compile_for_h100
from fusion.bench.xla_traffic import bytes_moved, launched
from fusion.hlo.ir import Instruction
from fusion.match.remarks import RemarkCode
from fusion.target.rates import LAUNCH_SECONDS, rates

MOST_RATIO = 1.05
MOST_MEAN_TRAFFIC = 0.8  # of the diamonds
SCRATCH_SLACK = 8e6  # bytes that are too few to judge
TIME_SLACK = 1e-5  # seconds, likewise
# By the precision of the products. TF32 moves some inputs of a ReLU across zero, which changes their whole gradient.
TOLERANCES = {"highest": 1e-4, "default": 5e-2}
H100 = rates(fusion.get_device("h100"))


class Cost(NamedTuple):
    seconds: float
    traffic: int
    scratch: int


class Outcome(NamedTuple):
    xla: Cost
    ours: Cost
    is_declined: bool  # in whole or in part

    @property
    def is_worse(self) -> bool:
        is_slower = self.ours.seconds > MOST_RATIO * self.xla.seconds + TIME_SLACK
        return is_slower or self.ours.scratch > MOST_RATIO * self.xla.scratch + SCRATCH_SLACK


def drawn(seed: int, small: bool = False) -> Program:
    return chain(seed, small) if seed % 2 else program(seed, small)


def outcome_of(each: Program) -> Outcome:
    fused = fusion.jit(each.fn, device="sm_90", strict=True)
    xla = _cost(compile_for_h100(jax.jit(each.fn), *each.types))
    ours = _cost(compile_for_h100(fused, *each.types))
    codes = {missed.code for missed in fused.explain(*each.types).missed}
    return Outcome(xla, ours, RemarkCode.NOT_PROFITABLE in codes)


def has_right_values(seed: int) -> bool:
    """At a small size, with every legal fusion, in the interpreter. An output near zero gets the others' scale."""
    each = drawn(seed, small=True)
    values = values_for(each.arguments, seed)
    want = jax.tree.leaves(jax.jit(each.fn)(*values))
    least = 0.1 * max(map(np.linalg.norm, want))
    for precision, tolerance in TOLERANCES.items():
        with jax.default_matmul_precision(precision):
            got = jax.tree.leaves(fusion.jit(each.fn, device="sm_90", interpret=True, strict=True, force=True)(*values))
        for ours, theirs in zip(got, want, strict=True):
            if not np.linalg.norm(ours - theirs) <= tolerance * max(np.linalg.norm(theirs), least):
                return False
    return True


def _cost(compiled: Any) -> Cost:
    kernels = list(launched(fusion.parse(compiled.as_text()).entry))
    seconds = sum(times * _seconds(kernel) for kernel, times in kernels)
    traffic = sum(times * bytes_moved(kernel) for kernel, times in kernels)
    return Cost(seconds, traffic, compiled.memory_analysis().temp_size_in_bytes)


def _seconds(kernel: Instruction) -> float:
    """A launch, and the longer of its traffic and its matrix products. Other instructions do not show in a compile."""
    if declared := re.search(r'\bflops="(\d+)"', kernel.attributes.get("frontend_attributes", "")):
        matrix = int(declared[1]) / H100.triton_flops("bf16")
    else:
        matrix = product_flops(kernel) / H100.library_flops("bf16")
    return LAUNCH_SECONDS + max(bytes_moved(kernel) / H100.bytes, matrix)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300, help="of programs (default %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first")
    parser.add_argument("--values", action="store_true", help="also run each at a small size, with force=True")
    arguments = parser.parse_args()
    if arguments.count < 1:
        parser.error("--count must be at least 1")
    print(f"From compiles for an absent H100 with jax {jax.__version__}: jax.jit -> fusion.jit.")
    outcomes = []
    diamonds = []
    wrong = 0
    for seed in range(arguments.first, arguments.first + arguments.count):
        each = drawn(seed)
        outcome = outcome_of(each)
        verdict = "WORSE" if outcome.is_worse else "declined" if outcome.is_declined else ""
        if arguments.values and not has_right_values(seed):
            verdict = "WRONG"
            wrong += 1
        time = f"estimated us {outcome.xla.seconds * 1e6:6.0f} -> {outcome.ours.seconds * 1e6:6.0f}"
        scratch = f"scratch MB {outcome.xla.scratch / 1e6:5.0f} -> {outcome.ours.scratch / 1e6:5.0f}"
        print(f"{seed:4} {time}  {scratch}  {verdict:8} {each.name}", flush=True)
        outcomes.append(outcome)
        if seed % 2 == 0:
            diamonds.append(outcome.ours.traffic / outcome.xla.traffic)
    worse = sum(each.is_worse for each in outcomes)
    declined = sum(each.is_declined for each in outcomes)
    mean = geometric_mean(each.ours.seconds / each.xla.seconds for each in outcomes)
    print(f"Of {len(outcomes)} programs, {worse} are worse than under jax.jit, and {declined} have a declined fusion.")
    if arguments.values:
        print(f"At a small size, {wrong} have wrong values.")
    print(f"Estimated time over jax.jit's, geometric mean: {mean:.2f}")
    traffic = geometric_mean(diamonds) if diamonds else 0
    if diamonds:
        print(f"The diamonds' traffic over jax.jit's, geometric mean: {traffic:.2f} (at most {MOST_MEAN_TRAFFIC})")
    return int(worse > 0 or wrong > 0 or traffic > MOST_MEAN_TRAFFIC)


if __name__ == "__main__":
    sys.exit(main())
