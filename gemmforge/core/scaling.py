"""Scaled operands: rows × k codes whose values are (code - zero point) × scale, with one of each for a block.

A call has the addresses `a_scale`, `a_zero`, `b_scale` and `b_zero`, and their leading dimensions `lda_scale` and so
on, in elements. Each is a matrix of ⌈rows / block[0]⌉ × ⌈k / block[1]⌉ that is aligned only to its element, is not
padded, and may have any leading dimension, 0 too. `a_order` and `b_order` are k contiguous i32, and `a_sums`
and `b_sums` are row-major. `b_words`, with `ldb_words`, is a row-major matrix of ⌈k / 128⌉ × n i32: each has four of a
row's MX scales, the first lowest, and a row's last scale fills what is left.

The planner tries several ways to apply the scales, and shows a plugin each as a problem of its own, in which the
operands have the types that the GEMM reads. Of its `scaling` a plugin needs only `carried` and `promotion`.
"""

import functools
import math
from typing import Any, Literal, Protocol

import attrs

from gemmforge.core.types import BF16, E8M0, F16, F32, I8, I32, MX, U8, DType
from gemmforge.errors import RequestError

WHOLE = 0  # as a side of a block: all the rows, or all of k
MX_BLOCK = (1, 32)
SCALE_TYPES = (F32, BF16, F16, E8M0)
ZERO_TYPES = (U8, I8, I32, F32, BF16, F16)


@attrs.frozen(cache_hash=True)
class Scaling:
    """`block` is rows × k, for B too. None for `scale` or `zero` leaves that out."""

    block: tuple[int, int] = (WHOLE, WHOLE)
    scale: DType | None = F32
    zero: DType | None = None
    layout: Literal["r", "c"] = "r"  # of the scales and the zero points; r: a row's blocks are neighbours
    ordered: bool = False  # column j of the codes, scales and zero points belongs at column order[j] of the operand
    summed: bool = False  # the call brings the i32 sums of the codes, `a_sums` or `b_sums`, over each `sum_block`
    worded: bool = False  # the call brings B's MX scales a second time, as `b_words`, for a plugin that would copy them
    # Set by the planner: what the scales multiply. The operand, the sums of each block of k, or the finished sums.
    applied: Literal["operand", "promotion", "epilogue"] = "operand"
    gain: int = 1  # set by it too: a further factor on the finished sums

    def __attrs_post_init__(self) -> None:
        if len(self.block) != 2 or min(self.block) < 0:
            raise RequestError(f"a block is rows × k, with {WHOLE} for all of either, not {self.block}")
        for what, given, known in (("scales", self.scale, SCALE_TYPES), ("zero points", self.zero, ZERO_TYPES)):
            if given and given not in known:
                raise RequestError(f"{what} are {', '.join(map(str, known))}, not {given}")

    @property
    def parts(self) -> dict[str, DType]:
        """The types of its matrices, by the ends of their names."""
        return {name: each for name, each in (("scale", self.scale), ("zero", self.zero)) if each}

    def extents(self, rows: Any, k: Any) -> tuple[Any, Any]:
        """Of those matrices, for integers or expressions."""
        down, across = (
            (size + side - 1) // side if side else 1 for size, side in zip((rows, k), self.block, strict=True)
        )
        return down, across

    def feeds(self, codes: DType, fed: DType, scale_block: int = 0, float_scales: bool = False) -> bool:
        """Whether an atom that takes the type `fed` may be given these values.

        They are exact in it, or rounded once to the scales' own type, which is how such checkpoints define them. Only
        those of integers define them in f16, whose range the product of a float code with its scale soon leaves.
        """
        if float_scales and self.scale:
            return (self.scale, self.zero) == (F32, None) and self.block[1] > 0 and self.block[1] % scale_block == 0
        if scale_block and self.scale:
            return (self.block, self.scale, self.zero) == ((1, scale_block), E8M0, None)
        if fed == F32:
            return True
        if fed not in (BF16, F16) or self.zero == I32 or (self.zero and not codes.integer):
            return False
        if fed == F16 and self.scale and not codes.integer:
            return False
        if self.zero and not self.zero.integer:
            return self.zero == fed and self.scale == fed
        if self.zero and fed == BF16 and self.zero != (I8 if codes.name[0] == "i" else U8):
            return False  # the difference may need nine bits
        return self.scale in (None, fed) or (self.scale, fed) == (E8M0, BF16)


MX_SCALING = Scaling(MX_BLOCK, E8M0)


@attrs.frozen(cache_hash=True)
class Output:
    """What happens to the epilogue's values on their way to D, and what else the call gets back.

    D's codes are value / scale + zero point, in the matrices `d_scale` and `d_zero`, whose blocks are m × n.
    """

    scaling: Scaling | None = None
    computed: bool = False  # those matrices are written, to suit the values, and not read
    amax: bool = False  # the f32 at `amax` receives the largest magnitude of the values, or NaN if there is one
    stochastic: bool = False  # rounding depends on the i32 at `seed`, and on the element's place
    totals: str = (
        ""  # a, b or ab: `a_total` and `b_total` receive the sums of the codes along k, as contiguous i32 or f32
    )


def implied(spelling: Any) -> Scaling | None:
    """The scaling that a type's name stands for."""
    return MX_SCALING if isinstance(spelling, str) and spelling.strip().lower() in MX else None


class Scaled(Protocol):
    """A problem."""

    @property
    def scaling(self) -> tuple[Scaling | None, Scaling | None]: ...

    @property
    def accumulate(self) -> DType: ...


def carried(problem: Scaled) -> tuple[Scaling | None, Scaling | None]:
    """For A and B, what the edge strategy has to apply: perhaps zero points without their scales."""
    (a, b), integer = problem.scaling, problem.accumulate.integer
    return a and _carried(a, integer), b and _carried(b, integer)


@functools.lru_cache(maxsize=256)
def _carried(scaling: Scaling, integer_sums: bool) -> Scaling | None:
    if scaling.applied == "operand":
        return scaling
    return attrs.evolve(scaling, scale=None, applied="operand") if scaling.zero and not integer_sums else None


def sum_block(problem: Scaled) -> int:
    """How much of k shares all its scales and zero points."""
    return math.gcd(*(each.block[1] for each in problem.scaling if each and each.parts))


def zero_groups(problem: Scaled) -> bool:
    """Whether zero points vary along k, and are taken out of the finished integer sums one group after another."""
    return any(each and each.block[1] and each.zero and each.applied == "epilogue" for each in problem.scaling)


def promotion(problem: Scaled, at_most: int = 0) -> int:
    """How much of k is summed before the sums are scaled and added to a second accumulator; 0 if there is none.

    `at_most` is the atom's `promote`. A tile's depth has to divide the result, or be a multiple of it.
    """
    blocks = [each.block[1] for each in problem.scaling if each and each.applied == "promotion"]
    return math.gcd(at_most, *blocks)
