"""What `make gpu-check` runs, most valuable first.

A new workload or a new file of tests marked `gpu` becomes a step by itself. For anything else, add a `Step` to
`all_steps`.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks import measure, tanh, train_step
from benchmarks.suites import SUITES
from benchmarks.workloads import Workload

ROOT = Path(__file__).parents[2]
TESTS, COPY = "tests", "copy"
_FIRST_TESTS = "test_on_gpu.py"  # if no custom call runs, nothing else is worth reading
_MAIN_WORKLOAD = "cross-entropy + grad 128256"
_SHARE_MEMORY = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class Step(NamedTuple):
    """One result. `run` returns figures that JSON can hold, and fails by raising or by giving a true "wrong".

    It runs in another process, so it must be picklable. Steps with the same table and row share a line of the report.
    """

    table: str
    row: str
    run: Callable[[], dict[str, Any]]
    rival: str = ""

    @property
    def name(self) -> str:
        return f"{self.table}: {self.row}" + f", {self.rival}" * bool(self.rival)


def all_steps(tiny: bool) -> list[Step]:
    """With `tiny`, the same steps on a few elements, with interpreted kernels."""
    timed = {table: list(_timed(table, workloads, tiny)) for table, workloads in SUITES.items()}
    main = next(step for step in timed["rows"] if step.row == _MAIN_WORKLOAD)
    timed["rows"].remove(main)
    model = train_step.TINY if tiny else train_step.Model()
    return [
        *_tests(tiny),
        main,
        *timed.pop("blocks"),
        *timed.pop("steps"),
        *_chunked(tiny),
        Step(COPY, "bandwidth", partial(measure.time_copy, 2**12 if tiny else 2**30)),
        *timed.pop("rows"),
        *timed.pop("attention-backward"),
        *timed.pop("attention"),
        *_rivals("cuDNN", "time_cudnn", lambda workload: workload.cudnn_twin, tiny),
        Step("training step", "Llama", partial(train_step.time, model, interpret=tiny)),
        *(step for steps in timed.values() for step in steps),
        *_rivals("torch.compile", "time_torch", lambda workload: workload.torch_twin, tiny),
        *(
            Step("tanh", f"{dtype}{', fast' * fast}", partial(tanh.figures, jnp.dtype(dtype), fast, tiny))
            for dtype in tanh.TYPES
            for fast in (False, True)
        ),
    ]


def describe_device() -> dict[str, Any]:
    return {"platform": jax.default_backend(), "device": jax.devices()[0].device_kind}


def _tests(tiny: bool) -> list[Step]:
    files = [file for file in (ROOT / "tests").rglob("test_*.py") if "pytest.mark.gpu" in file.read_text("utf-8")]
    paths = [str(file.relative_to(ROOT)) for file in sorted(files, key=lambda file: (file.name != _FIRST_TESTS, file))]
    return [Step(TESTS, path, partial(_run_tests, path, tiny)) for path in paths]


def _run_tests(path: str, tiny: bool) -> dict[str, Any]:
    """The tests spend their time compiling small kernels, so several processes share the GPU."""
    command = [sys.executable, "-m", "pytest", "--gpu", "-m", "gpu", "-q", "--tb=short", "--color=no", path]
    command += ["-n", "0" if tiny else "auto", "--maxprocesses", "8"]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | _SHARE_MEMORY, stdout=subprocess.PIPE, text=True
    ) as process:
        outcome = ""
        for line in process.stdout or ():
            print(line, end="", flush=True)  # into the log now, in case time runs out
            outcome = line.strip() or outcome
    return {"outcome": outcome, "wrong": process.returncode != 0}


def _timed(table: str, workloads: Sequence[Workload], tiny: bool) -> Iterator[Step]:
    return (Step(table, w.name, partial(_measure, "time", table, w.name, tiny, interpret=tiny)) for w in workloads)


def _chunked(tiny: bool) -> Iterator[Step]:
    for name, limit in (("1 GiB", 2**8 if tiny else 2**30), ("256 MiB", 2**7 if tiny else 2**28)):
        run = partial(_measure, "time_chunked", "steps", "language head", tiny, limit=limit, interpret=tiny)
        yield Step("chunked loss", f"language head under {name}", run)


def _rivals(rival: str, measurement: str, has_twin: Callable[[Workload], object], tiny: bool) -> Iterator[Step]:
    for table, workloads in SUITES.items():
        for workload in filter(has_twin, workloads):
            yield Step(table, workload.name, partial(_measure, measurement, table, workload.name, tiny), rival)


def _measure(measurement: str, table: str, name: str, tiny: bool, **options: int) -> dict[str, Any]:
    """Takes the workload by name, because JAX's transformed functions cannot be pickled."""
    if measurement == "time_torch":
        os.environ.update(_SHARE_MEMORY)  # in time, since each rival starts in a new process
    workload = next(workload for workload in SUITES[table] if workload.name == name)
    return getattr(measure, measurement)(workload.shrunk() if tiny else workload, **options)
