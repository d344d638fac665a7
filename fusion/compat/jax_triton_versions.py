"""One way to call jax-triton, whose interface and side effects differ between 0.3 and 0.4."""

import inspect
import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jax

from fusion.compat import jaxlib_internals

_CACHE_VARIABLE = "TRITON_CACHE_DIR"


def uses_ffi() -> bool:
    """Whether jax-triton is 0.4 or later, which calls through XLA's FFI and aliases through refs."""
    return "out_type" in inspect.signature(_jax_triton().triton_call).parameters


def autotunes_safely() -> bool:
    """Whether autotuning leaves the program's data alone.

    Before 0.12.1, jaxlib tunes an FFI call while the program is being initialised, on the real buffers. XLA may have
    put the kernel's result in the memory of a donated argument that nothing has read yet, and tuning overwrites it.
    """
    return not uses_ffi() or jaxlib_internals.version() >= (0, 12, 1)


def triton_call(
    operands: Sequence[jax.Array],
    result_types: Sequence[jax.ShapeDtypeStruct],
    aliased: Sequence[int],
    compiler_options: Mapping[str, object],
    **arguments: Any,
) -> list[jax.Array]:
    """Trace one launch. Gives the results of `result_types`, then the new values of the `aliased` operands."""
    call = _jax_triton().triton_call
    if uses_ffi():
        passed: list[Any] = [jax.new_ref(x) if number in aliased else x for number, x in enumerate(operands)]
        results = call(*passed, out_type=result_types, backend_options=compiler_options, **arguments)
        return [*results, *(passed[number][...] for number in aliased)]
    types = [*result_types, *(operands[number] for number in aliased)]
    aliases = {number: result for result, number in enumerate(aliased, len(result_types))}
    return list(call(*operands, out_shape=types, input_output_aliases=aliases, **compiler_options, **arguments))


@cache
def _jax_triton() -> Any:
    """Imported late, because before 0.4 it refuses to load without a GPU plugin."""
    # Importing 0.3 empties the variable, after which `triton.compile` raises. Importing 0.4 deletes it.
    directory = os.environ.get(_CACHE_VARIABLE)
    try:
        import jax_triton
    finally:
        if directory is None:
            os.environ.pop(_CACHE_VARIABLE, None)
        else:
            os.environ[_CACHE_VARIABLE] = directory
    return jax_triton
