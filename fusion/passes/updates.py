"""An update of a constant array, which is what `jax.grad` makes of a dynamic slice, restated as a slice of a pad."""

from fusion.hlo.builder import Builder
from fusion.hlo.indexing import MAY_BE_SHARDED, move_objection, padding_text, updated_window
from fusion.hlo.ir import Instruction, integer_list
from fusion.hlo.literals import format_scalar, splat_value
from fusion.hlo.shape import Shape
from fusion.passes.slices import clamped_starts


def restated_update(builder: Builder, instruction: Instruction) -> Instruction | None:
    """With room for every start on both sides of the update, a later start is an earlier slice."""
    if instruction.is_annotated or MAY_BE_SHARDED in instruction.attributes or len(instruction.operands) < 2:
        return None
    (whole, update, *_), window, shape = instruction.operands, updated_window(instruction), instruction.shape
    fill = splat_value(whole)
    if fill is None or move_objection(window) or whole.shape.dims != shape.dims or not 0 < shape.size < 2**30:
        return None
    if shape.dtype != update.shape.dtype or (starts := clamped_starts(builder, window)) is None:
        return None
    room = [length - size for length, size in zip(shape.dims, update.shape.dims, strict=True)]
    mirrored = [builder.scalar("s32", str(each)) for each in room]
    for axis, start in starts.items():
        mirrored[axis] = builder.add("subtract", Shape("s32"), mirrored[axis], start)
    wide = Shape(shape.dtype, tuple(length + each for length, each in zip(shape.dims, room, strict=True)))
    padding = padding_text([(each, each, 0) for each in room])
    padded = builder.add("pad", wide, update, builder.scalar(shape.dtype, format_scalar(fill)), padding=padding)
    return builder.add("dynamic-slice", shape, padded, *mirrored, dynamic_slice_sizes=integer_list(shape.dims))
