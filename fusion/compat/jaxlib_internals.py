"""Every use of a private jaxlib name. JAX is imported only to run something: reading a file is quicker without."""

import importlib.util
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxlib import _hlo, _jax, xla_client

from fusion.hlo.errors import FusionError

if TYPE_CHECKING:  # ml_dtypes can take a second to import
    from fusion.compat.arrays import Array


def version() -> tuple[int, ...]:
    """That of jaxlib, which its CUDA plugins share."""
    from jaxlib.version import __version_info__

    return tuple(__version_info__)


def proto_to_text(proto: bytes) -> str:
    """The HLO text of a serialised HloModuleProto."""
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    text: str = _hlo.HloModule.from_serialized_hlo_module_proto(proto).to_string(options)
    return text


def text_to_proto(text: str) -> bytes:
    """What XLA's own parser reads."""
    proto: bytes = xla_parse(text).as_serialized_hlo_module_proto()
    return proto


def xla_parse(text: str) -> Any:
    return _hlo.hlo_module_from_text(text)


def stablehlo_to_text(stablehlo: bytes) -> str:
    """The HLO text of StableHLO text or bytecode."""
    return proto_to_text(_jax.mlir.mlir_module_to_xla_computation(stablehlo).as_serialized_hlo_module_proto())


def _text_to_stablehlo(text: str) -> str:
    with _refusals_as_errors():
        stablehlo: str = _jax.mlir.xla_computation_to_mlir_module(_hlo.XlaComputation(text_to_proto(text)))
    return stablehlo


@contextmanager
def _refusals_as_errors() -> Iterator[None]:
    """Our parser accepts some HLO that XLA does not, such as an instruction named `__debug__`."""
    try:
        yield
    except _jax.JaxRuntimeError as error:
        # Its lines and columns are those of the text that we handed it, which the user has never seen.
        found = re.search(r"error: (.*)", str(error))
        cause = found[1] if found else str(error).partition("\n")[0]
        raise FusionError(f"XLA refuses these instructions, so there is nothing to compare with: {cause}") from None


def lowering_to_hlo(text: str) -> Callable[..., Any]:
    """A lowering rule for a JAX primitive, which calls the entry of HLO text."""
    from jax.interpreters import mlir
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import func

    def lower(context: Any, *values: Any) -> Any:
        outer = context.module_context
        inserted = ir.Module.parse(_text_to_stablehlo(text))
        result_types = ir.SymbolTable(inserted.operation)["main"].type.results
        name = mlir.merge_mlir_modules(outer.module, "region", inserted, dst_symtab=outer.symbol_table)
        return func.CallOp(result_types, name, list(values)).results

    return lower


def compile_hlo_for_cpu(text: str) -> Callable[[Sequence["Array"]], list["Array"]]:
    """XLA:CPU's executable for HLO text, computing what the text says and nothing faster."""
    import jax

    stablehlo = _text_to_stablehlo(text)
    device = jax.local_devices(backend="cpu")[0]
    options: Any = xla_client.CompileOptions()
    # The algebraic simplifier changes values too: it makes `mask * NaN` zero.
    options.env_option_overrides = [
        ("xla_allow_excess_precision", False),
        ("xla_disable_hlo_passes", "algsimp"),
        ("xla_cpu_experimental_ynn_fusion_type", ""),  # that library crashes on some unsimplified programs
    ]
    options.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id]]))
    with _refusals_as_errors():
        executable = device.client.compile_and_load(stablehlo, xla_client.DeviceList((device,)), options)

    def run(arguments: Sequence["Array"]) -> list["Array"]:
        with jax.enable_x64(True):
            results = executable.execute([jax.device_put(argument, device) for argument in arguments])
            return [np.asarray(result) for result in results]

    return run


def op_sharding(tiles: "Array") -> Any:
    """XLA's sharding for device numbers that are indexed by the tile along each dimension and then by the copy."""
    proto = xla_client.OpSharding()
    if tiles.shape[-1] < tiles.size:
        proto.type = xla_client.OpSharding.Type.OTHER
        proto.replicate_on_last_tile_dim = tiles.shape[-1] > 1
        proto.tile_assignment_dimensions = tiles.shape if tiles.shape[-1] > 1 else tiles.shape[:-1]
        proto.tile_assignment_devices = tiles.ravel().tolist()
    return proto


def mark(value: Any, name: str, text: str) -> None:
    """Put an attribute, which XLA ignores, on the operation that makes an MLIR value."""
    from jaxlib.mlir import ir

    value.owner.attributes[name] = ir.StringAttr.get(text)


def donated_arguments(operands: Sequence[Any]) -> list[int] | None:
    """The numbers of the operands that the caller donates; None unless the program's entry is being lowered."""
    from jaxlib.mlir import ir

    function: Any = ir.InsertionPoint.current.block.owner
    if "sym_name" not in function.attributes or function.attributes["sym_name"].value != "main":
        return None
    attributes = list(function.attributes["arg_attrs"]) if "arg_attrs" in function.attributes else []
    arguments = zip(function.regions[0].blocks[0].arguments, attributes, strict=False)
    donated = {value for value, each in arguments if "tf.aliasing_output" in each or "jax.buffer_donor" in each}
    return [number for number, operand in enumerate(operands) if operand in donated]


def has_triton_call(platform: str) -> bool:
    """Whether JAX's plugin for `cuda` or `rocm` is installed."""
    from jaxlib import gpu_triton

    return getattr(gpu_triton, "_cuda_triton" if platform == "cuda" else "_hip_triton", None) is not None


def rocm_plugin_version() -> tuple[int, ...]:
    """AMD releases this plugin on its own schedule, so it can be older than jaxlib."""
    from jaxlib import gpu_triton

    package = getattr(gpu_triton, "_hip_triton").__name__.partition(".")[0]  # noqa: B009
    text = importlib.import_module(f"{package}.version").__version__
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


def cuda_wheel() -> str | None:
    """The folder in which JAX's CUDA plugin looks for the tools that pip installs; None without a plugin."""
    for plugin, folder in (("jax_cuda13_plugin", "cu13"), ("jax_cuda12_plugin", "cuda_nvcc")):
        if (spec := importlib.util.find_spec(plugin)) and spec.origin:
            return str(Path(spec.origin).parents[1] / "nvidia" / folder)
    return None
