from tests.jax_api.conftest import quick_cpu_compiles  # noqa: F401 (an autouse fixture)
