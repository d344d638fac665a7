"""Decoding jaxlib's Triton custom call. Field numbers are those of jaxlib/gpu/triton.proto."""

import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .errors import Unsupported

ArrayType = tuple[tuple[int, ...], np.dtype[Any]]


@dataclass(frozen=True, slots=True)
class Pointer:
    """A parameter that takes the call's next buffer: the operands first, then the results."""

    bytes_to_zero: int
    alignment: int


@dataclass(frozen=True, slots=True)
class Launch:
    """One configuration of a call."""

    name: str
    ptx: str = field(repr=False)
    grid: tuple[int, int, int]
    warps: int
    shared_bytes: int
    parameters: tuple[Pointer | int, ...] = field(repr=False)  # a scalar is given by its bits
    description: str


@dataclass(frozen=True, slots=True)
class Call:
    """One custom call. The aliases are the operation's: XLA acts on those, and only an autotuned call repeats them."""

    name: str
    configs: tuple[Launch, ...]
    operands: tuple[ArrayType, ...]
    results: tuple[ArrayType, ...]
    aliases: dict[int, int]  # for a result, the operand whose memory it takes


def decode(opaque: bytes) -> tuple[str, tuple[Launch, ...]]:
    """The call's name, and its configurations."""
    call = Message(zlib.decompress(opaque))
    if 1 in call.fields:
        configs = [_launch(call.message(1), "")]
    else:
        configs = [_launch(config.message(1), config.text(2)) for config in call.message(2).messages(2)]
    return call.text(4) or configs[0].name, tuple(configs)


def _launch(call: "Message", description: str) -> Launch:
    kernel = call.message(1)
    if kernel.number(10) > 1 or kernel.number(12):
        raise Unsupported(f"{kernel.text(1)} needs clusters or global scratch memory")
    grid = (call.number(2), call.number(3), call.number(4))
    parameters = tuple(_parameter(each) for each in call.messages(5))
    return Launch(kernel.text(1), kernel.text(4), grid, kernel.number(2), kernel.number(3), parameters, description)


def _parameter(parameter: "Message") -> Pointer | int:
    (kind,) = parameter.fields
    if kind > 8:
        raise Unsupported("a tensor descriptor (TMA) as a parameter")
    if kind == 1:
        return Pointer(parameter.message(1).number(1), parameter.message(1).number(2))
    return parameter.number(kind)


class Message:
    """Protobuf's wire format, since jaxlib ships no Python classes for these messages."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0
        self.fields: dict[int, list[Any]] = defaultdict(list)
        while self._at < len(data):
            number, kind = divmod(self._varint(), 8)
            if kind == 0:
                self.fields[number].append(self._varint())
            elif kind == 2:
                self.fields[number].append(self._take(self._varint()))
            else:
                self.fields[number].append(int.from_bytes(self._take({1: 8, 5: 4}[kind]), "little"))

    def number(self, number: int) -> int:
        return int(self.fields.get(number, [0])[-1])

    def text(self, number: int) -> str:
        return str(self.fields.get(number, [b""])[-1], "utf-8")

    def message(self, number: int) -> "Message":
        return self.messages(number)[-1]

    def messages(self, number: int) -> list["Message"]:
        return [Message(data) for data in self.fields.get(number, [])]

    def _take(self, size: int) -> bytes:
        self._at += size
        return self._data[self._at - size : self._at]

    def _varint(self) -> int:
        value = shift = 0
        while (byte := self._take(1)[0]) >= 128:
            value, shift = value | (byte - 128) << shift, shift + 7
        return value | byte << shift
