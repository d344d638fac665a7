"""The Triton expression for each elementwise HLO operation, with HLO's semantics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusion.emit.code import number, triton_type
from fusion.hlo import dtypes
from fusion.hlo.ir import Instruction
from fusion.hlo.literals import Scalar, splat_value
from fusion.target.devices import Device
from fusion.target.tanh import FAST_TANHF, LIBRARY, tanh_path

# In a template, {0} is the first operand, {T} the result's type, {U} and {S} the unsigned and the signed
# integer of its width, and {bits} that width.
_ANY = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "maximum": "_maximum({0}, {1})",
    "minimum": "_minimum({0}, {1})",
    "clamp": "_minimum(_maximum({1}, {0}), {2})",
    "abs": "tl.abs({0})",
    "select": "tl.where({0}, {1}, {2})",
    "bitcast-convert": "{0}.to({T}, bitcast=True)",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}
_PRED = _ANY | {
    "add": _ANY["or"],
    "maximum": _ANY["or"],
    "multiply": _ANY["and"],
    "minimum": _ANY["and"],
    "clamp": "({1} | {0}) & {2}",
    "not": "{0} == 0",
}
_INTEGER = _ANY | {
    "negate": "0 - {0}",
    "not": "{0} ^ tl.full((), -1, {S}).to({T})",
    "power": "_integer_power({0}, {1}, {bits})",
    "popcnt": "_population_count({0}.to({U})).to({T})",
    "count-leading-zeros": "({bits} - _bit_length({0}.to({U}))).to({T})",
    # A shift by the width or more is undefined on a GPU; in HLO it shifts everything out.
    "shift-left": "tl.where({1}.to({U}) < {bits}, {0} << ({1} & ({bits} - 1)), 0)",
    "shift-right-logical": "tl.where({1}.to({U}) < {bits}, {0}.to({U}) >> ({1}.to({U}) & ({bits} - 1)), 0).to({T})",
    "shift-right-arithmetic": "({0}.to({S}) >> tl.where({1}.to({U}) < {bits}, {1}, {bits} - 1).to({S})).to({T})",
}
_SIGNED = _INTEGER | {
    "divide": "_divide_signed({0}, {1}, {U})",
    "remainder": "_remainder_signed({0}, {1}, {U})",
    "sign": "({0} > 0).to({T}) - ({0} < 0).to({T})",
}
_UNSIGNED = _INTEGER | {
    "divide": "tl.where({1} == 0, tl.full((), -1, {S}).to({T}), {0} // tl.where({1} == 0, 1, {1}))",
    "remainder": "tl.where({1} == 0, {0}, {0} % tl.where({1} == 0, 1, {1}))",
}
_LIBDEVICE = {
    **{name: name for name in ("acos", "acosh", "asin", "asinh", "atanh", "cbrt", "cosh", "erf", "exp2")},
    **{name: name for name in ("log", "log2", "sinh", "tan")},
    "cosine": "cos",
    "sine": "sin",
    "exponential": "exp",
    "exponential-minus-one": "expm1",
    "log-plus-one": "log1p",
    "round-nearest-afz": "round",
    "round-nearest-even": "nearbyint",
}
_FLOAT = (
    _ANY
    | {opcode: f"libdevice.{function}({{0}})" for opcode, function in _LIBDEVICE.items()}
    | {
        "negate": "{0} * -1.0",  # Triton 3.6 negates as 0 - x, which loses the sign of zero
        "divide": "{0} / {1}",
        "remainder": "libdevice.fmod({0}, {1})",  # Triton's % is not exact
        "power": "libdevice.pow({0}, {1})",
        "atan2": "libdevice.atan2({0}, {1})",
        "fma": "tl.fma({0}, {1}, {2})",
        "floor": "tl.floor({0})",
        "ceil": "tl.ceil({0})",
        "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, {0}))",
        "is-finite": 'tl.abs({0}) < float("inf")',
        "logistic": "1.0 / (1.0 + libdevice.exp({0} * -1.0))",
        "sqrt": "tl.sqrt_rn({0})",
        "rsqrt": "tl.rsqrt({0})",
    }
)
_F64 = _FLOAT | {"sqrt": "tl.sqrt({0})", "rsqrt": "1.0 / tl.sqrt({0})"}
# tl.exp errs by about |x| ulps of f32, which a 16-bit result cannot show, and takes a third of the instructions.
_F32_FOR_NARROW_RESULTS = _FLOAT | {
    "exponential": "tl.exp({0})",
    "logistic": "1.0 / (1.0 + tl.exp({0} * -1.0))",
}

_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_SMALL_POWERS: dict[Scalar | None, str] = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    -1: "1.0 / {0}",
    -2: "1.0 / ({0} * {0})",
}
# Mantissa bits, exponent bias, the greatest finite pattern, NaN's pattern, and whether -0 exists.
_F8_FORMATS = {
    "f8e4m3fn": (3, 7, 0x7E, 0x7F, True),
    "f8e5m2": (2, 15, 0x7B, 0x7E, True),
    "f8e4m3fnuz": (3, 8, 0x7F, 0x80, False),
    "f8e5m2fnuz": (2, 16, 0x7F, 0x80, False),
}
_WIDE_FORMATS = {"f32": (8, 23), "f64": (11, 52)}  # exponent and mantissa bits


@dataclass(frozen=True, slots=True)
class Operations:
    device: Device
    narrow_results: bool  # no float result of the kernel is wider than 16 bits

    def expression(self, instruction: Instruction, operands: Sequence[str], in_pairs: bool = False) -> str:
        """`in_pairs` says that the operand is a block of at least two elements."""
        opcode, dtype = instruction.opcode, instruction.operands[-1].shape.dtype
        if opcode == "convert":
            return convert(operands[0], dtype, instruction.shape.dtype)
        if opcode == "compare":
            return f"{operands[0]} {_COMPARISONS[instruction.attributes['direction']]} {operands[1]}"
        if opcode == "reduce-precision":
            return _reduce_precision(instruction, operands[0])
        if opcode == "tanh":
            return self._tanh(operands[0], dtype, in_pairs)
        is_float_power = opcode == "power" and dtype in dtypes.FLOATS
        if is_float_power and (template := _SMALL_POWERS.get(splat_value(instruction.operands[1]))):
            return template.format(operands[0])
        return self.apply(opcode, instruction.shape.dtype if opcode == "bitcast-convert" else dtype, *operands)

    def apply(self, opcode: str, dtype: str, *operands: str) -> str:
        width = dtypes.bits(dtype)
        template = self._templates(dtype)[opcode]
        return template.format(*operands, T=triton_type(dtype), U=f"tl.uint{width}", S=f"tl.int{width}", bits=width)

    def _templates(self, dtype: str) -> dict[str, str]:
        if dtype in dtypes.FLOATS:
            return _F64 if dtype == "f64" else _F32_FOR_NARROW_RESULTS if self.narrow_results else _FLOAT
        return _PRED if dtype == "pred" else _SIGNED if dtype in dtypes.SIGNED else _UNSIGNED

    def _tanh(self, operand: str, dtype: str, in_pairs: bool) -> str:
        path = tanh_path(dtype, self.device)
        assert path, "the support table reads the same paths"
        if path in (LIBRARY, FAST_TANHF):
            return f"libdevice.{path.instruction.removeprefix('libdevice.')}({operand})"
        if path.instruction.startswith("v_tanh"):
            return f"_v_tanh({operand})"
        if path.paired and in_pairs:
            instruction, register, pack = path.paired, "r", 2
        else:
            instruction, register, pack = path.instruction, "f" if dtype == "f32" else "h", 1
        return (
            f'tl.inline_asm_elementwise("{instruction} $0, $1;", "={register},{register}", [{operand}], '
            f"dtype={triton_type(dtype)}, is_pure=True, pack={pack})"
        )


def convert(operand: str, source: str, target: str) -> str:
    if source == target:
        return operand
    to_integer = target in dtypes.INTEGERS and source in dtypes.FLOATS
    if (
        source in dtypes.NARROW_FLOATS
        and target != "f32"
        and (source in dtypes.F8 or target in dtypes.F8 or to_integer)
    ):
        return convert(convert(operand, source, "f32"), "f32", target)  # exact, and all that Triton offers
    if target == "pred":
        return f"{operand} != 0"
    if target in dtypes.F8:
        arguments = ", ".join(map(str, _F8_FORMATS[target]))
        return f"_f8_bits({operand}, {arguments}).to({triton_type(target)}, bitcast=True)"
    if to_integer:
        least, greatest = dtypes.integer_range(target)
        return f"_saturate({operand}, {triton_type(target)}, {least}, {greatest})"
    return f"{operand}.to({triton_type(target)})"


def constant(value: Scalar, dtype: str, shape: str = "()") -> str:
    if dtype in dtypes.NARROW_FLOATS:  # Triton 3.6 has no bf16 or f8 constants
        return convert(constant(value, "f32", shape), "f32", dtype)
    if dtype in dtypes.FLOATS and value == 0 and math.copysign(1, value) < 0:  # tl.full drops the sign of zero
        width = dtypes.bits(dtype)
        return f"tl.full({shape}, {1 << width - 1:#x}, tl.uint{width}).to({triton_type(dtype)}, bitcast=True)"
    return f"tl.full({shape}, {number(int(value) if dtype == 'pred' else value)}, {triton_type(dtype)})"


def fold(combiner: str, dtype: str, operand: str, axis: int = 1) -> str:
    """Reduce one axis of a tile, keeping it with size 1."""
    if combiner == "add" and dtype in dtypes.FLOATS:
        return f"tl.sum({operand}, {axis}, keep_dims=True)"
    return f"tl.reduce({operand}, {axis}, _{combiner}, keep_dims=True)"


def _reduce_precision(instruction: Instruction, operand: str) -> str:
    dtype = instruction.shape.dtype
    exponent_bits, mantissa_bits = _WIDE_FORMATS[dtype]
    kept_exponent, kept_mantissa = (instruction.integers(key)[0] for key in ("exponent_bits", "mantissa_bits"))
    lowest, highest = 0, 2**exponent_bits - 1
    if kept_exponent < exponent_bits:
        bias, kept_bias = 2 ** (exponent_bits - 1) - 1, 2 ** (kept_exponent - 1) - 1
        lowest, highest = bias - kept_bias + 1, bias + kept_bias
    integer = f"tl.int{dtypes.bits(dtype)}"
    return f"_reduce_precision({operand}, {integer}, {mantissa_bits}, {kept_mantissa}, {lowest}, {highest})"
