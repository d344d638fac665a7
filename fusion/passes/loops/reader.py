"""An HLO computation as a loop graph. A `while` that counts through its stacks is read as the scan that it once was."""

from collections.abc import Mapping
from dataclasses import dataclass

from fusion.hlo import literals, opcodes
from fusion.hlo.counters import counter_of, integer_of, slot_of
from fusion.hlo.ir import Computation, Instruction
from fusion.hlo.shape import Shape
from fusion.passes.loops.graph import Body, Boundary, Kind, Operation, Role, Value
from fusion.target.products import sum_length

_DEEPEST_NESTING = 8  # loops further down are rewritten apart from those around them
_Users = Mapping[Instruction, list[Instruction]]


@dataclass(slots=True)
class While:
    """What the writer needs of a loop. A slot is an element of the tuple that the loop carries."""

    instruction: Instruction
    initial: list[Value]  # by slot
    results: dict[int, Value]  # by slot, but for those that the loop passes on unchanged
    carried: list[int]  # the slot of each carried input
    counter: int | None  # the slot that counts from 0 to the loop's length
    is_reversed: bool = False  # whether the first iteration has the last slice


def read_computation(computation: Computation) -> Body:
    reader = _Reader(Body(), computation, depth=0)
    reader.read()
    reader.body.results = [reader.values[computation.root]]
    return reader.body


class _Reader:
    def __init__(self, body: Body, computation: Computation, depth: int) -> None:
        self.body = body
        self._computation = computation
        self._depth = depth
        self.users = computation.users()
        self.values: dict[Instruction, Value] = {}
        self.skipped: set[Instruction] = set()

    def read(self) -> None:
        for instruction in self._computation.instructions:
            if instruction in self.values or instruction in self.skipped:
                continue
            if instruction.opcode == "opt-barrier" and self._is_unpacked(instruction):
                self._barrier(instruction)
            elif instruction.opcode == "while" and self._is_unpacked(instruction) and self._is_readable(instruction):
                self._loop(instruction)
            elif _opcode(instruction) == "reshape":
                self.values[instruction] = self.reshaped(self.values[instruction.operands[0]], instruction)
            else:
                self.values[instruction] = self._operation(instruction, [self.values[o] for o in instruction.operands])

    def reshaped(self, value: Value, reshape: Instruction) -> Value:
        """Skips the reshapes that add and drop a slice's leading 1, which would hide where a stack goes."""
        if value.opcode == "reshape":
            (value,) = value.operands
        return value if value.shape.dims == reshape.shape.dims else self._operation(reshape, [value])

    def _operation(self, instruction: Instruction, operands: list[Value]) -> Value:
        allocates = instruction.attributes.get("custom_call_target") == '"AllocateBuffer"'
        has_effects = instruction.opcode not in opcodes.PURE and not allocates
        operation = Operation(_opcode(instruction), operands, [_value(instruction)], instruction, has_effects)
        if operation.opcode == "dot":
            operation.contracted = sum_length(instruction)
        self.body.nodes.append(operation)
        return operation.results[0]

    def _is_unpacked(self, instruction: Instruction) -> bool:
        """Whether it takes a tuple that is made for it, and is read one element at a time."""
        return (
            set(instruction.attributes) <= {"metadata"}
            and [(operand.opcode, operand.is_annotated) for operand in instruction.operands] == [("tuple", False)]
            and _is_read_by_element(instruction, self._computation, self.users)
        )

    def _is_readable(self, loop: Instruction) -> bool:
        body = loop.called["body"][0]
        return (
            self._depth < _DEEPEST_NESTING
            and body.root.opcode == "tuple"
            and not body.root.is_annotated
            and not any(body.root in instruction.operands for instruction in body.instructions)
            and all(is_plain(c) and _is_read_by_element(c.parameters[0], c, c.users()) for c in loop.callees)
        )

    def _barrier(self, barrier: Instruction) -> None:
        boundary = Boundary(Kind.BARRIER, self.body, barrier)
        elements = _elements(barrier, self.users)
        for slot, operand in enumerate(barrier.operands[0].operands):
            readers = elements.get(slot, [])
            inner = boundary.add_input(Role.WHOLE, self.values[operand], _value(next(iter(readers), operand)))
            self.values |= dict.fromkeys(readers, inner)

    def _loop(self, instruction: Instruction) -> None:
        body = instruction.called["body"][0]
        condition = instruction.called["condition"][0]
        initial = [self.values[operand] for operand in instruction.operands[0].operands]
        counter, length = counter_of(instruction) or (None, 0)
        loop = While(instruction, initial, {}, [], counter)
        boundary = Boundary(Kind.LOOP, self.body, loop, length)
        inner = _Reader(boundary.body, body, self._depth + 1)
        inner.skipped = {body.parameters[0], body.root}
        slices = _Slices(loop, length)
        inside = _elements(body.parameters[0], inner.users)
        outside = _elements(instruction, self.users)
        tested = _elements(condition.parameters[0], condition.users())
        roles: dict[int, Role] = {}
        for slot, last in enumerate(body.root.operands):
            readers = inside.get(slot, [])
            if slot not in tested and slices.is_written(last, readers, inner.users):
                roles[slot] = Role.STACKED
                inner.skipped |= {last, *readers}
                continue
            roles[slot] = Role.WHOLE if last in readers and slot not in tested else Role.CARRIED
            value = boundary.add_input(roles[slot], initial[slot], _value(next(iter(readers), last)))
            inner.values |= dict.fromkeys(readers, value)
            for user in (user for reader in readers for user in inner.users[reader]):
                if roles[slot] is Role.WHOLE and slices.is_read(user, readers):
                    row = boundary.add_input(Role.STACKED, initial[slot], _value(_reshape(user, user.shape.dims[1:])))
                    inner.values[user] = inner.reshaped(row, _reshape(user, user.shape.dims))
        inner.read()
        for slot, last in enumerate(body.root.operands):
            result = initial[slot] if roles[slot] is Role.WHOLE else _value(next(iter(outside.get(slot, [])), last))
            self.values |= dict.fromkeys(outside.get(slot, []), result)
            if roles[slot] is Role.CARRIED:
                loop.carried.append(slot)
                loop.results[slot] = boundary.add_output(Role.CARRIED, inner.values[last], result)
            elif roles[slot] is Role.STACKED:
                update = last.operands[1]
                row = inner.reshaped(inner.values[update], _reshape(update, last.shape.dims[1:]))
                loop.results[slot] = boundary.add_output(Role.STACKED, row, result, initial[slot])


class _Slices:
    """Recognises a loop's accesses to this iteration's slice. The first one settles the loop's direction."""

    def __init__(self, loop: While, length: int) -> None:
        self._loop = loop
        self._length = length
        self._has_direction = False
        self._lines: dict[Instruction, tuple[int, int]] = {}  # as `slope * counter + offset`
        body = loop.instruction.called["body"][0]
        for i in body.instructions:
            if (number := integer_of(i)) is not None:
                self._lines[i] = (0, number)
            elif loop.counter is not None and slot_of(i) == loop.counter:
                self._lines[i] = (1, 0)
            elif i.opcode in ("add", "subtract") and all(operand in self._lines for operand in i.operands):
                slope, offset = self._lines[i.operands[0]]
                other_slope, other_offset = self._lines[i.operands[1]]
                sign = 1 if i.opcode == "add" else -1
                self._lines[i] = (slope + sign * other_slope, offset + sign * other_offset)

    def is_read(self, access: Instruction, stack: list[Instruction]) -> bool:
        return _opcode(access) == "dynamic-slice" and self._is_own_slice(access, stack, access, 1)

    def is_written(self, access: Instruction, stack: list[Instruction], users: _Users) -> bool:
        """Whether the loop overwrites every slice of `stack`, and reads none."""
        root = self._loop.instruction.called["body"][0].root
        return (
            _opcode(access) == "dynamic-update-slice"
            and all(users[reader] == [access] for reader in stack)
            and users[access] == [root]
            and root.operands.count(access) == 1
            and access.operands[1] not in stack
            and self._is_own_slice(access, stack, access.operands[1], 2)
        )

    def _is_own_slice(self, access: Instruction, stack: list[Instruction], row: Instruction, first_index: int) -> bool:
        """The other indices do not matter: they are clamped to 0, since the slice spans their axes."""
        dims = access.operands[0].shape.dims
        if access.operands[0] not in stack or dims[:1] != (self._length,) or row.shape.dims != (1, *dims[1:]):
            return False
        directions = {(1, 0): False, (-1, self._length - 1): True}
        if (line := self._lines.get(access.operands[first_index])) is None or line not in directions:
            return False
        if not self._has_direction:
            self._has_direction = True
            self._loop.is_reversed = directions[line]
        return directions[line] == self._loop.is_reversed


def _elements(whole: Instruction, users: _Users) -> dict[int, list[Instruction]]:
    elements: dict[int, list[Instruction]] = {}
    for user in users[whole]:
        elements.setdefault(user.integers("index")[0], []).append(user)
    return elements


def _is_read_by_element(whole: Instruction, computation: Computation, users: _Users) -> bool:
    is_inner = whole is not computation.root and not whole.is_annotated
    return is_inner and all(user.opcode == "get-tuple-element" and not user.is_annotated for user in users[whole])


def is_plain(computation: Computation) -> bool:
    """Whether neither its order nor its layouts matter."""
    return not any(i.control_predecessors or i.opcode == "bitcast" for i in computation.instructions)


def _opcode(instruction: Instruction) -> str:
    shapes = [instruction.shape, *(operand.shape for operand in instruction.operands)]
    is_static = all(shape.is_array and not shape.dynamic_dims for shape in shapes)
    return (
        instruction.opcode if is_static and not instruction.is_annotated and not literals.is_elided(instruction) else ""
    )


def _value(instruction: Instruction) -> Value:
    return Value(instruction.shape, instruction)


def _reshape(like: Instruction, dims: tuple[int, ...]) -> Instruction:
    """A reshape that the text does not have. The graph gives it its operand."""
    return Instruction(like.name, Shape(like.shape.dtype, dims), "reshape", location=like.location, source=like.source)
