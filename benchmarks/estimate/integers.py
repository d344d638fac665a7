"""What the instructions that compute addresses and loop bounds give.

Each rule takes the modifiers and the sources, and returns the results in the order of the destinations. A source is an
unsigned 32-bit number, or 0 or 1 for a predicate. A negated one is its complement plus 1, so that sums carry as the
hardware's do. The caller cuts results to 32 bits. An instruction for uniform registers, such as UIADD3, shares the rule
of its namesake.
"""

import operator
import struct
from collections.abc import Callable

Modifiers = tuple[str, ...]
Results = tuple[int, ...]
MASK = 2**32 - 1

_COMPARISONS = {name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_LOGIC = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


def number(modifiers: Modifiers, bits: int) -> int:
    """Signed, unless the modifiers say otherwise."""
    bits &= MASK
    return bits if "U32" in modifiers else bits - (bits >> 31 << 32)


def _add(_: Modifiers, *terms: int) -> Results:
    total = sum(terms)
    return total, total >> 32 >= 1, total >> 32 >= 2


def _multiply_add(modifiers: Modifiers, a: int, b: int, c: int, carry: int = 0) -> Results:
    """With WIDE or HI, `c` has 64 bits."""
    total = number(modifiers, a) * number(modifiers, b) + c + carry
    if "WIDE" in modifiers:
        return total, total >> 32, total >> 64 & 1
    return (total >> 32, total >> 64 & 1) if "HI" in modifiers else (total,)


def _shift_add(modifiers: Modifiers, a: int, b: int, *rest: int) -> Results:
    if "HI" not in modifiers:
        return _add(modifiers, a << rest[0] & MASK, b, *rest[1:])
    high, shift, *carry = (number((), a) >> 32, *rest) if "SX32" in modifiers else rest
    return _add(modifiers, (high << 32 | a & MASK) << shift >> 32 & MASK, b, *carry)


def _funnel_shift(modifiers: Modifiers, low: int, shift: int, high: int) -> Results:
    bits = 64 if "U64" in modifiers or "S64" in modifiers else 32
    shift = shift % bits if "W" in modifiers else min(shift, bits)
    both = (number((), high) if "S32" in modifiers or "S64" in modifiers else high) << 32 | low
    both = both << shift if "L" in modifiers else both >> shift
    return (both >> 32 if "HI" in modifiers else both,)


def _look_up(a: int, b: int, c: int, table: int) -> int:
    """Any function of three bits, for each bit."""
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8))
    return sum(term & MASK for row, term in enumerate(terms) if table >> row & 1)


def _logic(_: Modifiers, a: int, b: int, c: int, table: int, also: int = 0) -> Results:
    result = _look_up(a, b, c, table)
    return result, bool(result or also)


def _compare(modifiers: Modifiers, a: int, b: int, other: int, low_words: int = 0) -> Results:
    holds = _COMPARISONS[modifiers[0]](number(modifiers, a), number(modifiers, b))
    holds = bool(low_words) if "EX" in modifiers and a == b else holds
    (combine,) = (_LOGIC[each] for each in modifiers if each in _LOGIC)
    return combine(holds, other), combine(not holds, other)


def _least_or_most(modifiers: Modifiers, a: int, b: int, is_least: int) -> Results:
    return ((min if is_least else max)(number(modifiers, a), number(modifiers, b)),)


def _permute(_: Modifiers, low: int, selector: int, high: int) -> Results:
    result = 0
    for place in range(4):
        digit = selector >> 4 * place
        byte = (high << 32 | low) >> 8 * (digit & 7) & 255
        result |= (255 * (byte >> 7) if digit & 8 else byte) << 8 * place
    return (result,)


def _extend(modifiers: Modifiers, a: int, bits: int) -> Results:
    a &= (1 << bits) - 1
    return (a if "U32" in modifiers or not bits else a - (a >> bits - 1 << bits),)


def _float(bits: int) -> float:
    return float(struct.unpack("f", struct.pack("I", bits & MASK))[0])


def _bits(value: float) -> Results:
    return struct.unpack("I", struct.pack("f", value))


RULES: dict[str, Callable[..., Results]] = {
    **dict.fromkeys(("MOV", "R2UR", "S2R", "S2UR"), lambda _, a: (a,)),
    **dict.fromkeys(("CS2R", "LDC"), lambda _, a: (a, a >> 32)),
    **dict.fromkeys(("IADD3", "VIADD"), _add),
    "IMAD": _multiply_add,
    "LEA": _shift_add,
    "SHF": _funnel_shift,
    "LOP3": _logic,
    "PLOP3": lambda _, a, b, c, first, second: (_look_up(a, b, c, first) & 1, _look_up(a, b, c, second) & 1),
    "ISETP": _compare,
    "VIMNMX": _least_or_most,
    "VIADDMNMX": lambda modifiers, a, b, c, is_least: _least_or_most(modifiers, a + b, c, is_least),
    "IABS": lambda _, a: (abs(number((), a)),),
    "PRMT": _permute,
    "SGXT": _extend,
    # A division by a variable starts from a reciprocal in floating point.
    "I2F": lambda modifiers, a: _bits(number(modifiers, a)),
    "MUFU.RCP": lambda _, a: _bits(1 / max(_float(a), 1.0)),
    "F2I": lambda _, a: (int(min(MASK, max(0, _float(a)))),),
}
