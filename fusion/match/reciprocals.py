"""Multiplying by the softmax's reciprocal sum in the backward pass, where JAX divides each score twice."""

from dataclasses import replace

from fusion.hlo.ir import Instruction, past_views
from fusion.match.candidate import Candidate
from fusion.match.editing import Editor


def with_stored_reciprocal(forward: Candidate, total: Instruction, name: str) -> Candidate:
    """The forward kernel, with `1 / total` as one more result of this name."""
    editor = Editor(replace(forward, new_values={**forward.new_values, name: total.name}))

    def rule(value: Instruction) -> Instruction:
        if value.name == total.name:
            one = editor.arranged(editor.placed(editor.builder.scalar("f32", "1"), ()), editor.maps[value.name])
            editor.added_results[name] = editor.elementwise("divide", one, value)
            editor.added_results[name].shape = value.shape
        return value

    return editor.rewritten(rule)


def with_loaded_reciprocal(backward: Candidate, total: Instruction, name: str) -> Candidate:
    """Each full-size division by the operand `total` becomes a multiplication by the operand of this name."""
    editor, reciprocals = Editor(backward), dict[Instruction, Instruction]()

    def rule(value: Instruction) -> Instruction:
        if value.opcode != "divide" or not backward.region.space.is_full(editor.maps[value.name]):
            return value
        divisor = past_views(value.operands[1])
        if editor.operand_names.get(divisor.name) != total.name:
            return value
        if divisor not in reciprocals:
            reciprocals[divisor] = editor.placed(
                editor.builder.parameter(0, divisor.shape, "reciprocal"), editor.maps[divisor.name]
            )
            editor.operand_names[reciprocals[divisor].name] = name
        return editor.elementwise(
            "multiply", value.operands[0], editor.arranged(reciprocals[divisor], editor.maps[value.name])
        )

    return editor.rewritten(rule)
