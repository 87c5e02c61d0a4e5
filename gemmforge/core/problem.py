"""What to compute, and what an entry may assume about the calls that reach it.

A call is a mapping of these names to numbers: the sizes `m`, `n`, `k`; the addresses `a`, `b`, `c`, `d`, `bias` and
`workspace`; the leading dimensions `lda`, `ldb`, `ldc`, `ldd`, in elements; the scales `alpha` and `beta`;
`reads_c`, which is 1 unless beta is zero; and `units`, the device's compute units. `Batching`,
`Epilogue` and `Scaling` each add their own.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import attrs

from gemmforge.core.epilogue import Epilogue
from gemmforge.core.expr import Expr, all_of, equal, variable
from gemmforge.core.scaling import Output, Scaling
from gemmforge.core.types import BF16, E8M0, F32, I32, DType
from gemmforge.errors import RequestError

MAX_SIZE = (1 << 31) - (1 << 16)  # of m, n and k: a whole tile past the end still has 32-bit coordinates
MAX_PITCH = 1 << 36  # bytes from one row to the next
MAX_ADDRESS = 1 << 57
MAX_STRIDE = (1 << 40) - 16  # bytes from one matrix of a stack to the next
MAX_DIMENSIONS = 3  # of a batch in one launch
MAX_GROUPS = 1 << 16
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


@attrs.frozen(cache_hash=True)
class Batching:
    """How one launch serves many products.

    `dimensions`: the call has the extents `batch0` and so on, the innermost last, and for each of them and each array X
    a stride in bytes, `X_stride0` and so on, which is 0 to broadcast.

    `pointers`: a, b, c and d are arrays of `batch0` 64-bit addresses, each aligned as well as the entry's facts say of
    the matrices. The array's own address stands for theirs in the entry's condition, so it is aligned no better.

    `groups`: `offsets` holds that many i32, each group's end row, and group g takes matrix g of B's stack, with the
    strides `b_stride0`, `bias_stride0` and so on. m is the most rows there can be. An end that is less than an earlier
    one, or more than m, counts as that. With `gather` (m i32) row i is row gather[i] of `a_rows`, and with `scatter` it
    goes to row scatter[i] of `d_rows`, in C too; a number out of range gives zeros, or no result. `row_scale`, of this
    type, has a last factor for each row.
    """

    dimensions: int = 0
    pointers: bool = False
    groups: bool = False
    gather: bool = False
    scatter: bool = False
    row_scale: DType | None = None

    def __attrs_post_init__(self) -> None:
        assert 0 <= self.dimensions <= MAX_DIMENSIONS and (self.dimensions == 1 or not self.pointers), self
        assert not self.dimensions if self.groups else not (self.gather or self.scatter or self.row_scale), self

    def strides(self, array: str) -> list[str]:
        """The names of that array's strides."""
        if self.pointers and array in ("a", "b", "c", "d"):
            return []
        return [f"{array}_stride{each}" for each in range(self.dimensions + (self.groups and belongs_to_b(array)))]


def belongs_to_b(array: str) -> bool:
    return array.partition("_")[0] in ("b", "bias")


def _check_layout(_: Any, __: Any, layout: str) -> None:
    if len(layout) != 3 or set(layout) - set("rc"):
        raise RequestError(f"layout {layout!r} is not three letters r or c, for A, B and D, such as rcr")


def _check_shape(_: Any, __: Any, shape: Shape) -> None:
    if not all(0 <= size <= MAX_SIZE for size in shape):
        raise RequestError(f"shape {shape} is out of range: each size is from 0 to {MAX_SIZE}")


@attrs.frozen(cache_hash=True)
class Problem:
    """D = epilogue(alpha · A @ B + beta · C + bias). C has D's layout; None for `c` or `bias` leaves that term out.

    `conjugate` has the letters of the complex operands that are conjugated first: a, b or ab. With `triangle`, only
    the elements of D with row ≥ column (lower) or row ≤ column (upper) are written, or read of C.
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
    epilogue: Epilogue = Epilogue()
    batching: Batching = Batching()
    count: int = 1  # of a batch's products, or of groups; only steers the plan
    triangle: Literal["", "lower", "upper"] = ""
    scaling: tuple[Scaling | None, Scaling | None] = (None, None)
    output: Output = Output()
    deterministic: bool = True  # False allows sums in an order that varies from run to run
    batch_invariant: bool = False  # a row's bits do not depend on m

    def __attrs_post_init__(self) -> None:
        if self.conjugate not in ("", "a", "b", "ab"):
            raise RequestError(f"conjugate is a, b or ab, not {self.conjugate!r}")
        if any(self.dtype(name).packing > 1 and self.dimensions(name)[1] != "k" for name in "ab"):
            raise RequestError(
                "4-bit and 6-bit operands are packed along k, so A is row-major and B column-major, as in rcr"
            )
        if self.d.packing > 1 and self.layout[2] != "r":
            raise RequestError(f"a result of {self.d} is packed along n, so it is row-major")
        if E8M0 in (self.a, self.b, self.d):
            raise RequestError("e8m0 is a type of scales only")
        if self.epilogue.gated and "b" in self.output.totals:
            raise RequestError("a gated product does not give the sums of B")
        for name in self.output.totals:
            if (own := self.dtype(name)).bits > 32:
                raise RequestError(f"{name}_sums is for real operands of up to 32 bits, not for {own}")
        if self.triangle not in ("", "lower", "upper"):
            raise RequestError(f"triangle is lower or upper, not {self.triangle!r}")
        if self.batching.groups and (self.layout[::2] != "rr" or self.triangle):
            raise RequestError("groups are ranges of rows, so A and D are row-major, and there is no triangle")
        if self.epilogue.gated and self.c:
            raise RequestError("a gated product has no c: pass it in `inputs`, and add it in the epilogue")

    @property
    def shapeless(self) -> "Problem":
        """Without what only steers the plan."""
        return attrs.evolve(self, shape=Shape(1, 1, 1), count=1)

    @property
    def plain(self) -> bool:
        """Whether it is one product of unscaled operands, with no more of an epilogue than C and a bias."""
        more = (self.epilogue, self.batching, self.triangle, self.scaling, self.output)
        return more == (Epilogue(), Batching(), "", (None, None), Output())

    def distances(self, array: str) -> list[str]:
        """The names of the bytes between that array's matrices."""
        return self.batching.strides(array) + [f"{array}_gap"] * (self.epilogue.gated and belongs_to_b(array))

    @property
    def scale(self) -> DType:
        """The type of alpha and beta, in which the epilogue is computed."""
        parts = (part for each in (*self.scaling, self.output.scaling) if each for part in each.parts.values())
        scaled = self.d != I32 or not all(part.integer for part in parts)
        return F32 if self.accumulate.bits < 32 or (self.accumulate.integer and scaled) else self.accumulate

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
        call |= {f"ld{name}": self.dtype(name).elements(self.width(name, call)) for name in "abd"}
        for name in "abd" + "c" * bool(self.c):
            size = call[self.dimensions(name)[0]] * self.width(name, call)
            call |= dict.fromkeys(self.distances(name), size if size <= MAX_STRIDE else 0)
        call |= {f"batch{each}": 1 if each else self.count for each in range(self.batching.dimensions)}
        if self.batching.groups:
            call |= {"groups": self.count, "a_rows": call["m"], "d_rows": call["m"]}
        return call | dict.fromkeys((*"abcd", "bias", "workspace", "reads_c"), 0) | {"k": self.shape.k}


@attrs.frozen(cache_hash=True)
class Facts:
    """What an entry assumes. The default assumes nothing.

    `a`, `b` and `d` are alignments in bytes, up to VECTOR, of the start of every row. For D that covers the end of
    every row as well, and C. `ordinary` says that k > 0, that rows do not overlap (C's may), and that they are less
    than NARROW_PITCH bytes apart, so that offsets within a tile fit 32 bits. So are the rows of the operands' scales.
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
            starts += [variable(name, hi=MAX_STRIDE) for name in problem.distances(matrix)]
            conditions += [equal(N % dtype.packing, 0)] * (matrix == "d" and alignment > 1)
            conditions += [equal(start % alignment, 0) for start in starts]
            if self.ordinary:
                conditions += [pitch < NARROW_PITCH, *[pitch >= width] * (matrix != "c")]
        pitches = {name: variable(name, hi=MAX_PITCH) for name in _SCALE_PITCHES}
        return all_of(
            conditions + [x < NARROW_PITCH for x in _other_pitches(problem, sizes | pitches) if self.ordinary]
        )

    @classmethod
    def of(cls, problem: Problem, call: Mapping[str, Any]) -> "Facts":
        """The strongest facts that hold of this call."""
        alignments, ordinary = {}, call["k"] > 0 and all(x < NARROW_PITCH for x in _other_pitches(problem, call))
        for matrix in _matrices(problem):
            pitch, width = problem.dtype(matrix).bytes(call[f"ld{matrix}"]), problem.width(matrix, call)
            distances = (call[name] for name in problem.distances(matrix))
            alignments[matrix] = math.gcd(VECTOR, call[matrix], pitch, width * (matrix == "d"), *distances)
            ordinary = ordinary and width * (matrix != "c") <= pitch < NARROW_PITCH
        if call["n"] % problem.d.packing:
            alignments["d"] = 1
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


_SCALE_PITCHES = ("lda_scale", "lda_zero", "ldb_scale", "ldb_zero")


def _other_pitches(problem: Problem, call: Mapping[str, Any]) -> list[Any]:
    """In bytes: those of the operands' scales, and the most that the copies of `narrow.ways` can have."""
    scalings = zip("ab", problem.scaling, strict=True)
    found = [call.get(f"ld{x}_{part}", 0) * y.size for x, each in scalings if each for part, y in each.parts.items()]
    found += [call["k"] * F32.size + LINE] * (min(problem.a.bits, problem.b.bits) <= 8)
    narrow = problem.d.bits <= 8 or problem.output != Output()
    return found + [call[problem.dimensions("d")[1]] * F32.size + LINE] * narrow


def _matrices(problem: Problem) -> str:
    return "abdc" if problem.c else "abd"
