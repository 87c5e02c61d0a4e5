"""What each scalar and vector ALU instruction computes, as tables of numpy functions."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gemmforge_amd_common.emulator.values import TYPES, bf16, f16, f32, f64, i32, i64, u16, u32, u64

Function = Callable[..., Any]


class Operation(NamedTuple):
    """`scc` among the types is that flag; `nonzero` sets it from the first result; `mask` is one bit per lane."""

    results: tuple[str, ...]
    sources: tuple[str, ...]
    function: Function


OPERATIONS: dict[str, Operation] = {}


def _define(signature: str, **functions: Function) -> None:
    sources, results = (tuple(side.split()) for side in signature.split("->"))
    OPERATIONS.update({name: Operation(results, sources, function) for name, function in functions.items()})


def _same(a: Any) -> Any:
    return a


def _swapped(function: Function) -> Function:
    return lambda a, b, *rest: function(b, a, *rest)


def _left(a: Any, count: Any) -> Any:
    return a << (count & (8 * a.itemsize - 1)).astype(a.dtype)


def _right(a: Any, count: Any) -> Any:
    return a >> (count & (8 * a.itemsize - 1)).astype(a.dtype)


def _wide(a: Any) -> Any:
    return a.astype(i64 if a.dtype.kind == "i" else u64)


def _high_product(a: Any, b: Any) -> Any:
    return _wide(a) * b >> 32


def _low24(a: Any) -> Any:
    return a << 8 >> 8


def _add_carry(a: Any, b: Any, carry: Any = False) -> Any:
    if carry is False and a.dtype.kind == "u":
        return (total := a + b), total < a
    total = a.astype(i64) + b + carry
    return total, total != total.astype(a.dtype)


def _subtract_borrow(a: Any, b: Any, borrow: Any = False) -> Any:
    total = a.astype(i64) - b - borrow
    return total, total != total.astype(a.dtype)


def _wide_mad(a: Any, b: Any, c: Any) -> Any:
    total = _wide(a) * b + c
    return total, total.view(u64) < c.view(u64)


def _field(a: Any, offset: Any, width: Any) -> Any:
    spare = (8 * a.itemsize - np.minimum(width, 8 * a.itemsize)).astype(a.dtype)
    return _right(a, offset) << spare >> spare


def _funnel(a: Any, b: Any, count: Any) -> Any:
    return (a.astype(u64) << 32 | b) >> (count & 31)


def _permute(a: Any, b: Any, selectors: Any) -> Any:
    both, result = a.astype(u64) << 32 | b, 0
    for place in (0, 8, 16, 24):
        select = selectors >> place & 255
        if (select < 8).all():
            byte = both >> 8 * select
        else:
            sign = (both >> (16 * (select - 8) + 15) & 1) * 255
            byte = np.where(select < 8, both >> 8 * select, np.where(select < 12, sign, u64(255) * (select > 12)))
        result = result | (byte & 255) << place
    return result


def _median(a: Any, b: Any, c: Any) -> Any:
    return np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c))


def _leading_zeros(a: Any) -> Any:
    return np.where(a == 0, -1, 32 - np.frexp(a.astype(f64))[1])


def _trailing_zeros(a: Any) -> Any:
    return np.where(a == 0, -1, np.bitwise_count((a & -a) - 1).astype(i32))


def _reversed_bits(a: Any) -> Any:
    return sum((a >> bit & 1) << (31 - bit) for bit in range(32))


def fused(a: Any, b: Any, c: Any) -> Any:
    """The product is not rounded to the operands' type."""
    return a.astype(np.longdouble if a.itemsize == 8 else f64) * b + c


def _flushing(function: Function) -> Function:
    """The f32 transcendentals flush denormals in any mode (CDNA4 12.8), and LLVM scales its arguments around them."""

    def flushed(a: Any) -> Any:
        return np.where(abs(a) < 2.0**-126, np.copysign(f32(0), a), a)

    return lambda a: flushed(function(flushed(a)))


def _saturated(kind: Any) -> Function:
    limits = np.iinfo(kind)
    return lambda a: np.where(np.isnan(a), 0, a.astype(f64).clip(limits.min, limits.max)).astype(kind)


def pack(low: Any, high: Any) -> Any:
    return high.view(u16).astype(u32) << 16 | low.view(u16)


def _half_toward_zero(a: Any) -> Any:
    rounded = a.astype(f16)
    return rounded.view(u16) - (abs(rounded.astype(f32)) > abs(a))


def _in_class(a: Any, classes: Any) -> Any:
    info, size = np.finfo(a.dtype), abs(a)
    rank = (size > 0).astype(u32) + (size >= info.smallest_normal) + np.isinf(a)
    quiet = (a.view(f"u{a.itemsize}") >> (info.nmant - 1) & 1).astype(u32)
    return classes >> np.where(np.isnan(a), quiet, np.where(np.signbit(a), 5 - rank, 6 + rank)) & 1 == 1


LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "andn1": lambda a, b: ~a & b,
    "orn1": lambda a, b: ~a | b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
_ORDERS: dict[str, Function] = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_FLOAT_ORDERS: dict[str, Function] = {
    **_ORDERS,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}


def _negated(function: Function) -> Function:
    return lambda a, b: ~function(a, b)


def _family(signature: str, pattern: str, kinds: str, **functions: Function) -> None:
    """Defines each function at each type T; `pattern` spells the name, with B for T's name as plain bits."""
    for kind in kinds.split():
        for stem, function in functions.items():
            for each in pattern.split():
                name = each.replace("T", kind).replace("B", f"b{8 * TYPES[kind].itemsize}").format(stem)
                _define(signature.replace("T", kind), **{name: function})


# Scalar ALU.
_family("T -> T", "s_{}_B", "u32 u64", mov=_same)
_family("T -> T nonzero", "s_{}_B", "u32 u64", **{"not": operator.invert})
_family("T T -> T nonzero", "s_{}_B", "u32 u64", **LOGIC)
_family("T u32 -> T nonzero", "s_{}_B", "u32 u64", lshl=_left, lshr=_right)
_family("T u32 -> T nonzero", "s_{}_T", "i32 i64", ashr=_right)
_family("T u32 -> T nonzero", "s_{}_T", "u32 i32 u64 i64", bfe=lambda a, b: _field(a, b, b >> 16 & 127))
_family("u32 u32 -> T", "s_{}_B", "u32", bfm=lambda a, b: _left(_left(u32(1), a) - 1, b))
_family("u32 u32 -> T", "s_{}_B", "u64", bfm=lambda a, b: _left(_left(u64(1), a) - 1, b))
_family("T T scc -> T", "s_{}_B", "u32 u64", cselect=lambda a, b, scc: np.where(scc, a, b))
_family("T T scc -> T", "s_{}_B", "u32 u64", cmov=lambda a, b, scc: np.where(scc, a, b))
_family("T T -> T scc", "s_{}_T", "u32 i32", add=_add_carry, sub=_subtract_borrow)
_family("T T -> T scc", "s_{}_T", "u32 i32", min=lambda a, b: (np.minimum(a, b), a < b))
_family("T T -> T scc", "s_{}_T", "u32 i32", max=lambda a, b: (np.maximum(a, b), a >= b))
_family("T T -> T", "{}_T", "u64", s_add=np.add, s_sub=np.subtract, s_mul=np.multiply)
_family("T T -> T", "{}_T", "u32 i32", s_mul_hi=_high_product, v_mul_hi=_high_product)
_family("T T -> scc", "s_cmp_{}_T s_cmpk_{}_T", "u32 i32 u64", **_ORDERS, lg=operator.ne)
_family("T u32 -> scc", "s_bitcmp{}_B", "u32 u64", **{"0": lambda a, b: _right(a, b) & 1 == 0})
_family("T u32 -> scc", "s_bitcmp{}_B", "u32 u64", **{"1": lambda a, b: _right(a, b) & 1 == 1})
_family("T -> u32 nonzero", "s_{}_i32_B", "u32 u64", bcnt1=np.bitwise_count)
_family("T -> u32", "s_{}_i32_B", "u32 u64", ff1=_trailing_zeros)
_define("u32 u32 scc -> u32 scc", s_addc_u32=_add_carry, s_subb_u32=_subtract_borrow)
_define("u32 u32 -> u32", s_mul_i32=np.multiply, s_mulk_i32=np.multiply)
_define("u32 u32 -> u32", s_bitset0_b32=lambda a, d: d & ~_left(u32(1), a))
_define("u32 u32 -> u32", s_bitset1_b32=lambda a, d: d | _left(u32(1), a))
_define("u32 u32 -> u32", s_pack_ll_b32_b16=lambda a, b: a & 0xFFFF | b << 16)
_define("u32 u32 -> u32", s_pack_lh_b32_b16=lambda a, b: a & 0xFFFF | b >> 16 << 16)
_define("u32 u32 -> u32", s_pack_hh_b32_b16=lambda a, b: a >> 16 | b >> 16 << 16)
_define("i32 i32 -> i32 scc", s_addk_i32=_add_carry)
_define("i32 -> i32 nonzero", s_abs_i32=np.abs)
_define("i32 -> i32", s_sext_i32_i16=lambda a: a << 16 >> 16, s_sext_i32_i8=lambda a: a << 24 >> 24)
_define("u32 -> u32", s_movk_i32=_same, s_flbit_i32_b32=_leading_zeros, s_brev_b32=_reversed_bits)
for _shift in (1, 2, 3, 4):
    _define(
        "u32 u32 -> u32 scc",
        **{f"s_lshl{_shift}_add_u32": lambda a, b, n=_shift: (t := (_wide(a) << n) + b, t >> 32 != 0)},
    )

# Vector integers and bits.
_family("T -> T", "v_{}_B", "u16 u32 u64", mov=_same, **{"not": operator.invert})
_family("T T -> T", "v_{}_B", "u16 u32", **{name: LOGIC[name] for name in ("and", "or", "xor", "xnor")})
_family("T T -> T", "v_{}_T", "u16 i16 u32 i32 u64 i64", add=np.add, sub=np.subtract, subrev=_swapped(np.subtract))
_family("T T -> T", "v_{}_T", "u16 i16 u32 i32 u64 i64", min=np.minimum, max=np.maximum, mul_lo=np.multiply)
_family("T T T -> T", "v_{}_T", "u16 i16 u32", mad=lambda a, b, c: a * b + c, mad_legacy=lambda a, b, c: a * b + c)
_family("T T T -> T", "v_{}_T", "u16 i16 u32 i32 f16 f32", med3=_median)
_family("T T T -> T", "v_{}_T", "u16 i16 u32 i32 f16 f32", min3=lambda a, b, c: np.fmin(np.fmin(a, b), c))
_family("T T T -> T", "v_{}_T", "u16 i16 u32 i32 f16 f32", max3=lambda a, b, c: np.fmax(np.fmax(a, b), c))
_family("T T T -> T", "v_{}_T", "u32 i32", minmax=lambda a, b, c: np.maximum(np.minimum(a, b), c))
_family("T T T -> T", "v_{}_T", "u32 i32", maxmin=lambda a, b, c: np.minimum(np.maximum(a, b), c))
_family("T T T -> T", "v_{}_T", "u32 i32", add_min=lambda a, b, c: np.minimum(a + b, c))
_family("T T T -> T", "v_{}_T", "u32 i32", add_max=lambda a, b, c: np.maximum(a + b, c))
_family("u32 T -> T", "v_{}_B", "u32 u64", lshlrev=_swapped(_left), lshrrev=_swapped(_right))
_family("u16 T -> T", "v_{}_B", "u16", lshlrev=_swapped(_left), lshrrev=_swapped(_right))
_family("u32 T -> T", "v_{}_T", "i32 i64", ashrrev=_swapped(_right))
_family("T u32 u32 -> T", "v_{}_T", "u32 i32", bfe=lambda a, b, c: _field(a, b, c & 31))
_family("T u32 T -> T", "v_{}_T", "u32 u64", lshl_add=lambda a, b, c: _left(a, b) + c)
_family("T T mask -> T", "v_{}_B", "u16 u32", cndmask=lambda a, b, mask: np.where(mask, b, a))
_family("T T -> mask", "v_cmp_{}_T", "u16 i16 u32 i32 u64 i64", **_ORDERS)
_family("T T -> T T", "v_{}_B", "u16 u32", swap=lambda a, b: (b, a))
_define("u16 i16 -> i16", v_ashrrev_i16=_swapped(_right))
_define("u64 u64 -> u64", v_mul_u64=np.multiply)
_define("u32 -> u32", v_ffbh_u32=_leading_zeros, v_ffbl_b32=_trailing_zeros, v_bfrev_b32=_reversed_bits)
_define("u32 u32 -> u32", v_mul_u32_u24=lambda a, b: _low24(a) * _low24(b))
_define("i32 i32 -> i32", v_mul_i32_i24=lambda a, b: _low24(a) * _low24(b))
_define("u32 u32 -> u32", v_mul_hi_u32_u24=lambda a, b: _high_product(_low24(a), _low24(b)))
_define("i32 i32 -> i32", v_mul_hi_i32_i24=lambda a, b: _high_product(_low24(a), _low24(b)))
_define("u32 u32 -> u32", v_bcnt_u32_b32=lambda a, b: np.bitwise_count(a) + b)
_define("u32 u32 -> u32", v_bfm_b32=OPERATIONS["s_bfm_b32"].function)
_define("u32 u32 -> u32 mask", v_add_co_u32=_add_carry, v_sub_co_u32=_subtract_borrow)
_define("u32 u32 -> u32 mask", v_subrev_co_u32=_swapped(_subtract_borrow))
_define("u32 u32 mask -> u32 mask", v_addc_co_u32=_add_carry, v_subb_co_u32=_subtract_borrow)
_define("u32 u32 mask -> u32 mask", v_subbrev_co_u32=_swapped(_subtract_borrow))
_define("u32 u32 u64 -> u64 mask", v_mad_u64_u32=_wide_mad)
_define("i32 i32 i64 -> i64 mask", v_mad_i64_i32=_wide_mad)
_define("i32 i32 i32 -> i32", v_mad_i32_i24=lambda a, b, c: _low24(a) * _low24(b) + c)
_define("u16 u16 u32 -> u32", v_mad_u32_u16=lambda a, b, c: a.astype(u32) * b + c)
_define("i16 i16 i32 -> i32", v_mad_i32_i16=lambda a, b, c: a.astype(i32) * b + c)
_define(
    "u32 u32 u32 -> u32",
    v_mad_u32_u24=lambda a, b, c: _low24(a) * _low24(b) + c,
    v_add3_u32=lambda a, b, c: a + b + c,
    v_add_lshl_u32=lambda a, b, c: _left(a + b, c),
    v_lshl_or_b32=lambda a, b, c: _left(a, b) | c,
    v_and_or_b32=lambda a, b, c: a & b | c,
    v_or3_b32=lambda a, b, c: a | b | c,
    v_xor3_b32=lambda a, b, c: a ^ b ^ c,
    v_xad_u32=lambda a, b, c: (a ^ b) + c,
    v_bfi_b32=lambda a, b, c: a & b | ~a & c,
    v_alignbit_b32=_funnel,
    v_alignbyte_b32=lambda a, b, c: _funnel(a, b, c << 3),
    v_perm_b32=_permute,
)

# Floats, which gfx1150 and later have in the scalar unit too.
_FLOATS = "f16 f32 f64"
_BOTH = "v_{}_T s_{}_T"
_family("T T -> T", _BOTH, _FLOATS, add=np.add, sub=np.subtract, subrev=_swapped(np.subtract), mul=np.multiply)
_family("T T -> T", _BOTH, _FLOATS, min=np.fmin, max=np.fmax, minimum=np.minimum, maximum=np.maximum)
_family("T T T -> T", "v_{}_T", "f16 f32", minimum3=lambda a, b, c: np.minimum(np.minimum(a, b), c))
_family("T T T -> T", "v_{}_T", "f16 f32", maximum3=lambda a, b, c: np.maximum(np.maximum(a, b), c))
_family("T T T -> T", _BOTH, _FLOATS, fma=fused, fmac=fused, fmaak=fused, fmamk=fused)
_family("T -> T", _BOTH, _FLOATS, floor=np.floor, ceil=np.ceil, trunc=np.trunc, rndne=np.rint)
_ROOTS: dict[str, Function] = {"sqrt": np.sqrt, "rsq": lambda a: 1 / np.sqrt(a)}
_SPECIAL: dict[str, Function] = {"rcp": np.reciprocal, "exp": np.exp2, "log": np.log2, **_ROOTS}
_family("T -> T", "v_{}_T v_s_{}_T", "f16 f64", **_SPECIAL)
_family("T -> T", "v_{}_T v_s_{}_T", "f32", **{name: _flushing(each) for name, each in _SPECIAL.items()})
_family("T -> T", "v_{}_T v_s_{}_T", _FLOATS, rcp_iflag=np.reciprocal, tanh=np.tanh)
_family("T T -> mask", "v_cmp_{}_T", _FLOATS, **_FLOAT_ORDERS)
_family("T T -> mask", "v_cmp_n{}_T", _FLOATS, **{name: _negated(order) for name, order in _FLOAT_ORDERS.items()})
_family("T T -> scc", "s_cmp_{}_T", "f16 f32", **_FLOAT_ORDERS)
_family("T T -> scc", "s_cmp_n{}_T", "f16 f32", **{name: _negated(order) for name, order in _FLOAT_ORDERS.items()})
_family("T u32 -> mask", "v_cmp_{}_T", _FLOATS, **{"class": _in_class})
_family("T T T -> T", "v_{}_T", "f32", mad=lambda a, b, c: a * b + c, mac=lambda a, b, c: a * b + c)
_family("T i32 -> T", "v_{}_T", "f32 f64", ldexp=np.ldexp)

# Conversions. A result is converted to its type as it is written, rounding to nearest even.
_family("T -> f32", "v_{}_T s_{}_T", "f16 bf16 f64 u32 i32", cvt_f32=_same)
_family("T -> f64", "v_{}_T", "f32 u32 i32", cvt_f64=_same)
_family("T -> f16", "v_{}_T s_{}_T", "f32 u16 i16", cvt_f16=_same)
_family("T -> u32", "v_{}_T s_{}_T", "f32 f64", cvt_u32=_saturated(u32))
_family("T -> i32", "v_{}_T s_{}_T", "f32 f64", cvt_i32=_saturated(i32))
_family("T -> i32", "v_{}_T", "i16", cvt_i32=_same)
_family("T -> u32", "v_{}_T", "u16", cvt_u32=_same)
_define("u32 -> f32", **{f"v_cvt_f32_ubyte{n}": lambda a, n=n: a >> 8 * n & 255 for n in range(4)})
_define("f16 f16 -> u32", v_pack_b32_f16=pack)
_define(
    "f32 f32 -> u32",
    v_cvt_pk_bf16_f32=lambda a, b: pack(a.astype(bf16), b.astype(bf16)),
    v_cvt_pk_f16_f32=lambda a, b: pack(a.astype(f16), b.astype(f16)),
    v_cvt_pkrtz_f16_f32=lambda a, b: pack(_half_toward_zero(a), _half_toward_zero(b)),
    v_cvt_pk_rtz_f16_f32=lambda a, b: pack(_half_toward_zero(a), _half_toward_zero(b)),
)
