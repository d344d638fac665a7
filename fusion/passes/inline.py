"""Replaces each `call` by its callee's instructions, in every computation; on request, XLA's own fusions too.

Values are unchanged. A call that says where or how it runs stays a call.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusion.hlo.builder import Builder
from fusion.hlo.inference import ShapeError
from fusion.hlo.ir import Computation, Instruction, reachable_computations
from fusion.hlo.limits import MOST_INSTRUCTIONS
from fusion.hlo.module import Module
from fusion.hlo.optimized import is_openable_fusion
from fusion.hlo.verifier import located

_INLINING_HINTS = (
    '{inlineable="auto"}',
    '{inlineable="true"}',
    '{inlineable="xla_early"}',
    '{inlineable="xla_late"}',
)


def inline(module: Module, open_fusions: bool = False) -> Module:
    """With `open_fusions`, what XLA has fused in an optimised module becomes plain instructions again."""
    expands = _calls_to_expand(module, lambda i: _is_plain_call(i) or (open_fusions and is_openable_fusion(i)))
    if not expands:
        return module
    _check_size(module, expands)
    flat: dict[Computation, Computation] = {}
    for computation in _remaining(module, expands):
        flat[computation] = _flatten(computation, expands, flat)
    return replace(module, computations=reachable_computations(flat[module.entry]), entry=flat[module.entry])


def _is_plain_call(instruction: Instruction) -> bool:
    return instruction.opcode == "call" and all(
        key == "metadata" or (key == "frontend_attributes" and value in _INLINING_HINTS)
        for key, value in instruction.attributes.items()
    )


def _calls_to_expand(module: Module, is_wanted: Callable[[Instruction], bool]) -> set[Instruction]:
    """Not those with a control dependency, which would have no one instruction left to hold on to."""
    instructions = [i for computation in reachable_computations(module.entry) for i in computation.instructions]
    ordering_others = {earlier for i in instructions for earlier in i.control_predecessors}
    return {i for i in instructions if i.called and not i.control_predecessors and is_wanted(i)} - ordering_others


def _remaining(module: Module, expands: set[Instruction]) -> list[Computation]:
    """The computations that something still calls afterwards, callees first."""
    computations = reachable_computations(module.entry)
    called = {callee for c in computations for i in c.instructions if i not in expands for callee in i.callees}
    return [computation for computation in computations if computation in called or computation is module.entry]


def _check_size(module: Module, expands: set[Instruction]) -> None:
    sizes: dict[Computation, int] = {}
    for computation in reachable_computations(module.entry):
        size = sum(1 + sizes[i.callees[0]] if i in expands else 1 for i in computation.instructions)
        sizes[computation] = min(size, MOST_INSTRUCTIONS + 1)
    total = 0
    for computation in _remaining(module, expands):
        for instruction in computation.instructions:
            total += 1 + sizes[instruction.callees[0]] if instruction in expands else 1
            if total > MOST_INSTRUCTIONS:
                cause = f"inlining takes the module past {MOST_INSTRUCTIONS:,} instructions, which is the limit"
                raise located(ShapeError(cause), instruction, module.file)


@dataclass(slots=True)
class _Frame:
    """A computation part-way through being copied. Calls nest deeper than Python's stack allows."""

    pending: Iterator[Instruction]
    call: Instruction | None = None
    arguments: Sequence[Instruction] = ()
    source: str | None = None  # for instructions that have none of their own
    new: dict[Instruction, Instruction] = field(default_factory=dict)


def _flatten(
    computation: Computation, expands: set[Instruction], flat: Mapping[Computation, Computation]
) -> Computation:
    builder = Builder(instruction.name for instruction in computation.instructions)
    frames = [outermost := _Frame(iter(computation.instructions))]
    while frames:
        frame = frames[-1]
        for instruction in frame.pending:
            if instruction in expands:
                arguments = [frame.new[operand] for operand in instruction.operands]
                body = iter(instruction.callees[0].instructions)
                frames.append(_Frame(body, instruction, arguments, instruction.source or frame.source))
                break
            frame.new[instruction] = _copy(builder, instruction, frame, flat)
        else:
            frames.pop()
            if frame.call:
                frames[-1].new[frame.call] = _stored_as(builder, frame.new[frame.call.callees[0].root], frame.call)
    return replace(computation, instructions=builder.instructions, root=outermost.new[computation.root])


def _copy(
    builder: Builder, instruction: Instruction, frame: _Frame, flat: Mapping[Computation, Computation]
) -> Instruction:
    if frame.call and instruction.opcode == "parameter":
        return _stored_as(builder, frame.arguments[int(instruction.literal)], instruction)
    copy = builder.keep(instruction.rewired(frame.new))
    if frame.call:
        copy.name, copy.source = builder.names.fresh(copy.name), copy.source or frame.source
    if copy.called:
        copy.called = {key: tuple(flat[callee] for callee in group) for key, group in copy.called.items()}
    return copy


def _stored_as(builder: Builder, value: Instruction, replaced: Instruction) -> Instruction:
    """A call may change a layout on the way in or out, and a bitcast would notice if that were lost."""
    if value.shape is replaced.shape or value.shape.same_storage(replaced.shape):
        return value
    return builder.add("copy", replaced.shape, value)
