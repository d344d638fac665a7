"""The GPT-2 example's model, tiny and with random weights. `.ci/examples` runs the pretrained one."""

import jax
import numpy as np

import fusion
from examples import gpt2

WIDTH, HEADS, VOCABULARY = 16, 2, 40


def random_weights():
    matrices = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    shapes = {f"h.0.{name}.weight": (rows * WIDTH, columns * WIDTH) for name, (rows, columns) in matrices.items()}
    shapes |= {f"{name}.weight": (WIDTH,) for name in ("h.0.ln_1", "h.0.ln_2", "ln_f")}
    shapes |= {name.replace("weight", "bias"): shape[-1:] for name, shape in shapes.items()}
    shapes |= {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (16, WIDTH)}
    generator = np.random.default_rng(0)
    return {name: generator.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}


def test_greedy_tokens_are_those_of_jax_jit():
    weights = random_weights()
    fused = fusion.jit(gpt2.next_log_probabilities, static_argnums=3, interpret=True, strict=True)
    report = fused.explain(weights, np.zeros(6, np.int32), 1, HEADS)
    assert len(report.fusions) == 5 and not report.missed
    want = gpt2.generate(jax.jit(gpt2.next_log_probabilities, static_argnums=3), weights, HEADS, [3, 1], 4)
    assert gpt2.generate(fused, weights, HEADS, [3, 1], 4) == want
