"""The emitted module as text."""

import ast
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import fusion
from fusion.kernel.names import Identifiers
from fusion.plan.pipeline import plan_module
from fusion.runtime.interpret import interpret
from fusion.runtime.loading import load_source
from fusion.verify.verify import verify_plan
from tests.kernels import KINDS, kernel_of, lowered
from tests.snippets import module

FIXTURES = Path(__file__).parents[2] / "hlo_fixtures"


@pytest.mark.parametrize("name", ["x'); import os; ('", "1st", "lambda", "tl", "ROWS", "_maximum", "é\n", "x_ptr", ""])
def test_a_name_from_the_input_becomes_a_plain_identifier(name):
    identifier = Identifiers().fresh(name)
    assert isinstance(ast.parse(identifier, mode="eval").body, ast.Name)
    assert identifier not in ("tl", "ROWS", "_maximum", "x_ptr")


@pytest.mark.parametrize("kind", KINDS)
def test_names_that_collide_with_ours_change_nothing(kind):
    hlo = module("""
        rows = f32[5,7] parameter(0)
        float = f32[] constant(-inf)
        in_columns = f32[5] reduce(rows, float), dimensions={1}, to_apply=maximum_f32, metadata={op_name="\\"\\"\\""}
        tl = f32[5,7] broadcast(in_columns), dimensions={0}
        rows_ptr = f32[5,7] subtract(rows, tl)
        ROOT start = f32[5,7] exponential(rows_ptr)
    """)
    ((_, verdict),) = verify_plan(plan_module(hlo, fusion.get_device(), kind), interpret)
    assert verdict.mismatch == ""


def test_identical_layers_have_identical_source():
    def layers(x, w):
        for _ in range(3):
            x = jax.nn.softmax(jnp.cumsum(x, 0) @ w)
        return x

    square = jax.ShapeDtypeStruct((16, 16), jnp.float32)
    fusions = plan_module(lowered(layers, square, square), fusion.get_device()).fusions
    assert len(fusions) == 3
    assert len({kernel_of(each).source for each in fusions}) == 1


def test_the_module_launches_itself():
    (found,) = plan_module(fusion.load(FIXTURES / "rms_norm_backward.hlo"), fusion.get_device()).fusions
    kernel = kernel_of(found)
    namespace = load_source(kernel.source)
    functions = {launch.function: mock.MagicMock() for launch in kernel.launches}
    with mock.patch.dict(namespace, functions):
        namespace["launch"](*(buffer.name for buffer in kernel.operands + kernel.results), lambda *_: "scratch")
    assert len(kernel.launches) == 2
    for launch in kernel.launches:
        config, by_grid = launch.configs[0], functions[launch.function].__getitem__
        by_grid.assert_called_once_with((config.programs,))
        names = [b.name if b in kernel.operands + kernel.results else "scratch" for b in launch.inputs + launch.outputs]
        by_grid.return_value.assert_called_once_with(
            *names,
            **config.constants,
            num_warps=config.tile.warps,
            num_stages=config.tile.stages,
            enable_fp_fusion=False,
        )
