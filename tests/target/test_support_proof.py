"""The support table against the compiler and against the values. `--exhaustive` runs all of it."""

import multiprocessing
import os
import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from fusion.compat.arrays import numpy_dtype
from fusion.hlo import dtypes
from fusion.hlo.errors import FusionError
from fusion.hlo.module import Module
from fusion.runtime.interpret import interpret
from fusion.schedule.tiling import Tile
from fusion.target.devices import SUPPORTED, get_device
from fusion.target.support import is_triton_supported_instruction
from fusion.target.table import STORABLE
from fusion.verify.references import in_float64
from fusion.verify.xla import compile_reference
from tests.entries import DIMS, SIDE, TYPES, Entries, kernel_of
from tests.tables import sampled

MAIN_DEVICES = ("sm_80", "sm_90", "gfx942")
STORABLE_TYPES = sorted(STORABLE)
# Not correctly rounded on a GPU. Everything else must match bit for bit, but for a NaN's payload.
APPROXIMATE = """
    acos acosh asin asinh atan2 atanh cbrt cosh cosine erf exp2 exponential exponential-minus-one fma log
    log-plus-one log2 logistic power rsqrt sine sinh tan tanh
"""
NUMPY = {
    **{name: getattr(np, name) for name in ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "sinh", "tanh")},
    "exponential-minus-one": np.expm1,
    "log-plus-one": np.log1p,
}


def pytest_generate_tests(metafunc):
    chooser = random.Random(3)
    if "compiled_types" in metafunc.fixturenames:
        samples = {name: ("f32", chooser.choice(STORABLE_TYPES)) for name in MAIN_DEVICES}
        rests = [(name, tuple(sorted(STORABLE - set(types)))) for name, types in samples.items()]
        dependent = (*sorted(STORABLE & dtypes.FLOATS), "--dependent")
        others = [(name, dependent) for name in SUPPORTED if name not in MAIN_DEVICES]
        cases = sampled([*rests, *others], [*samples.items(), chooser.choice(others)])
        metafunc.parametrize(("device", "compiled_types"), cases)
    if "value_type" in metafunc.fixturenames:
        cases = [(name, dtype) for name in MAIN_DEVICES for dtype in STORABLE_TYPES]
        cases = [(name, dtype) for name, dtype in cases if Entries(dtype).supported(get_device(name))]
        sample = [("sm_90", "f32"), ("sm_90", "bf16"), *chooser.sample(cases, 4)]
        metafunc.parametrize(("device", "value_type"), sampled(cases, sample))


def test_supported_entries_compile_without_a_diagnostic(device, compiled_types):
    # In a child, because LLVM may abort or stall, or print an error and carry on.
    command = [sys.executable, "-m", "tests.entries", device, *compiled_types]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=400)
    assert (done.returncode, done.stderr) == (0, "")
    counts = dict(line.split() for line in done.stdout.splitlines())
    assert list(counts) == [dtype for dtype in compiled_types if dtype in TYPES]
    assert any(map(int, counts.values()))


@pytest.fixture(scope="module")
def default_xla():
    """A process without the tests' XLA_FLAGS, under which XLA has no clamp of pred and a rougher cube root."""
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, XLA_FLAGS=""), ProcessPoolExecutor(1, spawn) as process:
        yield process


def test_supported_entries_give_the_values_of_hlo(device, value_type, default_xla):
    assert default_xla.submit(mismatches, value_type, get_device(device), interpret).result() == {}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", STORABLE_TYPES)
def test_supported_entries_give_the_values_of_hlo_on_the_gpu(dtype):
    from fusion.runtime import gpu

    device = get_device(gpu.attached_architecture())
    if not Entries(dtype).supported(device):
        pytest.skip(f"{device} has no {dtype}")
    assert mismatches(dtype, device, lambda kernel, inputs: gpu.run_on_gpu(kernel, inputs, 0, device=device), 16) == {}


@pytest.mark.parametrize("device", [*MAIN_DEVICES, "sm_70", "sm_75"])
def test_the_emitter_refuses_what_the_table_refuses(device):
    device, refused = get_device(device), 0
    for dtype in TYPES:
        entries = Entries(dtype)
        for label, entry in entries.by_label.items():
            if not is_triton_supported_instruction(entry, device):
                refused += 1
                with pytest.raises(FusionError, match="cannot emit"):
                    kernel_of(entries.region([label]), device, Tile(8, 32, 2))
    assert refused > 3000


def mismatches(dtype, device, run, ulps=4):
    entries, found = Entries(dtype), {}
    labels = entries.supported(device)
    region, inputs = entries.region(labels), operands(dtype)
    ours = run(kernel_of(region, device, Tile(32, 32, 4)), inputs)
    xla = compile_reference(Module.of(region.body))(inputs)
    wide = compile_reference(Module.of(in_float64(region.body)))(inputs) if dtype in dtypes.WIDE_FLOATS else xla
    with np.errstate(all="ignore"):
        for label, got, exact, accurate in zip(labels, ours, xla, wide, strict=True):
            if label == "power" and dtype in dtypes.INTEGERS:
                wrong = got != integer_power(*inputs[:2])
            elif dtype in dtypes.FLOATS and label in (*APPROXIMATE.split(), "divide", "reduce add", "reduce multiply"):
                want = NUMPY[label](inputs[0].astype(np.float64)) if label in NUMPY else accurate
                wrong = ~is_close(got, want.astype(got.dtype), ulps * (1 + 3 * label.startswith("reduce")))
            else:
                wrong = ~is_identical(
                    got, exact, zero_has_sign=not {"maximum", "minimum", "clamp"} & set(label.split())
                )
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0])
                found[label] = f"{[str(values[at]) for values in inputs[:3]]} gave {got[at]}, XLA {exact[at]}"
    return found


def operands(dtype):
    """x and y hold every pair of the interesting values; z has rows that are ordinary, and some that are not."""
    generator, numpy_type = np.random.default_rng(0), numpy_dtype(dtype)
    if dtype == "pred":
        values = np.arange(SIDE) % 2 == 0
        z = np.concatenate([np.ones((1, SIDE)), np.zeros((1, SIDE)), generator.integers(2, size=(SIDE - 2, SIDE))])
    elif dtype in dtypes.INTEGERS:
        least, greatest = dtypes.integer_range(dtype)
        special = [least, least + 1, greatest, greatest - 1, 0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 65, 100]
        special += [value % (greatest + 1) if least == 0 else value for value in (-1, -2, -3, -7, -64)]
        ordinary = generator.integers(least, greatest, SIDE - len(special), dtype=numpy_type)
        values = np.concatenate([np.array(special, numpy_type), ordinary])
        z = generator.integers(least, greatest, DIMS, dtype=numpy_type) | numpy_type.type(1)
    else:
        top = float(ml_dtypes.finfo(numpy_type).max)
        special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, 3, top, -top, 1e-3, 0.0137]
        special += [127.5, -129, 255.9, 464, 465, 61440, 2.0**31, -(2.0**63), 0.49999997]
        with np.errstate(all="ignore"):
            values = np.array([*special, *generator.normal(size=SIDE - len(special))]).astype(numpy_type)
        z = generator.uniform(0.5, 1.5, DIMS)
        z[:3, -1] = np.nan, np.inf, -np.inf
    x, y = np.meshgrid(values, values, indexing="ij")
    return [x, y, z.astype(numpy_type), generator.random(DIMS) < 0.5]


def integer_power(base, exponent):
    """With Python's integers: XLA looks at only the low bits of an exponent."""

    def one(a, b):
        return pow(a, b, 2**64) if b >= 0 else (a ** (b % 2) if abs(a) == 1 else 0) % 2**64

    powers = [one(int(a), int(b)) for a, b in zip(base.flat, exponent.flat, strict=True)]
    return np.array(powers, np.uint64).astype(base.dtype).reshape(base.shape)


def is_identical(got, want, zero_has_sign):
    if got.dtype.kind in "biu":
        return got == want
    got, want = flushed(got), flushed(want)
    same_sign = (np.signbit(got) == np.signbit(want)) | (not zero_has_sign)
    return ((got == want) & same_sign) | (np.isnan(got) & np.isnan(want))


def is_close(got, want, ulps):
    limits = ml_dtypes.finfo(got.dtype)
    got, want = got.astype(np.float64), want.astype(np.float64)
    return np.isclose(got, want, rtol=ulps * float(limits.eps), atol=2 * float(limits.tiny), equal_nan=True)


def flushed(values):
    """XLA:CPU flushes the subnormals of f32 and f64, and so of bf16."""
    wide = values.astype(np.float64)
    least = np.finfo(np.float64 if values.dtype == np.float64 else np.float32).tiny
    return np.where(np.abs(wide) < least, wide * 0, wide)
