from tests.jax_api.conftest import launches, quick_cpu_compiles  # noqa: F401
