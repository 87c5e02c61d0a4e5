"""f64: arithmetic, conversions, and the warp's matrix multiply."""

import operator
from typing import Any

import numpy as np

from .arithmetic import compute
from .decode import Scope, instruction
from .functions import nearest_integer
from .parse import Name
from .state import Step, Warps
from .values import POISON_WORD, Array, Value, from_float, narrow, spread, to_float, widened


def _to_double(value: Value) -> Array:
    bits = np.asarray(value, np.uint64)
    return np.where(bits == POISON_WORD, np.nan, bits.view(np.float64))  # as a number it would pass for zero


def _from_double(numbers: Array) -> Value:
    bits = np.asarray(numbers, np.float64).view(np.uint64)
    return bits if bits.ndim else int(bits)


@instruction(r"(add|sub|mul|fma)\.rn\.f64", writes=True)
def _arithmetic(name: str, *operands: Name) -> Step:
    """Unlike the chip's, this fma rounds its product too, to the host's long double."""
    functions: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
    functions["fma"] = lambda a, b, c: np.longdouble(1) * a * b + c
    return compute(lambda *values: _from_double(functions[name](*map(_to_double, values))), 64, *operands)


@instruction(r"setp\.(eq|lt|le)\.f64", writes=True)
def _compare(name: str, *operands: Name) -> Step:
    def compare(a: Value, b: Value) -> Value:
        result = getattr(operator, name)(_to_double(a), _to_double(b))
        return result if result.ndim else bool(result)

    return compute(compare, 64, *operands)


@instruction(r"cvt\.rn\.f64\.s32", writes=True)
def _from_integer(*operands: Name) -> Step:
    return compute(lambda a: _from_double(to_float(a).view(np.int32)), 32, *operands)


@instruction(r"cvt\.rni\.s32\.f64", writes=True)
def _to_integer(*operands: Name) -> Step:
    """Unlike an f32's, its NaN becomes the least integer (PTX ISA, cvt)."""
    return compute(lambda a: nearest_integer(_to_double(a), -(2**31)), 64, *operands)


@instruction(r"cvt\.f64\.(bf16|f16|f32)", writes=True)
def _widen(kind: str, *operands: Name) -> Step:
    return compute(lambda a: _from_double(to_float(a) if kind == "f32" else widened(kind)[a & 0xFFFF]), 32, *operands)


@instruction(r"cvt\.rn\.(bf16|f16|f32)\.f64", writes=True)
def _narrow(kind: str, *operands: Name) -> Step:
    def convert(value: Value) -> Value:
        wide = _to_double(value)
        single = wide.astype(np.float32)
        if kind == "f32":
            return from_float(single)
        even = np.isfinite(single) & (single != wide) & (single.view(np.uint32) & 1 == 0)  # rounding to odd is harmless
        odd = np.nextafter(single, np.copysign(np.inf, wide - single).astype(np.float32))
        return narrow(from_float(np.where(even, odd, single)), kind)

    return compute(convert, 64, *operands)


# PTX ISA, matrix fragments for mma.m16n8k4, k8 and k16: in lane 4g + t, element e of A is at row g + 8(e % 2) and
# column t + 4(e // 2); of B at row t + 4e and column g; of C and D at row g + 8(e // 2) and column 2t + e % 2.
@instruction(r"mma\.sync\.aligned\.m16n8k(4|8|16)\.row\.col\.f64\.f64\.f64\.f64", Scope.WARP, writes=True)
def _multiply(depth: str, d: tuple[Name, ...], *sources: tuple[Name, ...]) -> Step:
    if [len(each) for each in (d, *sources)] != [4, int(depth) // 2, int(depth) // 4, 4]:
        raise ValueError(depth)

    def step(warps: Warps) -> None:
        a, b, c = (_to_double(np.array([spread(warps.registers[name]) for name in each])) for each in sources)
        product = np.einsum("jhwgt,jwnt->hwgn", a.reshape(-1, 2, 4, 8, 4), b.reshape(-1, 4, 8, 4))
        elements = product.reshape(2, 4, 8, 4, 2).transpose(0, 4, 1, 2, 3).reshape(c.shape)
        warps.registers.update(zip(d, _from_double(elements + c), strict=True))

    return step
