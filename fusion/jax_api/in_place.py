"""Which results a kernel can write over its own operands."""

import ast
from collections.abc import Iterable

from fusion.emit.kernel import Buffer, Kernel, Launch
from fusion.hlo.ir import Instruction, post_order
from fusion.region.axes import storage_digits
from fusion.region.region import Region
from fusion.schedule.schedule import ceil_div
from fusion.target.devices import Device, architecture


def overwritten_operands(
    region: Region, kernel: Kernel, device: Device, candidates: Iterable[tuple[int, int]]
) -> dict[Buffer, Buffer]:
    """For each result that can take an operand's buffer, that operand. Candidates are (operand, result) numbers."""
    if region.contractions:  # their loads overlap
        return {}
    parameters, chosen = region.body.parameters, dict[Buffer, Buffer]()
    for operand, result in candidates:
        read, written = kernel.operands[operand], kernel.results[result]
        if (
            written not in chosen
            and read not in chosen.values()
            and _replaces_element_by_element(region, parameters[operand], region.body.results[result])
            and _is_read_first(region, kernel, read, written, device)
        ):
            chosen[written] = read
    return chosen


def _replaces_element_by_element(region: Region, operand: Instruction, result: Instruction) -> bool:
    """Whether each element is computed from the one at its own address, so that no store overtakes that load."""
    return (
        operand.shape.dtype == result.shape.dtype
        and region.space.is_full(region.map_of(operand))
        and storage_digits(operand.shape, region.map_of(operand)) == storage_digits(result.shape, region.map_of(result))
        and operand in post_order([result], lambda value: () if value.opcode == "reduce" else value.operands)
    )


def _is_read_first(region: Region, kernel: Kernel, read: Buffer, written: Buffer, device: Device) -> bool:
    writer = next(launch for launch in kernel.launches if written in launch.outputs)
    readers = [launch for launch in kernel.launches if read in launch.inputs]
    # The autotuner may pick any configuration, so all must be safe.
    warp_size, configs = architecture(device).warp_size, writer.configs
    # With fewer elements than threads, a second warp loads the same element, at a time of its own.
    has_one_reader = all(tile.rows * tile.columns >= tile.warps * warp_size for tile, _ in configs)
    if readers[-1:] != [writer] or not has_one_reader:
        return False
    loads = _lines_naming(kernel, writer, read)
    # Where programs share a row, a second load may be of a part that another program is overwriting.
    if any(programs > ceil_div(region.space.rows, tile.rows) for tile, programs in configs) and len(loads) > 1:
        return False
    return max(loads) < min(_lines_naming(kernel, writer, written))


def _lines_naming(kernel: Kernel, launch: Launch, buffer: Buffer) -> list[int]:
    """Read from the source, because that is the order that the GPU gets, whatever the schedule."""
    definitions = {node.name: node for node in ast.parse(kernel.source).body if isinstance(node, ast.FunctionDef)}
    nodes = ast.walk(definitions[launch.function])
    return [node.lineno for node in nodes if isinstance(node, ast.Name) and node.id == buffer.name]
