"""The numerics rule, for whole programs."""

import jax
import numpy as np

import fusion
from fusion.hlo.ir import reachable_computations
from fusion.verify.tolerance import compare
from fusion.verify.xla import compile_reference

_EVERY_ROUNDING = {"xla_allow_excess_precision": False}


def references(function, arguments):
    """The results as written, and in float64."""
    baseline = jax.jit(function, compiler_options=_EVERY_ROUNDING)(*arguments)
    with jax.enable_x64():
        exact = jax.jit(function)(*(x if x.dtype.kind == "i" else x.astype(np.float64) for x in arguments))
    return [[np.asarray(leaf) for leaf in jax.tree.leaves(results)] for results in (baseline, exact)]


def assert_within_the_rule(got, wanted):
    for ours, baseline, exact in zip(map(np.asarray, jax.tree.leaves(got)), *wanted, strict=True):
        assert (ours.shape, ours.dtype) == (baseline.shape, baseline.dtype)
        assert compare(*np.atleast_1d(ours, baseline, exact), float(np.finfo(np.float32).eps)).worst <= 1


def chunked(function, limit, **options):
    return fusion.jit(function, strict=True, max_intermediate_bytes=limit, compiler_options=_EVERY_ROUNDING, **options)


def module_of(function, arguments):
    return fusion.parse(jax.jit(function, keep_unused=True).lower(*arguments).as_text("hlo"))


def run_rewritten(module, limit, arguments):
    """From its text, as another tool would read it."""
    rewritten = fusion.parse(str(fusion.rewrite(module, max_intermediate_bytes=limit)))
    return rewritten, compile_reference(rewritten)(arguments)


def instructions(module):
    return [each for computation in reachable_computations(module.entry) for each in computation.instructions]
