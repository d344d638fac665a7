"""Inputs for a kernel that recomputes a softmax from its saved max, as attention's backward pass does.

Drawn at random, they give probabilities of e^20. Every sum is then its largest term alone, and that term's rounding,
in the kernel and in the baseline, is a matter of luck that hides small faults and imitates large ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fusion.compat.arrays import Array
from fusion.hlo import opcodes
from fusion.hlo.builder import Builder
from fusion.hlo.ir import Computation, Instruction, past_converts, post_order
from fusion.hlo.module import Module
from fusion.verify.xla import compile_reference

_SPREADING = frozenset({"broadcast", "convert", "reshape", "transpose"})
_USUAL_GAP = 1.5  # between a row's max and its median, for a few standard normal scores
_MASKED_GAP = 100  # a score further below the max is a mask's fill


def input_fitter(body: Computation) -> Callable[[Sequence[Array]], list[Array]]:
    """A function that takes random operands of `body`, and fits them to each `exp(z - m)` whose `m` is an operand.

    It scales the queries or the keys down until `z` spreads like standard normal scores, and sets `m` to its max.
    """
    exponents = (past_converts(each.operands[0]) for each in body.instructions if each.opcode in opcodes.EXPONENTIALS)
    differences = [each for each in exponents if each.opcode == "subtract" and _is_spread_operand(each.operands[1])]
    if not differences:
        return list
    root = Builder(each.name for each in body.instructions).tuple_of([each.operands[0] for each in differences])
    scores_of = compile_reference(Module.of(replace(body, instructions=[*body.instructions, root], root=root)))
    exponents_of = compile_reference(Module.of(replace(body, root=differences[0])))
    factor = _largest_factor(differences[0])

    def with_maxima(drawn: Sequence[Array]) -> list[Array]:
        operands = list(drawn)
        for difference, scores in zip(differences, scores_of(drawn), strict=True):
            *views, parameter = _way_to_source(difference.operands[1])
            peaks = scores.astype(np.float64)
            for view in views:
                peaks = _max_for_operand(view, peaks)
            number = body.parameters.index(parameter)
            operands[number] = np.where(np.isfinite(peaks), peaks, drawn[number]).astype(drawn[number].dtype)
        return operands

    def fitted(drawn: Sequence[Array]) -> list[Array]:
        operands = with_maxima(drawn)
        gaps = -exponents_of(operands)[0].astype(np.float64)
        gaps = gaps[(gaps > 0) & (gaps < _MASKED_GAP)]
        if not factor or not gaps.size or (scale := _USUAL_GAP / np.median(gaps)) >= 1:
            return operands
        number = body.parameters.index(factor)
        operands[number] = (scale * drawn[number]).astype(drawn[number].dtype)
        return with_maxima(operands)

    return fitted


def _largest_factor(value: Instruction) -> Instruction | None:
    """The largest operand of the region that feeds a dot on the way to `value`."""
    dots = [each for each in post_order([value], lambda each: each.operands) if each.opcode == "dot"]
    before = post_order(dots, lambda each: each.operands)
    return max((each for each in before if each.opcode == "parameter"), key=lambda each: each.shape.size, default=None)


def _is_spread_operand(value: Instruction) -> bool:
    source = _way_to_source(value)[-1]
    return source.opcode == "parameter" and source.shape.size < value.shape.size


def _way_to_source(value: Instruction) -> list[Instruction]:
    way = [value]
    while way[-1].opcode in _SPREADING:
        way.append(way[-1].operands[0])
    return way


def _max_for_operand(view: Instruction, values: Array) -> Array:
    """For each element of the view's operand, the max of `values` over the places where the view puts it."""
    dims = view.operands[0].shape.dims
    if view.opcode == "transpose":
        return values.transpose(np.argsort(view.dimensions))
    if view.opcode == "broadcast":
        kept = [axis for axis, size in zip(view.dimensions, dims, strict=True) if size > 1]
        values = np.moveaxis(values, kept, range(len(kept))).max(tuple(range(len(kept), values.ndim)))
    return np.reshape(values, dims)
