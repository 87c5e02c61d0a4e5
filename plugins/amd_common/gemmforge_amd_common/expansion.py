"""Turns a lane's narrow codes into the f16 or bf16 values (code - zero point) × scale, two at a time.

Every code is exact in f16, so each pair goes there first, unless the chip computes on pairs of bf16. The product with
the scale is rounded once.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from gemmforge.core.scaling import Scaling
from gemmforge.core.target import Atom
from gemmforge.core.types import BF16, E2M1, E4M3, E4M3FNUZ, E5M2, E8M0, F16, I4, I8, U4, U8, DType
from gemmforge.machine.program import Instruction, Register
from gemmforge_amd_common.code import Source
from gemmforge_amd_common.context import Context, Features
from gemmforge_amd_common.isa import HALVES

_FLOATS = {E4M3: (4, 7), E4M3FNUZ: (4, 8), E5M2: (5, 15)}  # bits of the exponent, and its bias
_NATIVE = {E2M1: "fp4", E4M3: "fp8", E5M2: "bf8"}  # that `Features.converts` counts
CODES = (U4, I4, U8, I8, E2M1, *_FLOATS)

_BOTH = 0x10001  # times 16 bits gives them in both halves
_ONE = 0x3F800000
_LOW_HALF = "op_sel_hi:[1,0]"  # of the second source serves both results
# Two f16 whose last place is worth one step of an integer in the low bits, or in bits 4 to 7: 1024 and 64.
_CARRIERS = {8: 0x64006400, 4: 0x54006400}
_MAGNITUDES = (0x46444240, 0x3E3C3800)  # e2m1's eight, as the high bytes of f16 whose low bytes are 0
_TRADE = 3.5  # instructions with which the halves of a wave share out two pairs, and trade them


class Method(NamedTuple):
    """How codes become values on one chip."""

    native: bool  # an instruction converts them
    whole: bool  # and applies the scale too
    through: DType  # in which pairs of codes, less an integer zero point, are exact
    packed: bool  # whether they are scaled there, or one by one in f32
    instructions: float  # about so many, for a pair

    @classmethod
    def of(cls, features: Features, codes: DType, fed: DType, parts: Mapping[str, DType]) -> Method:
        scale, zero = parts.get("scale"), parts.get("zero")
        native = bool(features.converts) and codes in _NATIVE
        if native and scale in (None, E8M0):
            return cls(True, True, fed, True, 1)
        direct = (
            features.packs_bf16 and scale != E8M0 and (native or (codes, zero) in ((U4, U8), (U4, None), (I4, None)))
        )
        through = fed if direct else F16
        packed = through == fed and zero not in (F16, BF16)
        halves = (
            1 if native else 2.25 if codes in (U4, I4) and not packed else 3 if codes.integer or codes == E2M1 else 5
        )
        scaling = 1 if packed else 2 if not scale else 3 if features.rounds_to_bf16 or scale != BF16 else 7
        return cls(native, False, through, packed, halves + scaling)

    def shared(self, atom: Atom) -> bool:
        """Whether the halves of a wave, if the atom wants the same values in both, each make half of them."""
        assert atom.first
        return self.instructions > _TRADE and any(digit.axis is None for digit in atom.first.digits("lane"))


def cost(features: Features, atom: Atom, codes: DType, fed: DType, scaling: Scaling | None) -> float:
    """About how many instructions a value takes, times the lanes that hold it."""
    method = Method.of(features, codes, fed, scaling.parts if scaling else {})
    assert atom.first
    holders = atom.lanes * atom.first.size("register") / (atom.shape[0] * atom.shape[2])
    return (method.instructions + _TRADE if method.shared(atom) else method.instructions * holders) / 2


class Half(NamedTuple):
    """Where a 16-bit number lies."""

    word: Register
    place: int


Pair = tuple[Half, Half]


def _pair(word: Register) -> Pair:
    return Half(word, 0), Half(word, 1)


class Expansion:
    """For codes that share a scale and a zero point, which are given as they were read, or None."""

    def __init__(self, context: Context, codes: DType, fed: DType, given: dict[str, tuple[Register, DType]]) -> None:
        self.context, self.code, self.codes, self.fed = context, context.code, codes, fed
        parts: dict[str, Any] = {"scale": (None, None), "zero": (None, None), **given}
        (self.scale, self.scale_type), (self.zero, self.zero_type) = parts["scale"], parts["zero"]
        self.method = Method.of(context.features, codes, fed, {name: dtype for name, (_, dtype) in given.items()})
        self.float_zero = self.zero_type in (F16, BF16)
        # With no scale to multiply by, the FMA that widens an integer takes its carrier away too.
        self.carried = codes.integer and not (self.method.packed or self.scale or self.float_zero)

    def expand(self, result: Register, words: Register) -> None:
        """The pairs advance side by side, so that no instruction needs the result of the one before."""
        sink, ready = self.context.integers.values.code, dict[int, int]()
        start = len(sink)
        (self._share if self.method.shared(self.context.program.atom) else self._expand)(result, words)

        def depth(instruction: Instruction) -> int:
            own = 1 + max((ready.get(unit, 0) for unit in instruction.reads), default=0)
            ready.update(dict.fromkeys(instruction.writes, own))
            return own

        sink[start:] = sorted(sink[start:], key=depth)

    def _share(self, result: Register, words: Register) -> None:
        context, code, middle = self.context, self.code, result.size // 2
        upper = context.integers.mask(context.thread % context.lanes >= context.lanes // 2)
        picked, own = code.vgpr(words.size // 2), code.vgpr(middle)
        for number, word in enumerate(picked):
            code.emit("v_cndmask_b32", word, words[number], words[number + picked.size], upper)
        self._expand(own, picked)
        for number, word in enumerate(own):
            other = code.vector("v_permlanex16_b32", word, self._held(0x76543210), 0xFEDCBA98)
            code.emit("v_cndmask_b32", result[number], word, other, upper)
            code.emit("v_cndmask_b32", result[number + middle], other, word, upper)

    def _expand(self, result: Register, words: Register) -> None:
        if self.method.whole:
            self._convert(result, words)
            return
        if self.method.native:
            self._convert(converted := self.code.vgpr(result.size), words)
            pairs = list(map(_pair, converted))
        else:
            pairs = [pair for word in words for pair in (self._integers if self.codes.integer else self._floats)(word)]
        for target, pair in zip(result, pairs, strict=True):
            self.code.copy(target, [self._scaled(pair)])

    def _op(self, name: str, *sources: Source, modifiers: str = "") -> Register:
        """Constants wait in SGPRs where long encodings take no literal."""
        if not self.code.dialect.long_literals:
            sources = tuple(self._held(each) if isinstance(each, int) and each > 64 else each for each in sources)
        self.code.emit(name, result := self.code.vgpr(), *sources, modifiers=modifiers)
        return result

    def _convert(self, result: Register, words: Register) -> None:
        kind, pairs = f"{self.method.through}_{_NATIVE[self.codes]}", 16 // self.codes.bits
        if self.context.features.converts == 2:
            for number, target in enumerate(result):
                word, modifiers = words[number // pairs], f"op_sel:[{number % 2},{number % pairs // 2},0]"
                self.code.emit(f"v_cvt_scalef32_pk_{kind}", target, word, self._power, modifiers=modifiers)
            return
        for first in range(0, result.size, 4):
            codes = words[first // pairs : (first + 4) // pairs]
            wide = self.code.emit(f"v_cvt_scale_pk8_{kind}", result[first : first + 4], codes, self._scale_bytes)
            wide.pipe = attrs.evolve(wide.pipe, early_write=True)  # CDNA 5 ISA, 7.6.3

    def _integers(self, word: Register) -> Iterator[Pair]:
        """Each code goes into the last bits of a carrier, which is then subtracted along with the zero point."""
        bits, vector = self.codes.bits, self.context.integers.vector
        if self.codes in (I4, I8):
            word = self.code.vector("v_xor_b32", 0x88888888 if bits == 4 else 0x80808080, word)

        def less(carried: Register, modifiers: str = "") -> Register:
            return carried if self.carried else self._op("v_pk_add_f16", carried, self._offsets, modifiers=modifiers)

        if self.method.through == BF16:
            yield from map(_pair, self._nibbles_in_bf16(word))
        elif bits == 8:
            for pair in range(2):
                yield _pair(less(self._op("v_perm_b32", vector(_CARRIERS[8]), word, 0x05010500 + 2 * pair * _BOTH)))
        elif self.method.packed:
            for pair in range(4):
                twice = self._op("v_perm_b32", word, word, 0x0C000C00 + pair * _BOTH)
                yield _pair(less(self._op("v_and_or_b32", twice, 0x00F0000F, vector(_CARRIERS[4]))))
        else:  # f32 takes them from any half, so they stay in theirs
            straight, crossed = [], []
            for each in (word, self.code.vector("v_lshrrev_b32", 8, word)):
                straight.append(less(self._op("v_and_or_b32", each, 0x00F0000F, vector(_CARRIERS[4]))))
                carried = self._op("v_and_or_b32", each, 0x000F00F0, vector(0x64005400))
                crossed.append(less(carried, "op_sel:[0,1] op_sel_hi:[1,0]"))
            for place, (low, high) in enumerate(((straight, crossed), (crossed, straight))):
                yield from ((Half(x, place), Half(y, place)) for x, y in zip(low, high, strict=True))

    def _nibbles_in_bf16(self, word: Register) -> Iterator[Register]:
        """Under a byte of ones, a code's complement is (code - 143) × 2¹²⁰; and 143 less any u8 is exact in bf16."""
        even, odd = (self._op("v_bfi_b32", x, 0, 0x0F0F0F0F) for x in (word, self._op("v_lshrrev_b32", 4, word)))
        for pair in range(4):
            huge = self._op("v_perm_b32", odd, even, 0x0D040D00 + pair * _BOTH)
            yield self._op(
                "v_pk_fma_bf16", huge, self._held(0x0380 * _BOTH), self._bf16_offset, modifiers="op_sel:[0,0,1]"
            )

    @functools.cached_property
    def _bf16_offset(self) -> Register:
        """In the high half."""
        if self.zero:
            return self._op("v_cvt_f32_i32", self._op("v_sub_u32", 143, self.zero))
        return self.context.integers.vector((0x4307 if self.codes == I4 else 0x430F) << 16)

    @functools.cached_property
    def _offsets(self) -> Register:
        bias = (self.codes in (I4, I8)) << self.codes.bits - 1
        offsets = (_CARRIERS[self.codes.bits] + bias * (0x100001 if self.codes.bits == 4 else _BOTH)) | 0x8000 * _BOTH
        if self.zero is None or self.float_zero:
            return self.context.integers.vector(offsets)
        zero = self._op("v_cvt_f16_f32", self._op("v_cvt_f32_i32", self.zero))
        return self._op("v_pk_add_f16", offsets, zero, modifiers=f"{_LOW_HALF} neg_lo:[0,1] neg_hi:[0,1]")

    def _floats(self, word: Register) -> Iterator[Pair]:
        """A code's exponent goes into the last bits of an f16's, subnormals too, and a product mends the bias."""
        if self.codes == E2M1:
            yield from map(_pair, self._looked_up(word))
            return
        exponent, bias = _FLOATS[self.codes]
        for pair in range(2):
            value = self._op("v_perm_b32", word, word, 0x010C000C + 0x200 * pair * _BOTH)
            if shift := 5 - exponent:
                value = self._op("v_pk_ashrrev_i16", shift, value, modifiers="op_sel_hi:[0,1]")
                value = self._with_nans(self.code.vector("v_and_b32", (0x8000 | 0x7F00 >> shift) * _BOTH, value))
                value = self._op("v_pk_mul_f16", value, (30 - bias << 10) * _BOTH)
            yield _pair(value)

    def _looked_up(self, word: Register) -> Iterator[Register]:
        """A byte permutation is a table of eight, for four codes at once."""
        vector, table = self.code.vector, (_MAGNITUDES[0], self.context.integers.vector(_MAGNITUDES[1]))

        def high_bytes(magnitudes: Register, signs: Register) -> Register:
            found = self._op("v_perm_b32", *table, vector("v_and_b32", 0x07070707, magnitudes))
            return self._op("v_and_or_b32", signs, 0x80808080, found)

        even, odd = (
            high_bytes(word, vector("v_lshlrev_b32", 4, word)),
            high_bytes(vector("v_lshrrev_b32", 4, word), word),
        )
        return (self._op("v_perm_b32", odd, even, 0x040C000C + 0x100 * pair * _BOTH) for pair in range(4))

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

    def _scaled(self, pair: Pair) -> Register:
        if self.method.packed:
            both = pair[0].word
            return self._op(f"v_pk_mul_{self.fed}", both, self.scale, modifiers=_LOW_HALF) if self.scale else both
        low, high = (self._single(half, number) for number, half in enumerate(pair))
        if self.fed == F16:
            return self._op("v_perm_b32", self._op("v_cvt_f16_f32", high), self._op("v_cvt_f16_f32", low), HALVES[0])
        if self.context.features.rounds_to_bf16:
            return self._op("v_cvt_pk_bf16_f32", low, high)
        if self.scale and (self.scale_type, self.codes) != (E8M0, E2M1):  # the others are exact
            # No NaN here has a payload in its low half, so none is lost to the carry.
            low, high = (self._op("v_add3_u32", x, self._op("v_bfe_u32", x, 16, 1), 0x7FFF) for x in (low, high))
        return self._op("v_perm_b32", high, low, HALVES[1])

    def _single(self, half: Half, number: int) -> Register:
        """The pair's first or second value, as an f32."""
        addend = self._negated_zero if self.float_zero else self._offsets if self.carried else 0
        modifiers = f"op_sel:[{half.place},0,{number * self.carried}] op_sel_hi:[1,0,{self.carried:d}]"
        # The factor is never inline: what an inline float means to a mixed FMA differs between chips.
        factor = self._held(_ONE if self.float_zero else self._factor)
        self.code.emit("v_fma_mix_f32", value := self.code.vgpr(), half.word, factor, addend, modifiers=modifiers)
        return self.code.vector("v_mul_f32", self._factor, value) if self.float_zero else value

    def _held(self, source: Source) -> Register:
        return self.context.integers.constant(source) if isinstance(source, int) else source

    @functools.cached_property
    def _power(self) -> Source:
        """An f32 whose exponent is the scale, if that is an e8m0."""
        return self.code.vector("v_lshlrev_b32", 23, self.scale) if self.scale_type == E8M0 else _ONE

    @functools.cached_property
    def _scale_bytes(self) -> Register:
        """The same in each byte. Both halves of a wave hold the same rows, so any byte of either will do."""
        if self.scale_type == E8M0:
            return self._op("v_perm_b32", self.scale, self.scale, 0)
        return self.context.integers.vector(0x7F7F7F7F)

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
