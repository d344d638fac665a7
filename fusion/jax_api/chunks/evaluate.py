"""A loop's computations as JAX operations."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
from jax import lax

from fusion.compat import jax_internals
from fusion.compat.arrays import numpy_dtype
from fusion.hlo.ir import Computation, Instruction
from fusion.jax_api.evaluate import fold_locally, value_of
from fusion.passes.chunks.body import resized


class Evaluator:
    """Runs instructions on JAX arrays. For a dot, a gather or anything opaque it binds the user's own primitive again.

    `equations` has the equation of each op by its name, which the op's copy in the body keeps.
    """

    def __init__(self, ops: Sequence[Instruction], equations: Mapping[str, jex.JaxprEqn]) -> None:
        self._equations = equations
        self._by_line = {op.source: equations[op.name] for op in ops if op.name in equations}

    def run(self, computation: Computation, arguments: Sequence[jax.Array]) -> list[jax.Array]:
        values: dict[Instruction, Any] = dict(zip(computation.parameters, arguments, strict=True))
        for instruction in computation.instructions[:-1]:
            if instruction not in values:
                with jax_internals.at_line_of(self._by_line.get(instruction.source)):
                    values[instruction] = self._value(instruction, [values[each] for each in instruction.operands])
        return [values[result] for result in computation.results]

    def _value(self, instruction: Instruction, inputs: list[Any]) -> Any:
        match instruction.opcode:
            case "get-tuple-element":
                return inputs[0][instruction.integers("index")[0]]
            case "concatenate":
                return jnp.concatenate(inputs, instruction.dimensions[0])
            case "slice":
                bounds = re.findall(r"(\d+):(\d+):(\d+)", instruction.attributes["slice"])
                return lax.slice(inputs[0], *zip(*(map(int, each) for each in bounds), strict=True))
            case "pad":
                gaps = [(*map(int, gap.split("_")), 0)[:3] for gap in instruction.attributes["padding"].split("x")]
                return lax.pad(inputs[0], inputs[1], gaps)  # type: ignore[arg-type]
        if instruction.opcode == "reduce" and instruction.shape.elements and "equation" not in instruction.attributes:
            return None, _rebound(self._equations[instruction.name], instruction, inputs[:1])  # an argmax's index
        if instruction.opcode in ("dot", "gather", "scatter") or "equation" in instruction.attributes:
            return _rebound(self._equations[instruction.name], instruction, inputs)
        return value_of(instruction, inputs, fold_locally)


def _rebound(equation: jex.JaxprEqn, instruction: Instruction, inputs: list[jax.Array]) -> Any:
    """The user's own primitive, on a chunk."""
    name = equation.primitive.name
    params = dict(equation.params)
    if name == "dot_general":
        params["preferred_element_type"] = numpy_dtype(instruction.shape.dtype)
    if "slice_sizes" in params:
        whole: Any = equation.invars[0].aval
        params["slice_sizes"] = resized(params["slice_sizes"], whole.shape, inputs[0].shape)
    params |= {key: value for key, value in (("out_sharding", None), ("indices_are_sorted", False)) if key in params}
    return equation.primitive.bind(*jax_internals.varying_alike(inputs), **params)
