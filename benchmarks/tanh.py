"""`python -m benchmarks.tanh`: each tanh path's error and speed-up, on the attached GPU."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import fusion
from fusion.runtime.timing import seconds_per_call

_ROW = 1024


def inputs_for(dtype: type) -> np.ndarray:
    """Every finite 16-bit value, or every 257th f32."""
    bits = np.arange(0, 2**32, 257, np.uint32) if dtype == jnp.float32 else np.arange(2**16, dtype=np.uint16)
    values = bits.view(dtype)
    values = values[np.isfinite(values.astype(np.float32))]
    return np.resize(values, (-(-values.size // _ROW), _ROW))


def tanh_in_a_kernel(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The diamond is there only to pull the tanh into a fusion."""
    y = jnp.tanh(x)
    return y, y - y.max(-1, keepdims=True)


def capped_softmax(scores: jax.Array) -> jax.Array:
    return jax.nn.softmax(50 * jnp.tanh(scores / 50))


def errors(dtype: type, **options: bool) -> tuple[str, float, float]:
    """The path taken, its worst absolute error, and its worst relative error on results that are not subnormal."""
    x, fused = inputs_for(dtype), fusion.jit(tanh_in_a_kernel, **options)
    exact = np.tanh(x.astype(np.float64))
    error = np.abs(np.asarray(fused(x)[0]).astype(np.float64) - exact)
    normal = np.abs(exact) >= float(jnp.finfo(dtype).tiny)
    return fused.explain(x).fusions[0].tanh[0].path, error.max(), (error[normal] / np.abs(exact[normal])).max()


def main() -> None:
    if jax.default_backend() != "gpu":
        sys.exit("This measures hardware, so it needs an attached GPU.")
    print(f"Timed on {jax.devices()[0].device_kind}; the speed-up is of a capped softmax of 65536x2048 over jax.jit.\n")
    print("| dtype | Path | Absolute error | Relative error | Speed-up |\n| --- | --- | --- | --- | --- |")
    for dtype in (jnp.float32, jnp.float16, jnp.bfloat16):
        scores = jax.random.normal(jax.random.key(0), (65536, 2048), dtype)
        for fast_math in (False, True):
            path, absolute, relative = errors(dtype, fast_math=fast_math)
            xla, ours = (
                seconds_per_call(lambda f=f, x=scores: f(x), jax.block_until_ready)
                for f in (jax.jit(capped_softmax), fusion.jit(capped_softmax, fast_math=fast_math))
            )
            print(f"| {dtype.__name__} | {path} | {absolute:.1e} | {relative:.1e} | {xla / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
