import gc
import importlib.util
import os
from pathlib import Path

import pytest

# The tests' programs are small, so XLA would spend far longer on their machine code than in it. These flags leave its
# HLO passes, and so what is counted from a compile, as they are.
QUICK_COMPILES = (
    "--xla_backend_optimization_level=0",
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",  # jaxlib 0.12 has only the new ones
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_gpu_disable_gpuasm_optimizations",
)


def pytest_addoption(parser):
    parser.addoption("--update-goldens", action="store_true", help="rewrite the golden files and generated docs")
    parser.addoption("--corpus", type=Path, metavar="DIR", help="a folder of real HLO; see BUILD.md")
    parser.addoption("--exhaustive", action="store_true", help="add the tests marked exhaustive")
    parser.addoption("--random-cases", type=int, metavar="N", help="cases for each property-based test")
    parser.addoption("--gpu", action="store_true", help="let JAX use the attached GPU, and run the GPU tests")


def pytest_configure(config):
    gc.set_threshold(200_000)  # JAX's heap is large, and slow to search for cycles
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, on the other workers' cores
    os.environ["PYTHONWARNINGS"] = "error:compiler error"  # our `filterwarnings`, for the processes that tests start
    if not config.getoption("--gpu"):
        import jax

        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")  # a folder's conftest.py may have imported JAX already
        os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILES))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import jax

        if jax.default_backend() != "gpu":
            pytest.skip("needs an attached GPU, JAX's plugin for it, and --gpu")
    needs_plugin = item.get_closest_marker("offline_gpu") or item.get_closest_marker("simulated")
    if needs_plugin and not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs XLA:GPU's compiler: make offline-gpu")
    if item.get_closest_marker("corpus") and not item.config.getoption("--corpus"):
        pytest.skip("needs --corpus")


@pytest.fixture
def golden(request):
    """Compares text with a file, or with --update-goldens writes it there."""

    def check(path, text):
        if request.config.getoption("--update-goldens"):
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8"), "if the change is intended: make goldens"

    return check
