"""What epilogues use beyond arithmetic: special functions, and conversions with integers and 8-bit floats."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from .arithmetic import compute
from .decode import instruction
from .parse import Name
from .state import Step
from .values import Array, Value, flushed, from_float, to_float

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}
_BYTES: dict[str, Any] = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def _value(numbers: Array) -> Value:
    return numbers.astype(np.uint64) if numbers.ndim else int(numbers)


@instruction(rf"({'|'.join(_FUNCTIONS)})\.approx\.ftz\.f32", writes=True)
def _approximate(name: str, *operands: Name) -> Step:
    """Rounded correctly, where the chip is off by up to two units in the last place."""

    def function(a: Value) -> Value:
        return from_float(flushed(_FUNCTIONS[name](flushed(to_float(a)).astype(np.float64)).astype(np.float32)))

    return compute(function, 32, *operands)


@instruction(r"(min|max)\.NaN\.f32", writes=True)
def _extreme(name: str, *operands: Name) -> Step:
    """+0 is greater than -0 (PTX ISA, max)."""

    def extreme(a: Value, b: Value) -> Value:
        x, y, zero = to_float(a), to_float(b), to_float(a & b if name == "max" else a | b)
        return from_float(np.where(x == y, zero, (np.maximum if name == "max" else np.minimum)(x, y)))

    return compute(extreme, 32, *operands)


@instruction(r"cvt\.rni\.f32\.f32", writes=True)
def _round(*operands: Name) -> Step:
    return compute(lambda a: from_float(np.rint(to_float(a))), 32, *operands)


@instruction(r"cvt\.rn\.f32\.s32", writes=True)
def _from_integer(*operands: Name) -> Step:
    return compute(lambda a: from_float(to_float(a).view(np.int32)), 32, *operands)


def nearest_integer(numbers: Array, nan: int) -> Value:
    held = np.clip(np.rint(numbers.astype(np.float64)), -(2**31), 2**31 - 1)
    return _value(np.where(np.isnan(numbers), nan, held).astype(np.int32).view(np.uint32))


@instruction(r"cvt\.rni\.s32\.f32", writes=True)
def _to_integer(*operands: Name) -> Step:
    return compute(lambda a: nearest_integer(to_float(a), 0), 32, *operands)


@instruction(r"cvt\.rn\.satfinite\.(e4m3|e5m2)x2\.f32", writes=True)
def _to_bytes(kind: str, *operands: Name) -> Step:
    largest = float(ml_dtypes.finfo(_BYTES[kind]).max)  # type: ignore[no-untyped-call]

    def code(a: Value) -> Value:
        numbers = to_float(a)
        codes = np.asarray(np.clip(numbers, -largest, largest)).astype(_BYTES[kind]).view(np.uint8)
        return _value(np.where(np.isnan(numbers), np.uint8(0x7F), codes))

    return compute(lambda high, low: code(high) << 8 | code(low), 32, *operands)
