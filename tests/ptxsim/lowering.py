"""Lowering a function for CUDA, and running that module on XLA:CPU. Every use of JAX, and of its internals, is here."""

import copy
import dataclasses
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src.lax.control_flow import loops
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from .calls import ArrayType, Call, decode
from .errors import Unsupported
from .launch import run_launch
from .machine import Counts
from .memory import Array

_TARGETS = ("triton_kernel_call", "triton_kernel_call_ffi")  # before jaxlib 0.12.1, and from it


def launches(jitted: Any, *specs: Any) -> list[Call]:
    """The module's Triton calls. Nothing runs, so `specs` may be `jax.ShapeDtypeStruct`s of any size.

    A call in a loop, or in a function that the module calls several times, is listed once.
    """
    return [_decode(operation) for operation in triton_operations(_lower(jitted, specs).compiler_ir())]


@dataclasses.dataclass
class _Run:
    config: int
    counts: Counts
    edit: Callable[[str], str] | None
    last_programs: int
    error: Exception | None = None


class Simulation:
    """A jitted function, lowered for CUDA and compiled once, whose Triton kernels run from their PTX.

    It takes a result of `jax.jit`, and its arguments or their `jax.ShapeDtypeStruct`s. `calls` lists its Triton calls,
    and `compiled` is the program around them, as XLA:CPU runs it.
    """

    def __init__(self, jitted: Any, *specs: Any) -> None:
        self.calls: list[Call] = []
        self._static = {number % len(specs) for number in jitted._jit_info.static_argnums if number < len(specs)}
        self._lock = threading.Lock()  # XLA runs independent callbacks at the same time
        self.compiled = _with_callbacks(_lower(jitted, specs), self._callback_for).compile()

    def __call__(
        self,
        *args: Any,
        config: int = 0,
        counts: Counts | None = None,
        edit: Callable[[str], str] | None = None,
        last_programs: int = 0,
    ) -> Any:
        """What the function returns. Raises `Fault` or `Unsupported`.

        Args:
            args: its arguments.
            config: which configuration of each autotuned call runs, modulo their number.
            counts: the run's launches, traffic and matrix operations are added to it.
            edit: changes each kernel's PTX before it runs, to plant a fault.
            last_programs: runs only that many programs of each launch, and leaves zeros where the others store.
        """
        self._run = _Run(config, counts or Counts(), edit, last_programs)
        dynamic = [arg for number, arg in enumerate(args) if number not in self._static]
        outputs = jax.block_until_ready(self.compiled(*dynamic))
        if self._run.error:
            raise self._run.error
        return outputs

    def _callback_for(self, operation: Any) -> Callable[..., tuple[Array, ...]]:
        self.calls.append(call := _decode(operation))

        def callback(*operands: Array) -> tuple[Array, ...]:
            run = self._run
            with self._lock:
                try:
                    if not run.error:
                        launch = call.configs[run.config % len(call.configs)]
                        launch = dataclasses.replace(launch, ptx=run.edit(launch.ptx)) if run.edit else launch
                        return run_launch(call, launch, operands, run.counts, run.last_programs)
                except Exception as error:  # XLA would keep only its text
                    run.error = error
            return tuple(np.zeros(shape, dtype) for shape, dtype in call.results)

        return callback


def simulate(jitted: Any, *args: Any, **options: Any) -> Any:
    """One run of a `Simulation`."""
    return Simulation(jitted, *args)(*args, **options)


def _lower(jitted: Any, args: tuple[Any, ...]) -> Any:
    # XLA:CPU aborts on the scan that JAX makes of a cumulative sum for CUDA, so that gets the portable form.
    with mock.patch.object(loops, "_is_supported_cumred", return_value=False, create=True):
        return jitted.trace(*args).lower(lowering_platforms=("cuda",))


def triton_operations(module: Any) -> list[Any]:
    found: list[tuple[str, Any]] = []

    def visit(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call":
            found.append((operation.attributes["call_target_name"].value, operation))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    if any(target == "CustomSPMDPartitioning" for target, _ in found):
        raise Unsupported("custom_partitioning lowers its kernels only as XLA compiles; use shard_map or explicit axes")
    return [operation for target, operation in found if target in _TARGETS]


def opaque_of(operation: Any) -> bytes:
    attributes = operation.attributes
    is_ffi = "mhlo.backend_config" in attributes
    opaque = attributes["mhlo.backend_config"]["opaque"] if is_ffi else attributes["backend_config"]
    return opaque.value_bytes


def _decode(operation: Any) -> Call:
    attributes = operation.attributes
    listed = attributes["output_operand_aliases"] if "output_operand_aliases" in attributes else []  # noqa: SIM401
    pairs = [stablehlo.OutputOperandAlias(alias) for alias in listed]
    aliases = {(pair.output_tuple_indices or [0])[0]: pair.operand_index for pair in pairs}
    operands, results = (tuple(_array_type(x.type) for x in each) for each in (operation.operands, operation.results))
    return Call(*decode(opaque_of(operation)), operands, results, aliases)


def _array_type(tensor: Any) -> ArrayType:
    name = str(tensor.element_type).lower()
    if name.startswith("f8"):
        return tuple(tensor.shape), np.dtype(f"float8_{name[2:]}")
    kind = name.rstrip("0123456789")
    spelled = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint"}[kind] + name[len(kind) :]
    return tuple(tensor.shape), np.dtype("bool" if name == "i1" else spelled)


def _with_callbacks(lowered: Any, callback_for: Callable[[Any], Callable[..., Any]]) -> Any:
    """A copy, because JAX caches lowerings, in which each Triton call is retargeted to a Python callback."""
    computation = copy.copy(lowered._lowering)
    callbacks = list(computation.compile_args["host_callbacks"])
    with computation._hlo.context:
        module = ir.Module.parse(computation._hlo.operation.get_asm())
        for operation in triton_operations(module):
            callbacks.append(callback_for(operation))
            attributes = operation.attributes
            attributes["call_target_name"] = ir.StringAttr.get("xla_ffi_python_cpu_callback")
            attributes["backend_config"] = ir.StringAttr.get("")
            attributes["mhlo.backend_config"] = ir.Attribute.parse(f"{{index = {len(callbacks) - 1} : ui64}}")
            if "api_version" in attributes:
                del attributes["api_version"]
    computation._hlo, computation._executable = module, None
    computation.compile_args = computation.compile_args | {"host_callbacks": callbacks}
    result = copy.copy(lowered)
    result._lowering = computation
    return result
