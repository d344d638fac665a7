"""Which instructions go in the loop around one large value, and in which of several loops."""

import math
from collections.abc import Iterator
from contextlib import suppress

from fusion.hlo.dots import sides
from fusion.hlo.ir import Instruction
from fusion.hlo.links import dims_of
from fusion.passes.chunks.graph import Graph
from fusion.passes.chunks.loop import LOOP
from fusion.passes.chunks.rows import ChunkAxes, ChunkOp, op_giving, op_reading
from fusion.target.products import sum_length


class UnchunkableError(Exception):
    """Why a value has to be whole, as the end of a sentence about it."""


class _MoreRowsError(Exception):
    """A value is a slice of one with more rows than the loop has, so that one has become the seed."""


class Group:
    """All that has to run chunk by chunk if one value, the seed, is never to be whole.

    It takes the seed and a choice of its rows, or raises `UnchunkableError`. `ops` holds the oversized values (those
    with about as many elements in a row as the seed), what reads them, and the small code between them.

    An op that needs all rows of an earlier one, directly or through code outside, runs in a later loop; `stages`
    numbers the loops. For a cross-entropy and its gradient every op has stage 0. In DPO the log-probabilities
    have stage 0, the loss is outside, and the gradient has stage 1.
    """

    def __init__(self, graph: Graph, seed: Instruction, rows: ChunkAxes) -> None:
        self.graph = graph
        self.seed = seed
        self.rows = rows
        while True:
            self.ops: dict[Instruction, ChunkOp] = {}
            self.oversized: set[Instruction] = set()
            with suppress(_MoreRowsError):
                self._add_oversized_values()
                break
        self.stages: dict[Instruction, int] = {}
        self._drop_unneeded(self._add_small_values())

    def computes(self, value: Instruction, rows: ChunkAxes | None) -> bool:
        """Whether an op gives the value with these very rows."""
        return rows is not None and value in self.ops and self.ops[value].result == rows

    def _add_oversized_values(self) -> None:
        seed = self.seed
        width = self.rows.width(seed)
        # Rows as short as the projection's input are the model's own activations.
        small = min(sum_length(seed), width // 2) if self.graph.is_projection(seed) else width // 2

        pending = [(seed, self.rows)]
        seen = {(seed, self.rows)}
        while pending:
            value, rows = pending.pop()
            op = self.ops.get(value) or self._producer(value, rows)
            if op is None:
                continue
            ops = [op]
            if value not in self.graph.generated or value is seed or value in self.ops:
                self._add(op, rows)
                self.oversized.add(value)
                ops += self._readers(value, rows)
            for each in ops:
                least = rows.width(value) if each.instruction.opcode == "dot" else small + 1
                ends = each.reads() if each is op else [*each.reads(), (each.instruction, each.result)]
                for end, its_rows in ends:
                    is_oversized = its_rows and None not in its_rows.axes and its_rows.width(end) >= least
                    if its_rows and is_oversized and (end, its_rows) not in seen:
                        seen.add((end, its_rows))
                        pending.append((end, its_rows))

    def _producer(self, value: Instruction, rows: ChunkAxes) -> ChunkOp | None:
        """None for an oversized value that the loop has to be given, such as a teacher's stored logits."""
        if op := op_giving(value, rows):
            return op
        if value is self.seed:
            raise UnchunkableError(f"it comes from {described(value)}, which cannot run on a part of the rows")
        if value.opcode == "slice" and not rows.windows and value in self.graph.activations:
            larger = ChunkAxes.along(value.operands[0], rows.own_axes)
            if math.prod(larger.dims) > math.prod(self.rows.dims):
                self.seed = value.operands[0]
                self.rows = larger
                raise _MoreRowsError
        return None

    def _readers(self, value: Instruction, rows: ChunkAxes) -> Iterator[ChunkOp]:
        root = self.graph.computation.root
        for user in self.graph.users[value] or [root]:
            if user is root and (root is value or root.opcode == "tuple"):
                raise UnchunkableError(f"{self._called(value)} is a result of the computation")
            op = op_reading(user, user.operands.index(value), rows)
            if not op or (not op.result and self.graph.is_projection(user)):  # the sum would be as large
                raise UnchunkableError(f"{described(user)} needs all rows of {self._called(value)} at once")
            yield self._add(op, op.result)
            if user.shape.elements:
                for element in self.graph.users[user]:
                    self._add(ChunkOp(element, op.result, (op.result,)), op.result)

    def _add(self, op: ChunkOp, rows: ChunkAxes | None) -> ChunkOp:
        known = self.ops.setdefault(op.instruction, op)
        if known != op or op.result != rows:
            raise UnchunkableError(f"{described(op.instruction)} combines different rows")
        return op

    def _called(self, value: Instruction) -> str:
        return "it" if value is self.seed else f"the related {value.name}"

    def _add_small_values(self) -> set[Instruction]:
        """Gives each op its stage, and returns the ops that it adds."""
        added: set[Instruction] = set()
        whole_after: dict[Instruction, int] = {}  # how many loops have to run before a value is whole
        for instruction in self.graph.computation.instructions:
            whole_after[instruction] = max((whole_after[each] for each in instruction.predecessors), default=0)
            if not (op := self.ops.get(instruction) or self._small_op(instruction)):
                continue
            inside = [self.stages[value] for value, rows in op.reads() if self.computes(value, rows)]
            outside = [value for value, rows in op.reads() if not self.computes(value, rows)]
            stage = max([*inside, *(whole_after[value] for value in outside)], default=0)
            if self.oversized.intersection(outside) - self.graph.generated:
                raise UnchunkableError(f"{described(instruction)} combines different rows")
            if instruction not in self.ops:
                if stage not in inside:
                    continue
                added.add(instruction)
            self.ops[instruction] = op
            self.stages[instruction] = stage
            whole_after[instruction] = stage + 1
        return added

    def _small_op(self, instruction: Instruction) -> ChunkOp | None:
        for position, operand in enumerate(instruction.operands):
            if operand in self.ops and (rows := self.ops[operand].result) and not self.graph.is_projection(instruction):
                op = op_reading(instruction, position, rows)
                if op and op.result:
                    return op
        return None

    def _drop_unneeded(self, optional: set[Instruction]) -> None:
        """A small op stays only on the way to an oversized one. So the loss is summed after the loop, as written."""
        needed: set[Instruction] = set()
        for instruction in reversed(self.stages):
            if instruction in needed or instruction not in optional:
                op = self.ops[instruction]
                stage = self.stages[instruction]
                needed.update(v for v, rows in op.reads() if self.computes(v, rows) and self.stages[v] == stage)
        for instruction in list(self.stages):
            is_element = instruction.opcode == "get-tuple-element" and instruction.operands[0] in self.ops
            if instruction in optional and instruction not in needed and not is_element:
                del self.ops[instruction], self.stages[instruction]


def choices_of_rows(graph: Graph, seed: Instruction) -> list[ChunkAxes]:
    """The likeliest first: all the axes of tokens together, which allows the smallest chunks."""
    axes = list(range(len(dims_of(seed))))
    together = [axes[:-1]]
    if graph.is_projection(seed):
        lhs, _ = sides(seed)
        batch = len(lhs.batch)
        free = len(lhs.batch) + len(lhs.free)
        together = [axes[batch:free], axes[free:], axes[:batch]]
    choices = (ChunkAxes.along(seed, each) for each in [*together, *([axis] for axis in axes)])
    return [rows for rows in dict.fromkeys(choices) if rows.axes]


def described(instruction: Instruction) -> str:
    if instruction.opcode == LOOP:
        return "the loop around another value"
    at = f" at {instruction.source}" if instruction.source else ""
    return f"{instruction.name} ({instruction.opcode}{at})"
