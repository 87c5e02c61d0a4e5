"""Turns a lane's narrow codes into the f16 or bf16 values (code - zero point) × scale, two at a time.

Every code is exact in f16, so each pair goes there first. The product with the scale is rounded once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gemmforge.core.scaling import Scaling
from gemmforge.core.types import BF16, E2M1, E4M3, E4M3FNUZ, E5M2, E8M0, F16, I4, I8, U4, U8, DType
from gemmforge.machine.program import Instruction, Register
from gemmforge_amd_common.code import Source
from gemmforge_amd_common.context import Context, Features
from gemmforge_amd_common.isa import HALVES

_FLOATS = {E4M3: (4, 7), E4M3FNUZ: (4, 8), E5M2: (5, 15)}  # bits of the exponent, and its bias
_NATIVE = {E2M1: "fp4", E4M3: "fp8", E5M2: "bf8"}  # that `Features.scales_pairs` converts
CODES = (U4, I4, U8, I8, E2M1, *_FLOATS)

_BOTH = 0x10001  # times 16 bits gives them in both halves
_ONE = 0x3F800000
_LOW_HALF = "op_sel_hi:[1,0]"  # of the second source serves both results
# Two f16 whose last place is worth one step of an integer in the low bits, or in bits 4 to 7: 1024 and 64.
_CARRIERS = {8: 0x64006400, 4: 0x54006400}
_MAGNITUDES = (0x46444240, 0x3E3C3800)  # e2m1's eight, as the high bytes of f16 whose low bytes are 0


def cost(features: Features, codes: DType, scaling: Scaling | None, fed: DType) -> float:
    """About how many instructions a value takes."""
    scale = scaling and scaling.scale
    native = features.scales_pairs and codes in _NATIVE
    if native and scale in (None, E8M0):
        return 0.5
    halves = 1 if native else 3 if codes.integer or codes == E2M1 else 5
    return (halves + (1 if fed == F16 else 3 if features.rounds_to_bf16 or scale != BF16 else 7)) / 2


class Expansion:
    """For codes that share a scale and a zero point, which are given as they were read, or None."""

    def __init__(self, context: Context, codes: DType, fed: DType, given: dict[str, tuple[Register, DType]]) -> None:
        self.context, self.code, self.codes, self.fed = context, context.code, codes, fed
        parts: dict[str, Any] = {"scale": (None, None), "zero": (None, None), **given}
        (self.scale, self.scale_type), (self.zero, self.zero_type) = parts["scale"], parts["zero"]
        self.native = context.features.scales_pairs and codes in _NATIVE
        self.float_zero = self.zero_type in (F16, BF16)

    def expand(self, result: Register, words: Sequence[Register]) -> None:
        """The pairs advance side by side, so that no instruction needs the result of the one before."""
        sink, ready = self.context.integers.values.code, dict[int, int]()
        start = len(sink)
        self._expand(result, words)

        def depth(instruction: Instruction) -> int:
            own = 1 + max((ready.get(unit, 0) for unit in instruction.reads), default=0)
            ready.update(dict.fromkeys(instruction.writes, own))
            return own

        sink[start:] = sorted(sink[start:], key=depth)

    def _expand(self, result: Register, words: Sequence[Register]) -> None:
        pairs = 16 // self.codes.bits
        for number, word in enumerate(words):
            targets = result[number * pairs : (number + 1) * pairs]
            if self.native and self.scale_type in (None, E8M0):
                for pair, target in enumerate(targets):
                    self._convert(target, word, pair, self.fed, self._power)
                continue
            halves = self._integers(word) if self.codes.integer else self._floats(word)
            for pair, target in enumerate(targets):
                self.code.copy(target, [self._scaled(halves(pair))])

    def _op(self, name: str, *sources: Source, modifiers: str = "") -> Register:
        """Constants wait in SGPRs where long encodings take no literal."""
        if not self.code.dialect.long_literals:
            sources = tuple(self._held(each) if isinstance(each, int) and each > 64 else each for each in sources)
        self.code.emit(name, result := self.code.vgpr(), *sources, modifiers=modifiers)
        return result

    def _convert(self, target: Register, word: Register, pair: int, dtype: DType, power: Source) -> Register:
        name, modifiers = f"v_cvt_scalef32_pk_{dtype}_{_NATIVE[self.codes]}", f"op_sel:[{pair % 2},{pair // 2},0]"
        self.code.emit(name, target, word, power, modifiers=modifiers)
        return target

    def _integers(self, word: Register) -> Callable[[int], Register]:
        """Each code goes into the last bits of a carrier, which is then subtracted along with the zero point."""
        bits, vector = self.codes.bits, self.context.integers.vector
        if self.codes in (I4, I8):
            word = self.code.vector("v_xor_b32", 0x88888888 if bits == 4 else 0x80808080, word)

        def halves(pair: int) -> Register:
            if bits == 8:
                carried = self._op("v_perm_b32", vector(_CARRIERS[8]), word, 0x05010500 + 2 * pair * _BOTH)
            else:
                twice = self._op("v_perm_b32", word, word, 0x0C000C00 + pair * _BOTH)
                carried = self._op("v_and_or_b32", twice, 0x00F0000F, vector(_CARRIERS[4]))
            return self._op("v_pk_add_f16", carried, self._offsets)

        return halves

    @functools.cached_property
    def _offsets(self) -> Source:
        bias = (self.codes in (I4, I8)) << self.codes.bits - 1
        offsets = (_CARRIERS[self.codes.bits] + bias * (0x100001 if self.codes.bits == 4 else _BOTH)) | 0x8000 * _BOTH
        if self.zero is None or self.float_zero:
            return offsets
        zero = self._op("v_cvt_f16_f32", self._op("v_cvt_f32_i32", self.zero))
        return self._op("v_pk_add_f16", offsets, zero, modifiers=f"{_LOW_HALF} neg_lo:[0,1] neg_hi:[0,1]")

    def _floats(self, word: Register) -> Callable[[int], Register]:
        """A code's exponent goes into the last bits of an f16's, subnormals too, and a product mends the bias."""
        if self.native:
            return lambda pair: self._convert(self.code.vgpr(), word, pair, F16, _ONE)
        if self.codes == E2M1:
            return self._looked_up(word)
        exponent, bias = _FLOATS[self.codes]
        shift = 5 - exponent

        def halves(pair: int) -> Register:
            tops = self._op("v_perm_b32", word, word, 0x010C000C + 0x200 * pair * _BOTH)
            if not shift:
                return tops
            kept = 0x8000 | 0x7F00 >> shift
            shifted = self._op("v_pk_ashrrev_i16", shift, tops, modifiers="op_sel_hi:[0,1]")
            value = self._with_nans(self.code.vector("v_and_b32", kept * _BOTH, shifted))
            return self._op("v_pk_mul_f16", value, (30 - bias << 10) * _BOTH)

        return halves

    def _looked_up(self, word: Register) -> Callable[[int], Register]:
        """A byte permutation is a table of eight, for four codes at once."""
        vector, table = self.code.vector, (_MAGNITUDES[0], self.context.integers.vector(_MAGNITUDES[1]))

        def high_bytes(magnitudes: Register, signs: Register) -> Register:
            found = self._op("v_perm_b32", *table, vector("v_and_b32", 0x07070707, magnitudes))
            return self._op("v_and_or_b32", signs, 0x80808080, found)

        even, odd = (
            high_bytes(word, vector("v_lshlrev_b32", 4, word)),
            high_bytes(vector("v_lshrrev_b32", 4, word), word),
        )
        return lambda pair: self._op("v_perm_b32", odd, even, 0x040C000C + 0x100 * pair * _BOTH)

    def _with_nans(self, value: Register) -> Register:
        if self.codes == E4M3:  # only the largest magnitude carries into the exponent's first bit
            return self._op("v_and_or_b32", self.code.vector("v_add_u32", 0x80 * _BOTH, value), 0x4000 * _BOTH, value)
        if self.codes == E4M3FNUZ:  # where -0 would be
            other = self._op(
                "v_pk_min_u16", self.code.vector("v_xor_b32", 0x8000 * _BOTH, value), 1, modifiers=_LOW_HALF
            )
            return self._op(
                "v_and_or_b32", self._op("v_pk_sub_u16", other, 1, modifiers=_LOW_HALF), 0x7E00 * _BOTH, value
            )
        return value

    def _scaled(self, halves: Register) -> Register:
        if self.fed == F16 and not self.float_zero:
            return self._op("v_pk_mul_f16", halves, self.scale, modifiers=_LOW_HALF) if self.scale else halves
        low, high = (self._single(halves, half) for half in (0, 1))
        if self.fed == F16:
            return self._op("v_perm_b32", self._op("v_cvt_f16_f32", high), self._op("v_cvt_f16_f32", low), HALVES[0])
        if self.context.features.rounds_to_bf16:
            return self._op("v_cvt_pk_bf16_f32", low, high)
        if self.scale and (self.scale_type, self.codes) != (E8M0, E2M1):  # the others are exact
            # No NaN here has a payload in its low half, so none is lost to the carry.
            low, high = (self._op("v_add3_u32", x, self._op("v_bfe_u32", x, 16, 1), 0x7FFF) for x in (low, high))
        return self._op("v_perm_b32", high, low, HALVES[1])

    def _single(self, halves: Register, half: int) -> Register:
        """One of the pair's values, as an f32."""
        factor, addend = (_ONE, self._negated_zero) if self.float_zero else (self._factor, 0)
        modifiers = f"op_sel:[{half},0,0] op_sel_hi:[1,0,0]"
        # The factor is never inline: what an inline float means to a mixed FMA differs between chips.
        self.code.emit(
            "v_fma_mix_f32", value := self.code.vgpr(), halves, self._held(factor), addend, modifiers=modifiers
        )
        return self.code.vector("v_mul_f32", self._factor, value) if self.float_zero else value

    def _held(self, source: Source) -> Register:
        return self.context.integers.constant(source) if isinstance(source, int) else source

    @functools.cached_property
    def _power(self) -> Source:
        """An f32 whose exponent is the e8m0 scale."""
        return self.code.vector("v_lshlrev_b32", 23, self.scale) if self.scale else _ONE

    @functools.cached_property
    def _factor(self) -> Source:
        if self.scale_type != E8M0:
            return self._widened(self.scale) if self.scale else _ONE
        power = self.code.vector("v_max_u32", 1 << 22, self._power)  # the least scale is a subnormal
        return self._op("v_fma_f32", power, 0, power)  # and the last is NaN, not infinity

    @functools.cached_property
    def _negated_zero(self) -> Register:
        assert self.zero
        return self.code.vector("v_xor_b32", 1 << 31, self._widened(self.zero))

    def _widened(self, number: Register) -> Register:
        """From the type that the atom takes."""
        return self._op("v_cvt_f32_f16", number) if self.fed == F16 else self._op("v_lshlrev_b32", 16, number)
