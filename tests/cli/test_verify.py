from dataclasses import replace

import pytest

from fusion.runtime import gpu
from fusion.verify import verify
from tests.hlo.samples import ALL_REDUCE, FIXTURES, diamond


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "attached_architecture", lambda: None)


def test_a_right_kernel_passes_and_says_where_it_ran(cli):
    outcome = cli("verify", FIXTURES / "softmax.hlo")
    assert outcome.status == 0 and "1 of 1 kernels match XLA" in outcome.out
    assert "not on a GPU" in outcome.out and "modelled" not in outcome.out


@pytest.mark.parametrize(("right", "wrong"), [("tl.exp2(", "tl.exp("), ("columns < 40", "columns < 41")])
def test_a_planted_fault_exits_1(cli, monkeypatch, right, wrong):
    def emit_faulty(*arguments, emit=verify.emit_kernel):
        kernel = emit(*arguments)
        assert right in kernel.source
        return replace(kernel, source=kernel.source.replace(right, wrong))

    monkeypatch.setattr(verify, "emit_kernel", emit_faulty)
    outcome = cli("verify", FIXTURES / "softmax.hlo")
    assert outcome.status == 1 and "MISMATCH" in outcome.out and "0 of 1 kernels" in outcome.out


def test_a_fast_tanh_is_said_to_be_modelled(cli):
    outcome = cli("verify", FIXTURES / "capped_softmax.hlo", "--fast-math")
    assert outcome.status == 0 and "tanh.approx" in outcome.out and "modelled, not run" in outcome.out


def test_nothing_to_verify(cli, saved):
    outcome = cli("verify", saved(diamond(ALL_REDUCE)))
    assert outcome.status == 0 and "nothing to verify" in outcome.out
