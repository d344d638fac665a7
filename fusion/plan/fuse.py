"""Replaces each planned region by a `kind=kCustom` Triton fusion, in the form that XLA prints.

A fusion's operands and results have the types that the user wrote, and nothing outside it changes.
"""

import json
from collections.abc import Mapping
from dataclasses import replace

from fusion.hlo.builder import Builder
from fusion.hlo.ir import Computation, Instruction
from fusion.hlo.module import Module
from fusion.hlo.rewriting import substitute
from fusion.plan.plan import Fusion
from fusion.region.axes import COLUMN, ROW, WIDTH
from fusion.schedule.tiling import power_of_two_above


def fuse(module: Module, fusions: Mapping[str, list[Fusion]]) -> Module:
    """`fusions` are what `Planner.add_module` gave for this module."""
    return module.map_computations(lambda computation: _fused(computation, fusions.get(computation.name, [])))


def _fused(computation: Computation, fusions: list[Fusion]) -> Computation:
    if not fusions:
        return computation
    by_name = {instruction.name: instruction for instruction in computation.instructions}
    builder = Builder(by_name)
    # The new definitions still read the old instructions; `substitute` rewires them.
    definitions: dict[Instruction, Instruction] = {}
    for fusion in fusions:
        call = _fusion_instruction(fusion, tuple(by_name[name] for name in fusion.match.operands))
        # Stand-ins for the values that only kernels read; their definitions follow.
        by_name |= {name: replace(by_name[like], name=name) for name, like in fusion.match.new_values.items()}
        for index, name in enumerate(fusion.match.results):
            if call.shape.is_array:
                definitions[by_name[name]] = call
            else:
                definitions[by_name[name]] = replace(builder.element(call, index), name=name)
    return substitute(computation, definitions, computation.instructions).without_dead_code()


def _fusion_instruction(fusion: Fusion, operands: tuple[Instruction, ...]) -> Instruction:
    body = replace(fusion.region.body, name=f"{fusion.name}.body")
    block_level = {
        "num_warps": str(fusion.schedule.tiles[0].warps),
        "output_tiles": [{"sizes": _tile_sizes(fusion, result)} for result in body.results],
        "num_ctas": 1,
        "num_stages": fusion.schedule.tiles[0].stages,
    }
    config = {"fusion_backend_config": {"kind": "__triton", "block_level_fusion_config": block_level}}
    attributes = {"kind": "kCustom", "backend_config": json.dumps(config, separators=(",", ":"))}
    return Instruction(fusion.name, body.root.shape, "fusion", operands, attributes, called={"calls": (body,)})


def _tile_sizes(fusion: Fusion, result: Instruction) -> list[str]:
    """The kernel's tile of rows and columns, along each dimension of a result."""
    tile = fusion.schedule.tiles[0]
    sizes = []
    sides = {ROW: tile.rows, COLUMN: tile.columns, WIDTH: tile.width}
    for digits in fusion.schedule.region.map_of(result):
        size = 1
        for digit in digits:
            covered = (sides.get(digit.axis) or digit.stride * digit.size) // digit.stride
            size *= power_of_two_above(min(digit.size, covered))
        sizes.append(str(size))
    return sizes
