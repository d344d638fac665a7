"""Multiplying by the softmax's reciprocal sum in the backward pass, where JAX divides each score twice."""

from dataclasses import replace

from fusion.hlo.ir import Instruction, past_views
from fusion.hlo.softmax_sums import is_softmax_sum
from fusion.match.candidate import Candidate
from fusion.match.cluster import Cluster
from fusion.region.editing import Editor


def with_reciprocals(candidates: list[Candidate], cluster: Cluster) -> list[Candidate]:
    forward, *others = candidates
    for total in cluster.statistics:
        if total.shape.dtype == "f32" and total.name in forward.results and is_softmax_sum(total):
            name = cluster.graph.names.fresh(f"{total.name}_reciprocal")
            others = [_with_loaded_reciprocal(each, total, name) for each in others]
            if any(name in each.operands for each in others):
                forward = _with_stored_reciprocal(forward, total, name)
    return [forward, *others]


def _with_stored_reciprocal(forward: Candidate, total: Instruction, name: str) -> Candidate:
    """The forward kernel, with `1 / total` as one more result of this name."""
    editor = Editor(replace(forward, new_values={**forward.new_values, name: total.name}))

    def rule(value: Instruction) -> Instruction:
        if value.name == total.name:
            one = editor.splat("f32", 1, editor.maps[value.name])
            editor.added_results[name] = editor.elementwise("divide", one, value)
            editor.added_results[name].shape = value.shape
        return value

    return editor.rewritten(rule)


def _with_loaded_reciprocal(backward: Candidate, total: Instruction, name: str) -> Candidate:
    """Each full-size division by the operand `total` becomes a multiplication by the operand of this name."""
    editor = Editor(backward)
    reciprocals: dict[Instruction, Instruction] = {}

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
