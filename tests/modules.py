"""Comparing whole modules on XLA:CPU."""

import numpy as np

from fusion.compat.arrays import numpy_dtype
from fusion.hlo import dtypes
from fusion.verify.xla import compile_reference

# A fusion drops roundings that the original makes, so the two differ by the original's own error.
_RELATIVE_ERROR = {"f64": 1e-12, "f32": 1e-5, "f16": 1e-2, "bf16": 5e-2}


def random_inputs(module):
    generator, inputs = np.random.default_rng(0), []
    for parameter in module.entry.parameters:
        shape = parameter.shape
        values = (
            generator.normal(0, 0.3, shape.dims)
            if shape.dtype in dtypes.FLOATS
            else generator.integers(2, size=shape.dims)
        )
        inputs.append(np.asarray(values).astype(numpy_dtype(shape.dtype)))
    return inputs


def assert_same_values(original, rewritten):
    inputs = random_inputs(original)
    types = {i.shape.dtype for computation in original.computations for i in computation.instructions}
    allowed = max(error for dtype, error in _RELATIVE_ERROR.items() if dtype in types)
    wanted = compile_reference(original)(inputs)
    # A gradient that is zero in theory is all rounding error, so it is judged on the scale of the others.
    least_scale = 0.01 * max(
        np.abs(np.nan_to_num(want.astype(np.float64), posinf=0, neginf=0)).max() for want in wanted
    )
    for got, want in zip(compile_reference(rewritten)(inputs), wanted, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = got.astype(np.float64), want.astype(np.float64)
        scale = np.abs(want[np.isfinite(want)]).max(initial=least_scale)
        np.testing.assert_allclose(got, want, rtol=0, atol=allowed * scale)
