from tests.jax_api.conftest import launches  # noqa: F401
