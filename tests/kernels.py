"""Running a whole program with its fusions as interpreted kernels."""

from collections import Counter
from dataclasses import dataclass, field

import jax
import numpy as np

import fusion
from fusion.compat.arrays import from_storage, to_storage
from fusion.emit.emitter import emit_kernel
from fusion.hlo.builder import Builder
from fusion.hlo.ir import post_order
from fusion.hlo.module import Module
from fusion.match.matcher import DEFAULT_SCOPE
from fusion.passes.inline import inline
from fusion.passes.simplify import simplify
from fusion.plan.fuse import fuse
from fusion.plan.plan import FusionPlan
from fusion.plan.planner import Planner
from fusion.plan.settings import Settings
from fusion.runtime.interpret import interpret
from fusion.schedule.tiling import Kind
from fusion.verify.xla import compile_reference

KINDS = tuple(Kind)


def lowered(function, *arguments):
    return fusion.parse(jax.jit(function, keep_unused=True).lower(*arguments).as_text("hlo"))


def kernel_of(fused):
    return emit_kernel(fused.pattern, fused.schedule)


@dataclass
class Run:
    plan: FusionPlan
    results: list = field(default_factory=list)
    loads: Counter = field(default_factory=Counter)  # elements read, by buffer


def run_fused(module, inputs, kind=None, device=None, run_kernel=None, evaluate=None, scope=DEFAULT_SCOPE):
    """XLA:CPU computes what lies between the kernels, unless `evaluate(instruction, operands)` is given."""
    planner, module = (
        Planner(Settings(device or fusion.get_device(), scope, forced_kind=kind)),
        simplify(inline(module)),
    )
    run, entry = Run(planner.plan), fuse(module, planner.add_module(module)).entry
    values = dict(zip(entry.parameters, map(np.asarray, inputs), strict=True))
    kernels = {fused.name: kernel_of(fused) for fused in run.plan.fusions}

    def known(wanted):
        missing = [value for value in wanted if value not in values]
        if evaluate:
            for value in post_order(missing, lambda value: [o for o in value.operands if o not in values]):
                values[value] = evaluate(value, [values[operand] for operand in value.operands])
        elif missing:
            values.update(zip(missing, _on_xla(missing, values), strict=True))
        return [values[value] for value in wanted]

    users = entry.users()
    for call in (instruction for instruction in entry.instructions if instruction.opcode == "fusion"):
        kernel = kernels[call.name]
        stored = [to_storage(v, buffer.shape) for v, buffer in zip(known(call.operands), kernel.operands, strict=True)]
        outputs = run_kernel(kernel, stored) if run_kernel else interpret(kernel, stored, loads=run.loads)
        outputs = [from_storage(v, buffer.shape) for v, buffer in zip(outputs, kernel.results, strict=True)]
        values |= (
            {call: outputs[0]} if call.shape.is_array else {u: outputs[u.integers("index")[0]] for u in users[call]}
        )
    run.results = known(entry.results)
    return run


def _on_xla(wanted, values):
    builder, new, arguments = Builder(), {}, []
    for value in post_order(wanted, lambda value: () if value in values else value.operands):
        if value in values:
            new[value] = builder.parameter(len(arguments), value.shape)
            arguments.append(values[value])
        else:
            new[value] = builder.like(value, value.shape, [new[operand] for operand in value.operands])
    return compile_reference(Module.of(builder.build("between", *(new[value] for value in wanted))))(arguments)
