"""The body of one Triton function: its lines, and the buffers that they read and write."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fusion.emit.code import Code, Identifiers
from fusion.emit.kernel import Buffer, Config, Launch
from fusion.emit.operations import Operations
from fusion.hlo.ir import Instruction
from fusion.region.region import Region
from fusion.schedule.schedule import Schedule


@dataclass(frozen=True, slots=True)
class Setting:
    """What the functions of one region share."""

    region: Region
    schedule: Schedule
    operations: Operations
    operands: Mapping[Instruction, Buffer]  # by parameter
    results: Mapping[Instruction, Buffer]  # for a partial reduction, by the reduce: the buffer of its partials
    globals: Identifiers  # of functions and buffers


class Body:
    def __init__(self, name: str, setting: Setting) -> None:
        self.name, self.setting = setting.globals.fresh(name, "_kernel"), setting
        self.code = Code(Identifiers())
        self._inputs: dict[Buffer, None] = {}
        self._outputs: dict[Buffer, None] = {}

    def load(self, buffer: Buffer, offset: str, *options: str) -> str:
        self._inputs[buffer] = None
        return f"tl.load({', '.join(filter(None, [_address(buffer, offset), *options]))})"

    def store(self, buffer: Buffer, offset: str, value: str, mask: str) -> None:
        self._outputs[buffer] = None
        self.code.line(f"tl.store({', '.join(filter(None, [_address(buffer, offset), value, mask]))})")

    def finished(self, configs: Iterable[Config]) -> tuple[Launch, list[str]]:
        """How to launch it, and its lines."""
        operands = [buffer for buffer in self.setting.operands.values() if buffer in self._inputs]
        inputs = dict.fromkeys([*operands, *self._inputs])
        return Launch(self.name, tuple(inputs), tuple(self._outputs), tuple(configs)), self.code.lines


def _address(buffer: Buffer, offset: str) -> str:
    if not offset:
        return buffer.name
    return f"{buffer.name} + ({offset})" if " + " in offset else f"{buffer.name} + {offset}"
