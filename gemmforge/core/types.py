"""The element types, under gemmforge's, numpy's and torch's names."""

from typing import Any

import attrs
import numpy as np

from gemmforge.errors import RequestError


@attrs.frozen(cache_hash=True)
class DType:
    name: str
    bits: int
    numpy_name: str = attrs.field(eq=False)  # torch's too
    aliases: tuple[str, ...] = attrs.field(default=(), eq=False)

    @property
    def numpy(self) -> np.dtype[Any]:
        import ml_dtypes  # slow to import, and generating a kernel does not need it

        return np.dtype(getattr(ml_dtypes, self.numpy_name, self.numpy_name))

    @property
    def size(self) -> int:
        """Bytes of one element."""
        return self.bits // 8

    @property
    def integer(self) -> bool:
        return self.name[0] in "iu"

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
I32 = DType("i32", 32, "int32")
I8 = DType("i8", 8, "int8")
U8 = DType("u8", 8, "uint8")

TYPES = (F64, F32, TF32, F16, BF16, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, I32, I8, U8)
_BY_NAME = {name: each for each in reversed(TYPES) for name in (each.name, each.numpy_name, *each.aliases)}


def dtype(spelling: Any) -> DType:
    """The type that a name, a numpy type or a torch type stands for."""
    if isinstance(spelling, DType):
        return spelling
    name = np.dtype(spelling).name if isinstance(spelling, type | np.dtype) else str(spelling)
    try:
        return _BY_NAME[name.strip().lower().rpartition(".")[2]]
    except KeyError:
        raise RequestError(f"unknown type {name!r}; the types are {', '.join(each.name for each in TYPES)}") from None
