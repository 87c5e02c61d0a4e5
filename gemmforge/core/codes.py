"""Narrow types as formulas: from codes to numbers and back, in operations that give the same bits on every chip.

Narrowing rounds to nearest even. Types of 8 bits and fewer saturate, infinities too; NaN becomes the type's NaN, or 0
where it has none.
"""

import math
from typing import NamedTuple

from gemmforge.core.formula import Formula, Number, apply, choose, constant
from gemmforge.core.types import BF16, E2M1, E2M3, E3M2, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, F16, F32, I32, DType

SIGN, MAGNITUDE, INFINITY, NAN = 1 << 31, (1 << 31) - 1, 0x7F80_0000, 0x7FC0_0000  # of an f32


class Format(NamedTuple):
    mantissa: int  # bits
    bias: int
    largest: float
    nan: int = 0  # the code that narrowing gives it. If that is the sign bit alone, there is no -0

    @property
    def dropped(self) -> int:
        """Bits of an f32's mantissa."""
        return 23 - self.mantissa

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)


FORMATS = {
    BF16: Format(7, 127, 255 * 2.0**120, 0x7FFF),
    F16: Format(10, 15, 65504.0, 0x7FFF),
    E4M3: Format(3, 7, 448.0, 0x7F),
    E5M2: Format(2, 15, 57344.0, 0x7F),
    E4M3FNUZ: Format(3, 8, 240.0, 0x80),
    E5M2FNUZ: Format(2, 16, 57344.0, 0x80),
    E2M3: Format(3, 1, 7.5),
    E3M2: Format(2, 3, 28.0),
    E2M1: Format(1, 1, 6.0),
}


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    if not dtype.integer:
        return -FORMATS[dtype].largest, FORMATS[dtype].largest
    lowest = -(1 << dtype.bits - 1) if dtype.name[0] == "i" else 0
    return lowest, lowest + (1 << dtype.bits) - 1


def shr(word: Formula, bits: Number) -> Formula:
    return apply("shr", word, bits)


def times(x: Number, y: Number) -> Formula:
    return apply("mul", x, y)


def widened(word: Formula, dtype: DType) -> Formula:
    """The number whose code is at the bottom of a word."""
    spare = 32 - dtype.bits
    if dtype.integer:
        return word << spare >> spare if dtype.name[0] == "i" else word & (1 << dtype.bits) - 1
    if dtype == BF16:
        return (word << 16).bits
    if dtype == E8M0:  # its least, 2 ** -127, is subnormal in f32
        code = word & 0xFF
        return (code << 23 | choose("eq", code + 1 & 0xFE, 0, 1 << 22, 0)).bits
    form = FORMATS[dtype]
    size = word & (1 << dtype.bits - 1) - 1
    subnormal = times(size.to(F32), form.smallest_normal / (1 << form.mantissa)).bits
    bits = choose("lt", size, 1 << form.mantissa, subnormal, (size << form.dropped) + (127 - form.bias << 23))
    if dtype == E5M2:
        bits = choose("lt", size, 0x7C, bits, size << form.dropped | INFINITY)
    elif form.nan:
        bits = choose("eq", word & (0xFF if form.nan == 0x80 else 0x7F), form.nan, NAN, bits)
    return (bits | word << spare & SIGN).bits


def narrowed(value: Formula, dtype: DType) -> Formula:
    """The code of an f32 or, for an integer type, of an i32."""
    if dtype.integer:
        lowest, highest = limits(dtype)
        code = apply("min", apply("max", value, lowest), highest)
        return code & (1 << dtype.bits) - 1 if lowest else code
    form, size = FORMATS[dtype], value.bits & MAGNITUDE
    if dtype == BF16:
        return choose("le", size, INFINITY, _rounded(value.bits, form), form.nan)
    held = apply("min", size, constant(form.largest, F32).detail)
    # Adding this leaves a subnormal's code in the last bits, rounded by the adder.
    magic = constant(form.smallest_normal * (1 << form.dropped), F32)
    subnormal = apply("add", held.bits, magic).bits - magic.detail
    normal = _rounded(held, form)
    code = choose("lt", held, constant(form.smallest_normal, F32).detail, subnormal, normal)
    signed = code | shr(value.bits & SIGN, 32 - dtype.bits)
    return choose("le", size, INFINITY, choose("eq", code, 0, 0, signed) if form.nan == 0x80 else signed, form.nan)


def _rounded(bits: Formula, form: Format) -> Formula:
    rebias = 127 - form.bias << 23
    return shr(bits + (shr(bits, form.dropped) & 1) + ((1 << form.dropped - 1) - 1 - rebias), form.dropped)


def noise(seed: Formula, row: Formula, column: Formula) -> Formula:
    """32 random bits that depend on nothing else, so not on the chip or on the tiles."""

    def mixed(word: Formula) -> Formula:  # the finalizer of MurmurHash3
        for shift, factor in ((16, 0x85EB_CA6B), (13, 0xC2B2_AE35)):
            word = times(word ^ shr(word, shift), factor)
        return word ^ shr(word, 16)

    golden = 0x9E37_79B9
    return mixed(mixed(mixed(seed + golden) + times(row, golden)) ^ column)


def dithered(value: Formula, dtype: DType, random: Formula) -> Formula:
    """One of the two values of `dtype` on either side of an f32, each the likelier the nearer it is; as an f32."""
    if dtype.integer:
        nearest = apply("rint", value)
        rest, chance = apply("sub", value, nearest), times(shr(random, 8).to(F32), 2.0**-24)
        return choose("lt", chance, abs(rest), apply("add", nearest, choose("lt", rest, 0, -1.0, 1.0)), nearest)
    form, size = FORMATS[dtype], abs(value)

    def cut(number: Formula) -> Formula:
        return (number.bits + shr(random, 32 - form.dropped) & -(1 << form.dropped)).bits

    rounded = cut(size)
    if dtype != BF16:  # subnormals are as far apart as the values of the first binade
        least = form.smallest_normal
        rounded = choose("lt", size, least, apply("add", cut(apply("add", size, least)), -least), rounded)
    return choose("lt", size, form.largest, (rounded.bits | value.bits & SIGN).bits, value)


def quotient(x: Formula | float, y: Formula | float) -> Formula:
    """x / y, correctly rounded, for positive normal f32 whose quotient is normal too.

    The chip's own reciprocal gives an estimate, and the exact remainder, which fits a word, corrects it.
    """
    top, bottom = (
        each.bits if isinstance(each, Formula) else constant(constant(each, F32).detail, I32) for each in (x, y)
    )
    dividend, divisor = (bits & (1 << 23) - 1 | 1 << 23 for bits in (top, bottom))
    smaller, reciprocal = dividend < divisor, apply("rcp", divisor.to(F32))
    dividend <<= smaller
    estimate = times(times(dividend.to(F32), reciprocal), 2.0**23).to(I32)
    estimate += times(((dividend << 23) - times(estimate, divisor)).to(F32), reciprocal).to(I32)
    twice = (dividend << 23) - times(estimate, divisor) << 1
    mantissa = estimate + (twice > divisor) - (twice + divisor < 0)
    return ((shr(top, 23) - shr(bottom, 23) - smaller + 126 << 23) + mantissa).bits


def shared_exponent(largest: Formula, dtype: DType) -> Formula:
    """The e8m0 code of an MX block whose largest magnitude has these bits (OCP Microscaling 1.0, section 6.3)."""
    code = apply("max", shr(largest, 23) - math.floor(math.log2(FORMATS[dtype].largest)), 0)
    return choose("lt", largest, INFINITY, code, 0xFF)
