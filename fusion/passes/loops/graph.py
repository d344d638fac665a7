"""A program with its loops, as both front ends hand it to the loop rewrites.

The graph says only what flows where. Each node keeps the instruction or equation that it came from, so a front end
can write it, or a copy of it, out again. Unlike the IR, the graph is changed in place.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from fusion.hlo.ir import post_order
from fusion.hlo.shape import Shape


class Role(Enum):
    """How a value enters or leaves a body."""

    WHOLE = auto()  # as it is, and the same in every iteration
    CARRIED = auto()  # from one iteration to the next
    STACKED = auto()  # one slice of the leading axis for each iteration


class Kind(Enum):
    LOOP = auto()
    CALL = auto()
    BARRIER = auto()  # it has no body but the one that it stands in


@dataclass(eq=False, slots=True)
class Value:
    shape: Shape
    origin: Any  # the front end's own value: this one, or the one that this copies or stacks
    is_new: bool = False
    source: "Operation | Input | Output | None" = None
    replacement: "Value | None" = None

    @property
    def current(self) -> "Value":
        return self.replacement.current if self.replacement else self

    @property
    def opcode(self) -> str:
        return self.source.opcode if isinstance(self.source, Operation) else ""

    @property
    def operands(self) -> list["Value"]:
        return self.source.operands if isinstance(self.source, Operation) else []


@dataclass(eq=False, slots=True)
class Operation:
    opcode: str  # as in HLO; empty for one that must not be copied
    written_operands: Sequence[Value]
    results: Sequence[Value]
    origin: Any
    has_effects: bool = False
    contracted: int = 0  # how many products a dot adds for each element

    def __post_init__(self) -> None:
        for result in self.results:
            result.source = self

    @property
    def operands(self) -> list[Value]:
        return [operand.current for operand in self.written_operands]


@dataclass(eq=False, slots=True)
class Input:
    boundary: "Boundary"
    role: Role
    outer: Value
    inner: Value


@dataclass(eq=False, slots=True)
class Output:
    boundary: "Boundary"
    role: Role
    inner: Value
    outer: Value
    buffer: Value | None = None  # what an HLO loop writes a stack into


@dataclass(eq=False, slots=True)
class Body:
    """Straight-line code: a whole computation or jaxpr, or what `owner` runs."""

    owner: "Boundary | None" = None
    nodes: "list[Operation | Boundary]" = field(default_factory=list)
    results: list[Value] = field(default_factory=list)  # of a body with no owner
    is_changed: bool = False
    written: Any = None  # the computation or jaxpr that a front end has made of it
    written_values: dict[Value, Any] = field(default_factory=dict)

    @property
    def outputs(self) -> list[Value]:
        return [value.current for value in ([o.inner for o in self.owner.outputs] if self.owner else self.results)]

    def in_order(self) -> "list[Operation | Boundary]":
        """The nodes that an output, an effect or a boundary needs, each after its operands."""
        kept = [node for node in self.nodes if isinstance(node, Boundary) or node.has_effects]
        needed = set(post_order([*kept, *_producers(self.outputs)], _predecessors))
        return list(post_order((node for node in self.nodes if node in needed), _predecessors))

    def boundaries(self) -> "Iterator[Boundary]":
        """Those at every depth, inner ones first."""
        for node in self.nodes:
            if isinstance(node, Boundary):
                if node.kind is not Kind.BARRIER:
                    yield from node.body.boundaries()
                yield node

    def bodies(self) -> "list[Body]":
        return [self, *(boundary.body for boundary in self.boundaries() if boundary.kind is not Kind.BARRIER)]

    def prune(self) -> set[Value]:
        """Drop dead nodes, and the dead inputs and outputs of changed boundaries. Returns the values still read."""
        live = set(self.outputs)
        nodes = []
        for node in reversed(self.in_order()):
            if isinstance(node, Boundary):
                node.prune(live)
            elif not node.has_effects and live.isdisjoint(node.results):
                continue
            nodes.append(node)
            live.update(node.operands)
        self.nodes = nodes[::-1]
        return live


class Boundary:
    """A loop, a call or a barrier, which it appends to `parent`. Its carried inputs and outputs pair up in order."""

    def __init__(self, kind: Kind, parent: Body, origin: Any, length: int = 0) -> None:
        self.kind = kind
        self.parent = parent
        self.origin = origin
        self.length = length
        self.body = parent if kind is Kind.BARRIER else Body(self)
        self.inputs: list[Input] = []
        self.outputs: list[Output] = []
        self.is_changed = False
        self._entered: dict[tuple[Role, Value], Value] = {}
        self._stacks: dict[Value, Value] = {}
        parent.nodes.append(self)

    @property
    def operands(self) -> list[Value]:
        values = [each.outer for each in self.inputs] + [each.buffer for each in self.outputs if each.buffer]
        return [value.current for value in values]

    def add_input(self, role: Role, outer: Value, inner: Value) -> Value:
        inner.source = Input(self, role, outer, inner)
        self.inputs.append(inner.source)
        self._entered.setdefault((role, outer), inner)
        return inner

    def add_output(self, role: Role, inner: Value, outer: Value, buffer: Value | None = None) -> Value:
        outer.source = Output(self, role, inner, outer, buffer)
        self.outputs.append(outer.source)
        if role is Role.STACKED:
            self._stacks.setdefault(inner, outer)
        return outer

    def inside(self, outer: Value, role: Role = Role.WHOLE) -> Value:
        """`outer`, or this iteration's slice of it, as the body sees it. It becomes an input if it is none yet."""
        if (role, outer) not in self._entered:
            shape = Shape(outer.shape.dtype, outer.shape.dims[role is Role.STACKED :])
            self.add_input(role, outer, Value(shape, outer.origin, is_new=True))
        return self._entered[role, outer].current

    def stack_of(self, inner: Value) -> Value:
        """The stack of every iteration's `inner`. It becomes an output if it is none yet."""
        if inner not in self._stacks:
            shape = Shape(inner.shape.dtype, (self.length, *inner.shape.dims))
            self.add_output(Role.STACKED, inner, Value(shape, inner.origin, is_new=True))
        return self._stacks[inner]

    def mark_changed(self) -> None:
        self.is_changed = True
        self.parent.is_changed = True
        if self.parent.owner:
            self.parent.owner.mark_changed()

    def prune(self, live: set[Value]) -> None:
        if self.is_changed:
            self.outputs = [each for each in self.outputs if each.role is not Role.STACKED or each.outer in live]
            read = live if self.kind is Kind.BARRIER else self.body.prune()
            self.inputs = [each for each in self.inputs if each.role is Role.CARRIED or each.inner in read]


class Copier:
    """Computes values again in `body`: those in `recomputed` by their own operations, the rest from `fetch`."""

    def __init__(self, body: Body, recomputed: Container[Value], fetch: Callable[[Value], Value]) -> None:
        self._target = body
        self._recomputed = recomputed
        self._fetch = fetch
        self.copies: dict[Value, Value] = {}

    def copy(self, wanted: Value) -> Value:
        def missing(value: Value) -> list[Value]:
            return value.operands if value in self._recomputed and value not in self.copies else []

        for value in post_order([wanted], missing):
            if value in self.copies:
                continue
            if value in self._recomputed and isinstance(operation := value.source, Operation):
                self.copies[value] = Value(value.shape, value.origin, is_new=True)
                operands = [self.copies[operand] for operand in operation.operands]
                self._target.nodes.append(replace(operation, written_operands=operands, results=[self.copies[value]]))
            else:
                self.copies[value] = self._fetch(value)
        return self.copies[wanted]


def _predecessors(node: Operation | Boundary) -> Iterator[Operation | Boundary]:
    return _producers(node.operands)


def _producers(values: Sequence[Value]) -> Iterator[Operation | Boundary]:
    """The nodes of the values' own body that give them."""
    for value in values:
        if isinstance(source := value.source, Operation):
            yield source
        elif isinstance(source, Output) or (source and source.boundary.kind is Kind.BARRIER):
            yield source.boundary
