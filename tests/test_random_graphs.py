"""Random graphs under each schedule, against NumPy. `--random-cases 2000` is the long run."""

import math

import numpy as np
import pytest

import fusion
from fusion.compat.arrays import numpy_dtype
from fusion.hlo import reducers
from fusion.hlo.dots import sides
from fusion.hlo.ir import past_views
from fusion.passes.simplify import simplify
from fusion.plan.pipeline import plan_module
from fusion.runtime.compile import compile_launch
from fusion.schedule.tiling import Kind
from tests.graphs import BINARY, UNARY, DotGraph, Graph, assert_values
from tests.kernels import KINDS, kernel_of, run_fused

BATCH = 20
ELEMENTWISE = {**UNARY, **BINARY, "exponential": np.exp, "divide": np.divide, "log": np.log, "select": np.where}


def pytest_generate_tests(metafunc):
    if "first_seed" in metafunc.fixturenames:
        metafunc.parametrize("first_seed", range(0, metafunc.config.getoption("--random-cases") or 60, BATCH))


@pytest.mark.slow
def test_random_graphs_keep_their_values(first_seed):
    kinds_run = set()
    for seed in range(first_seed, first_seed + BATCH):
        kinds_run |= {fused.schedule.kind for fused in checked(Graph, seed, KINDS)}
    assert kinds_run == set(KINDS)


@pytest.mark.slow
def test_random_graphs_with_dots_keep_their_values(first_seed):
    with_attention = 0
    for seed in range(first_seed, first_seed + BATCH):
        with_attention += any(fused.pattern == "attention" for fused in checked(DotGraph, seed, [KINDS[seed % 3]]))
    assert with_attention >= BATCH / 3


def checked(graph_type, seed, kinds):
    """The graph's fusions under these schedules, once they have given its values."""
    graph, fusions = graph_type(seed), []
    fusion.parse(str(fusion.rewrite(graph.module)))  # the verifier accepts the rewritten module
    if graph.final_length > 1:
        assert_final_diamond_fuses(graph, f"seed {seed}")
    for kind in kinds:
        run = run_fused(graph.module, graph.inputs, kind, evaluate=by_numpy)
        assert_values(run.results, graph_type, seed, kind)
        fusions += run.plan.fusions
    return fusions


def assert_final_diamond_fuses(graph, message):
    """Or that the report names what is in the way, which only another kernel or a look-alike's axes may be."""
    # `simplify` may replace the reduction by an earlier twin, so its name is found from the result.
    statistic = past_views(simplify(graph.module).entry.results[0]).operands[1]
    while statistic.opcode != "reduce":
        statistic = statistic.operands[0]
    report = fusion.explain(graph.module)
    if not any(statistic.name in fused.instructions for fused in report.fusions):
        (missed,) = (each for each in report.missed if each.instruction == statistic.name)
        assert missed.code in ("axis-mismatch", "outside-dependency") and missed.blocker and missed.reason, message
        assert graph.is_look_alike or any(missed.blocker in each.instructions for each in report.fusions), message


@pytest.mark.parametrize(
    ("seed", "kind", "dtype", "device"),
    [(35, "split", "f64", "sm_90"), (1, "streamed", "bf16", "gfx942"), (2, "resident", "f16", "sm_80")],
)
def test_random_graphs_compile(seed, kind, dtype, device):
    module, device = fusion.parse(str(Graph(seed).module).replace("f64", dtype)), fusion.get_device(device)
    kernels = [kernel_of(fused) for fused in plan_module(module, device, Kind(kind)).fusions]
    assert kernels
    for kernel in kernels:
        for launch in kernel.launches:
            assert launch.function in compile_launch(kernel, launch, launch.configs[0], device).assembly


def by_numpy(instruction, operands):
    """What is left between the kernels. XLA would take a compile for each."""
    opcode, dims, axes = instruction.opcode, instruction.shape.dims, instruction.dimensions
    with np.errstate(all="ignore"):
        match opcode:
            case "constant":
                result = float(instruction.literal)
            case "iota":
                result = np.indices(dims)[instruction.integers("iota_dimension")[0]]
            case "broadcast":
                added = tuple(axis for axis in range(len(dims)) if axis not in axes)
                result = np.broadcast_to(np.expand_dims(operands[0], added), dims)
            case "reshape" | "convert":
                result = operands[0].reshape(dims)
            case "transpose":
                result = operands[0].transpose(axes)
            case "reverse":
                result = np.flip(operands[0], axes)
            case "compare":
                result = operands[0] > operands[1]
            case "dot":
                left, right = map(as_matrices, operands, sides(instruction))
                result = (left @ right.mT).reshape(dims)
            case "reduce":
                result = BINARY[reducers.combiner(instruction)].reduce(operands[0], axes, initial=operands[1])
            case _ if opcode in ELEMENTWISE:
                result = ELEMENTWISE[opcode](*operands)
            case _:
                pytest.fail(f"the rewrite left a {opcode} that the graph did not have")
    return np.asarray(result).astype(numpy_dtype(instruction.shape.dtype))


def as_matrices(operand, side):
    groups = side.batch, side.free, side.contracted
    sizes = [math.prod(operand.shape[axis] for axis in group) for group in groups]
    return operand.transpose(sum(groups, ())).reshape(sizes)
