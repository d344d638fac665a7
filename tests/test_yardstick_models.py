"""The steps of real models that lie beside the folder given with --corpus, at small sizes, against `jax.jit`."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.simulated.harness import Compiled, Interpreted

pytestmark = [pytest.mark.corpus, pytest.mark.exhaustive]

LAYER = (32, 48, 4, 2, 16)
SIZES = {
    "language_head": {"batch": 2, "length": 12, "width": 32, "words": 150},
    "pretraining": {"batch": 2, "length": 24, "sizes": LAYER, "words": 150},
    "pretraining, nothing checkpointed": {"batch": 2, "length": 24, "sizes": LAYER, "words": 150, "remat": False},
    "decoding": {"batch": 2, "context": 80, "sizes": LAYER, "words": 150},
    "diffusion_transformer": {"batch": 2, "length": 24, "width": 32, "heads": 2, "layers": 1},
    "preference_loss": {"batch": 4, "length": 12, "width": 32, "words": 150},
    "contrastive_loss": {"pairs": 40, "width": 32},
    "expert_layer": {"tokens": 32, "width": 32, "hidden": 16, "experts": 16, "chosen": 2},
    "batch_norm_block": {"images": 2, "side": 4, "channels": 16},
}


@pytest.fixture
def models(request, monkeypatch):
    folder = request.config.getoption("--corpus") / "../yardstick"
    if not folder.is_dir():
        pytest.skip(f"there is no {folder}")
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module("models")


def arguments_for(name, types):
    generator = np.random.default_rng(0)

    def draw(each):
        if each.dtype == np.int32:
            return generator.integers(0, 40, each.shape, np.int32)
        values = generator.standard_normal(each.shape) / 4
        return np.asarray(values if each.ndim > 1 else 1 + values, each.dtype)

    arguments = list(jax.tree.map(draw, types))
    if name.startswith("pretraining"):  # second moments, and two sequences packed into each row
        arguments[2] = jax.tree.map(lambda moment: np.abs(moment) / 1000, arguments[2])
        arguments[1], arguments[4] = jax.tree.map(np.zeros_like, arguments[1]), np.sort(1 + arguments[4] % 2)
    if name == "language_head":
        arguments[3] = np.abs(arguments[3])
    return arguments


def distances(results, wanted):
    """For each result, relative and in the Euclidean norm."""
    pairs = zip(
        *([np.asarray(x, np.float64) for x in jax.tree.leaves(each)] for each in (results, wanted)), strict=True
    )
    return np.array([np.linalg.norm(got - want) / (np.linalg.norm(want) or 1) for got, want in pairs])


def widened(arguments):
    return jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == jnp.bfloat16 else x, arguments)


@pytest.mark.parametrize("name", SIZES)
def test_in_full_f32_the_interpreter_gives_the_same(name, models, monkeypatch):
    monkeypatch.setattr(models, "bf16", jnp.float32)
    function, types = getattr(models, name.partition(",")[0])(**SIZES[name])
    arguments = widened(arguments_for(name, types))
    with jax.default_matmul_precision("highest"):
        fused = Interpreted(function, *arguments)
        assert fused.patterns and distances(fused(), jax.jit(function)(*arguments)).max() < 1e-4


@pytest.mark.parametrize("runner", [Interpreted, pytest.param(Compiled, marks=pytest.mark.simulated)])
@pytest.mark.parametrize("name", SIZES)
def test_in_bf16_it_is_about_as_close_to_f32_as_jax_jit(name, runner, models, monkeypatch):
    """The rule of the benchmark on a GPU: within 1% of `jax.jit`, or at most twice as far from the program in f32."""
    build = getattr(models, name.partition(",")[0])
    function, types = build(**SIZES[name])
    arguments = arguments_for(name, types)
    fused = runner(function, *arguments, always_tune=False)
    ours, theirs = fused(), jax.jit(function)(*arguments)
    monkeypatch.setattr(models, "bf16", jnp.float32)
    jax.clear_caches()
    exact = jax.jit(build(**SIZES[name])[0])(*widened(arguments))
    is_close = (distances(ours, theirs) <= 0.01) | (distances(ours, exact) <= 2 * distances(theirs, exact))
    assert fused.patterns and is_close.all(), (distances(ours, exact), distances(theirs, exact))
