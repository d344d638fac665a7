"""What only an attached GPU can show: that the custom calls run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fusion
from tests.jax_api.support import assert_same, cross_entropy, normal, rms_norm_backward, triton_calls

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", [(512, 1000), (256, 128256)])
def test_a_gradient_written_over_the_logits(shape):
    step, logits, labels = jax.value_and_grad(cross_entropy), normal(*shape), np.arange(shape[0], dtype=np.int32)
    compiled = fusion.jit(step, strict=True, donate_argnums=0).lower(logits, labels).compile()
    assert any("output_to_operand_aliasing" in call.attributes for call in triton_calls(compiled))
    for _ in range(2):
        assert_same(compiled(jnp.array(logits), labels), jax.jit(step)(logits, labels))


def test_an_autotuned_backward_pass_on_every_attached_device():
    rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
    arrays = [normal(1024 * jax.device_count(), 1024, seed=seed) for seed in range(2)]
    arguments = *jax.device_put(arrays, rows), normal(1024)
    compiled = fusion.jit(rms_norm_backward, strict=True).lower(*arguments).compile()
    assert triton_calls(compiled)
    assert_same(compiled(*arguments), jax.jit(rms_norm_backward)(*arguments))
