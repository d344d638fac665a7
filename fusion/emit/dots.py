"""`tl.dot` in the type that the support table chose."""

from dataclasses import dataclass

from fusion.emit.operations import convert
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

    def product(self, lhs: str, rhs: str, accumulator: str = "") -> str:
        """Always with a precision: Triton's default for f32 is TF32."""
        precision = 'input_precision="tf32"' if self.compute_type == "tf32" else 'input_precision="ieee"'
        return f"tl.dot({', '.join(filter(None, [lhs, rhs, accumulator, precision]))})"
