"""From values to codes: the scale that suits a block, and each element's code. Chips and the host get the same bits."""

from collections.abc import Callable

import attrs

from gemmforge.core import codes
from gemmforge.core.codes import INFINITY, MAGNITUDE, NAN, SIGN, times
from gemmforge.core.formula import Formula, apply, choose, constant, narrow, widen
from gemmforge.core.scaling import Scaling
from gemmforge.core.types import BF16, E8M0, F16, F32, I32, DType

_FAR = 1 << 30  # from any code, and yet a zero point can be added to it
_FRACTION = 16  # bits that a conversion keeps, so that a shift then rounds down


def reaches(value: Formula, scaling: Scaling | None) -> list[Formula]:
    """How far an f32 lies from zero, or with zero points how far above and below, as bits whose maxima are a block's.

    NaN reaches furthest. The maxima start from 0.
    """
    return [value.bits, value.bits ^ SIGN] if scaling and scaling.zero else [value.bits & MAGNITUDE]


@attrs.frozen
class Fit:
    """code = round(value × factor) + zero. `scale` has the bits of the factor's reciprocal, in the scales' type."""

    scale: Formula
    factor: Formula
    zero: Formula | None
    limit: Formula | None = None  # of an integer code's distance from the zero point, beyond which its value overflows


def fit(
    furthest: list[Formula], scaling: Scaling, dtype: DType, keep: Callable[[Formula], Formula] = lambda x: x
) -> Fit:
    """For a block with these maxima of `reaches`. One that is not finite gets the scale NaN.

    `keep` is given what is used more than once.
    """
    assert scaling.scale
    if scaling.scale == E8M0:
        code = keep(codes.shared_exponent(furthest[0], dtype))
        return Fit(code, keep(choose("eq", code, 0xFF, NAN, 254 - code << 23).bits), None)
    lowest, highest = codes.limits(dtype)
    span, steps = furthest[0].bits, highest
    if scaling.zero:  # halves, whose sum cannot overflow
        span, steps = apply("add", *(_halved(each) for each in furthest)), (highest - lowest) / 2
    # The scale and its reciprocal stay normal numbers.
    scale = keep(codes.quotient(apply("max", span.bits, constant(steps * 2.0**-125, F32).detail).bits, steps))
    code, nan, reach = scale.bits, NAN, apply("max", furthest[0], furthest[-1])
    largest = _largest(reach, scaling.scale)
    if scaling.scale != F32:  # rounded up, so that nothing is clipped; or down, if the top code would then overflow
        code, nan = narrow(scale, scaling.scale), codes.FORMATS[scaling.scale].nan
        code += widen(code, scaling.scale) < scale
        upper = widen(code, scaling.scale)
        code -= choose("lt", upper.bits, INFINITY, largest < times(upper, highest), 0)
        scale = widen(code, scaling.scale)
    worst = apply("max", reach, scale.bits)
    factor = keep(choose("lt", worst, INFINITY, codes.quotient(1.0, scale).bits, NAN).bits)
    zero = keep(apply("min", times(furthest[1].bits, factor).to(I32) + lowest, highest)) if scaling.zero else None
    limit = keep(times(times(factor, largest), 1 << _FRACTION).to(I32) >> _FRACTION) if dtype.integer else None
    return Fit(choose("lt", worst, INFINITY, code, nan), factor, zero, limit)


def _largest(reach: Formula, scale: DType) -> Formula:
    """That a block's codes may stand for. Kernels form the values in f16 if the scales have that type."""
    half, wide = (constant(codes.FORMATS[each].largest, F32) for each in (F16, BF16))
    return choose("le", reach, half.detail, half, wide) if scale == F16 else wide


def _halved(bits: Formula) -> Formula:
    """Through the exponent, so that no selector fuses it with the sum. Subnormals count as 0."""
    return apply("max", bits - (1 << 23), 0).bits


def rounded(
    value: Formula,
    dtype: DType,
    factor: Formula | None,
    zero: Formula | None,
    random: Formula | None,
    limit: Formula | None = None,
) -> Formula:
    """The number that narrowing to `dtype` makes the value's code."""
    value = value if factor is None else times(value, factor)
    if zero is not None and not (dtype.integer and zero.dtype.integer):  # only whole numbers can follow the rounding
        value, zero = apply("add", value, zero), None
    if random is not None and not value.dtype.integer and (dtype.integer or dtype in codes.FORMATS):
        value = codes.dithered(value, dtype, random)
    if zero is None and limit is None:
        return value.to(I32) if dtype.integer else value
    far = _FAR if limit is None else limit
    whole = apply("min", apply("max", value.to(I32), -far), far)
    return whole if zero is None else whole + zero
