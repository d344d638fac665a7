"""Every entry of the support table as an instruction, and many entries as one kernel.

As a program, `python -m tests.entries DEVICE DTYPE... [--dependent]` compiles them.
"""

import sys

from fusion.emit.emitter import emit_kernel
from fusion.hlo import dtypes, opcodes, reducers
from fusion.hlo.builder import Builder
from fusion.hlo.ir import post_order
from fusion.hlo.literals import format_scalar
from fusion.hlo.shape import Shape
from fusion.region.axes import COLUMN, ROW, Digit
from fusion.region.region import Region
from fusion.schedule.schedule import Schedule
from fusion.schedule.tiling import Kind, Tile, Tiling
from fusion.target import table
from fusion.target.devices import get_device
from fusion.target.support import is_triton_supported_instruction

SIDE = 31  # not a power of two, so that every tile has padding
DIMS = (SIDE, SIDE)
TYPES = sorted(dtypes.ARRAY_TYPES)
_MAPS = {2: ((Digit(ROW, SIDE),), (Digit(COLUMN, SIDE),)), 1: ((Digit(ROW, SIDE),),), 0: ()}
_OWN_FORM = {"convert", "bitcast-convert", "compare", "select", "reduce-precision", "is-finite"}


class Entries:
    """The instructions for one element type, supported or not, by label."""

    def __init__(self, dtype):
        self.builder = builder = Builder()
        shape, mask = Shape(dtype, DIMS), Shape("pred", DIMS)
        x, y, z = (builder.parameter(number, shape, name) for number, name in enumerate("xyz"))
        self.parameters = [x, y, z, condition := builder.parameter(3, mask, "condition")]
        self.by_label = entries = {}
        for opcode in sorted(opcodes.ELEMENTWISE - _OWN_FORM):
            entries[opcode] = builder.add(opcode, shape, *(x, y, z)[: opcodes.arity(opcode)])
        entries["select"] = builder.add("select", shape, condition, x, y)
        entries["is-finite"] = builder.add("is-finite", mask, x)
        for direction in ("EQ", "NE", "LT", "LE", "GT", "GE"):
            entries[f"compare {direction}"] = builder.add("compare", mask, x, y, direction=direction)
        for exponent, mantissa in ((8, 7), (5, 10), (4, 3), (11, 2), (5, 52)):
            bits = {"exponent_bits": str(exponent), "mantissa_bits": str(mantissa)}
            entries[f"reduce-precision e{exponent}m{mantissa}"] = builder.add("reduce-precision", shape, x, **bits)
        for target in TYPES:
            entries[f"convert to {target}"] = builder.add("convert", Shape(target, DIMS), y)
            entries[f"bitcast-convert to {target}"] = builder.add("bitcast-convert", Shape(target, DIMS), y)
        entries["iota"] = builder.add("iota", shape, iota_dimension="1")
        for view in ("reshape", "bitcast"):
            entries[view] = builder.add(view, shape, x)
        entries["transpose"] = builder.add("transpose", shape, x, dimensions="{0,1}")
        for literal in _constants(dtype):
            entries[f"constant {literal}"] = builder.splat(dtype, literal, DIMS)
        for combiner in reducers.COMBINERS:
            start = builder.scalar(dtype, format_scalar(reducers.neutral_value(combiner, dtype)))
            entries[f"reduce {combiner}"] = builder.reduce(z, start, [1], reducers.make_reducer(combiner, dtype))

    def supported(self, device, only_device_dependent=False):
        return [
            label
            for label, entry in self.by_label.items()
            if all(is_triton_supported_instruction(part, device) for part in (entry, *entry.operands))
            and (not only_device_dependent or _depends_on_device(entry, label))
        ]

    def region(self, labels):
        results = [self.by_label[label] for label in labels]
        builder = Builder(instruction.name for instruction in self.builder.instructions)
        builder.instructions += post_order([*self.parameters, *results], lambda value: value.operands)
        maps = {instruction.name: _MAPS[instruction.shape.rank] for instruction in builder.instructions}
        return Region(builder.build("entries", builder.tuple_of(results)), maps)


def kernel_of(region, device, tile):
    return emit_kernel("entries", Schedule.of(region, device, Tiling(Kind.RESIDENT, (tile,))))


def _constants(dtype):
    if dtype in dtypes.INTEGERS:
        return map(str, dtypes.integer_range(dtype))
    if dtype in dtypes.FLOATS:
        return ("-0.0", "0.375", "nan", *(["-inf", "0.1"] if dtype not in dtypes.F8 else []))
    return ("true", "false") if dtype == "pred" else ()


def _depends_on_device(entry, label):
    types = {value.shape.dtype for value in (entry, *entry.operands)}
    return any(types & gap.types and (gap.opcodes is None or gap.opcodes & set(label.split())) for gap in table.GAPS)


def _compile_all(name, *arguments):
    from fusion.runtime.compile import compile_launch

    device = get_device(name, fast_math=True)
    batch = 8 if (name, device.triton_version) == ("gfx1250", (3, 6)) else 100  # see the limits in docs/support.md
    for dtype in (argument for argument in arguments if argument in TYPES):
        entries = Entries(dtype)
        labels = entries.supported(device, "--dependent" in arguments)
        for first in range(0, len(labels), batch):
            kernel = kernel_of(entries.region(labels[first : first + batch]), device, Tile(8, 32, 2))
            compile_launch(kernel, kernel.launches[0], kernel.launches[0].configs[0], device)
        print(dtype, len(labels), flush=True)


if __name__ == "__main__":
    _compile_all(*sys.argv[1:])
