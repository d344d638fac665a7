"""The benchmark's row kernels, as the compiler sees them. `--exhaustive` compiles every workload."""

import re

import jax
import pytest

import fusion
from benchmarks.workloads import SUITES
from fusion.plan.pipeline import plan_module
from fusion.runtime.compile import compile_launch
from fusion.target.devices import architecture
from tests.kernels import kernel_of, lowered
from tests.tables import sampled

WORKLOADS = {workload.name: workload for suite in SUITES.values() for workload in suite}
ROW_KERNELS = [workload.name for suite in ("short", "rows") for workload in SUITES[suite]]
SHORT = [workload.name for workload in SUITES["short"]]
SAMPLE = ["capped causal softmax", "cross-entropy + grad 32000", "rms norm backward"]


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", sampled(ROW_KERNELS, SAMPLE))
    if "portable" in metafunc.fixturenames:
        metafunc.parametrize("portable", sampled(ROW_KERNELS, SHORT))


def kernel_for(name, device):
    workload = WORKLOADS[name]
    (found,) = plan_module(lowered(workload.function, *workload.arguments), device).fusions
    return kernel_of(found)


def test_every_configuration_suits_an_h100(name):
    device = fusion.get_device("sm_90")
    kernel = kernel_for(name, device)
    is_aligned = WORKLOADS[name].arguments[0].shape[-1] % 8 == 0
    for launch in kernel.launches:
        assert len(launch.configs) <= 4
        for config in launch.configs:
            compiled = compile_launch(kernel, launch, config, device)
            assert compiled.spilled_bytes == 0, config
            assert compiled.shared_bytes <= architecture(device).shared_kib * 1024
            if is_aligned and kernel.operands[0] in launch.inputs:
                assert re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", compiled.assembly), config


def test_a_single_row_is_stored_in_128_bits():
    device = fusion.get_device("sm_90")
    (found,) = plan_module(lowered(jax.nn.softmax, jax.ShapeDtypeStruct((1, 4096), "float32")), device).fusions
    kernel = kernel_of(found)
    ptx = compile_launch(kernel, kernel.launches[0], kernel.launches[0].configs[0], device).assembly
    assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.b32"}


@pytest.mark.parametrize("device", ["sm_80", "gfx942"])
def test_it_compiles_for_other_gpus(portable, device, capfd):
    device = fusion.get_device(device)
    kernel = kernel_for(portable, device)
    for launch in kernel.launches:
        assert launch.function in compile_launch(kernel, launch, launch.configs[0], device).assembly
    assert capfd.readouterr().err == ""


@pytest.mark.offline_gpu
def test_traffic_is_near_the_floor_after_xla(name):
    from fusion.bench.absent_gpu import compile_for_h100
    from fusion.bench.xla_traffic import compiled_cost

    workload = WORKLOADS[name]
    compiled = compile_for_h100(fusion.jit(workload.function, device="h100"), *workload.arguments)
    cost = compiled_cost(compiled)
    assert "triton_kernel_call" in compiled.as_text()
    assert cost.traffic <= workload.floor * (1.55 if name == "softmax 8x262144 f32" else 1.05)
    assert cost.scratch <= (16e6 if "entropy" in name else 64e6)
    assert cost.kernels == 1 or name not in SHORT
