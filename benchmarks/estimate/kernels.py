"""The kernels of a compiled program, ours and XLA's alike, from its optimised HLO and from XLA's dump."""

import codecs
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fusion.bench.xla_traffic import bytes_moved, launched
from fusion.hlo.ir import Instruction
from fusion.hlo.parser import parse
from fusion.hlo.shape import Shape
from tests.ptxsim.calls import decode

_DIMS = r"[\[{](\d+), (\d+), (\d+)[\]}]"
_THUNK = re.compile(
    rf"^\s*(\d+): k\w*Kernel .*?\] (?:kernel=)?(\w+).*?{_DIMS}.*?{_DIMS}.*?(?:memory: |bytes=)(\d+)", re.M
)


class Launch(NamedTuple):
    ptx: str
    name: str  # of the entry in the PTX
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int
    scalars: dict[int, int]  # the bits of each parameter that is not a pointer, by position
    description: str = ""  # of the autotuning configuration


class Kernel(NamedTuple):
    name: str
    times: int  # that it runs
    arrays: list[Shape]  # its operands, then its results
    traffic: int  # bytes across its boundary
    launches: list[
        Launch
    ]  # one for each autotuning configuration; none for a product of XLA's, a library call or a copy
    flops: int = 0  # of a product of XLA's, where one in TF32 counts twice
    is_ours: bool = False


def dump_options(folder: Path) -> dict[str, object]:
    """The `compiler_options` that leave in `folder` what `kernels_of` needs: optimised code, whatever XLA_FLAGS say."""
    return {
        "xla_dump_to": str(folder),
        "xla_dump_emitter_re": "^(ptx|llvm)$",
        "xla_backend_optimization_level": 3,
        "xla_gpu_disable_gpuasm_optimizations": False,
    }


def kernels_of(optimised_hlo: str, folder: Path) -> Iterator[Kernel]:
    emitted = _emitted_by_xla(folder)
    for instruction, times in launched(parse(optimised_hlo).entry):
        arrays = [array for each in (*instruction.operands, instruction) for array in _arrays(each.shape)]
        kernel = Kernel(instruction.name, times, arrays, bytes_moved(instruction), [])
        if "triton_kernel_call" in instruction.attributes.get("custom_call_target", ""):
            launches = _triton_launches(instruction.attributes["backend_config"])
            yield kernel._replace(name=launches[0].name, launches=launches, is_ours=True)
        elif flops := product_flops(
            instruction
        ):  # with no GPU to tune on, XLA gives its products tiles that it never would
            yield kernel._replace(flops=flops)
        else:
            yield kernel._replace(launches=emitted.get(instruction.name, []))


def _triton_launches(backend_config: str) -> list[Launch]:
    text = backend_config[backend_config.index('"') + 1 : backend_config.rindex('"')]
    if backend_config.startswith("{"):  # MLIR's escapes, where the older call has C's
        text = re.sub(r"\\(\\|\w\w)", lambda found: found[0] if found[1] == "\\" else rf"\x{found[1]}", text)
    launches = []
    for each in decode(codecs.decode(text, "unicode_escape").encode("latin-1"))[1]:
        scalars = {position: value for position, value in enumerate(each.parameters) if isinstance(value, int)}
        threads = 32 * each.warps
        launches.append(Launch(each.ptx, each.name, each.grid, threads, each.shared_bytes, scalars, each.description))
    return launches


def _emitted_by_xla(folder: Path) -> dict[str, list[Launch]]:
    """By the name of the instruction. Equal instructions share one kernel."""
    texts = (file.read_text("utf-8") for file in folder.glob("*.ptx"))
    ptx = {name: text for text in texts for name in re.findall(r"\.entry (\w+)", text)}
    thunks, metadata = (
        next(folder.glob(f"*.thunk_{each}.txt")).read_text("utf-8") for each in ("sequence", "metadata")
    )
    owners = {int(number): name for name, number in re.findall(r'annotation: "(.*)"\s+thunk_id: (\d+)', metadata)}
    launches = {}
    for number, name, *figures in _THUNK.findall(thunks):
        *dims, shared_bytes = map(int, figures)
        if name in ptx:
            launches[owners[int(number)]] = [
                Launch(ptx[name], name, tuple(dims[:3]), math.prod(dims[3:]), shared_bytes, {})
            ]
    return launches


def product_flops(instruction: Instruction) -> int:
    """Of a kernel of XLA's. One in TF32 counts twice."""
    if instruction.opcode == "fusion":
        return sum(map(product_flops, instruction.callees[0].instructions))
    attributes = instruction.attributes
    if labels := re.search(r"_(\w+)->", attributes.get("dim_labels", "")):
        filters = instruction.operands[1].shape
        depth = filters.size // filters.dims[labels[1].index("o")]
    elif axes := re.search(r'lhs_contracting_dimensions":\[(.*?)\]', attributes.get("backend_config", "")):
        depth = math.prod(instruction.operands[0].shape.dims[int(axis)] for axis in re.findall(r"\d+", axes[1]))
    elif instruction.opcode == "dot":
        depth = math.prod(
            instruction.operands[0].shape.dims[axis] for axis in instruction.integers("lhs_contracting_dims")
        )
    else:
        return 0
    return 2 * _arrays(instruction.shape)[0].size * depth * (2 if instruction.operands[0].shape.dtype == "f32" else 1)


def _arrays(shape: Shape) -> list[Shape]:
    return [shape] if shape.is_array else [array for element in shape.elements for array in _arrays(element)]
