"""What a register holds, and the number formats.

A value is a Python integer when all lanes agree, else a uint64 array of a warpgroup's 128 lanes (predicates: bool).
Arrays are never changed in place. One expression, such as `(a + b) & mask`, serves both.
"""

import functools
from typing import Any

import ml_dtypes
import numpy as np

Value = Any
Array = Any  # a numpy array; its stubs lose the type at every operator

WARP = 32
LANES = 128
LANE = np.arange(LANES)

# Poison is a quiet NaN as bf16, f16 and f32, whose payload survives arithmetic. Other NaNs become the chip's own.
POISON = 0xFFED
POISON_WORD = POISON * 0x1_0001
_NAN = 0x7FFF_FFFF
_HALVES: dict[str, Any] = {"bf16": ml_dtypes.bfloat16, "f16": np.float16}


class Fault(Exception):
    """A broken rule; the interpreter adds the line and the thread."""


def ones(bits: int) -> int:
    return (1 << bits) - 1


def uniform(value: Value) -> bool:
    return type(value) is not np.ndarray


def spread(value: Value) -> Array:
    return np.full(LANES, value, np.uint64) if uniform(value) else value


def choose(condition: Value, yes: Value, no: Value) -> Value:
    if uniform(condition):
        return yes if condition else no
    return np.where(condition, _typed(yes), _typed(no))


def _typed(value: Value) -> Value:
    return np.uint64(value) if type(value) is int else value


def extend(value: Value, bits: int) -> Value:
    """The 64-bit two's complement of a signed value of `bits` bits."""
    sign = 1 << bits - 1
    return ((value ^ sign) - sign) & 0xFFFF_FFFF_FFFF_FFFF


def signed(value: int, bits: int) -> int:
    sign = 1 << bits - 1
    return (value ^ sign) - sign


def to_float(value: Value) -> Array:
    return np.asarray(value).astype(np.uint32).view(np.float32)


def from_float(numbers: Array) -> Value:
    numbers = np.asarray(numbers, np.float32)
    bits = numbers.view(np.uint32)
    if (nan := np.isnan(numbers)).any():
        bits = np.where(nan, np.where(_is_poison(bits), np.uint32(POISON_WORD), np.uint32(_NAN)), bits)
    return bits.astype(np.uint64) if bits.ndim else int(bits)


def flushed(numbers: Array) -> Array:
    """With subnormal f32 as zeros of their sign."""
    return np.where(abs(numbers) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), numbers), numbers)


def narrow(value: Value, kind: str) -> Value:
    """Rounds f32 to the nearest bf16 or f16."""
    numbers = to_float(value)
    bits = numbers.astype(_HALVES[kind]).view(np.uint16)
    if (nan := np.isnan(numbers)).any():
        bits = np.where(nan, np.where(_is_poison(value), np.uint16(POISON), np.uint16(_NAN >> 16)), bits)
    return bits.astype(np.uint64) if bits.ndim else int(bits)


@functools.cache
def widened(kind: str) -> Array:
    """The f32 of every bf16 or f16 code."""
    with np.errstate(invalid="ignore"):
        table: Array = np.arange(1 << 16, dtype=np.uint16).view(_HALVES[kind]).astype(np.float32)
    table.view(np.uint32)[POISON] = POISON_WORD
    return table


def _is_poison(bits: Value) -> Value:
    return (bits >> 16 | 0x8000) == POISON
