"""`tl.dot` in the type that the support table chose."""

from collections.abc import Set
from dataclasses import dataclass

from fusion.emit.accumulators import masked
from fusion.emit.frame import Frame
from fusion.emit.operations import constant, convert
from fusion.hlo.ir import Instruction, past_views
from fusion.target.devices import Device, is_nvidia


@dataclass(frozen=True, slots=True)
class Multiplier:
    device: Device
    compute_type: str

    def rounded(self, tile: str, dtype: str) -> str:
        """An operand. The matrix units truncate f32 to TF32, which would bias every sum, so it is rounded first."""
        if self.compute_type != "tf32":
            return convert(tile, dtype, self.compute_type)
        if dtype != "f32":  # a 16-bit float is a TF32 number already
            return convert(tile, dtype, "f32")
        return f"{'_cvt_tf32' if is_nvidia(self.device) else '_round_tf32'}({tile})"

    def operand(self, name: str, frame: Frame, value: Instruction, spans: Set[str], real_lanes: str) -> str:
        """A variable for a whole tile of `value`, which varies along `spans`, with zeros outside `real_lanes`."""
        tile = masked(frame[value], real_lanes, constant(0.0, value.shape.dtype))
        if spans != frame.lanes.keys():
            tile = f"tl.broadcast_to({tile}, {frame.shape})"
        return frame.code.named(name, self.rounded(tile, value.shape.dtype))

    def product(self, lhs: str, rhs: str, accumulator: str = "") -> str:
        """Always with a precision: Triton's default for f32 is TF32."""
        precision = 'input_precision="tf32"' if self.compute_type == "tf32" else 'input_precision="ieee"'
        return f"tl.dot({', '.join(filter(None, [lhs, rhs, accumulator, precision]))})"


def padding_of(frame: Frame, value: Instruction, spans: Set[str], summed: str) -> str:
    """The mask that an operand needs along the axis that the dot sums over. A mere load has zeros there already."""
    origin = past_views(value)
    if origin.opcode == "convert":
        origin = past_views(origin.operands[0])
    return "" if origin.opcode == "parameter" and summed in spans else frame.lanes[summed].mask
