import pytest


@pytest.fixture
def launches(monkeypatch):
    """The kernels that the interpreter has run, so that a test cannot pass on XLA's values."""
    from fusion.jax_api import kernel_call

    kernels, interpret = [], kernel_call.interpret

    def recorded(kernel, operands):
        kernels.append(kernel)
        return interpret(kernel, operands)

    monkeypatch.setattr(kernel_call, "interpret", recorded)
    return kernels
