"""A scheduled region to a Python module of Triton functions."""

from collections.abc import Sequence

from fusion.emit.attention import attention_functions
from fusion.emit.body import Setting
from fusion.emit.code import Identifiers
from fusion.emit.convolution import convolution_functions
from fusion.emit.helpers import helpers_for
from fusion.emit.kernel import ENABLE_FP_FUSION, Buffer, Kernel, Launch
from fusion.emit.loops import Loops
from fusion.emit.operations import Operations
from fusion.hlo import dtypes, reducers
from fusion.hlo.builder import Builder
from fusion.hlo.errors import FusionError
from fusion.hlo.ir import Instruction
from fusion.hlo.literals import format_scalar
from fusion.hlo.reducers import combiner_of
from fusion.hlo.shape import Shape
from fusion.region.axes import COLUMN, ROW, Digit, Space, flatten
from fusion.region.region import Region
from fusion.schedule.choose import choose_schedule
from fusion.schedule.schedule import Kind, Schedule
from fusion.schedule.sweeps import Sweeps
from fusion.target.devices import Device
from fusion.target.support import is_triton_supported_instruction

_IMPORTS = "import triton\nimport triton.language as tl"
_LIBDEVICE_IMPORT = "\nfrom triton.language.extra import libdevice"


def emit_kernel(label: str, region: Region, schedule: Schedule, device: Device) -> Kernel:
    """`label` names the functions. Every instruction must be one that the support table accepts."""
    for instruction in region.body.instructions:
        if not (decision := is_triton_supported_instruction(instruction, device)):
            raise FusionError(f"cannot emit {instruction.name}: {decision.reason}")
    names = Identifiers()
    operands = [Buffer(names.fresh(value.name, "_ptr"), value.shape) for value in region.body.parameters]
    results = [Buffer(names.fresh(value.name, "_ptr"), value.shape) for value in region.body.results]
    functions = _functions(label, region, schedule, device, operands, results, names)
    launches = tuple(launch for launch, _ in functions)
    definitions = [_definition(launch, body) for launch, body in functions]
    text = "\n".join(definitions)
    sections = [
        _docstring(names.fresh(label), region.space, schedule, device, operands, results)
        + _IMPORTS
        + (_LIBDEVICE_IMPORT if "libdevice." in text else ""),
        *helpers_for(text),
        *definitions,
        _launcher(operands, results, launches),
    ]
    return Kernel("\n\n\n".join(sections) + "\n", tuple(operands), tuple(results), launches)


def _functions(
    label: str,
    region: Region,
    schedule: Schedule,
    device: Device,
    operands: Sequence[Buffer],
    results: Sequence[Buffer],
    names: Identifiers,
) -> list[tuple[Launch, list[str]]]:
    floats = [result.shape.dtype for result in region.body.results if result.shape.dtype in dtypes.FLOATS]
    operations = Operations(device, narrow_results=bool(floats) and set(floats) <= dtypes.NARROW_FLOATS)
    read = dict(zip(region.body.parameters, operands, strict=True))
    if region.contractions:
        setting = Setting(
            region, schedule, operations, read, dict(zip(region.body.results, results, strict=True)), names
        )
        return (convolution_functions if region.convolution else attention_functions)(label, setting)
    plan = Sweeps(region, online=schedule.kind is not Kind.RESIDENT)
    written: dict[Instruction, Buffer] = {}
    unfinished = []
    for result, buffer in zip(region.body.results, results, strict=True):
        if (reduce := plan.partial_reduction(result)) is None:
            written[result] = buffer
            continue
        shape = Shape(reduce.shape.dtype, (schedule.partials(region, reduce), reduce.shape.size))
        written[reduce] = Buffer(names.fresh(reduce.name, "_partials_ptr"), shape)
        unfinished.append((reduce, buffer))
    functions = Loops(label, Setting(region, schedule, operations, read, written, names), plan).functions()
    for reduce, buffer in unfinished:
        finish = _finishing_region(reduce, written[reduce].shape, buffer.shape.dtype)
        schedule = choose_schedule(finish, device)
        functions += _functions("finish", finish, schedule, device, [written[reduce]], [buffer], names)
    return functions


def _finishing_region(reduce: Instruction, partials: Shape, dtype: str) -> Region:
    """Reduces partials[count, width] over its first axis: a region like any other, with the axes exchanged."""
    count, width = partials.dims
    combiner, builder = combiner_of(reduce), Builder()
    values = builder.parameter(0, partials, "partials")
    start = builder.scalar(partials.dtype, format_scalar(reducers.neutral_value(combiner, partials.dtype)))
    total = builder.reduce(values, start, [0], reducers.make_reducer(combiner, partials.dtype))
    result = builder.convert(total, dtype)
    across, along = flatten([(Digit(COLUMN, count),)]), flatten([(Digit(ROW, width),)])
    maps = {values.name: (across, along), start.name: (), total.name: (along,), result.name: (along,)}
    return Region(Space(width, count), builder.build("finish", result), maps)


def _definition(launch: Launch, body: list[str]) -> str:
    parameters = [buffer.name for buffer in launch.inputs + launch.outputs]
    parameters += [f"{name}: tl.constexpr" for name in launch.configs[0].constants]
    return "\n".join(["@triton.jit", f"def {launch.function}({', '.join(parameters)}):", *body])


def _docstring(
    label: str,
    space: Space,
    schedule: Schedule,
    device: Device,
    operands: Sequence[Buffer],
    results: Sequence[Buffer],
) -> str:
    lines = [f'"""{label}: {space.rows} rows of {space.columns}, {schedule.kind}, for {device.name}.', ""]
    lines += [f"reads  {buffer.name}: {buffer.shape}" for buffer in operands]
    lines += [f"writes {buffer.name}: {buffer.shape}" for buffer in results]
    return "\n".join([*lines, '"""', "", ""])


def _launcher(operands: Sequence[Buffer], results: Sequence[Buffer], launches: Sequence[Launch]) -> str:
    """Makes the module runnable alone, on torch tensors or anything else that Triton takes."""
    scratch = [buffer for launch in launches for buffer in launch.outputs if buffer not in results]
    parameters = [buffer.name for buffer in (*operands, *results)] + ["allocate"] * bool(scratch)
    lines = [f"def launch({', '.join(parameters)}):"]
    if scratch:
        lines.append('    """`allocate(shape, dtype_name)` returns scratch memory on the device."""')
    lines += [f'    {b.name} = allocate({b.shape.dims}, "{dtypes.numpy_name(b.shape.dtype)}")' for b in scratch]
    for launch in launches:
        config = launch.configs[0]
        options = {**config.constants, **config.options, "enable_fp_fusion": ENABLE_FP_FUSION}
        arguments = [buffer.name for buffer in launch.inputs + launch.outputs]
        arguments += [f"{key}={value}" for key, value in options.items()]
        lines.append(f"    {launch.function}[({config.programs},)]({', '.join(arguments)})")
    return "\n".join(lines)
