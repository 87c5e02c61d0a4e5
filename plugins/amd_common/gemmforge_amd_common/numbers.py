"""The epilogue's arithmetic in each type, and the conversions to and from the types of its matrices."""

from __future__ import annotations

from collections.abc import Sequence

from gemmforge.core.problem import Problem
from gemmforge.core.types import BF16, F16, F32, F64, I32, DType
from gemmforge.machine.program import Register
from gemmforge_amd_common.code import Source, is_vector
from gemmforge_amd_common.context import Context, Element
from gemmforge_amd_common.isa import HALVES, MOVE, SIGN, VGPR

Number = tuple[Register, ...]  # its one part, or its real and imaginary ones

_NARROWER = {F32: (BF16, F16), F64: (F32,)}
_BF16_NAN = 0x7FC00000


def types(problem: Problem) -> tuple[DType, ...]:
    """Those that C, D and the bias may have."""
    return problem.scale, *_NARROWER.get(problem.scale, ())


class Numbers:
    """Computes in the problem's `scale` type."""

    def __init__(self, context: Context) -> None:
        self.context, self.code, self.dtype = context, context.code, context.program.problem.scale
        self.part = self.dtype.part

    def scalar(self, name: str) -> Number:
        return tuple(
            self.context.integers.kernargs.scale(each, self.part)
            for each in (name, f"{name}_imag")[: 1 + self.dtype.complex]
        )

    def read(self, element: Element, dtype: DType) -> Number:
        """An element of the accumulator or of a load."""
        return tuple(self._widened(self._in_vgprs(part), element.byte, dtype.part) for part in element.parts)

    def _in_vgprs(self, register: Register) -> Register:
        if register.files == (VGPR,):
            return register
        copy = self.code.vgpr(register.size)
        for target, source in zip(copy, register, strict=True):
            self.code.emit(MOVE, target, source)
        return copy

    def _widened(self, word: Register, byte: int, dtype: DType) -> Register:
        code = self.code
        if dtype == BF16:
            return code.vector("v_and_b32", 0xFFFF0000, word) if byte else code.vector("v_lshlrev_b32", 16, word)
        if dtype == self.part:
            return word
        return self._result(f"v_cvt_{self.part}_{dtype}", code.vector("v_lshrrev_b32", 16, word) if byte else word)

    def _result(self, name: str, *sources: Source) -> Register:
        self.code.emit(name, result := self.code.vgpr(self.part.size // 4), *sources)
        return result

    def apply(self, op: str, *args: Number) -> Number:
        """One of a formula's operations."""
        if op == "add" or not self.dtype.complex:
            return tuple(self._real(op, *parts) for parts in zip(*args, strict=True))
        (a, b), (c, d), *addend = args
        real, imaginary = (self._real(op, a, x, *(each[i] for each in addend)) for i, x in enumerate((c, d)))
        return self._real("fma", self._negated(b), d, real), self._real("fma", b, c, imaginary)

    def _real(self, op: str, *sources: Register) -> Register:
        if self.part != I32:
            return self._result(f"v_{op}_{self.part}", *sources)
        terms = sources if op == "add" else (self.code.vector("v_mul_lo_u32", *sources[:2]), *sources[2:])
        return self.code.vector("v_add_u32", *terms) if len(terms) > 1 else terms[0]

    def _negated(self, value: Register) -> Register:
        code, (*low, high) = self.code, value
        if is_vector(value):
            return code.copy(code.vgpr(value.size), [*low, code.vector("v_xor_b32", SIGN, high)])
        return self.context.integers.shared(
            (value.units, "negated"),
            frozenset(),
            lambda: code.copy(code.sgpr(value.size), [*low, code.scalar("s_xor_b32", high, SIGN)]),
        )

    def rounded(self, values: Sequence[Number], dtype: DType) -> Sequence[Number]:
        """To nearest even, unless packing does that: f16 in the low half of a word, bf16 in the high half."""
        code, integers = self.code, self.context.integers
        if dtype == self.dtype or (dtype == BF16 and self.context.features.rounds_to_bf16):
            return values
        if dtype != BF16:
            return [(code.vector(f"v_cvt_{dtype}_{self.part}", value),) for (value,) in values]
        result = []
        for (value,) in values:  # the comparison goes first, as its mask takes two instructions to arrive
            is_nan = code.compare("u_f32", value, value)
            odd = code.vector("v_bfe_u32", value, 16, 1)
            nearest = code.vector("v_add3_u32", value, odd, integers.constant(0x7FFF))
            result.append((code.vector("v_cndmask_b32", nearest, integers.vector(_BF16_NAN), is_nan),))
        return result

    def packed(self, values: Sequence[Number], dtype: DType) -> Register:
        """Rounded values, as they lie in memory."""
        code, words = self.code, [word for value in values for part in value for word in part]
        data = code.vgpr(-(-len(values) * dtype.size // 4))
        if dtype.bits >= 32 or (dtype == F16 and len(values) == 1):
            return code.copy(data, words)
        for word, low, high in zip(data, words[::2], words[1::2] or words, strict=True):
            if dtype == BF16 and self.context.features.rounds_to_bf16:
                code.emit("v_cvt_pk_bf16_f32", word, low, high)
            else:
                code.emit("v_perm_b32", word, high, low, self.context.integers.constant(HALVES[dtype == BF16]))
        return data
