"""The marks that XLA's own optimisation leaves on a module."""

import re
from collections.abc import Iterator

from fusion.hlo import reducers
from fusion.hlo.inference import ShapeError, agree, callee
from fusion.hlo.ir import Instruction
from fusion.hlo.module import Module

# XLA:CPU hands these kCustom fusions to a library; their bodies are ordinary HLO.
_CPU_LIBRARY = re.compile(r"__(?:ynn|xnn|onednn)_fusion")
_BETWEEN_STAGES = ("bitcast", "convert", "copy", "pad", "reshape", "transpose")
_MOST_BETWEEN_STAGES = 8


def is_optimized(module: Module) -> bool:
    """Whether XLA has scheduled it or formed its own fusions. Triton fusions alone may be those of `rewrite`."""
    return module.attributes.get("is_scheduled") == "true" or any(
        is_openable_fusion(instruction)
        for computation in module.computations
        for instruction in computation.instructions
    )


def is_triton_fusion(instruction: Instruction) -> bool:
    return instruction.opcode == "fusion" and "__triton" in instruction.attributes.get("backend_config", "")


def is_openable_fusion(instruction: Instruction) -> bool:
    """A fusion that is only a grouping of instructions, which XLA can form again."""
    attributes = instruction.attributes
    if instruction.opcode != "fusion" or "sharding" in attributes or "frontend_attributes" in attributes:
        return False
    if attributes.get("kind") == "kCustom" and not _CPU_LIBRARY.search(attributes.get("backend_config", "")):
        return False
    try:
        body = callee(instruction, "calls", [operand.shape for operand in instruction.operands])
    except ShapeError:
        return False
    return len(instruction.callees) == 1 and agree(body.root.shape, instruction.shape)


def earlier_stage(reduce: Instruction) -> Instruction | None:
    """The `reduce` or `reduce-window` whose partial results `reduce` finishes, with the same operation."""
    return next(earlier_stages(reduce), None)


def earlier_stages(reduce: Instruction) -> Iterator[Instruction]:
    """That stage, and then those before it."""
    combiner = reducers.combiner(reduce)
    value = reduce
    while combiner and value.operands:
        value = value.operands[0]
        for _ in range(_MOST_BETWEEN_STAGES):
            if value.opcode in _BETWEEN_STAGES and value.operands:
                value = value.operands[0]
        is_window = value.opcode == "reduce-window" and _only_shrinks(value, reduce)
        if not (value.opcode == "reduce" or is_window) or reducers.combiner(value) != combiner:
            return
        yield value
        if not is_window:  # a `reduce` answers for the stages before it
            return


def _only_shrinks(window: Instruction, reduce: Instruction) -> bool:
    """Whether the windows tile the axes that `reduce` goes on to reduce, unlike a cumulative sum or most pooling."""
    fields = dict(re.findall(r"(size|stride)=([\dx]+)", window.attributes.get("window", "")))
    sizes = fields.get("size", "").split("x")
    return fields.get("stride") == fields.get("size") and all(
        size == "1" or axis in reduce.dimensions for axis, size in enumerate(sizes)
    )
