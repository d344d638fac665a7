"""Deciding masks for whole blocks of keys, by interval arithmetic.

What depends on only the query, or only the key, is computed and its extremes taken. Bounds are f64, which holds
every type's values; a condition is 0 or 1.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusion.emit.frame import Frame
from fusion.emit.operations import constant, convert, fold
from fusion.hlo import dtypes, opcodes
from fusion.hlo.ir import Instruction, past_views, post_order
from fusion.hlo.literals import uniform_value
from fusion.match.axes import COLUMN, ROW, Digit
from fusion.schedule.masks import Mask

_EXACT_IN_F64 = 2**52
# In a template, a and b bound the first operand, c and d the second.
_RULES = {
    "add": ("{a} + {c}", "{b} + {d}"),
    "subtract": ("{a} - {d}", "{b} - {c}"),
    "negate": ("0.0 - {b}", "0.0 - {a}"),
    "not": ("1.0 - {b}", "1.0 - {a}"),
    "abs": ("_maximum(_maximum({a}, 0.0 - {b}), {zero})", "_maximum(0.0 - {a}, {b})"),
    "multiply": tuple(
        f"{f}({f}({{a}} * {{c}}, {{a}} * {{d}}), {f}({{b}} * {{c}}, {{b}} * {{d}}))" for f in ("_minimum", "_maximum")
    ),
    **dict.fromkeys(("minimum", "and"), ("_minimum({a}, {c})", "_minimum({b}, {d})")),
    **dict.fromkeys(("maximum", "or"), ("_maximum({a}, {c})", "_maximum({b}, {d})")),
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
    def __init__(self, masks: Sequence[Mask], spans: Mapping[Instruction, frozenset[str]], rows: Frame) -> None:
        """Bounds what depends on the query alone, once for all blocks."""
        self._masks, self._spans, self._code = masks, spans, rows.code
        conditions = [mask.condition for mask in masks]
        self._cone = list(post_order(conditions, lambda value: value.operands if self._is_mixed(value) else ()))
        self._of_rows = {value: self._extremes(value, rows, 0) for value in self._cone if COLUMN not in spans[value]}

    def decide(self, blocks: Frame, span: Interval) -> tuple[str, str]:
        """Which blocks are hidden from every row, and which no mask touches.

        `blocks` has a row of keys for each block, and `span` bounds those keys.
        """
        known = dict(self._of_rows)
        for value in self._cone:
            if self._is_mixed(value):
                known[value] = self._combined(value, [known[operand] for operand in value.operands])
            elif value not in known:
                is_position = _counts_keys(past_views(value), blocks)
                known[value] = (
                    self._define(value, _in_f64(span.low), _in_f64(span.high))
                    if is_position
                    else self._extremes(value, blocks, 1)
                )

        def is_always(mask: Mask, outcome: bool) -> str:
            return f"({known[mask.condition].low} == 1)" if outcome else f"({known[mask.condition].high} == 0)"

        hidden = " | ".join(is_always(mask, mask.hides_when) for mask in self._masks)
        whole = " & ".join(is_always(mask, not mask.hides_when) for mask in self._masks)
        return self._code.define("hidden", hidden), self._code.define("whole", whole)

    def _is_mixed(self, value: Instruction) -> bool:
        return self._spans[value] == {ROW, COLUMN}

    def _extremes(self, value: Instruction, frame: Frame, axis: int) -> Interval:
        dtype, literal = value.shape.dtype, uniform_value(past_views(value))
        if literal is not None and dtype not in dtypes.FLOATS and abs(literal) < _EXACT_IN_F64:
            variable = self._code.define(value.name, constant(float(literal), "f64"), "_bound")
            return Interval(variable, variable)
        wide = self._code.define(value.name, convert(frame[value], dtype, "f64"), "_wide")
        low, high = (fold(pick, "f64", wide, axis) if self._spans[value] else wide for pick in ("minimum", "maximum"))
        return self._define(value, low, high, may_leave_type=dtypes.bits(dtype) == 64)

    def _combined(self, value: Instruction, operands: list[Interval]) -> Interval:
        opcode, zero = value.opcode, constant(0.0, "f64")
        if opcode in opcodes.VIEWS or opcode == "copy":
            return operands[0]
        if opcode == "select":
            (sure, possible), on_true, on_false = operands
            low, high = (
                f"tl.where({sure} == 1, {a}, tl.where({possible} == 0, {b}, {either}({a}, {b})))"
                for a, b, either in zip(on_true, on_false, ("_minimum", "_maximum"), strict=True)
            )
            return self._define(value, low, high)
        (a, b), (c, d) = operands[0], (zero, zero) if opcode == "convert" else operands[-1]
        if opcode == "compare" or (opcode, value.shape.dtype) == ("convert", "pred"):
            holds, fails = (t.format(a=a, b=b, c=c, d=d) for t in _COMPARISONS[value.attributes.get("direction", "NE")])
            return self._define(value, _in_f64(f"({holds})"), f"1.0 - {_in_f64(f'({fails})')}")
        low, high = (a, b) if opcode == "convert" else (t.format(a=a, b=b, c=c, d=d, zero=zero) for t in _RULES[opcode])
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


def _counts_keys(value: Instruction, blocks: Frame) -> bool:
    if value.opcode != "iota" or value.shape.dtype not in ("s32", "u32", "s64", "u64"):
        return False
    region = blocks.setting.region
    return region.map_of(value)[value.integers("iota_dimension")[0]] == (Digit(COLUMN, region.space.columns),)
