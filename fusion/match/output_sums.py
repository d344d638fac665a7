"""Taking the backward pass's row statistic from the forward pass's output.

As JAX writes it, the statistic is `rowsum(W * (dO @ Vᵀ))`, where W is the probabilities times something that is the
same along the row. That takes a sweep over the keys with two dots. Since `rowsum(P * (dO @ Vᵀ)) = rowsum(dO * O)`, a
sum over the head gives the same. Flash attention calls it D. O has to be in f32 for that, or peaked scores lose digits.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from fusion.hlo import dtypes, opcodes, reducers
from fusion.hlo.ir import Instruction, past_converts, post_order
from fusion.hlo.literals import splat_value
from fusion.match.candidate import Candidate
from fusion.match.editing import Editor
from fusion.match.roles import Use
from fusion.match.scores import Scores
from fusion.region.axes import COLUMN, ROW, extent, flatten

_MOST_FACTORS = 40


class OutputSum(NamedTuple):
    """`statistic = sign * Π scale ** exponent * rowsum(cotangent * output)`."""

    statistic: Instruction
    inner: Instruction  # dO @ Vᵀ
    cotangent: Use
    output: Use
    is_negated: bool
    scales: list[tuple[Use, int]]  # what does not vary along the row, each with its exponent

    @property
    def uses(self) -> list[Use]:
        return [self.cotangent, self.output, *(use for use, _ in self.scales)]


def output_sum(scores: Scores, statistic: Instruction, outputs: list[Instruction]) -> OutputSum | None:
    """The statistic in that form, from one of the forward pass's dots."""
    if reducers.combiner(statistic) != "add" or not reducers.starts_neutral(statistic):
        return None
    summand = _Product(scores, scores.uses_of(statistic)[0])
    for output in outputs:
        weights, values = sorted(scores.uses_of(output), key=lambda use: use[0] not in scores.wide)
        forward = _Product(scores, weights)
        ratio = summand.factors.copy()
        ratio.subtract(forward.factors)
        varying = [use for use, exponent in ratio.items() if exponent and extent(use[1], COLUMN) > 1]
        if summand.masks != forward.masks or len(varying) != 1 or ratio[varying[0]] != 1:
            continue
        if _hides_terms(forward, ratio, weights[0].shape.dtype):
            continue
        if (inner := varying[0][0]) not in scores.inner or not scores.space.covers_rows(scores.maps[output]):
            continue
        cotangent, same_values = sorted(scores.uses_of(inner), key=lambda use: extent(use[1], COLUMN))
        has_head = any(digit.axis != ROW for digit in flatten(scores.maps[output]))
        # An f32 dO Vᵀ has rounding errors that a row shares, and only the statistic as written cancels those.
        is_narrow = _origin(scores, cotangent)[0].shape.dtype in dtypes.HALVES
        if has_head and is_narrow and _origin(scores, same_values) == _origin(scores, values):
            scales = [(use, exponent) for use, exponent in ratio.items() if exponent and use != varying[0]]
            is_negated = summand.is_negated != forward.is_negated
            return OutputSum(statistic, inner, cotangent, scores.use_of(output), is_negated, scales)
    return None


def with_wide_output(forward: Candidate, output: Instruction, name: str) -> Candidate:
    """The forward kernel, with its dot in f32 as one more result of this name."""
    editor = Editor(replace(forward, new_values={**forward.new_values, name: output.name}))

    def rule(value: Instruction) -> Instruction:
        if value.name != output.name:
            return value
        value.shape, editor.added_results[name] = value.shape.with_dtype("f32"), value
        return editor.convert(value, output.shape.dtype)

    return editor.rewritten(rule)


def with_output_sum(backward: Candidate, found: OutputSum, output_name: str) -> Candidate:
    """`backward` was cut out with `found.uses` for the statistic's operands, and reads the output by that name."""
    editor = Editor(backward)

    def rule(value: Instruction) -> Instruction:
        if value.opcode == "parameter" and editor.operand_names[value.name] == found.output[0].name:
            editor.operand_names[value.name], value.shape = output_name, value.shape.with_dtype("f32")
        if value.name != found.statistic.name:
            return value
        (cotangent, output, *scales), rows = value.operands, editor.maps[value.name]
        head = tuple(digit for digit in editor.digits(found.output[1]) if digit.axis != ROW)
        factors = (editor.convert(editor.arranged(each, [*rows, head]), "f32") for each in (cotangent, output))
        terms, zero = editor.elementwise("multiply", *factors), editor.placed(editor.builder.scalar("f32", "0"), ())
        total = editor.placed(
            editor.builder.reduce(terms, zero, [len(rows)], reducers.make_reducer("add", "f32")), rows
        )
        for scale, (_, exponent) in zip(scales, found.scales, strict=True):
            scale = editor.convert(editor.arranged(scale, rows), "f32")
            for _ in range(abs(exponent)):
                total = editor.elementwise("multiply" if exponent > 0 else "divide", total, scale)
        total = editor.elementwise("negate", total) if found.is_negated else total
        total.shape = replace(value.shape, dtype="f32")
        return editor.convert(total, value.shape.dtype)

    return editor.rewritten(rule)


class _Product:
    """A wide value as a sign, factors with exponents, and the conditions outside which it is zero. Roundings aside."""

    def __init__(self, scores: Scores, use: Use) -> None:
        self.factors: Counter[Use] = Counter()
        self.masks: set[Use] = set()
        self.is_negated = False
        pending = [(use, 1)]
        for use, exponent in pending:
            value, uses = use[0], scores.inputs_of(use) or []
            is_open = bool(uses) and len(pending) < _MOST_FACTORS and extent(use[1], COLUMN) > 1
            opcode = (
                value.opcode if is_open and all(u.shape.dtype in dtypes.FLOATS for u in value.operands[-1:]) else ""
            )
            if opcode in opcodes.VIEWS or opcode in ("convert", "copy", "multiply", "negate"):
                self.is_negated ^= opcode == "negate"
                pending += [(each, exponent) for each in uses]
            elif opcode == "divide":
                pending += [(uses[0], exponent), (uses[1], -exponent)]
            elif opcode == "select" and exponent > 0 and splat_value(value.operands[2]) == 0:
                self.masks.add(_origin(scores, uses[0]))
                pending.append((uses[1], exponent))
            else:
                self.factors[_origin(scores, use, through=opcodes.VIEWS)] += exponent


def _hides_terms(weights: _Product, ratio: Counter[Use], dtype: str) -> bool:
    """Whether a factor of the weights, such as a gate, may leave the output without terms that the statistic needs."""
    gates = [use for use, exponent in weights.factors.items() if exponent > 0]
    if any(ratio[gate] < 0 for gate in gates):  # the gate may be 0, and the program never divides by it
        return True
    return dtype == "f16" and any(_may_be_tiny(value) for value, _ in gates)


def _may_be_tiny(factor: Instruction) -> bool:
    """Along a whole row. A softmax's exponential reaches 1, and a mask is 0 or 1."""
    is_mask = past_converts(factor).shape.dtype == "pred"
    return factor.opcode not in opcodes.EXPONENTIALS and not is_mask and splat_value(factor) is None


def _origin(scores: Scores, use: Use, through: frozenset[str] = opcodes.VIEWS | {"convert"}) -> Use:
    return next(post_order([use], lambda each: (scores.inputs_of(each) or []) if each[0].opcode in through else []))
