"""Operands as arrays of threads × lanes: integers as int64, floats as float64."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from gemmforge_intel_xe.emulator.threads import Array, Bunch
from gemmforge_intel_xe.reader.instruction import FLOATS, SIZES, Operand
from gemmforge_intel_xe.reader.messages import signed

STORAGE = {"ub": "B", "b": "b", "uw": "H", "w": "h", "ud": "I", "d": "i", "uq": "q", "q": "q"}
STORAGE |= {"hf": "e", "bf": "H", "f": "f", "df": "d"}
Reader = Callable[[Bunch], Array]


@lru_cache(maxsize=1 << 14)
def stored(operand: Operand, kind: str = "") -> Reader:
    """The elements as they lie in the registers: a view, unless the region has rows. A scalar has one lane."""
    kind, first, stride = kind or STORAGE[operand.type], operand.start // operand.size, operand.stride
    index: Any
    if stride is None:
        index = (slice(None), np.array(operand.offsets) // operand.size)
    else:
        index = (slice(None), slice(first, first + stride * (operand.lanes - 1) + 1, stride or 1))
    return lambda bunch: bunch.views[kind][index]


def widen(values: Array, kind: str) -> Array:
    if kind == "bf":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float64 if kind in FLOATS else np.int64)


def _immediate(operand: Operand) -> Array:
    bits, lanes = operand.start, range(operand.lanes)
    if operand.type in ("v", "uv"):
        nibbles = [bits >> 4 * (lane % 8) & 15 for lane in lanes]
        return np.array([[signed(each, 4) if operand.type == "v" else each for each in nibbles]])
    if operand.type == "vf":  # a sign, three bits of exponent and four of fraction
        codes = np.array([[bits >> 8 * (lane % 4) & 255 for lane in lanes]])
        sizes = np.where(codes & 127, (16 + codes % 16) * 2.0 ** (codes // 16 % 8 - 7), 0)
        return np.where(codes & 128, -sizes, sizes)
    return widen(np.array([[bits]], f"u{operand.size}").view(STORAGE[operand.type]), operand.type)


@lru_cache(maxsize=1 << 14)
def reader(operand: Operand, logical: bool = False) -> Reader:
    """In a logical instruction, the modifier that negates inverts the bits."""
    if operand.file == "imm":
        with np.errstate(invalid="ignore"):
            constant = _immediate(operand)
        return lambda bunch: constant
    read, kind = stored(operand), operand.type
    if kind != "bf" and not (operand.absolute or operand.negate):
        wide = np.float64 if kind in FLOATS else np.int64
        return lambda bunch: read(bunch).astype(wide)

    def modified(bunch: Bunch) -> Array:
        values = widen(read(bunch), kind)
        values = np.abs(values) if operand.absolute else values
        return (~values if logical else -values) if operand.negate else values

    return modified


def to_bfloat(values: Array) -> Array:
    """Rounded to the nearest, ties to even."""
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def narrow(values: Array, kind: str, saturate: bool = False, toward_zero: bool = False) -> Array:
    """Values in the storage of a type. Integers wrap unless saturated; floats that become integers always saturate."""
    if kind not in FLOATS:
        if saturate or values.dtype.kind == "f":
            limits = np.iinfo(f"{'u' if kind[0] == 'u' else 'i'}{SIZES[kind]}")
            values = np.clip(np.nan_to_num(values), limits.min, min(limits.max, 2**63 - 1024)).astype(np.int64)
        return values.astype(STORAGE[kind])
    if saturate:
        values = np.clip(np.nan_to_num(values), 0, 1)
    if kind == "bf":
        return to_bfloat(values)
    rounded = values.astype(STORAGE[kind])
    if toward_zero:
        return np.where(np.abs(rounded) > np.abs(values), np.nextafter(rounded, rounded.dtype.type(0)), rounded)
    return rounded
