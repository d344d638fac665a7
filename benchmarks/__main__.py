"""`python -m benchmarks [SUITE ...]`: fusion beside jax.jit, as a Markdown table."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from statistics import geometric_mean

# Before JAX starts: leave memory for torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import measure
from benchmarks.workloads import SUITES, Workload

MOST_ERROR = 1e-2  # about two roundings to bf16


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; the default is all")
    suites = parser.parse_args().suites or list(SUITES)
    if unknown := set(suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}")
    if not importlib.util.find_spec("jax_plugins"):
        parser.error("needs XLA:GPU: JAX's plugin for your GPU, or without one `make offline-gpu`")
    report = print_times if jax.default_backend() == "gpu" else print_counts
    return max(report(suite, SUITES[suite]) for suite in suites)


def print_counts(suite: str, workloads: Sequence[Workload]) -> int:
    print(f"\n`{suite}`, counted from a compile for an absent H100 with jax {jax.__version__}. Nothing was timed.\n")
    print_header("Workload", "Schedule", "Kernels", "Traffic", "Scratch, MB", "With re-reads, estimated")
    gains = []
    for workload in workloads:
        (xla, ours, schedule, estimate), floor = measure.count(workload), workload.floor
        gains.append(xla.traffic / ours.traffic)
        traffic = f"{xla.traffic / floor:.2f}x → {ours.traffic / floor:.2f}x"
        scratch = f"{xla.scratch / 1e6:.0f} → {ours.scratch / 1e6:.0f}"
        print_row(
            workload.name, schedule, f"{xla.kernels} → {ours.kernels}", traffic, scratch, f"{estimate / floor:.2f}x"
        )
    print(f"\nXLA's traffic over ours, geometric mean: {geometric_mean(gains):.2f}x")
    return 0


def print_times(suite: str, workloads: Sequence[Workload]) -> int:
    bandwidth = measure.copy_bandwidth()
    device = jax.devices()[0].device_kind
    print(f"\n`{suite}`, timed on {device} with jax {jax.__version__}. A copy moves {bandwidth / 1e12:.2f} TB/s.\n")
    rivals = "Speed-up over jax.jit", "Over torch.compile", "Over cuDNN attention"
    print_header("Workload", "fusion, µs", *rivals, "Share of copy", "Error")
    times = []
    for workload in workloads:
        times.append(timed := measure.time(workload))
        ratios = (
            f"{rival / timed.ours:.2f}x" if rival else "not run" for rival in (timed.xla, timed.torch, timed.cudnn)
        )
        share = f"{workload.floor / timed.ours / bandwidth:.0%}"
        error = f"{timed.error:.0e}" + ("" if timed.error <= MOST_ERROR else " WRONG")
        print_row(workload.name, f"{timed.ours * 1e6:.0f}", *ratios, share, error)
    print(f"\nGeometric mean over jax.jit: {geometric_mean(t.xla / t.ours for t in times):.2f}x")
    if over_torch_all := [t.torch / t.ours for t in times if t.torch]:
        print(f"Geometric mean over torch.compile: {geometric_mean(over_torch_all):.2f}x")
    return int(not all(timed.error <= MOST_ERROR for timed in times))


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    sys.exit(main())
