"""How an instruction can take part in a region: computed once, recomputed wherever needed, or loaded."""

from collections.abc import Collection

from fusion.hlo import dtypes, opcodes
from fusion.hlo.ir import Computation, Instruction
from fusion.match.dataflow import Dataflow
from fusion.match.remarks import Obstacle, RemarkCode
from fusion.region.axes import ROW, AxisMap, before_view, extent
from fusion.target.support import Predicate

Use = tuple[Instruction, AxisMap]  # a value, as one consumer sees it

_CHEAP = frozenset(
    {
        "abs",
        "add",
        "and",
        "compare",
        "convert",
        "maximum",
        "minimum",
        "multiply",
        "negate",
        "not",
        "or",
        "select",
        "subtract",
    }
)
_XLA_LOOP_FUSES = opcodes.ELEMENTWISE | opcodes.VIEWS | opcodes.INDEXING | opcodes.GENERATORS
_MOST_RECOMPUTED, _MOST_MEASURED = 32, 400  # instructions, for one value
_MOST_RECOMPUTED_PER_ROW = 8
_LOOKAHEAD = 5


class Roles:
    """Takes a computation, and answers for each instruction how a region can get its value.

    A causal mask is recomputed from iotas, an exponential can be owned, and a sort is an obstacle and is loaded.
    The answers follow `graph`, in which each committed region has claimed its results.
    """

    def __init__(
        self,
        computation: Computation,
        graph: Dataflow,
        helpers: Collection[Instruction],
        is_supported: Predicate,
    ) -> None:
        self.graph, self.helpers, self.is_supported = graph, helpers, is_supported
        self._obstacles: dict[Instruction, Obstacle | None] = {}
        # Instructions needed to compute a value from smaller ones, or from nothing.
        self._expansion_cost: dict[Instruction, int] = {}
        # Instructions in the chain of cheap operations that ends in a value.
        self._cheap_chain: dict[Instruction, int] = {}
        for instruction in computation.instructions:
            self._measure(instruction)

    def obstacle(self, instruction: Instruction) -> Obstacle | None:
        """What keeps this instruction out of every region."""
        if instruction not in self._obstacles:
            self._obstacles[instruction] = self._find_obstacle(instruction)
        return self._obstacles[instruction]

    def is_available(self, instruction: Instruction) -> bool:
        is_row_code = instruction.opcode in opcodes.ELEMENTWISE or instruction.opcode in ("reduce", "transpose")
        return is_row_code and instruction not in self.graph.claimed and not self.obstacle(instruction)

    def expands(self, instruction: Instruction, most: int = _MOST_RECOMPUTED) -> bool:
        """Whether at most this many instructions compute it from smaller values, or from nothing."""
        return self._expansion_cost.get(instruction, most + 1) <= most

    def is_recomputed(self, instruction: Instruction) -> bool:
        """Whether each region that needs it computes it for itself, because that beats loading it."""
        if instruction in self.helpers:
            return True
        if instruction.opcode == "transpose" and self.must_be_stored(instruction, but_for=opcodes.PRODUCTS):
            return False  # a kernel can write it in place of its operand; a dot reads either order
        wanted = (
            instruction.opcode in opcodes.VIEWS
            or self.expands(instruction)
            or (_widens(instruction) and not self.must_be_stored(instruction))
        )
        return wanted and instruction not in self.graph.claimed and not self.obstacle(instruction)

    def recomputed_from(self, instruction: Instruction, axis_map: AxisMap, rows: int) -> list[Use] | None:
        """What a region reads to recompute this use; None if it has to load or own the value instead."""
        if self.is_recomputed(instruction):
            if instruction.opcode not in opcodes.VIEWS:
                return elementwise_uses(instruction, axis_map)
            earlier = before_view(instruction, axis_map)
            return None if earlier is None else [(instruction.operands[0], earlier)]
        is_shared_by_rows = rows > 1 and extent(axis_map, ROW) == 1  # such as `1 + scale`
        is_cheap = 0 < self._cheap_chain.get(instruction, 0) <= _MOST_RECOMPUTED_PER_ROW
        if is_shared_by_rows and is_cheap and self.is_available(instruction):
            return elementwise_uses(instruction, axis_map)
        return None

    def must_be_stored(self, instruction: Instruction, but_for: Collection[str] = ()) -> bool:
        """Whether something that can only read memory, such as a dot or the caller, uses this value."""
        pending = [instruction]
        while pending:
            value = pending.pop()
            if value is self.graph.root:
                return True
            for user in self.graph.users[value]:
                if user.opcode not in opcodes.VIEWS:
                    if user.opcode not in opcodes.ELEMENTWISE and user.opcode not in ("reduce", *but_for):
                        return True
                elif user.shape.size == value.shape.size:
                    pending.append(user)
        return False

    def pays_to_absorb(self, producer: Instruction) -> bool:
        """False where XLA would have to store something wider for us than the producer's own result."""
        stored_instead = sum(self._extra_traffic(operand, _LOOKAHEAD) for operand in set(producer.operands))
        return stored_instead <= 2 * producer.shape.bytes

    def _extra_traffic(self, value: Instruction, lookahead: int) -> int:
        """Bytes that cross memory only because a region, not XLA's own loop, consumes `value`."""
        if value.opcode not in _XLA_LOOP_FUSES or value in self.graph.claimed or self.expands(value):
            return 0
        if self.must_be_stored(value):
            return 0
        written_and_read = 2 * value.shape.bytes
        if not lookahead or self.obstacle(value):
            return written_and_read
        return min(written_and_read, sum(self._extra_traffic(o, lookahead - 1) for o in set(value.operands)))

    def _measure(self, instruction: Instruction) -> None:
        opcode, operands = instruction.opcode, instruction.operands
        if opcode in opcodes.GENERATORS or (opcode == "broadcast" and instruction.shape.size > operands[0].shape.size):
            cost = 0
        elif opcode in opcodes.ELEMENTWISE or opcode in opcodes.VIEWS:
            cost = 1 + sum([self._expansion_cost.get(operand, _MOST_MEASURED) for operand in set(operands)])
        else:
            return
        if cost <= _MOST_MEASURED and not self.obstacle(instruction):
            self._expansion_cost[instruction] = cost
        if opcode in _CHEAP or opcode in opcodes.VIEWS:
            chain = sum([self._cheap_chain.get(operand, 0) for operand in set(operands)])
            self._cheap_chain[instruction] = min(chain + (opcode in _CHEAP), _MOST_RECOMPUTED)

    def _find_obstacle(self, instruction: Instruction) -> Obstacle | None:
        name = instruction.name
        if not (decision := self.is_supported(instruction)):
            code = RemarkCode.UNSUPPORTED_REDUCER if instruction.opcode == "reduce" else RemarkCode.UNSUPPORTED_OP
            return Obstacle(code, f"{name} is not supported: {decision.reason}", instruction)
        if not all(value.shape.size for value in (instruction, *instruction.operands)):
            return Obstacle(RemarkCode.EMPTY, f"{name} reads or gives an array with no elements", instruction)
        if instruction.is_annotated or any(
            instruction in user.control_predecessors for user in self.graph.users[instruction]
        ):
            reason = f"{name} has a sharding, a frontend attribute or a control dependency that a kernel would lose"
            return Obstacle(RemarkCode.ANNOTATED, reason, instruction)
        return None


def elementwise_uses(instruction: Instruction, axis_map: AxisMap) -> list[Use]:
    # A clamp's bounds and a select's condition may be scalars.
    return [(operand, axis_map if operand.shape.dims else ()) for operand in instruction.operands]


def _widens(instruction: Instruction) -> bool:
    if instruction.opcode != "convert":
        return False
    return dtypes.bits(instruction.operands[0].shape.dtype) < dtypes.bits(instruction.shape.dtype)
