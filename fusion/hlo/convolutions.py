"""The attributes of a `convolution`."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from fusion.hlo.inference import ShapeError
from fusion.hlo.ir import Instruction
from fusion.hlo.shape import Shape

_LABELS = re.compile(r"(\w+)_(\w+)->(\w+)")
_NUMBER = re.compile(r"-?\d{1,18}")
_FIELDS = {"size": "1", "stride": "1", "pad": "0_0", "lhs_dilate": "1", "rhs_dilate": "1", "rhs_reversal": "0"}


class Window(NamedTuple):
    """Along one axis. Output `o` and tap `t` meet at `o * stride + t * rhs_dilation - low` of the dilated lhs."""

    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    lhs_dilation: int = 1
    rhs_dilation: int = 1
    is_reversed: int = 0

    def slack(self, length: int) -> int:
        """How far the window can slide over an lhs of this length."""
        return (length - 1) * self.lhs_dilation + self.low + self.high - (self.size - 1) * self.rhs_dilation


class Labelled(NamedTuple):
    """An array with a label for each axis: `b`, `f` or `i`, `o`, and a digit for each spatial one."""

    shape: Shape
    labels: str

    def size(self, label: str) -> int:
        return self.shape.dims[self.labels.index(label)]

    @property
    def stored(self) -> str:
        """The labels from major to minor."""
        return "".join(self.labels[axis] for axis in self.shape.major_to_minor)


@dataclass(frozen=True, slots=True)
class Convolution:
    lhs: Labelled
    rhs: Labelled
    result: Labelled
    windows: dict[str, Window]  # by label
    feature_groups: int
    batch_groups: int

    @staticmethod
    def of(instruction: Instruction) -> "Convolution":
        """Raises ShapeError unless the attributes and the three shapes go together."""
        if not (labels := _LABELS.fullmatch(instruction.attributes.get("dim_labels", ""))):
            raise ShapeError("its dim_labels are not of the form b01f_01io->b01f")
        spatial = "0123456789"[: max(instruction.shape.rank - 2, 0)]
        shapes = [value.shape for value in (*instruction.operands, instruction)]
        arrays = [Labelled(*pair) for pair in zip(shapes, labels.groups(), strict=True)]
        for array, letters in zip(arrays, ("bf", "io", "bf"), strict=True):
            if sorted(array.labels) != list(spatial + letters) or len(array.labels) != array.shape.rank:
                raise ShapeError("its dim_labels do not name each axis once")
        counts = ((instruction.integers(f"{kind}_group_count") or (1,))[0] for kind in ("feature", "batch"))
        windows = _windows(instruction.attributes.get("window", ""), spatial)
        convolution = Convolution(arrays[0], arrays[1], arrays[2], windows, next(counts), next(counts))
        if not convolution._is_consistent():
            raise ShapeError("its window and group counts disagree with its shapes")
        return convolution

    @property
    def groups(self) -> int:
        return self.feature_groups * self.batch_groups

    @property
    def is_channels_last(self) -> bool:
        """NWC, NHWC or NDHWC, as in a forward pass and in its data gradient."""
        return all(a.stored[0] == "b" and a.stored[-1] == "f" for a in (self.lhs, self.result))

    @property
    def is_weight_gradient(self) -> bool:
        """Of channels-last activations: it sums over their images, and its batch is their channels."""
        ends = self.lhs.stored[0], self.lhs.stored[-1], self.rhs.stored[0], self.rhs.stored[-1]
        return ends == ("f", "b", "i", "o")

    def _is_consistent(self) -> bool:
        lhs = self.lhs
        rhs = self.rhs
        result = self.result
        return (
            min(self.feature_groups, self.batch_groups) == 1
            and lhs.size("f") == rhs.size("i") * self.feature_groups
            and lhs.size("b") == result.size("b") * self.batch_groups
            and rhs.size("o") == result.size("f")
            and rhs.size("o") % self.groups == 0
            and all(
                min(window.stride, window.lhs_dilation, window.rhs_dilation) >= 1
                and window.size == rhs.size(label)
                and result.size(label) == max(window.slack(lhs.size(label)) // window.stride + 1, 0)
                for label, window in self.windows.items()
            )
        )


def window_text(windows: list[Window]) -> str:
    """The `window` attribute."""
    cells = [(w.size, w.stride, f"{w.low}_{w.high}", w.lhs_dilation, w.rhs_dilation, w.is_reversed) for w in windows]
    fields = zip(_FIELDS, zip(*cells, strict=True), strict=False)
    return "{" + " ".join(f"{name}={'x'.join(map(str, values))}" for name, values in fields) + "}"


def _windows(text: str, spatial: str) -> dict[str, Window]:
    written = dict(re.findall(r"(\w+)=([^\s}]+)", text))
    columns = [
        written[name].split("x") if name in written else [plain] * len(spatial) for name, plain in _FIELDS.items()
    ]
    rows = ["_".join(cells).split("_") for cells in zip(*columns, strict=False)]
    is_whole = written.keys() <= _FIELDS.keys() and all(len(cells) == len(spatial) for cells in columns)
    if not is_whole or not all(len(row) == len(Window._fields) and all(map(_NUMBER.fullmatch, row)) for row in rows):
        raise ShapeError("its window does not describe each spatial axis")
    return {label: Window(*map(int, row)) for label, row in zip(spatial, rows, strict=True)}
