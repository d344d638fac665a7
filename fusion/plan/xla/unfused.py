"""The kernels that XLA's fusion starts from: one for each step that computes something."""

import math

from fusion.hlo import opcodes
from fusion.plan.xla.diamonds import LONGEST_TRITON_ROW, triton_diamonds
from fusion.plan.xla.graph import (
    CARRIES,
    INPUT,
    LATE_INPUT,
    OUR_KERNEL,
    RUNNING,
    STRIDED_SLICE,
    Emitter,
    Kernel,
    Step,
    Steps,
    both,
)

_SHORTEST_REDUCTION = 16  # XLA unrolls a shorter one inside a loop
_TRITON_TILE = 128
_MOST_EMITTED_PIECES = 4  # a concatenation of more is an ordinary loop
_WARP, _DIVERGENT_WORK = 32, 20.0  # XLA charges this for a concatenation whose seam divides a warp
_SELECTING = frozenset({"broadcast", "dynamic-slice", "gather", "slice", STRIDED_SLICE})
_IN_TRITON = opcodes.ELEMENTWISE | opcodes.VIEWS | opcodes.GENERATORS | {"slice"}
_IN_LOOPS = _IN_TRITON | opcodes.INDEXING | {"reduce", CARRIES, RUNNING, STRIDED_SLICE}
# The time of one element's arithmetic in XLA's own estimate for an H100, as the bytes that memory moves in that time.
_WORK = {
    **dict.fromkeys(("add", "multiply", "subtract"), 0.35),
    **dict.fromkeys(("divide", "remainder"), 1.2),
    **dict.fromkeys(("exponential", "exp2", "rsqrt", "sqrt"), 4.3),
    **dict.fromkeys(("erf", "exponential-minus-one", "log", "log-plus-one", "log2", "logistic", "tanh"), 10.0),
    **dict.fromkeys(("atan2", "cbrt", "cosine", "sine", "tan"), 40.0),
    RUNNING: 5.6,
}


class Unfused:
    """Takes steps, and gives their `kernels`, by the first value that each writes.

    A reshape gets none: `buffers` names the step whose memory it shares.
    """

    def __init__(self, steps: Steps) -> None:
        self.steps, self.kernels, self.buffers = steps, dict[int, Kernel](), list[int]()
        self._users: list[list[int]] = [[] for _ in steps]
        for number, step in enumerate(steps):
            for operand in set(step.operands):
                self._users[operand].append(number)
        self._minor_axes: list[int] = []
        for number, step in enumerate(steps):
            self._minor_axes.append(self._minor_axis(step))
            self.buffers.append(self.buffers[step.operands[0]] if self._is_alias(number) else number)
            if step.opcode == "get-tuple-element" and self.buffers[number] == number:
                self.kernels[step.operands[0]].writes.append(number)
            elif self.buffers[number] == number and step.opcode not in (INPUT, LATE_INPUT):
                self.kernels[number] = self._kernel(number)
        self.kept = {self.buffers[number] for number, step in enumerate(steps) if step.is_kept}
        short = (n for n, kernel in self.kernels.items() if steps[n].opcode == "reduce" and kernel.fits_triton)
        self.diamonds = triton_diamonds(steps, self._users, short)

    def _is_alias(self, number: int) -> bool:
        step = self.steps[number]
        if step.opcode == "get-tuple-element":
            tuple_kernel = self.kernels.get(step.operands[0])
            return not tuple_kernel or tuple_kernel.emitter is not Emitter.WALL
        if step.opcode == "transpose":  # a product reads and writes either order
            after = {self.steps[user].opcode for user in self._users[number]}
            is_read = bool(after) and after <= opcodes.PRODUCTS and not step.is_kept
            return is_read or self.steps[step.operands[0]].opcode in opcodes.PRODUCTS
        return step.opcode in ("bitcast", "reshape")

    def _minor_axis(self, step: Step) -> int:
        """XLA transposes as late as it can, so a value keeps the order in memory of what it is computed from."""
        last = len(step.dims) - 1
        if step.opcode == "transpose":
            earlier = self._minor_axes[step.operands[0]]
            return step.axes.index(earlier) if earlier in step.axes else last
        if step.opcode in opcodes.ELEMENTWISE or step.opcode in opcodes.INDEXING or step.opcode == STRIDED_SLICE:
            alike = (operand for operand in step.operands if len(self.steps[operand].dims) == len(step.dims))
            return min(map(self._minor_axes.__getitem__, alike), default=last)
        return last

    def _kernel(self, number: int) -> Kernel:
        step, opcode = self.steps[number], self.steps[number].opcode
        kernel = Kernel(Emitter.LOOP, [number], {}, step.size, fits_triton=opcode in _IN_TRITON)
        for position, operand in enumerate(step.operands):
            times = step.size / max(self.steps[operand].size, 1) if opcode in _SELECTING and not position else 1
            buffer = self.buffers[operand]
            kernel.reads[buffer] = both(kernel.reads.get(buffer, 0), times)
        if opcode not in opcodes.ELEMENTWISE:
            kernel.moved = set(kernel.reads)
        if opcode in _WORK:
            kernel.work[number] = _WORK[opcode] * step.size
        if opcode == "reduce":
            self._reduce(kernel, step)
        elif opcode == "concatenate":
            pieces = [self.steps[operand] for operand in step.operands]
            is_aligned = all(piece.dims[axis] % _TRITON_TILE == 0 for piece in pieces for axis in step.axes)
            kernel.concatenates, kernel.fits_triton = True, is_aligned and all(p.opcode != "slice" for p in pieces)
            kernel.ends_in_concatenation = len(pieces) <= _MOST_EMITTED_PIECES
            if any(axis and pieces[0].dims[axis] % _WARP for axis in step.axes):
                kernel.work[number] = _DIVERGENT_WORK * step.size
        elif opcode == CARRIES:
            kernel.emitter = Emitter.REDUCTION
        elif opcode in ("dynamic-update-slice", "scatter") and len(step.operands) > 1:
            kernel.emitter, kernel.reads[self.buffers[step.operands[0]]] = Emitter.IN_PLACE, 0
            kernel.moved.remove(self.buffers[step.operands[0]])
        elif opcode not in _IN_LOOPS:
            kernel.emitter, kernel.fixed_traffic = Emitter.WALL, step.traffic or None
            if opcode == OUR_KERNEL:  # its axes are the operands that it may overwrite
                kernel.moved -= {self.buffers[step.operands[position]] for position in step.axes}
        return kernel

    def _reduce(self, kernel: Kernel, step: Step) -> None:
        operand = self.steps[step.operands[0]]
        length = math.prod(operand.dims[axis] for axis in step.axes)
        is_along_memory = self._minor_axes[step.operands[0]] in step.axes
        kernel.fits_triton = is_along_memory and length <= LONGEST_TRITON_ROW and len(step.operands) == 2
        if length >= _SHORTEST_REDUCTION:
            kernel.emitter, kernel.extent = Emitter.REDUCTION, operand.size
            kernel.reduction = operand.size // length, is_along_memory
            kernel.moved = set()  # it has read an element before another result of the kernel replaces that
