"""Operands, numbered so that any set of registers is the bits of one integer."""

import re
from functools import lru_cache
from typing import NamedTuple

VCC, TTMP, NULL, M0, EXEC = 106, 108, 124, 125, 126  # scalar registers keep the hardware's numbers
SCALARS = 128  # the vector registers' bits come after these
AGPR = 256  # a0, among the vector registers

SCALAR_BITS = (1 << SCALARS) - 1
VECTOR_BITS = ((1 << 1024) - 1) << SCALARS
EXEC_BITS = 3 << EXEC
VCC_BITS = 3 << VCC

_FILES = {"v": ("v", 0), "a": ("v", AGPR), "s": ("s", 0), "ttmp": ("s", TTMP)}
_NAMED = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "m0": (M0, 1),
}
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+)(?::(\d+))?\])(?:\.([lh]))?")
_INTEGER = re.compile(r"-?(?:0x[0-9a-fA-F]+|0|[1-9]\d*)")
_FLOAT = re.compile(r"-?\d+(?:\.\d*(?:e[-+]?\d+)?|e[-+]?\d+)")
_WRAPPED = re.compile(r"(neg|abs|sext|lit|lit64)\((.*)\)")


class Operand(NamedTuple):
    kind: str  # "v", "s", "constant", or "none" for `off` and `null`
    first: int = 0
    size: int = 0
    value: int | float = 0
    half: str = ""  # "l" or "h" of a 16-bit register
    neg: bool = False
    abs: bool = False
    sext: bool = False
    bits: int = 0


def register(kind: str, first: int, size: int) -> Operand:
    return Operand(kind, first, size, bits=((1 << size) - 1) << (first + SCALARS * (kind == "v")))


@lru_cache(maxsize=1 << 14)
def operand(token: str) -> Operand | None:
    """The operand that a token spells, or None for a modifier or a label."""
    if match := _REGISTER.fullmatch(token):
        kind, base = _FILES[match[1]]
        first = int(match[2] or match[3])
        if not first <= (last := int(match[4] or first)) < VECTOR_BITS.bit_count():
            raise ValueError(f"no chip has the registers {token}")
        return register(kind, base + first, last - first + 1)._replace(half=match[5] or "")
    if token in _NAMED:
        return register("s", *_NAMED[token])
    if token in ("off", "null"):
        return Operand("none")
    if _INTEGER.fullmatch(token):
        return Operand("constant", value=int(token, 0))
    if _FLOAT.fullmatch(token):
        return Operand("constant", value=float(token))
    if re.fullmatch(r"-.+", token):
        return operand(f"neg({token[1:]})")
    if re.fullmatch(r"\|.+\|", token):
        return operand(f"abs({token[1:-1]})")
    if (match := _WRAPPED.fullmatch(token)) and (inner := operand(match[2])):
        how = match[1]
        return inner._replace(neg=inner.neg or how == "neg", abs=inner.abs or how == "abs", sext=how == "sext")
    return None


def name_first(bits: int, agprs: bool) -> str:
    """The name of the lowest register in a set."""
    number = (bits & -bits).bit_length() - 1
    if number >= SCALARS:
        number -= SCALARS
        return f"a{number - AGPR}" if agprs and number >= AGPR else f"v{number}"
    names = {first: name for name, (first, size) in _NAMED.items() if size == 1}
    return names.get(number, f"s{number}" if number < VCC else f"ttmp{number - TTMP}")
