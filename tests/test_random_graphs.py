"""Random graphs under each schedule, against NumPy. `--random-cases 2000` is the long run."""

import numpy as np
import pytest

import fusion
from fusion.hlo import reducers
from fusion.plan.pipeline import plan_module
from fusion.runtime.arrays import numpy_dtype
from fusion.runtime.compile import compile_launch
from fusion.schedule.schedule import Kind
from tests.graphs import BINARY, UNARY, Graph
from tests.kernels import KINDS, kernel_of, run_fused

BATCH = 20
ELEMENTWISE = {**UNARY, **BINARY, "exponential": np.exp, "divide": np.divide, "log": np.log, "select": np.where}


def pytest_generate_tests(metafunc):
    if "first_seed" in metafunc.fixturenames:
        metafunc.parametrize("first_seed", range(0, metafunc.config.getoption("--random-cases") or 60, BATCH))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_random_graphs_keep_their_values(first_seed):
    kinds_run = set()
    for seed in range(first_seed, first_seed + BATCH):
        graph, extended = Graph(seed), Graph(seed, np.longdouble)
        fusion.parse(str(fusion.rewrite(graph.module)))  # the verifier accepts the rewritten module
        for kind in KINDS:
            run = run_fused(graph.module, graph.inputs, kind, evaluate=by_numpy)
            kinds_run |= {fused.schedule.kind for fused in run.plan.fusions}
            for got, in_f64, accurate in zip(run.results, graph.expected, extended.expected, strict=True):
                # Where a graph cancels, NumPy's own f64 can be off; but only f64 says what overflows or underflows.
                want = np.where(np.abs(accurate - got) < np.abs(in_f64 - got), accurate, in_f64).astype(np.float64)
                scale = np.abs(want[np.isfinite(want)]).max(initial=1)
                message = f"seed {seed}, {kind}"
                np.testing.assert_allclose(got, want, rtol=1e-8, atol=1e-9 * scale, err_msg=message, strict=True)
    assert kinds_run == set(KINDS)


@pytest.mark.parametrize(
    ("seed", "kind", "dtype", "device"),
    [(35, "split", "f64", "sm_90"), (1, "streamed", "bf16", "gfx942"), (2, "resident", "f16", "sm_80")],
)
def test_random_graphs_compile(seed, kind, dtype, device):
    module, device = fusion.parse(str(Graph(seed).module).replace("f64", dtype)), fusion.get_device(device)
    kernels = [kernel_of(fused, device) for fused in plan_module(module, device, Kind(kind)).fusions]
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
            case "reduce":
                result = BINARY[reducers.combiner(instruction)].reduce(operands[0], axes, initial=operands[1])
            case _ if opcode in ELEMENTWISE:
                result = ELEMENTWISE[opcode](*operands)
            case _:
                pytest.fail(f"the rewrite left a {opcode} that the graph did not have")
    return np.asarray(result).astype(numpy_dtype(instruction.shape.dtype))
