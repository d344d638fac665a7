"""Deciding masks for whole blocks of keys, by interval arithmetic.

What depends on only the query, or only the key, is computed and its extremes taken. A number's bounds are f64.
Those of a condition say whether it is sure to hold, and whether it may.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fusion.emit.frame import Frame, Lanes
from fusion.emit.operations import constant, convert
from fusion.hlo import dtypes, opcodes
from fusion.hlo.ir import Instruction, past_views, post_order
from fusion.region.axes import COLUMN, ROW, Digit
from fusion.schedule.key_sweeps import KeySweeps
from fusion.schedule.masks import Mask

_EXACT_IN_F64 = 2**52
# In a template, a and b bound the first operand, c and d the second.
_PRODUCTS = "{f}({f}({{a}} * {{c}}, {{a}} * {{d}}), {f}({{b}} * {{c}}, {{b}} * {{d}}))"
_RULES = {
    "convert": ("{a}", "{b}"),
    "add": ("{a} + {c}", "{b} + {d}"),
    "subtract": ("{a} - {d}", "{b} - {c}"),
    "multiply": (_PRODUCTS.format(f="_minimum"), _PRODUCTS.format(f="_maximum")),
    "negate": ("0.0 - {b}", "0.0 - {a}"),
    "abs": ("_maximum(_maximum({a}, 0.0 - {b}), {zero})", "_maximum(0.0 - {a}, {b})"),
    "minimum": ("_minimum({a}, {c})", "_minimum({b}, {d})"),
    "maximum": ("_maximum({a}, {c})", "_maximum({b}, {d})"),
    "and": ("{a} & {c}", "{b} & {d}"),
    "or": ("{a} | {c}", "{b} | {d}"),
    "not": ("{b} == 0", "{a} == 0"),
}
# When a comparison is sure to hold, and when it is sure to fail. With a NaN, neither.
_EQUAL, _APART = "({b} <= {c}) & ({d} <= {a})", "({b} < {c}) | ({d} < {a})"
_COMPARISONS = {
    "LT": ("{b} < {c}", "{a} >= {d}"),
    "LE": ("{b} <= {c}", "{a} > {d}"),
    "GT": ("{a} > {d}", "{b} <= {c}"),
    "GE": ("{a} >= {d}", "{b} < {c}"),
    "EQ": (_EQUAL, _APART),
    "NE": (_APART, _EQUAL),
}


class Interval(NamedTuple):
    low: str
    high: str


class Bounds:
    def __init__(self, masks: Sequence[Mask], plan: KeySweeps, rows: Frame) -> None:
        """Bounds what depends on the query alone, once for all blocks."""
        self._masks, self._heads, self._spans, self._rows, self._code = masks, plan.heads, plan.spans, rows, rows.code
        conditions = [mask.condition for mask in masks]
        self._cone = list(post_order(conditions, lambda value: value.operands if self._is_mixed(value) else ()))
        of_rows = (value for value in self._cone if COLUMN not in plan.spans[value])
        self._of_rows = {value: self._extremes(value, rows, axis=0) for value in of_rows}

    def decide(self, starts: str) -> tuple[str, str]:
        """Of the blocks that begin at `starts`, which are hidden from every row, and which no mask touches."""
        known = dict(self._of_rows)
        for value in self._cone:
            if self._is_mixed(value):
                known[value] = self._combined(value, [known[operand] for operand in value.operands])
            elif value not in known:
                known[value] = self._over_blocks(value, starts)

        def is_always(mask: Mask, outcome: bool) -> str:
            return known[mask.condition].low if outcome else f"({known[mask.condition].high} == 0)"

        hidden = " | ".join(is_always(mask, mask.hides_when) for mask in self._masks)
        whole = " & ".join(is_always(mask, not mask.hides_when) for mask in self._masks)
        return self._code.define("hidden", hidden), self._code.define("whole", whole)

    def _is_mixed(self, value: Instruction) -> bool:
        return self._spans[value] == {ROW, COLUMN}

    def _over_blocks(self, value: Instruction, starts: str) -> Interval:
        """The bounds of what depends on the key alone."""
        rows, keys, origin = self._rows, self._heads.region.space.columns, past_views(value)
        is_position = origin.opcode == "iota" and self._heads.digits_read(origin) == (Digit(COLUMN, keys),)
        if is_position and origin.shape.dtype in ("s32", "u32", "s64", "u64"):
            return self._define(value, _in_f64(starts), _in_f64(f"(tl.minimum({starts} + COLUMNS, {keys}) - 1)"))
        # One thread should reduce a block. Threads run along the last axis, but for a load in 3.6 along the first.
        cone = post_order([value], lambda each: each.operands if COLUMN in self._spans[each] else ())
        is_loaded = any(each.opcode == "parameter" and COLUMN in self._spans[each] for each in cone)
        axis = int(is_loaded and rows.setting.operations.device.triton_version <= (3, 6))
        across, along = ("[None, :]", "[:, None]")[:: -1 if axis else 1]
        columns = self._code.define("keys", f"tl.minimum({starts}{across} + tl.arange(0, COLUMNS){along}, {keys - 1})")
        blocks = Frame(rows.body, {COLUMN: Lanes(columns, "COLUMNS")}, self._heads.is_shared, rows.variables)
        return self._extremes(value, blocks, axis)

    def _extremes(self, value: Instruction, frame: Frame, axis: int) -> Interval:
        dtype = value.shape.dtype
        bound, may_round = "pred" if dtype == "pred" else "f64", dtype in ("s64", "u64")
        if not self._spans[value]:
            scalar = self._code.named(value.name, convert(frame[value], dtype, bound))
            return self._define(value, scalar, scalar, True) if may_round else Interval(scalar, scalar)
        word = dtype if dtypes.bits(dtype) >= 32 else "f32"  # reducing in f64 would cost more than a block does
        tile = self._code.named(value.name, convert(frame[value], dtype, word))
        low, high = (convert(f"tl.reduce({tile}, {axis}, _{pick})", word, bound) for pick in ("minimum", "maximum"))
        return self._define(value, low, high, may_round)

    def _combined(self, value: Instruction, operands: list[Interval]) -> Interval:
        opcode, is_condition, zero = value.opcode, value.shape.dtype == "pred", constant(0.0, "f64")
        if opcode in opcodes.VIEWS or opcode == "copy":
            return operands[0]
        if opcode == "select":
            (sure, possible), on_true, on_false = operands
            either = ("{} & {}", "{} | {}") if is_condition else ("_minimum({}, {})", "_maximum({}, {})")
            low, high = (
                f"tl.where({sure}, {a}, tl.where({possible}, {template.format(a, b)}, {b}))"
                for a, b, template in zip(on_true, on_false, either, strict=True)
            )
            return self._define(value, low, high)
        if opcode in ("compare", "convert") and value.operands[0].shape.dtype == "pred":
            operands = [Interval(*map(_in_f64, operand)) for operand in operands]
        (a, b), (c, d) = operands[0], (zero, zero) if opcode == "convert" else operands[-1]
        if is_condition and opcode in ("compare", "convert"):
            holds, fails = _COMPARISONS[value.attributes.get("direction", "NE")]
            templates = holds, f"({fails}) == 0"
        else:
            templates = _RULES[opcode]
        low, high = (template.format(a=a, b=b, c=c, d=d, zero=zero) for template in templates)
        return self._define(value, low, high, may_leave_type=True)

    def _define(self, value: Instruction, low: str, high: str, may_leave_type: bool = False) -> Interval:
        dtype = value.shape.dtype
        if may_leave_type and dtype in dtypes.HALVES | {"f32"}:  # rounding keeps the order
            low, high = (
                convert(convert(f"({edge}).to(tl.float32)", "f32", dtype), dtype, "f64") for edge in (low, high)
            )
        bounds = Interval(self._code.define(value.name, low, "_low"), self._code.define(value.name, high, "_high"))
        if may_leave_type and dtype in dtypes.INTEGERS:
            least, greatest = dtypes.integer_range(dtype)
            limits = (
                constant(float(limit), "f64") for limit in (max(least, -_EXACT_IN_F64), min(greatest, _EXACT_IN_F64))
            )
            self._code.line(f"{', '.join(bounds)} = _unless_wrapped({', '.join([*bounds, *limits])})")
        return bounds


def _in_f64(expression: str) -> str:
    return f"{expression}.to(tl.float64)"
