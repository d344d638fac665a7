import pytest

from benchmarks import train_step


@pytest.mark.offline_gpu
def test_the_llama_step_moves_less_and_needs_less_scratch():
    theirs, ours = (train_step.step_cost(jit, train_step.Model()) for jit in train_step.JITS.values())
    assert ours.traffic <= 0.92 * theirs.traffic
    assert ours.scratch <= 0.85 * theirs.scratch
