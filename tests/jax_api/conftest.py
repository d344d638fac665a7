import pytest


@pytest.fixture(autouse=True)
def quick_cpu_compiles(request):
    """These programs are tiny, so optimising their machine code would be most of the tests' time."""
    import jax

    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", not request.node.get_closest_marker("offline_gpu"))
    yield
    jax.config.update("jax_disable_most_optimizations", before)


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
