"""Finds attention's scores in a loop graph, and the masks, fills and biases that they are combined with.

Scores are known by the operations around them and not by their size, so that a small model is treated as a large one.
"""

from collections.abc import Collection, Container, Iterable

from fusion.hlo import opcodes
from fusion.hlo.ir import post_order
from fusion.passes.loops.graph import Block, Input, Operation, Role, Value, opcode_of, operands_of

# What a kernel can compute for one tile, wherever it needs it.
CHEAP = (opcodes.ELEMENTWISE | opcodes.VIEWS | opcodes.GENERATORS | {"slice"}) - {"bitcast"}
_LARGEST_HEAD = 256
# What may stand between a softmax's exponential and its sum. A sigmoid adds 1 to its exponential, so it is no softmax.
_BEFORE_SUM = opcodes.VIEWS | {"convert", "multiply", "reduce-precision", "select"}


def score_dots(program: Block) -> list[Value]:
    """The thin dots whose exponentials are both summed and multiplied by a thin matrix."""
    return [dot for block in program.blocks() for dot in _score_dots(_operations(block))]


def scores_from(dots: Collection[Value], program: Block) -> list[Value]:
    """The dots, and all that cheap code makes of them."""
    scores: dict[Value, None] = {}
    for block in program.blocks():
        for operation in _operations(block):
            follows = operation.opcode in CHEAP and any(operand in scores for operand in operation.operands)
            scores |= {result: None for result in operation.results if follows or result in dots}
    return list(scores)


def ingredients(scores: Iterable[Value]) -> list[Value]:
    """The scores and what cheap code makes them from, also outside their block, each after its own ingredients."""

    def earlier(value: Value) -> list[Value]:
        if isinstance(source := value.source, Input) and source.role is Role.WHOLE:
            return [source.outer.current]
        return cheap_operands(value)

    return list(post_order(scores, earlier))


def cheap_operands(value: Value) -> list[Value]:
    return operands_of(value) if opcode_of(value) in CHEAP else []


def _operations(block: Block) -> list[Operation]:
    return [node for node in block.in_order() if isinstance(node, Operation)]


def _score_dots(operations: list[Operation]) -> list[Value]:
    # A smaller dot that is broadcast into the scores, such as a temperature for each query, is not the scores.
    largest_dot: dict[Value, int] = {}
    summed: list[Value] = []
    weights: list[Value] = []
    for operation in operations:
        if operation.opcode == "dot":
            (result,), contracted = operation.results, operation.contracted
            largest_dot[result] = result.shape.size if contracted <= _LARGEST_HEAD else 0
            # The product's size over one operand's gives the width of the other.
            weights += [o for o in operation.operands if result.shape.size * contracted <= _LARGEST_HEAD * o.shape.size]
        elif operation.opcode == "reduce":
            summed.append(operation.operands[0])
        elif operation.opcode in CHEAP:
            largest_dot[operation.results[0]] = max((largest_dot.get(o, 0) for o in operation.operands), default=0)

    def towards_dot(value: Value) -> list[Value]:
        return [o for o in cheap_operands(value) if largest_dot.get(o, 0) == largest_dot[value]]

    def dots_behind(values: list[Value], through: Container[str]) -> set[Value]:
        reached = post_order(values, lambda value: operands_of(value) if opcode_of(value) in through else [])
        exponentials = [v for v in reached if opcode_of(v) in ("exponential", "exp2") and largest_dot[v]]
        return {value for value in post_order(exponentials, towards_dot) if opcode_of(value) == "dot"}

    dots = dots_behind(summed, _BEFORE_SUM) & dots_behind(weights, CHEAP)
    return [value for value in largest_dot if value in dots]
