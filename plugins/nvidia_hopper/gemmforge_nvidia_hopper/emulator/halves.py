"""Instructions on pairs of 16-bit floats, and the others that expanding narrow codes takes."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from .arithmetic import compute
from .decode import instruction
from .parse import Name
from .state import Step
from .values import Array, Value, from_float, narrow, ones, widened

_CODES: dict[str, Any] = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "s8": np.int8, "u8": np.uint8}
BYTES = {kind: np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32) for kind, dtype in _CODES.items()}
_EXACTLY: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda a, b, c: a * b + c,
}


def _rounded(number: Array, kind: str) -> Value:
    """An f64 goes to f32 by rounding to odd, so that it is rounded only once."""
    single = np.asarray(number, np.float32)
    bits = single.view(np.uint32) - (abs(single) > abs(number)) | (single != number)
    return narrow(bits, kind)


@instruction(r"(add|sub|mul|fma)(?:\.rn)?\.(bf16|f16)x2", writes=True)
def _pairs(name: str, kind: str, *operands: Name) -> Step:
    def half(words: tuple[Value, ...], shift: int) -> Value:
        numbers = (widened(kind)[word >> shift & 0xFFFF].astype(np.float64) for word in words)
        return _rounded(_EXACTLY[name](*numbers), kind) << shift

    return compute(lambda *words: half(words, 0) | half(words, 16), 32, *operands)


@instruction(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2", writes=True)
def _widen_bytes(kind: str, *operands: Name) -> Step:
    table = narrow(from_float(BYTES[kind]), "f16")
    return compute(lambda a: table[a & 0xFF] | table[a >> 8 & 0xFF] << 16, 16, *operands)


@instruction(r"lop3\.b32", writes=True)
def _truth_table(result: Name, a: Name, b: Name, c: Name, table: int) -> Step:
    def look_up(*words: Value) -> Value:
        total = words[0] & 0
        for row in (row for row in range(8) if table >> row & 1):
            x, y, z = (word if row & bit else word ^ ones(32) for word, bit in zip(words, (4, 2, 1), strict=True))
            total = total | x & y & z
        return total

    return compute(look_up, 32, result, a, b, c)
