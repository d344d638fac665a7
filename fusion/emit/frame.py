"""The values of one tile of a matrix product's operand or result."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from fusion.emit.body import Body
from fusion.emit.code import Code
from fusion.emit.indexing import spell
from fusion.emit.kernel import Buffer
from fusion.emit.values import Values
from fusion.hlo.ir import Instruction
from fusion.region.axes import Digit, Digits, storage_digits


class Lanes(NamedTuple):
    """The tile's side along one axis of the region."""

    variable: str
    size: str
    mask: str = ""  # of the lanes that may be read; empty if all may


def lanes_of(code: Code, name: str, start: str, size: str, orientation: str, limit: int | None) -> Lanes:
    """`size` indices from `start`, masked if they can reach a `limit`."""
    index = code.define(name, " + ".join(filter(None, [start, f"tl.arange(0, {size}){orientation}"])))
    return Lanes(index, size, f"({index} < {limit})" if limit else "")


class Frame(Values):
    """A masked load gives zeros. `is_shared` tells the digits that are read from the scalar `first_row`."""

    def __init__(
        self,
        body: Body,
        lanes: Mapping[str, Lanes],
        is_shared: Callable[[Digit], bool] = lambda _: False,
        known: Mapping[Instruction, str] | None = None,
    ) -> None:
        super().__init__(body)
        self.lanes, self._is_shared, self._lengths = lanes, is_shared, self._region.lengths
        self.variables |= known or {}

    @property
    def shape(self) -> str:
        return f"({', '.join(lanes.size for lanes in self.lanes.values())})"

    def axes(self, digits: Digits) -> set[str]:
        return {digit.axis for digit in digits if not self._is_shared(digit)}

    def stored_digits(self, value: Instruction) -> Digits:
        return storage_digits(value.shape, self._region.map_of(value))

    def index(self, digits: Digits) -> str:
        def variable(digit: Digit, _: int) -> str:
            name = "first_row" if self._is_shared(digit) else self.lanes[digit.axis].variable
            return f"{name}.to(tl.int64)" if self.setting.schedule.wide_offsets else name

        return spell(digits, variable, self._lengths)

    def load(self, buffer: Buffer, digits: Digits, base: str = "") -> str:
        axes = self.axes(digits)
        mask = " & ".join(lanes.mask for axis, lanes in self.lanes.items() if lanes.mask and axis in axes)
        offset = " + ".join(filter(None, [base, self.index(digits)]))
        return self.body.load(buffer, offset, mask, "0.0" if mask else "")

    def store(self, buffer: Buffer, digits: Digits, value: str, mask: str, base: str = "") -> None:
        offset = " + ".join(filter(None, [base, self.index(digits)]))
        if self.axes(digits) != {axis for axis, lanes in self.lanes.items() if lanes.size != "1"}:
            offset = f"tl.zeros({self.shape}, tl.int32) + {offset or 0}"
        masks = [mask, *(lanes.mask for lanes in self.lanes.values())]
        self.body.store(buffer, offset, value, " & ".join(filter(None, masks)))

    def store_result(self, result: Instruction, mask: str) -> None:
        self.store(self.setting.results[result], self.stored_digits(result), self[result], mask)

    def _load(self, parameter: Instruction) -> str:
        return self.load(self.setting.operands[parameter], self.stored_digits(parameter))
