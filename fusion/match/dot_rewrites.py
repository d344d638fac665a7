"""Rewrites of the dots in the kernels of attention's backward pass."""

from collections.abc import Collection
from dataclasses import replace

from fusion.hlo import dtypes, opcodes, reducers
from fusion.hlo.ir import Instruction, integer_list, past_converts
from fusion.hlo.shape import Shape
from fusion.match.candidate import Candidate
from fusion.match.editing import Editor
from fusion.region.axes import Digits, overlap
from fusion.target.products import allowed_type

_LOADS = ("dynamic-slice", "parameter", "slice")
_PRECISION = ("algorithm", "operand_precision")


def with_kept_roundings(candidate: Candidate, names: Collection[str]) -> Candidate:
    """Makes the rounding of these narrow values explicit, so that no kernel drops it."""
    editor = Editor(candidate)

    def rule(value: Instruction) -> Instruction:
        return editor.convert(editor.convert(value, "f32"), value.shape.dtype) if value.name in names else value

    return editor.rewritten(rule) if names else candidate


def with_bf16_gradients(candidate: Candidate, names: Collection[str]) -> Candidate:
    """JAX multiplies an f32 dS by bf16 keys. Like flash attention, these dots round dS to bf16 instead of to TF32.

    The matrix units take that twice as fast. f16 is left alone, since small gradients would underflow in it.
    """
    editor = Editor(candidate)

    def rule(dot: Instruction) -> Instruction:
        if dot.name in names and allowed_type(dot) == "tf32" and "algorithm" not in dot.attributes:
            origins = [past_converts(operand) for operand in dot.operands]
            if any(origin.shape.dtype == "bf16" and origin.opcode in _LOADS for origin in origins):
                dot.operands = tuple(_narrowed(editor, operand) for operand in dot.operands)
                return editor.moved_to_the_end(dot)
        return dot

    return editor.rewritten(rule) if names else candidate


def with_regrouped_sum(candidate: Candidate, dot_name: str, total_name: str, looped: Digits) -> Candidate:
    """Makes a dot sum over exactly `looped`, with a `reduce` after it for whatever else `total` sums over.

    `total` is the dot itself, or a sum of it such as that over a group of repeated heads. So a group is summed in
    the dot's own f32 accumulator, and a batch that shares its queries is summed after the loop over the keys.
    """
    editor = Editor(candidate)

    def rule(total: Instruction) -> Instruction:
        if total.name != total_name:
            return total
        dot = next(each for each in editor.builder.instructions if each.name == dot_name)
        lhs, rhs = (editor.digits(editor.maps[operand.name]) for operand in dot.operands)
        summed = tuple(digit for digit in lhs if any(overlap(digit, each) for each in looped))
        batch = tuple(digit for digit in lhs if digit in rhs and digit not in summed)
        free = [tuple(digit for digit in each if digit not in batch + summed) for each in (lhs, rhs)]
        sides = zip(dot.operands, free, strict=True)
        operands = [editor.arranged(operand, [(d,) for d in batch + summed + own]) for operand, own in sides]
        dimensions = {"batch": range(len(batch)), "contracting": range(len(batch), len(batch + summed))}
        attributes = {
            f"{side}_{kind}_dims": integer_list(axes) for side in ("lhs", "rhs") for kind, axes in dimensions.items()
        }
        attributes |= {key: text for key, text in dot.attributes.items() if key in _PRECISION}
        kept, total_map = batch + free[0] + free[1], editor.maps[total.name]
        result = editor.builder.add(
            "dot", Shape("f32", tuple(d.size for d in kept)), *operands, name=dot.name, **attributes
        )
        rest = tuple(digit for digit in kept if digit not in editor.digits(total_map))
        result = editor.arranged(
            editor.placed(result, tuple((d,) for d in kept)), [rest] * bool(rest) + list(total_map)
        )
        if rest:
            zero = editor.placed(editor.builder.scalar("f32", "0"), ())
            result = editor.placed(
                editor.builder.reduce(result, zero, [0], reducers.make_reducer("add", "f32")), total_map
            )
        result.shape = replace(total.shape, dtype="f32")
        rounded = editor.convert(result, total.shape.dtype)
        rounded.implied_rounding = bool(rest) and rounded is not result
        return rounded

    return editor.rewritten(rule)


def with_unrounded_dot(candidate: Candidate, name: str) -> Candidate:
    """Leaves out the rounding of a narrow dot whose readers widen it again."""
    editor, unrounded = Editor(candidate), dict[Instruction, Instruction]()

    def rule(value: Instruction) -> Instruction:
        source = unrounded.get(value.operands[0]) if value.operands else None
        if value.name == name and value.shape.dtype in dtypes.HALVES:
            dtype, value.shape = value.shape.dtype, value.shape.with_dtype("f32")
            rounded = editor.convert(value, dtype)
            unrounded[rounded] = value
            return rounded
        if source and value.opcode in opcodes.VIEWS:
            unrounded[value] = editor.arranged(source, editor.maps[value.name])
        return source if source and value.opcode == "convert" and value.shape.dtype == "f32" else value

    return editor.rewritten(rule)


def _narrowed(editor: Editor, operand: Instruction) -> Instruction:
    origin = past_converts(operand)
    is_narrow = origin.shape.dtype == "bf16" and origin.opcode in _LOADS and operand.shape.dtype != "bf16"
    return editor.arranged(origin, editor.maps[operand.name]) if is_narrow else editor.convert(operand, "bf16")
