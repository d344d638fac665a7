"""A loop graph that was read from HLO, as HLO again. A loop that did not change keeps its body and its condition."""

from collections.abc import Sequence
from dataclasses import replace

from fusion.hlo.builder import Builder
from fusion.hlo.ir import Computation, Instruction
from fusion.hlo.rewriting import Rewriter, copy_with
from fusion.hlo.shape import Shape
from fusion.passes.loops.graph import Body, Boundary, Kind, Operation, Role, Value
from fusion.passes.loops.reader import While


def write_computation(program: Body, original: Computation) -> Computation:
    writer = _Writer(original)
    writer.write(program)
    return writer.finish(program, writer.read(program.results[0]))


class _Writer:
    """Writes one body. The instructions of `original` keep their names, and new ones avoid them."""

    def __init__(self, original: Computation) -> None:
        self._original = original
        self._unwritten = set(original.instructions)
        self.builder = Builder(instruction.name for instruction in original.instructions)
        self.instructions: dict[Value, Instruction] = {}

    def read(self, value: Value) -> Instruction:
        return self.instructions[value.current]

    def write(self, body: Body) -> None:
        for node in body.nodes:
            if isinstance(node, Operation):
                (result,) = node.results
                operands = [self.read(operand) for operand in node.operands]
                self.instructions[result] = self.like(node.origin, result.shape, operands, result.is_new)
            elif node.kind is Kind.BARRIER:
                self._barrier(node)
            elif node.is_changed:
                self._changed_loop(node)
            else:
                loop = self._of_tuple(node.origin.instruction, [self.read(value) for value in node.origin.initial])
                for slot, result in node.origin.results.items():
                    self.instructions[result] = self.element(loop, slot, result)

    def finish(self, body: Body, root: Instruction) -> Computation:
        computation = replace(self._original, instructions=self.builder.instructions, root=root)
        body.written = computation
        body.written_values = self.instructions
        return computation

    def like(
        self, origin: Instruction, shape: Shape, operands: Sequence[Instruction], is_copy: bool = False
    ) -> Instruction:
        return self.builder.keep(replace(origin, name=self._name(origin, is_copy), shape=shape, operands=(*operands,)))

    def element(self, whole: Instruction, slot: int, value: Value) -> Instruction:
        element = self.builder.element(whole, slot)
        if not value.is_new and value.origin.opcode == "get-tuple-element":
            element.name = self._name(value.origin, is_copy=False)
        return element

    def _name(self, origin: Instruction, is_copy: bool) -> str:
        if is_copy or origin not in self._unwritten:
            return self.builder.names.fresh(origin.name)
        self._unwritten.remove(origin)
        return origin.name

    def _of_tuple(self, origin: Instruction, elements: Sequence[Instruction]) -> Instruction:
        whole = self.builder.tuple_of(elements)
        return self.like(origin, whole.shape, [whole])

    def _barrier(self, boundary: Boundary) -> None:
        if boundary.inputs:
            barrier = self._of_tuple(boundary.origin, [self.read(entry.outer) for entry in boundary.inputs])
            for slot, entry in enumerate(boundary.inputs):
                self.instructions[entry.inner] = self.element(barrier, slot, entry.inner)

    def _changed_loop(self, boundary: Boundary) -> None:
        """The slots are the outputs, carried ones first, and then each value that the loop only reads."""
        loop: While = boundary.origin
        boundary.outputs.sort(key=lambda output: output.role is not Role.CARRIED)
        initial = [self.read(entry.outer) for entry in boundary.inputs if entry.role is Role.CARRIED]
        for stack in boundary.outputs[len(initial) :]:
            shape = stack.outer.shape
            initial.append(self.read(stack.buffer) if stack.buffer else self.builder.zero(shape.dtype, shape.dims))
        only_read = dict.fromkeys(entry.outer.current for entry in boundary.inputs if entry.role is not Role.CARRIED)
        slots = {value: slot for slot, value in enumerate(only_read, start=len(initial))}
        written = self._of_tuple(loop.instruction, [*initial, *map(self.read, only_read)])
        written.called = {
            "condition": (_condition(loop, written.shape),),
            "body": (_body(boundary, written.shape, slots),),
        }
        for slot, output in enumerate(boundary.outputs):
            self.instructions[output.outer] = self.element(written, slot, output.outer)


def _body(boundary: Boundary, state: Shape, slots: dict[Value, int]) -> Computation:
    loop: While = boundary.origin
    original = loop.instruction.called["body"][0]
    writer = _Writer(original)
    builder = writer.builder
    parameter = writer.like(original.parameters[0], state, [])
    elements = [builder.element(parameter, slot) for slot in range(len(state.elements))]
    position = _position(builder, boundary, elements)
    carried = iter(elements)
    for entry in boundary.inputs:
        value = next(carried) if entry.role is Role.CARRIED else elements[slots[entry.outer.current]]
        if position and entry.role is Role.STACKED:
            value = builder.reshape(builder.rows_from(value, position, 1), entry.inner.shape.dims)
        writer.instructions[entry.inner] = value
    writer.write(boundary.body)
    for slot, output in enumerate(boundary.outputs):
        value = writer.read(output.inner)
        if position and output.role is Role.STACKED:
            value = builder.with_rows(elements[slot], position, builder.reshape(value, (1, *value.shape.dims)))
        elements[slot] = value
    return writer.finish(boundary.body, writer.like(original.root, state, elements))


def _position(builder: Builder, boundary: Boundary, elements: Sequence[Instruction]) -> Instruction | None:
    """Of this iteration's slice in a stack. Only a loop with a counter has stacks."""
    loop: While = boundary.origin
    counter = None if loop.counter is None else elements[loop.carried.index(loop.counter)]
    if not counter or not loop.is_reversed:
        return counter
    last = builder.scalar(counter.shape.dtype, str(boundary.length - 1))
    return builder.add("subtract", counter.shape, last, counter)


def _condition(loop: While, state: Shape) -> Computation:
    """All that it reads is carried."""

    def renumber(copy: Instruction, _: Rewriter) -> None:
        if copy.opcode == "parameter":
            copy.shape = state
        elif any(operand.opcode == "parameter" for operand in copy.operands):
            copy.attributes = {**copy.attributes, "index": str(loop.carried.index(copy.integers("index")[0]))}

    return copy_with(loop.instruction.called["condition"][0], renumber)
