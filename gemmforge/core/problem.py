"""What to compute, and what an entry may assume about the calls that reach it.

A call is a mapping of these names to numbers: the sizes `m`, `n`, `k`; the addresses `a`, `b`, `c`, `d`, `bias` and
`workspace`; the leading dimensions `lda`, `ldb`, `ldc`, `ldd`, in elements; the scales `alpha` and `beta`;
`reads_c`, which is 1 unless beta is zero; and `units`, the device's compute units.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from gemmforge.core.expr import Expr, all_of, equal, variable
from gemmforge.core.types import BF16, F32, DType
from gemmforge.errors import RequestError

MAX_SIZE = (1 << 31) - (1 << 16)  # of m, n and k: a whole tile past the end still has 32-bit coordinates
MAX_PITCH = 1 << 36  # bytes from one row to the next
MAX_ADDRESS = 1 << 57
NARROW_PITCH = 1 << 21  # below this, 1,024 rows span less than 2 GiB
VECTOR = 16  # bytes: the alignment that the widest accesses want
SECTOR, LINE = 32, 128  # bytes: the least that a cache moves, and what it keeps under one tag

M, N, K = (variable(name, lo=lo, hi=MAX_SIZE) for name, lo in (("m", 1), ("n", 1), ("k", 0)))
READS_C = variable("reads_c", hi=1)
UNITS = variable("units", lo=1, hi=1 << 16)
WORKSPACE = variable("workspace", hi=MAX_ADDRESS, divisor=256)


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


def _check_layout(_: Any, __: Any, layout: str) -> None:
    if len(layout) != 3 or set(layout) - set("rc"):
        raise RequestError(f"layout {layout!r} is not three letters r or c, for A, B and D, such as rcr")


def _check_shape(_: Any, __: Any, shape: Shape) -> None:
    if not all(0 <= size <= MAX_SIZE for size in shape):
        raise RequestError(f"shape {shape} is out of range: each size is from 0 to {MAX_SIZE}")


@attrs.frozen(cache_hash=True)
class Problem:
    """D = alpha · A @ B + beta · C + bias. C has D's layout; None for `c` or `bias` leaves that term out.

    `conjugate` has the letters of the complex operands that are conjugated first: a, b or ab.
    """

    a: DType = BF16
    b: DType = BF16
    d: DType = BF16
    c: DType | None = None
    bias: DType | None = None
    accumulate: DType = F32
    layout: str = attrs.field(default="rcr", validator=_check_layout)
    shape: Shape = attrs.field(default=Shape(4096, 4096, 4096), validator=_check_shape)  # only steers the plan
    conjugate: str = ""

    def __attrs_post_init__(self) -> None:
        if self.conjugate not in ("", "a", "b", "ab"):
            raise RequestError(f"conjugate is a, b or ab, not {self.conjugate!r}")
        if any(self.dtype(name).packing > 1 and self.dimensions(name)[1] != "k" for name in "ab"):
            raise RequestError("4-bit operands are packed along k, so A is row-major and B column-major, as in rcr")

    @property
    def scale(self) -> DType:
        """The type of alpha and beta, in which the epilogue is computed."""
        narrow = self.accumulate.bits < 32 or (self.accumulate.integer and not self.d.integer)
        return F32 if narrow else self.accumulate

    def width(self, matrix: str, sizes: Mapping[str, Any]) -> Any:
        """The bytes that one of the matrix's rows takes, at these sizes."""
        dtype = self.dtype(matrix)
        return dtype.bytes(sizes[self.dimensions(matrix)[1]] + (dtype.packing - 1))

    def dtype(self, matrix: str) -> DType:
        found: DType = getattr(self, matrix)
        return found

    def dimensions(self, matrix: str) -> str:
        """The matrix's two dimensions, the contiguous one last: "mk" for a row-major A."""
        row_major, letter = {"a": ("mk", 0), "b": ("kn", 1), "c": ("mn", 2), "d": ("mn", 2)}[matrix]
        return row_major if self.layout[letter] == "r" else row_major[::-1]

    def dense_call(self) -> dict[str, int]:
        """A call of this shape on freshly allocated matrices without padding."""
        call = {name: max(size, 1) for name, size in self.shape._asdict().items()}
        call |= {f"ld{matrix}": call[self.dimensions(matrix)[1]] for matrix in "abcd"}
        call |= {f"ld{name}": self.dtype(name).elements(self.width(name, call)) for name in "ab"}
        return call | dict.fromkeys((*"abcd", "bias", "workspace", "reads_c"), 0) | {"k": self.shape.k}


@attrs.frozen(cache_hash=True)
class Facts:
    """What an entry assumes. The default assumes nothing.

    `a`, `b` and `d` are alignments in bytes, up to VECTOR, of the start of every row. For D that covers the end of
    every row as well, and C. `ordinary` says that k > 0, that rows do not overlap (C's may), and that they are less
    than NARROW_PITCH bytes apart, so that offsets within a tile fit 32 bits.
    """

    a: int = 1
    b: int = 1
    d: int = 1
    ordinary: bool = False

    def alignment(self, problem: Problem, matrix: str) -> int:
        """In bytes, and at least the element's size."""
        if matrix == "c":
            return min(VECTOR, max(1, self.d // problem.d.size) * problem.dtype("c").size)
        return max(int(getattr(self, matrix)), problem.dtype(matrix).size)

    def condition(self, problem: Problem) -> Expr:
        """1 for the calls of which these facts hold."""
        sizes = {"m": M, "n": N, "k": K}
        conditions = [K > 0] if self.ordinary else []
        for matrix in _matrices(problem):
            dtype, alignment = problem.dtype(matrix), self.alignment(problem, matrix)
            pitch = dtype.bytes(variable(f"ld{matrix}", hi=dtype.elements(MAX_PITCH), divisor=dtype.packing))
            width = problem.width(matrix, sizes)
            starts = [variable(matrix, hi=MAX_ADDRESS, divisor=dtype.size), pitch, *[width] * (matrix == "d")]
            conditions += [equal(start % alignment, 0) for start in starts]
            if self.ordinary:
                conditions += [pitch < NARROW_PITCH, *[pitch >= width] * (matrix != "c")]
        return all_of(conditions)

    @classmethod
    def of(cls, problem: Problem, call: Mapping[str, Any]) -> "Facts":
        """The strongest facts that hold of this call."""
        alignments, ordinary = {}, call["k"] > 0
        for matrix in _matrices(problem):
            pitch, width = problem.dtype(matrix).bytes(call[f"ld{matrix}"]), problem.width(matrix, call)
            alignments[matrix] = math.gcd(VECTOR, call[matrix], pitch, width * (matrix == "d"))
            ordinary = ordinary and width * (matrix != "c") <= pitch < NARROW_PITCH
        if problem.c and alignments["c"] < VECTOR:
            alignments["d"] = min(alignments["d"], alignments["c"] // problem.c.size * problem.d.size)
        return cls(alignments["a"], alignments["b"], alignments["d"], ordinary)

    def __str__(self) -> str:
        aligned = [
            f"{matrix.upper()} on {getattr(self, matrix)} bytes" for matrix in "abd" if getattr(self, matrix) > 1
        ]
        return ", ".join(aligned + ["ordinary strides"] * self.ordinary) or "nothing"


ALIGNED = Facts(VECTOR, VECTOR, VECTOR, ordinary=True)
UNALIGNED = Facts(ordinary=True)
NOTHING = Facts()


def _matrices(problem: Problem) -> str:
    return "abdc" if problem.c else "abd"
