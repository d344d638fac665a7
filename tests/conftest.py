import importlib.util
import os
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--update-goldens", action="store_true", help="rewrite the golden files and generated docs")
    parser.addoption("--corpus", type=Path, metavar="DIR", help="a folder of real HLO; see BUILD.md")
    parser.addoption("--exhaustive", action="store_true", help="run whole tables, where the default is a sample")
    parser.addoption("--random-cases", type=int, metavar="N", help="cases for each property-based test")
    parser.addoption("--gpu", action="store_true", help="let JAX use the attached GPU, and run the GPU tests")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        os.environ["JAX_PLATFORMS"] = "cpu"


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
