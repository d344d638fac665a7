"""PTX text to a list of instructions."""

import functools
import re
from dataclasses import dataclass

from .errors import Unsupported

CARRY = "CC.CF"  # a register that is never declared


@dataclass(frozen=True, slots=True)
class Instruction:
    text: str
    line: int
    guard: str | None
    opcode: str
    modifiers: tuple[str, ...]
    groups: tuple[tuple[str, ...], ...]  # each operand's parts: of `{a, b}`, `a|b` or `[base + offset]`
    operands: tuple[str, ...]  # the first part of each

    @property
    def type(self) -> str:
        return self.modifiers[-1]

    @property
    def name(self) -> str:
        return ".".join((self.opcode, *self.modifiers))


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    target: str  # such as sm_90
    threads: int
    parameters: tuple[str, ...]
    registers: dict[str, str]  # their types
    code: tuple[Instruction, ...]
    labels: dict[str, int]
    tables: dict[str, bytes]  # libdevice's constants in global memory
    local_bytes: int  # of each thread


_ENTRY = re.compile(r"\.entry\s+(\w+)\s*\((.*?)\)(.*?)\{(.*?)\$L__func_end", re.S)
_TABLE = re.compile(r"\.global .*\.b8 (\w+)\[(\d+)\] = \{(.*?)\}")
_LABEL_OR_BRACE = re.compile(r"\s*(?:[{}]|([$\w]+):(?!:))")
_STATEMENT = re.compile(r"(?:@(\S+)\s+)?(\S+)\s*(.*)")
_OPERAND = re.compile(r"\{.*?\}|\[.*?\]|[^,\s][^,]*")


@functools.lru_cache(maxsize=32)
def parse(ptx: str) -> Kernel:
    ptx = re.sub(r"(?m)//.*|^[ \t]*\.loc\s.*", "", ptx)
    if not (entry := _ENTRY.search(ptx)) or not (threads := re.search(r"\.reqntid\s+(\d+)", entry[3])):
        raise Unsupported("the kernel is not PTX from Triton")
    code: list[Instruction] = []
    labels: dict[str, int] = {}
    registers = {CARRY: "pred"}
    line = ptx.count("\n", 0, entry.start(4)) + 1
    for statement in entry[4].split(";"):
        line += statement.count("\n")
        while prefix := _LABEL_OR_BRACE.match(statement):
            if prefix[1]:
                labels[prefix[1]] = len(code)
            statement = statement[prefix.end() :]
        statement = " ".join(statement.split())
        if declared := re.fullmatch(r"\.reg \.(\w+) (.*)", statement):
            registers |= dict.fromkeys(_declared_names(declared[2]), declared[1])
        elif statement and not statement.startswith("."):
            code.append(_instruction(statement, line))
    parameters = tuple(each.split()[-1] for each in entry[2].split(",") if each.strip())
    tables = {name: bytes(map(int, data.split(","))).ljust(int(n), b"\0") for name, n, data in _TABLE.findall(ptx)}
    local_bytes = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", entry[4])))
    (target,) = re.findall(r"\.target (sm_\d+)", ptx)
    return Kernel(entry[1], target, int(threads[1]), parameters, registers, tuple(code), labels, tables, local_bytes)


def _declared_names(text: str) -> list[str]:
    if series := re.fullmatch(r"(\S+)<(\d+)>", text):
        return [f"{series[1]}{number}" for number in range(int(series[2]))]
    return [name.strip() for name in text.split(",")]


def _instruction(text: str, line: int) -> Instruction:
    ((guard, name, rest),) = _STATEMENT.findall(text)
    opcode, *modifiers = name.split(".")
    groups = tuple(tuple(re.findall(r"[^\s,|+{}\[\]]+", operand)) for operand in _OPERAND.findall(rest))
    return Instruction(text, line, guard or None, opcode, tuple(modifiers), groups, tuple(g[0] for g in groups))
