"""Scales and zero points in a GEMM: those that travel with an operand, and formulas that apply the rest to its sums."""

import functools
import math
from collections.abc import Callable

import attrs

from gemmforge.core import batching, codes, ir, matrices
from gemmforge.core.expr import Expr, Integer, bounded, equal, minimum, opaque, wrap
from gemmforge.core.formula import Formula, apply, integer, where, widen
from gemmforge.core.lanes import number_type
from gemmforge.core.narrow import rounding, stacks
from gemmforge.core.problem import K, M, N
from gemmforge.core.scaling import WHOLE, Scaling, sum_block
from gemmforge.core.state import State
from gemmforge.core.types import E8M0, I32, U8, DType

Placer = Callable[[ir.Matrix], ir.Matrix]  # picks a tile's own from a stack


def _matrix(state: State, name: str, dtype: DType, scaling: Scaling) -> ir.Matrix:
    """As `stacks.blocks`, with A's rows gathered if the codes' are."""
    matrix = stacks.blocks(state, name, dtype, scaling)
    if name[0] != "a" or not state.problem.batching.gather or not (scaling.block[0] or scaling.zero):
        return matrix
    columns = attrs.evolve(matrix, extents=(M, wrap(scaling.extents(M, K)[1])), block=(scaling.block[0], 1))
    return attrs.evolve(batching.gathered(state, columns), extents=matrix.extents, block=(1, scaling.block[1]))


def _parts(state: State, name: str, travelling: bool) -> dict[str, ir.Matrix]:
    scaling = state.problem.scaling["ab".index(name)]
    if scaling is None:
        return {}
    travels = {
        "scale": scaling.applied == "operand" or (scaling.applied == "promotion" and state.target.promotes),
        "zero": not state.problem.accumulate.integer,
    }
    own = {part: dtype for part, dtype in scaling.parts.items() if travels[part] == travelling}
    return {part: _matrix(state, f"{name}_{part}", dtype, scaling) for part, dtype in own.items()}


def travelling(state: State, name: str) -> ir.Scales | None:
    """For the operand's matrix: what its edge strategy, or the target's own promotion, applies."""
    parts = _parts(state, name, True)
    return ir.Scales(parts.get("scale"), parts.get("zero")) if parts else None


def _spread(matrix: ir.Matrix, axis: int, k: Integer) -> ir.Matrix:
    """Its column for `k`, with D's extents and its rows along one of D's axes."""
    side = matrix.block[0]
    if not matrix.contiguous:  # or each block of a step would keep its own multiple of the pitch, outside the loop
        k = opaque(wrap(k) // max(matrix.block[1], 1)) * matrix.block[1]
    return attrs.evolve(
        matrix,
        address=matrix.address + matrix.locate(0, k),
        extents=(M, N),
        contiguous=axis if side else 1,
        pitch=wrap(0),
        spacing=wrap(0) if side == WHOLE else matrix.pitch if matrix.contiguous else wrap(1),
        block=((side, 1), (1, side))[axis] if side else (1, 1),
    )


def _load(matrix: ir.Matrix) -> Formula:
    if matrix.dtype == E8M0:
        return widen(Formula("load", (), attrs.evolve(matrix, dtype=U8), I32), E8M0)
    return Formula("load", (), matrix, number_type(matrix.dtype))


class Factors:
    """All that does not travel. Integer sums that are scaled block by block are kept as the bits of an f32."""

    def __init__(self, state: State) -> None:
        problem = self.problem = state.problem
        self.parts = [_parts(state, name, False) for name in "ab"]
        self.block, self.maybe_empty = sum_block(problem), not state.facts.ordinary
        for name, own, other in zip("ab", self.parts, self.parts[::-1], strict=True):
            if "zero" in other:
                own["sums"] = _matrix(
                    state, f"{name}_sums", I32, Scaling((1, self.block), layout="r" if self.block else "c")
                )
        self.output = stacks.scales(state, "d", problem.output.scaling)
        self.seed = attrs.evolve(matrices.companion(state, "seed", I32, ""), stack=())
        promoted = any(each and each.scale and each.applied == "promotion" for each in problem.scaling)
        self.disguised = promoted and problem.accumulate.integer
        raw = self.disguised or any("zero" in each for each in self.parts)
        self.sums_type = I32 if raw else problem.scale  # in which `finished` wants them

    def _read(self, place: Placer, axis: int, part: str, k: Integer) -> Formula | None:
        return _load(place(_spread(self.parts[axis][part], axis, k))) if part in self.parts[axis] else None

    def _scales(self, place: Placer, applied: str, k: Integer) -> list[Formula]:
        axes = (axis for axis, each in enumerate(self.problem.scaling) if each and each.applied == applied)
        return [scale for axis in axes if (scale := self._read(place, axis, "scale", k)) is not None]

    def _excess(self, place: Placer, k: Integer, length: Integer) -> Formula | None:
        """Σ a × b - Σ (a - a's zero) × (b - b's zero), over the block of this length that starts at k."""
        a_zero, b_zero, a_sums, b_sums = (self._read(place, x, part, k) for part in ("zero", "sums") for x in (0, 1))
        if a_zero is not None and b_zero is not None and a_sums is not None:
            a_sums -= a_zero * integer(length)
        terms = [x * y for x, y in ((a_zero, b_sums), (b_zero, a_sums)) if x is not None and y is not None]
        return sum(terms[1:], terms[0]) if terms else None

    def centred(self, place: Placer, sums: Formula, k: Expr) -> Formula:
        """Less the excess of the block that starts at `k`."""
        k = bounded(k, 0, K.hi)
        excess = self._excess(place, k, minimum(K - k, self.block))
        assert excess is not None
        return sums - excess

    def promoted(self, place: Placer, total: Formula, partial: Formula, k: Expr) -> Formula:
        """The total, with the sums added that were made apart from it for some of the block that has column `k`."""
        k = bounded(k, 0, K.hi)
        if self.block and (excess := self._excess(place, k, minimum(K - k, self.block))) is not None:
            partial -= excess * integer(equal(k % self.block, 0))
        if not (scales := self._scales(place, "promotion", k)):
            return total + partial
        scaled = partial.real * functools.reduce(codes.times, scales)
        return (total.bits + scaled).bits if self.disguised else total + scaled

    def finished(self, place: Placer, sums: Formula) -> Formula:
        """The product of the operands' values, in the problem's `scale` type."""
        if not self.block and (excess := self._excess(place, 0, K)) is not None:
            sums -= excess
        value = (sums.bits if self.disguised else sums).to(self.problem.scale)
        gain = math.prod(each.gain for each in self.problem.scaling if each)
        scales = self._scales(place, "epilogue", 0)
        if self.maybe_empty:  # an empty sum is 0 even under a scale that is not finite
            scales = [where(integer(K) > 0, each, 1) for each in scales]
        value = functools.reduce(codes.times, scales, value)
        return codes.times(value, gain) if gain > 1 else value

    def encoded(self, place: Placer, value: Formula) -> Formula:
        """The number that D's type is to hold for the epilogue's value."""
        problem, random = self.problem, None
        scale, zero = (_load(place(_flat(self.output[x]))) if x in self.output else None for x in ("scale", "zero"))
        if problem.output.stochastic:
            random = codes.noise(_load(self.seed), *(Formula("position", (), axis, I32) for axis in (0, 1)))
        return rounding.rounded(value, problem.d, None if scale is None else apply("rcp", scale), zero, random)


def _flat(matrix: ir.Matrix) -> ir.Matrix:
    """D's scales as a row or a column, which selectors load best, if they are one."""
    if matrix.block[0] == WHOLE:
        return _spread(attrs.evolve(matrix, block=matrix.block[::-1], contiguous=1 - matrix.contiguous), 1, 0)
    return _spread(matrix, 0, 0) if matrix.block[1] == WHOLE else matrix
