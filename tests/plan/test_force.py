"""`force` overrules the cost model, in every front end."""

import jax
import jax.numpy as jnp

import fusion
from fusion.cli.main import main, parse_arguments
from tests.products.checks import module_of

ARGUMENTS = jax.ShapeDtypeStruct((1024, 32768), jnp.float32), jax.ShapeDtypeStruct((1024,), jnp.int32)


def centred_and_picked(x, rows):
    return (x - x.mean(1, keepdims=True))[rows] * 2


def test_a_region_that_loses_is_fused_on_request(tmp_path):
    module = module_of(centred_and_picked, *ARGUMENTS)
    assert not fusion.explain(module).fusions
    assert len(fusion.explain(module, force=True).fusions) == 1
    assert "kind=kCustom" in str(fusion.rewrite(module, force=True))
    assert len(fusion.jit(force=True)(centred_and_picked).explain(*ARGUMENTS).fusions) == 1
    file = tmp_path / "model.hlo"
    file.write_text(str(module))
    assert main(parse_arguments(["fusion", "explain", str(file), "--force", "--expect-fused", "1"])) == 0
