"""Running each kernel against XLA on the instructions that it replaces."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fusion.emit.emitter import emit_kernel
from fusion.emit.kernel import Kernel
from fusion.hlo import dtypes
from fusion.hlo.ir import Module
from fusion.match.region import Region
from fusion.passes.plan import Fusion, Plan
from fusion.runtime.arrays import Array, from_storage, numpy_dtype, to_storage
from fusion.runtime.interpret import KernelFault
from fusion.runtime.references import in_float64, with_approximate_tanh
from fusion.runtime.samples import Sample, draw
from fusion.runtime.shrink import shrink_rows
from fusion.runtime.tolerance import compare
from fusion.runtime.xla import compile_reference
from fusion.schedule.schedule import ceil_div

Runner = Callable[[Kernel, Sequence[Array], int], list[Array]]  # kernel, operands, configuration

_MOST_ELEMENTS = 2**17
_MOST_FOR_ALL_ROUNDS = 2**19  # elements; longer rows run with two configurations only
_MOST_TILES = 24  # of rows; the interpreter takes milliseconds for each
_LEAST_ROWS = 3
_LEAST_SAMPLE = 16  # elements of each result, over all draws of one kind


@dataclass(frozen=True, slots=True)
class Verdict:
    rows: int  # that were run
    worst: float  # the greatest error, as a share of its tolerance
    mismatch: str = ""


def verify_plan(plan: Plan, run: Runner) -> Iterator[tuple[Fusion, Verdict]]:
    """Big regions run on fewer rows, with the same row length and schedule. Identical layers run once."""
    verdicts: dict[str, Verdict] = {}
    for fusion in plan.fusions:
        original = shrink_rows(fusion.match.region, _rows_to_run(fusion))
        kernel = emit_kernel(fusion.pattern, plan.kernel_region(original), fusion.schedule, plan.device)
        if kernel.source not in verdicts:
            verdicts[kernel.source] = verify_kernel(kernel, original, run, plan.device.fast_math)
        yield fusion, verdicts[kernel.source]


def verify_kernel(kernel: Kernel, original: Region, run: Runner, fast_math: bool = False) -> Verdict:
    """Each kind of sample goes through another of the kernel's configurations, until both are used up."""
    body, (rows, columns) = original.body, original.space
    baseline = compile_reference(Module.of(with_approximate_tanh(body) if fast_math else body))
    exact = compile_reference(Module.of(in_float64(body)))
    all_f64 = {instruction.shape.dtype for instruction in body.instructions} & dtypes.FLOATS == {"f64"}
    epsilon = float(np.finfo(numpy_dtype("f64" if all_f64 else "f32")).eps)
    smallest = min(result.shape.size for result in body.results)
    draws = min(ceil_div(_LEAST_SAMPLE, smallest), ceil_div(_MOST_ELEMENTS, rows * columns))
    generator, samples, worst = np.random.default_rng(0), list(Sample), 0.0
    rounds = max(len(samples), len(kernel.launches[0].configs)) if rows * columns <= _MOST_FOR_ALL_ROUNDS else 2
    for config in range(rounds):
        sample = samples[config % len(samples)]
        inputs = [[draw(p.shape, sample, columns, generator) for p in body.parameters] for _ in range(draws)]
        try:
            outputs = [_run_in_layout(kernel, each, run, config) for each in inputs]
        except KernelFault as fault:
            return Verdict(rows, np.inf, str(fault))
        sides = (outputs, [baseline(each) for each in inputs], [exact(each) for each in inputs])
        for index, result in enumerate(body.results):
            ours, xla, truth = (np.stack([results[index] for results in side]) for side in sides)
            comparison = compare(ours, xla, truth, epsilon)
            worst, at = max(worst, comparison.worst), comparison.index
            if not comparison.passed:
                found = f"{result.name}{list(at[1:])} is {ours[at]} on {sample} inputs"
                return Verdict(rows, worst, f"{found}; XLA gives {xla[at]}, and {truth[at]} in float64")
    return Verdict(rows, worst)


def _run_in_layout(kernel: Kernel, inputs: Sequence[Array], run: Runner, config: int) -> list[Array]:
    stored = [to_storage(values, buffer.shape) for values, buffer in zip(inputs, kernel.operands, strict=True)]
    results = zip(run(kernel, stored, config), kernel.results, strict=True)
    return [from_storage(values, buffer.shape) for values, buffer in results]


def _rows_to_run(fusion: Fusion) -> int:
    tile_rows = fusion.schedule.tiles[0].rows
    affordable = min(_MOST_ELEMENTS // fusion.region.space.columns, _MOST_TILES * tile_rows)
    return max(affordable, _LEAST_ROWS, 3 * tile_rows * fusion.schedule.row_steps)  # more than one program
