"""The shape that an instruction's operands imply, for the opcodes that fusion reasons about."""

from collections.abc import Callable, Sequence

from fusion.hlo import dtypes, opcodes
from fusion.hlo.ir import Computation, Instruction
from fusion.hlo.shape import Shape


class ShapeError(Exception):
    """The operands or attributes of an instruction do not go together."""


def infer_shape(instruction: Instruction) -> Shape | None:
    """None where the operands do not settle the shape, or we do not know the opcode."""
    expected = opcodes.arity(instruction.opcode)
    if expected is not None and len(instruction.operands) != expected:
        raise ShapeError(f"takes {expected} operand(s), not {len(instruction.operands)}")
    if instruction.opcode in _RULES:
        return _RULES[instruction.opcode](instruction)
    return _elementwise(instruction) if instruction.opcode in opcodes.ELEMENTWISE else None


def agree(a: Shape, b: Shape) -> bool:
    """Equal but for layout; a dynamic dimension agrees with any."""
    return a is b or (
        a.dtype == b.dtype
        and same_dims(a, b)
        and len(a.elements) == len(b.elements)
        and all(map(agree, a.elements, b.elements))
    )


def same_dims(a: Shape, b: Shape) -> bool:
    return a.dims == b.dims or bool(a.dynamic_dims or b.dynamic_dims)


def check_axes(axes: Sequence[int], shape: Shape) -> None:
    for axis in axes:
        if not 0 <= axis < shape.rank:
            raise ShapeError(f"axis {axis} is out of range for {shape.without_layout()}")
    if len(set(axes)) != len(axes):
        raise ShapeError("names an axis twice")


def callee(instruction: Instruction, attribute: str, arguments: Sequence[Shape]) -> Computation:
    """The computation under `attribute`, once it is known to take `arguments`."""
    if len(instruction.called.get(attribute, ())) != 1:
        raise ShapeError(f"needs one computation in {attribute}=")
    computation = instruction.called[attribute][0]
    parameters = [parameter.shape for parameter in computation.parameters]
    if len(parameters) != len(arguments) or not all(map(agree, parameters, arguments)):
        takes = Shape.tuple_of(parameters).without_layout()
        given = Shape.tuple_of(arguments).without_layout()
        raise ShapeError(f"'{computation.name}' takes {takes} but is given {given}")
    return computation


def _elementwise(instruction: Instruction) -> Shape | None:
    opcode = instruction.opcode
    shapes = [operand.shape for operand in instruction.operands]
    if opcode == "copy":
        return shapes[0]
    if not all(shape.is_array for shape in shapes):
        raise ShapeError("takes arrays only")
    main = shapes[1] if opcode in ("select", "clamp") else shapes[0]
    for position, shape in enumerate(shapes):
        may_be_scalar = (opcode == "clamp" and position != 1) or (opcode == "select" and position == 0)
        if opcode == "select" and position == 0:
            typed = shape.dtype == "pred"
        else:
            typed = shape.dtype == main.dtype or opcode == "stochastic-convert" or _mixed_floats(shape, main)
        if not typed or not (same_dims(shape, main) or (may_be_scalar and not shape.dims)):
            raise ShapeError(f"operand shapes disagree: {shape.without_layout()} and {main.without_layout()}")
    if opcode in ("compare", "is-finite"):
        return main.with_dtype("pred")
    if opcode in ("convert", "bitcast-convert", "stochastic-convert", "complex"):
        return None
    if opcode in ("abs", "real", "imag") and main.dtype in dtypes.COMPLEX:
        return main.with_dtype(f"f{dtypes.bits(main.dtype) // 2}")
    return main


def _mixed_floats(a: Shape, b: Shape) -> bool:
    """XLA allows these inside some of its own fusions."""
    return a.dtype in dtypes.FLOATS and b.dtype in dtypes.FLOATS


def _reduce(instruction: Instruction) -> Shape:
    shapes = [operand.shape for operand in instruction.operands]
    count = len(shapes) // 2
    if not count or len(shapes) % 2 or not all(shape.is_array for shape in shapes):
        raise ShapeError("takes arrays, and then an initial value for each")
    if "dimensions" not in instruction.attributes:
        raise ShapeError("needs dimensions=")
    inputs = shapes[:count]
    inits = shapes[count:]
    axes = instruction.dimensions
    if not all(same_dims(shape, inputs[0]) for shape in inputs):
        raise ShapeError("its arrays differ in shape")
    check_axes(axes, inputs[0])
    reducer = callee(instruction, "to_apply", inits + inits)
    if not agree(reducer.root.shape, inits[0] if count == 1 else Shape.tuple_of(inits)):
        raise ShapeError(f"'{reducer.name}' returns {reducer.root.shape}, not the type of the initial value")
    dims = tuple(size for axis, size in enumerate(inputs[0].dims) if axis not in axes)
    results = [Shape(init.dtype, dims) for init in inits]
    return results[0] if count == 1 else Shape.tuple_of(results)


def _transpose(instruction: Instruction) -> Shape:
    shape = instruction.operands[0].shape
    order = instruction.dimensions
    check_axes(order, shape)
    if len(order) != shape.rank:
        raise ShapeError(f"dimensions= must name each of the {shape.rank} axes")
    return Shape(shape.dtype, tuple(shape.dims[axis] for axis in order))


def _tuple_element(instruction: Instruction) -> Shape:
    shape = instruction.operands[0].shape
    index = instruction.integers("index")
    if len(index) != 1 or not 0 <= index[0] < len(shape.elements):
        raise ShapeError(f"index= must name an element of {shape.without_layout()}")
    return shape.elements[index[0]]


def _call(instruction: Instruction) -> Shape:
    return callee(instruction, "to_apply", [operand.shape for operand in instruction.operands]).root.shape


def _while(instruction: Instruction) -> Shape:
    state = [instruction.operands[0].shape]
    callee(instruction, "condition", state)
    return callee(instruction, "body", state).root.shape


_RULES: dict[str, Callable[[Instruction], Shape]] = {
    "call": _call,
    "get-tuple-element": _tuple_element,
    "reduce": _reduce,
    "transpose": _transpose,
    "tuple": lambda instruction: Shape.tuple_of(operand.shape for operand in instruction.operands),
    "while": _while,
}
