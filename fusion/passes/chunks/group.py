"""Which instructions go in the loop around one large value, and in which of several loops."""

import math
from collections.abc import Iterator

from fusion.hlo.dots import sides
from fusion.hlo.ir import Instruction
from fusion.hlo.links import dims_of
from fusion.passes.chunks.graph import Graph, depth_of
from fusion.passes.chunks.loop import LOOP
from fusion.passes.chunks.rows import Rows, Step, step_giving, step_reading


class UnchunkableError(Exception):
    """Why a value has to be whole, as the end of a sentence about it."""


class _MoreRowsError(Exception):
    """A value is a slice of one with more rows than the loop has, so that one has to be the seed."""

    def __init__(self, seed: Instruction, rows: Rows) -> None:
        self.seed, self.rows = seed, rows


class Group:
    """All that has to run chunk by chunk if one value, the seed, is never to be whole.

    It takes the seed and a choice of its rows, or raises `UnchunkableError`. `steps` holds the wide values (those
    with about as many elements in a row as the seed), what reads them, and the narrow code between them.

    A step that needs all rows of an earlier one, directly or through code outside, runs in a later loop; `stages`
    numbers the loops. For a cross-entropy and its gradient every step has stage 0. In DPO the log-probabilities
    have stage 0, the loss is outside, and the gradient has stage 1.
    """

    def __init__(self, graph: Graph, seed: Instruction, rows: Rows) -> None:
        self.graph = graph
        while True:
            self.seed, self.rows = seed, rows
            self.steps: dict[Instruction, Step] = {}
            self.wide: set[Instruction] = set()
            try:
                self._add_wide_values()
                break
            except _MoreRowsError as larger:
                seed, rows = larger.seed, larger.rows
        self.stages: dict[Instruction, int] = {}
        self._drop_unneeded(self._add_narrow_values())

    def computes(self, value: Instruction, rows: Rows | None) -> bool:
        """Whether a step gives the value with these very rows."""
        return rows is not None and value in self.steps and self.steps[value].result == rows

    def _add_wide_values(self) -> None:
        seed, width = self.seed, self.rows.width(self.seed)
        # Rows as narrow as the head's input are the model's own activations.
        narrow = min(depth_of(seed), width // 2) if self.graph.is_head(seed) else width // 2

        def is_wide(value: Instruction, rows: Rows, neighbour: Instruction, neighbours_rows: Rows, via: str) -> bool:
            least = neighbours_rows.width(neighbour) if via == "dot" else narrow + 1
            return None not in rows.axes and rows.width(value) >= least

        pending, seen = [(seed, self.rows)], {(seed, self.rows)}
        while pending:
            value, rows = pending.pop()
            step = self.steps.get(value) or self._producer(value, rows)
            if step is None:
                continue
            steps = [step]
            if value not in self.graph.generated or value is seed or value in self.steps:
                self._add(step, rows)
                self.wide.add(value)
                steps += self._readers(value, rows)
            for each in steps:
                via = each.instruction.opcode
                ends = each.reads() if each is step else [*each.reads(), (each.instruction, each.result)]
                for end, its_rows in ends:
                    if its_rows and (end, its_rows) not in seen and is_wide(end, its_rows, value, rows, via):
                        seen.add((end, its_rows))
                        pending.append((end, its_rows))

    def _producer(self, value: Instruction, rows: Rows) -> Step | None:
        """None for a wide value that the loop has to be given, such as a teacher's stored logits."""
        if step := step_giving(value, rows):
            return step
        if value is self.seed:
            raise UnchunkableError(f"it comes from {described(value)}, which cannot run on a part of the rows")
        if value.opcode == "slice" and not rows.windows and value in self.graph.activations:
            larger = Rows.along(value.operands[0], rows.own_axes)
            if math.prod(larger.dims) > math.prod(self.rows.dims):
                raise _MoreRowsError(value.operands[0], larger)
        return None

    def _readers(self, value: Instruction, rows: Rows) -> Iterator[Step]:
        root = self.graph.computation.root
        for user in self.graph.users[value] or [root]:
            if user is root and (root is value or root.opcode == "tuple"):
                raise UnchunkableError(f"{self._called(value)} is a result of the computation")
            step = step_reading(user, user.operands.index(value), rows)
            if not step or (not step.result and self.graph.is_head(user)):  # the sum would be as large
                raise UnchunkableError(f"{described(user)} needs all rows of {self._called(value)} at once")
            yield self._add(step, step.result)
            if user.shape.elements:
                for element in self.graph.users[user]:
                    self._add(Step(element, step.result, (step.result,)), step.result)

    def _add(self, step: Step, rows: Rows | None) -> Step:
        known = self.steps.setdefault(step.instruction, step)
        if known != step or step.result != rows:
            raise UnchunkableError(f"{described(step.instruction)} combines different rows")
        return step

    def _called(self, value: Instruction) -> str:
        return "it" if value is self.seed else f"the related {value.name}"

    def _add_narrow_values(self) -> set[Instruction]:
        """Gives each step its stage, and returns the steps that it adds."""
        added: set[Instruction] = set()
        whole_after: dict[Instruction, int] = {}  # how many loops have to run before a value is whole
        for instruction in self.graph.computation.instructions:
            whole_after[instruction] = max((whole_after[each] for each in instruction.predecessors), default=0)
            if not (step := self.steps.get(instruction) or self._narrow_step(instruction)):
                continue
            inside = [self.stages[value] for value, rows in step.reads() if self.computes(value, rows)]
            outside = [value for value, rows in step.reads() if not self.computes(value, rows)]
            stage = max([*inside, *(whole_after[value] for value in outside)], default=0)
            if self.wide.intersection(outside) - self.graph.generated:
                raise UnchunkableError(f"{described(instruction)} combines different rows")
            if instruction not in self.steps:
                if stage not in inside:
                    continue
                added.add(instruction)
            self.steps[instruction], self.stages[instruction], whole_after[instruction] = step, stage, stage + 1
        return added

    def _narrow_step(self, instruction: Instruction) -> Step | None:
        for position, operand in enumerate(instruction.operands):
            if operand in self.steps and (rows := self.steps[operand].result) and not self.graph.is_head(instruction):
                step = step_reading(instruction, position, rows)
                if step and step.result:
                    return step
        return None

    def _drop_unneeded(self, optional: set[Instruction]) -> None:
        """A narrow step stays only on the way to a wide one. So the loss is summed after the loop, as written."""
        needed: set[Instruction] = set()
        for instruction in reversed(self.stages):
            if instruction in needed or instruction not in optional:
                step, stage = self.steps[instruction], self.stages[instruction]
                needed.update(v for v, rows in step.reads() if self.computes(v, rows) and self.stages[v] == stage)
        for instruction in list(self.stages):
            is_element = instruction.opcode == "get-tuple-element" and instruction.operands[0] in self.steps
            if instruction in optional and instruction not in needed and not is_element:
                del self.steps[instruction], self.stages[instruction]


def choices_of_rows(graph: Graph, seed: Instruction) -> list[Rows]:
    """The likeliest first: all the axes of tokens together, which allows the smallest chunks."""
    axes = list(range(len(dims_of(seed))))
    together = [axes[:-1]]
    if graph.is_head(seed):
        lhs, _ = sides(seed)
        batch, free = len(lhs.batch), len(lhs.batch) + len(lhs.free)
        together = [axes[batch:free], axes[free:], axes[:batch]]
    choices = (Rows.along(seed, each) for each in [*together, *([axis] for axis in axes)])
    return [rows for rows in dict.fromkeys(choices) if rows.axes]


def described(instruction: Instruction) -> str:
    if instruction.opcode == LOOP:
        return "the loop around another value"
    at = f" at {instruction.source}" if instruction.source else ""
    return f"{instruction.name} ({instruction.opcode}{at})"
