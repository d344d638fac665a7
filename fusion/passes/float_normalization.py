"""Widens narrow floats to f32 wherever the given predicate refuses them.

Signatures, and the converts that the user wrote, are kept. Only arithmetic is widened: dots, convolutions,
collectives and control flow stay as they are. Running it twice changes nothing more.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from fusion.hlo import opcodes, reducers
from fusion.hlo.builder import Builder
from fusion.hlo.dtypes import FLOATS, NARROW_FLOATS
from fusion.hlo.ir import Computation, Instruction, past_views, post_order, reachable_computations
from fusion.hlo.module import Module
from fusion.hlo.rewriting import Rewriter, copy_with
from fusion.hlo.shape import Shape

IsSupported = Callable[[Instruction], object]

_RETYPING = frozenset({"bitcast-convert", "convert", "copy", "stochastic-convert"})
_WIDENABLE = (opcodes.ELEMENTWISE - _RETYPING) | {"iota", "reduce", "reduce-window"}
_MOVES = opcodes.VIEWS | {"copy", "select"}
# Rounding before one of these gives the same as rounding after it.
_COMMUTES_WITH_ROUNDING = _MOVES | {"abs", "clamp", "maximum", "minimum", "negate"}
# The least change in an operand can change the result of one of these by any amount.
_DISCONTINUOUS = frozenset(
    {"bitcast-convert", "ceil", "compare", "floor", "is-finite", "remainder", "sign"}
    | {"round-nearest-afz", "round-nearest-even"}
)


def float_normalization(module: Module, is_supported: IsSupported) -> Module:
    """A module in which nothing that `is_supported` refuses does arithmetic in f8, f16 or bf16."""
    # A reducer is widened with its reduce, or stays as the pattern that XLA's collectives look for.
    reducer_names = {
        callee.name
        for computation in reachable_computations(module.entry)
        for instruction in computation.instructions
        if instruction.opcode in ("reduce", "reduce-window") or instruction.opcode in opcodes.COLLECTIVES
        for callee in instruction.callees
    }

    def normalize(computation: Computation) -> Computation:
        is_reducer = computation.name in reducer_names and computation.name != module.entry.name
        return computation if is_reducer else normalize_computation(computation, is_supported)

    return module.map_computations(normalize)


def normalize_computation(computation: Computation, is_supported: IsSupported) -> Computation:
    """Each instruction keeps its name, widened or not; only converts are added."""
    refused = {i for i in computation.instructions if can_widen(i) and not is_supported(i)}
    return _Widening(computation, refused).run() if refused else computation


def can_widen(instruction: Instruction) -> bool:
    if instruction.opcode not in _WIDENABLE:
        return False
    return any(value.shape.dtype in NARROW_FLOATS for value in (instruction, *instruction.operands))


def is_discontinuous(instruction: Instruction) -> bool:
    if instruction.opcode == "convert":
        return instruction.operands[0].shape.dtype in FLOATS and instruction.shape.dtype not in FLOATS
    return instruction.opcode in _DISCONTINUOUS


def widened(instruction: Instruction, operands: tuple[Instruction, ...]) -> Instruction:
    """The same operation in f32, on operands that are already wide."""
    called = {key: tuple(map(_wide_reducer, group)) for key, group in instruction.called.items()}
    return replace(instruction, shape=wide_shape(instruction.shape), operands=operands, called=called)


def wide_shape(shape: Shape) -> Shape:
    if shape.elements:
        return replace(shape, elements=tuple(map(wide_shape, shape.elements)))
    return shape.with_dtype("f32") if shape.dtype in NARROW_FLOATS else shape


def _wide_reducer(reducer: Computation) -> Computation:
    def widen(copy: Instruction, rewriter: Rewriter) -> Instruction:
        if copy.opcode in ("parameter", "tuple", "get-tuple-element") or can_widen(rewriter.original):
            return rewriter.keep(widened(copy, copy.operands))
        # A constant, or a convert of the user's: it keeps its types, between converts.
        narrow = zip(copy.operands, rewriter.original.operands, strict=True)
        copy.operands = tuple(_converted(rewriter, wide, old.shape) for wide, old in narrow)
        return _converted(rewriter, rewriter.keep(copy), wide_shape(copy.shape))

    return replace(copy_with(reducer, widen), name=f"{reducer.name}.f32")


def _converted(builder: Builder, value: Instruction, shape: Shape) -> Instruction:
    if value.shape.elements and value.shape != shape:
        parts = [_converted(builder, builder.element(value, i), part) for i, part in enumerate(shape.elements)]
        return builder.tuple_of(parts)
    return builder.convert(value, shape.dtype)


class _Widening:
    def __init__(self, computation: Computation, refused: set[Instruction]) -> None:
        self._computation = computation
        self._refused = refused
        self._users = computation.users()
        self._builder = Builder(instruction.name for instruction in computation.instructions)
        self._narrow: dict[Instruction, Instruction] = {}  # in the type that the user wrote
        self._wide: dict[Instruction, Instruction] = {}

    def run(self) -> Computation:
        rounded = self._rounded_values()
        leads_to_wide = self._moves_into_wide_operations()
        unrounded: set[Instruction] = set()
        placed: dict[Instruction, Instruction] = {}
        for instruction in self._computation.instructions:
            carries = instruction in leads_to_wide and not unrounded.isdisjoint(instruction.operands)
            if instruction not in self._refused and not carries:
                copy = instruction.with_operands(tuple(map(self._as_written, instruction.operands)))
                self._narrow[instruction] = self._builder.keep(copy)
            else:
                copy = self._builder.keep(widened(instruction, tuple(map(self._as_wide, instruction.operands))))
                if instruction.shape.dtype in NARROW_FLOATS and instruction not in rounded:
                    unrounded.add(instruction)
                    self._wide[instruction] = copy
                else:
                    self._narrow[instruction] = self._round(copy, instruction.shape)
            copy.control_predecessors = tuple(placed[earlier] for earlier in instruction.control_predecessors)
            placed[instruction] = copy
        root = self._as_written(self._computation.root)
        return replace(self._computation, instructions=self._builder.instructions, root=root)

    def _as_written(self, value: Instruction) -> Instruction:
        if value not in self._narrow:
            self._narrow[value] = self._round(self._wide[value], value.shape)
        return self._narrow[value]

    def _as_wide(self, value: Instruction) -> Instruction:
        if value not in self._wide:
            self._wide[value] = _converted(self._builder, self._narrow[value], wide_shape(value.shape))
        return self._wide[value]

    def _round(self, wide: Instruction, shape: Shape) -> Instruction:
        narrow = _converted(self._builder, wide, shape)
        narrow.implied_rounding = narrow.opcode == "convert" and narrow is not wide
        return narrow

    def _rounded_values(self) -> set[Instruction]:
        """The values whose rounding stays.

        A rounding is dropped for all readers or for none, and so is that of whatever may be the same number,
        such as a row's max: otherwise `x - max(x)` would not be zero at the max. Every rounding on the way to a
        comparison, a floor or another discontinuous step stays too.
        """
        same_number: defaultdict[Instruction, list[Instruction]] = defaultdict(list)
        steps = [step for step in self._computation.instructions if is_discontinuous(step)]
        feeding_a_step = post_order((o for step in steps for o in step.operands), lambda value: value.operands)
        observed = [value for value in feeding_a_step if value.shape.dtype in NARROW_FLOATS]
        for value in self._computation.instructions:
            if value.shape.dtype not in NARROW_FLOATS:
                continue
            if value.opcode == "iota":
                observed.append(value)
            for user in self._users[value]:
                stays_narrow = user not in self._refused and user.opcode not in _MOVES and user.opcode != "tuple"
                if stays_narrow or user.opcode == "reduce-precision":
                    observed.append(value)
                # A constant or a parameter is exact either way, and must not tie its readers together.
                if _commutes_with_rounding(user) and not self._is_exact(value):
                    same_number[value].append(user)
                    same_number[user].append(value)
        return set(post_order(observed, same_number.__getitem__))

    def _is_exact(self, value: Instruction) -> bool:
        value = past_views(value)
        return value not in self._refused and value.opcode not in _MOVES

    def _moves_into_wide_operations(self) -> set[Instruction]:
        """Data movement between two widened operations, which is widened too so as not to round."""
        found: set[Instruction] = set()
        for value in reversed(self._computation.instructions):
            moves = value.opcode in _MOVES and value.shape.dtype == value.operands[-1].shape.dtype in NARROW_FLOATS
            if moves and any(user in self._refused or user in found for user in self._users[value]):
                found.add(value)
        return found


def _commutes_with_rounding(instruction: Instruction) -> bool:
    if instruction.opcode == "reduce":
        return reducers.combiner(instruction) in ("maximum", "minimum")
    return instruction.opcode in _COMMUTES_WITH_ROUNDING
