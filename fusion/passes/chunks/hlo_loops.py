"""Chunking a module: each loop becomes an HLO `while`."""

from collections.abc import Sequence
from dataclasses import replace

from fusion.hlo import opcodes, reducers
from fusion.hlo.builder import Builder
from fusion.hlo.ir import Computation, Instruction, integer_list, reachable_computations
from fusion.hlo.literals import format_scalar
from fusion.hlo.module import Module
from fusion.hlo.names import Names
from fusion.hlo.shape import Shape
from fusion.passes.chunks.layout import zero
from fusion.passes.chunks.loop import Loop
from fusion.passes.chunks.rewrite import Chunker

_INDEX, _FLAG = Shape("s32"), Shape("pred")


def chunk_module(module: Module, chunker: Chunker) -> Module:
    computations = reachable_computations(module.entry)
    callers = [instruction for computation in computations for instruction in computation.instructions]
    closed = {callee.name for i in callers if i.opcode not in opcodes.CONTROL_FLOW for callee in i.callees}
    names = Names([each.name for each in computations] + [each.name for each in callers])

    def chunked(computation: Computation) -> Computation:
        if computation.name in closed:  # such as a reducer, or the body of a fusion
            return computation
        computation, loops = chunker.apply(computation)
        if not loops:
            return computation
        builder, new = _NamingBuilder(names), dict[Instruction, Instruction]()
        for instruction in computation.instructions:
            if loop := loops.get(instruction.name):
                new[instruction] = _run(builder, loop, [new[operand] for operand in instruction.operands])
            else:
                new[instruction] = builder.keep(instruction.rewired(new))
        return replace(computation, instructions=builder.instructions, root=new[computation.root])

    return module.map_computations(chunked)


class _NamingBuilder(Builder):
    """One whose names are new in the whole module."""

    def __init__(self, names: Names) -> None:
        super().__init__()
        self.names = names

    def inline(self, computation: Computation, arguments: Sequence[Instruction]) -> list[Instruction]:
        new = dict(zip(computation.parameters, arguments, strict=True))
        for instruction in computation.instructions[:-1]:
            if instruction not in new:
                new[instruction] = copy = self.keep(instruction.rewired(new))
                copy.name = self.names.fresh(copy.name)
        return [new[result] for result in computation.results]

    def unpack(self, state: Instruction) -> list[Instruction]:
        return [self.element(state, index) for index in range(len(state.shape.elements))]

    def number(self, value: int) -> Instruction:
        return self.scalar("s32", str(value))


def _run(builder: _NamingBuilder, loop: Loop, operands: Sequence[Instruction]) -> Instruction:
    """The loop's state is the trip's number, the outputs and the inputs, with the rows along one axis."""
    inputs = [
        builder.reshape(value, (loop.row_count, *value.shape.dims[len(loop.rows.dims) :])) if has_rows else value
        for value, has_rows in zip(builder.inline(loop.before, operands), loop.has_rows, strict=True)
    ]
    outputs = [
        builder.splat(part.dtype, format_scalar(reducers.neutral_value(combiner, part.dtype)), part.dims)
        if combiner
        else builder.broadcast(zero(builder, part.dtype), (loop.row_count, *part.dims[1:]), ())
        for part, combiner in zip(loop.body.root.shape.elements, loop.combiners, strict=True)
    ]
    state = builder.tuple_of([builder.number(0), *outputs, *inputs])
    repeated = builder.add("while", state.shape, state, name="chunks")
    repeated.attributes = {"backend_config": f'{{"known_trip_count":{{"n":"{loop.trips}"}}}}'}
    repeated.called = {
        "condition": (_condition(_NamingBuilder(builder.names), loop, state.shape),),
        "body": (_trip(_NamingBuilder(builder.names), loop, state.shape),),
    }
    finals = [
        builder.reshape(builder.element(repeated, 1 + n), p.shape.dims) for n, p in enumerate(loop.after.parameters)
    ]
    results = zip(builder.inline(loop.after, finals), loop.results, strict=True)
    return builder.tuple_of(
        [new if new.shape.same_storage(old.shape) else builder.add("copy", old.shape, new) for new, old in results]
    )


def _condition(builder: _NamingBuilder, loop: Loop, state: Shape) -> Computation:
    trip = builder.element(builder.parameter(0, state, "state"), 0)
    goes_on = builder.add("compare", _FLAG, trip, builder.number(loop.trips), direction="LT")
    return builder.build(builder.names.fresh("more_chunks"), goes_on)


def _trip(builder: _NamingBuilder, loop: Loop, state: Shape) -> Computation:
    trip, *values = builder.unpack(builder.parameter(0, state, "state"))
    outputs, inputs = values[: len(loop.combiners)], values[len(loop.combiners) :]
    first_new = builder.add("multiply", _INDEX, trip, builder.number(loop.chunk))
    start = builder.add("minimum", _INDEX, first_new, builder.number(loop.row_count - loop.chunk))
    repeated = builder.broadcast(builder.add("subtract", _INDEX, first_new, start), (loop.chunk,), ())
    positions = builder.add("iota", repeated.shape, iota_dimension="0")
    arguments = [builder.add("compare", repeated.shape.with_dtype("pred"), positions, repeated, direction="GE")]

    def corner(array: Instruction) -> list[Instruction]:
        return [start, *[builder.number(0)] * (array.shape.rank - 1)]

    for value, has_rows, parameter in zip(inputs, loop.has_rows, loop.body.parameters[1:], strict=True):
        sizes = integer_list(parameter.shape.dims)
        arguments.append(
            builder.add("dynamic-slice", parameter.shape, value, *corner(value), dynamic_slice_sizes=sizes)
            if has_rows
            else value
        )
    updated = [
        builder.add(combiner, output.shape, output, part)
        if combiner
        else builder.add("dynamic-update-slice", output.shape, output, part, *corner(output))
        for output, part, combiner in zip(outputs, builder.inline(loop.body, arguments), loop.combiners, strict=True)
    ]
    following = builder.add("add", _INDEX, trip, builder.number(1))
    return builder.build(builder.names.fresh("chunk"), following, *updated, *inputs).without_dead_code()
