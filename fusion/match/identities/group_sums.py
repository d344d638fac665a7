"""A sum of an outer dot's results over rows, such as that over a group of heads, joins the dot's own accumulator."""

from dataclasses import replace

from fusion.hlo import dtypes, opcodes, reducers
from fusion.hlo.ir import Instruction, integer_list
from fusion.hlo.shape import Shape
from fusion.match.candidate import Candidate
from fusion.match.cluster import Cluster
from fusion.match.operands import Use
from fusion.region.axes import ROW, Digits, after_view, overlap
from fusion.region.editing import Editor

_PRECISION = ("algorithm", "operand_precision")


def chain_to_sum(dot: Instruction, cluster: Cluster) -> list[Use]:
    """The dot, and the views and conversions that lead from it to a sum over rows, if they lead nowhere else."""
    graph = cluster.graph
    chain = [cluster.use_of(dot)]
    while cluster.keeps_columns(dot) and len(graph.users[chain[-1][0]]) == 1 and chain[-1][0] is not graph.root:
        value, axis_map = chain[-1]
        (user,) = graph.users[value]
        if user not in graph.position or not cluster.roles.is_free(user) or user in cluster.members:
            break
        if user.opcode == "reduce" and reducers.combiner(user) == "add" and reducers.starts_neutral(user):
            kept = tuple(digits for axis, digits in enumerate(axis_map) if axis not in user.dimensions)
            is_over_rows = all(digit.axis == ROW for axis in user.dimensions for digit in axis_map[axis])
            return [*chain, (user, kept)] if is_over_rows and user.shape.dtype in dtypes.HALVES | {"f32"} else chain[:1]
        is_view = user.opcode in opcodes.VIEWS and user.shape.size == value.shape.size
        if user.opcode == "convert" and user.shape.dtype in dtypes.FLOATS:
            chain.append((user, axis_map))
        elif is_view and (moved := after_view(user, axis_map)) is not None:
            chain.append((user, moved))
        else:
            break
    return chain[:1]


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
        kept = batch + free[0] + free[1]
        total_map = editor.maps[total.name]
        result = editor.builder.add(
            "dot", Shape("f32", tuple(d.size for d in kept)), *operands, name=dot.name, **attributes
        )
        rest = tuple(digit for digit in kept if digit not in editor.digits(total_map))
        result = editor.arranged(
            editor.placed(result, tuple((d,) for d in kept)), [rest, *total_map] if rest else total_map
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
