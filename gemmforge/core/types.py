"""The element types, under gemmforge's, numpy's and torch's names."""

import functools
import math
from typing import Any, TypeVar

import attrs
import numpy as np

from gemmforge.errors import RequestError

Count = TypeVar("Count", bound=Any)  # an integer, an expression or an array


@attrs.frozen(cache_hash=True)
class DType:
    name: str
    bits: int
    numpy_name: str = attrs.field(eq=False)  # torch's too
    aliases: tuple[str, ...] = attrs.field(default=(), eq=False)

    @property
    def numpy(self) -> np.dtype[Any]:
        if self.numpy_name in vars(np):
            return np.dtype(self.numpy_name)
        import ml_dtypes  # slow to import, and neither generating nor numpy's own types need it

        return np.dtype(getattr(ml_dtypes, self.numpy_name, self.numpy_name))

    @property
    def size(self) -> int:
        """Bytes of one element, or of the byte that it shares."""
        return max(self.bits // 8, 1)

    @property
    def packing(self) -> int:
        """The fewest elements that fill whole bytes: two of 4 bits in one, four of 6 bits in three.

        They lie along k, the first in the lowest bits, and a row is made of whole such groups.
        """
        return self.aligned(1)

    def aligned(self, size: int) -> int:
        """The fewest elements that fill a multiple of so many bytes."""
        return math.lcm(8 * size, self.bits) // self.bits

    def bytes(self, elements: Count) -> Count:
        """The bytes that so many elements fill, rounded down to whole groups of `packing`."""
        count: Count = elements * self.size if self.bits >= 8 else elements // self.packing * (1 + 2 * (self.bits == 6))
        return count

    def elements(self, size: int) -> int:
        return size * 8 // self.bits // self.packing * self.packing

    @property
    def integer(self) -> bool:
        return self.name[0] in "iu"

    @property
    def complex(self) -> bool:
        return self.name[0] == "c"

    @property
    def part(self) -> "DType":
        """The type of a complex number's two parts; a real type's own."""
        return {C64: F32, C128: F64}.get(self, self)

    @property
    def stored(self) -> "DType":
        """The type of the arrays that hold it."""
        return F32 if self == TF32 else self

    def holds(self, other: "DType") -> bool:
        """Whether every value of `other` converts to it exactly."""
        return self is other or self in _exactly(other)

    def __repr__(self) -> str:
        return self.name


F64 = DType("f64", 64, "float64", ("double", "fp64"))
F32 = DType("f32", 32, "float32", ("float", "fp32"))
TF32 = DType("tf32", 32, "float32", ("xf32",))
F16 = DType("f16", 16, "float16", ("half", "fp16"))
BF16 = DType("bf16", 16, "bfloat16")
E4M3 = DType("e4m3", 8, "float8_e4m3fn")
E5M2 = DType("e5m2", 8, "float8_e5m2")
E4M3FNUZ = DType("e4m3fnuz", 8, "float8_e4m3fnuz")
E5M2FNUZ = DType("e5m2fnuz", 8, "float8_e5m2fnuz")
E2M3 = DType("e2m3", 6, "float6_e2m3fn")
E3M2 = DType("e3m2", 6, "float6_e3m2fn")
E2M1 = DType("e2m1", 4, "float4_e2m1fn", ("float4_e2m1fn_x2",))
E8M0 = DType("e8m0", 8, "float8_e8m0fnu")  # of scales only: 2 ** (code - 127), and NaN for 255
I32 = DType("i32", 32, "int32")
I8 = DType("i8", 8, "int8")
U8 = DType("u8", 8, "uint8")
I4 = DType("i4", 4, "int4")
U4 = DType("u4", 4, "uint4")
C64 = DType("c64", 64, "complex64", ("cfloat",))
C128 = DType("c128", 128, "complex128", ("cdouble",))

FP8 = (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ)
TYPES = (F64, F32, TF32, F16, BF16, *FP8, E2M3, E3M2, E2M1, E8M0, I32, I8, U8, I4, U4, C64, C128)
# The codes of the OCP microscaling formats, which have one e8m0 scale for every 32 along k.
MX = {"mxfp4": E2M1, "mxfp6": E2M3, "mxfp8": E4M3} | {
    f"mxfp{each.bits}_{each}": each for each in (E2M3, E3M2, E4M3, E5M2)
}
# The subnormals of e5m2 are subnormal in f16 too, which `Atom.flushes` is for.
_NEXT_WIDER = {
    **dict.fromkeys((I8, U8), (I32, BF16, F16)),
    **dict.fromkeys((E4M3, E4M3FNUZ, E5M2), (BF16, F16)),
    E5M2FNUZ: (BF16,),
    **dict.fromkeys((BF16, F16, TF32), (F32,)),
    **dict.fromkeys((F64, C64), (C128,)),
    **dict.fromkeys((E2M3, E3M2), (E4M3, E4M3FNUZ)),
    E2M1: (E2M3, E3M2),
    E8M0: (F32,),
    I4: (I8,),
    U4: (I8, U8),
    I32: (F64,),
    F32: (F64, C64),
}
_BY_NAME = {name: each for each in reversed(TYPES) for name in (each.name, each.numpy_name, *each.aliases)} | MX


@functools.cache
def _exactly(narrow: DType) -> frozenset[DType]:
    return frozenset([narrow]).union(*map(_exactly, _NEXT_WIDER.get(narrow, ())))


def dtype(spelling: Any) -> DType:
    """The type that a name, a numpy type or a torch type stands for; for an MX format, that of its codes."""
    if isinstance(spelling, DType):
        return spelling
    name = np.dtype(spelling).name if isinstance(spelling, type | np.dtype) else str(spelling)
    try:
        return _BY_NAME[name.strip().lower().rpartition(".")[2]]
    except KeyError:
        known = ", ".join([*map(str, TYPES), *MX])
        raise RequestError(f"unknown type {name!r}; the types are {known}") from None


def operand_types(spelling: Any) -> tuple[DType, DType]:
    """A's and B's, from one type, a pair, or text such as `bf16,u4`."""
    pair = spelling.split(",") if isinstance(spelling, str) else spelling
    pair = pair if isinstance(pair, (tuple, list)) else [pair]
    if len(pair) not in (1, 2):
        raise RequestError(f"dtype {spelling!r} is one type, or two for A and B")
    return dtype(pair[0]), dtype(pair[-1])


def defaults(a: DType, b: DType) -> tuple[DType, DType]:
    """The types of the result and of the sums, where a caller names neither."""
    wider = max(a, b, key=lambda each: (not each.integer, each.part.bits, each.complex))
    if a.complex or b.complex:
        sums = result = C128 if 64 in (a.part.bits, b.part.bits) else C64
    else:
        result = I32 if wider.integer else BF16 if wider.bits <= 8 else wider.stored
        sums = I32 if wider.integer else F64 if wider.bits == 64 else F32
    return result, sums
