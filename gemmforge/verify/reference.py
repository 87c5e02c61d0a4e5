"""What a case's results may be, from its arrays and plain numpy."""

import math
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from gemmforge.core.scaling import Scaling
from gemmforge.core.types import BF16, E8M0, F16, F32, TF32, DType
from gemmforge.verify import ranges
from gemmforge.verify.case import Case, Values
from gemmforge.verify.drawing import Arrays
from gemmforge.verify.ranges import Range, limits, widened

_EXACT_IN_F32 = 1 << 15  # terms of at most 18, with four bits to spare for alpha
_EXACT_IF_SCALED = 1 << 11
_TF32_EPSILON = 2.0**-10
_NARROW_EPSILON, _NARROW_TERMS = 2.0**-13, 128  # a matrix unit may sum so many products of narrow floats so coarsely
_SAMPLES = 1 << 18  # elements at which an epilogue's function is evaluated
_DIVISION = 2.0**-21  # the error of a product with a reciprocal


class Expected(NamedTuple):
    """Of one array that the call writes."""

    name: str
    allowed: Range
    written: Any = True  # where; the other elements keep their bits
    ideal: Range | None = None  # before it is rounded to the array's type


def _epsilon(dtype: DType) -> float:
    return float(limits(dtype).eps)


def _spread(blocks: np.ndarray, scaling: Scaling, shape: tuple[int, ...]) -> np.ndarray:
    for axis, side in zip((-2, -1), scaling.block, strict=True):
        blocks = blocks.take(np.arange(shape[axis]) // side, axis) if side else blocks
    return blocks


def _largest(values: np.ndarray, scaling: Scaling) -> np.ndarray:
    """In each block."""
    for axis, side in zip((-2, -1), scaling.block, strict=True):
        values = np.maximum.reduceat(values, np.arange(0, values.shape[axis], side or values.shape[axis]), axis)
    return values


class Reference:
    """Made before the call, since C may be D. `values` are the epilogue's, in D's rows, wherever `written`."""

    def __init__(self, case: Case, arrays: Arrays) -> None:
        self.case, self.arrays, problem = case, arrays, case.problem
        scaled, (m, n, k) = any(problem.scaling), case.shape
        rounds = scaled and (k > _EXACT_IF_SCALED or problem.accumulate.bits < 32)
        self.exact = problem.scale.integer or not (rounds or case.values is Values.RANDOM)
        small = case.values in (Values.EXACT, Values.POISONED) and k < (_EXACT_IF_SCALED if scaled else _EXACT_IN_F32)
        self.wide: Any = np.float32 if small and self.exact else np.float64
        self.targets = arrays["scatter"].read()[0] if "scatter" in arrays else np.arange(m)
        self.ends = np.maximum.accumulate(arrays["offsets"].read()[0].clip(0, m)) if case.groups else np.array([m])
        self.shape = arrays["d"].shape
        with np.errstate(all="ignore"):
            self.values = self._finished(self._arguments())
        self.written: Any = True
        if problem.triangle:
            self.written = np.tri(m, n, 0, bool) if problem.triangle == "lower" else ~np.tri(m, n, -1, bool)
        if case.groups:
            (kept,) = np.nonzero((np.arange(m) < self.ends[-1]) & (self.targets >= 0) & (self.targets < self.shape[0]))
            sources = np.full(self.shape[0], -1)
            sources[self.targets[kept]] = kept
            self.written = sources[:, None] >= 0
            self.values = self.values.map(lambda each: np.pad(each, ((0, 1), (0, 0)))[sources])

    def _read(self, name: str) -> np.ndarray:
        return widened(self.arrays[name].read(), self.wide)

    def _operand(self, name: str, sizes: bool) -> np.ndarray:
        """Its values as rows × k; or with `sizes`, what their errors are a share of."""
        values = self._read(name) if name == "a" else self._read(name).swapaxes(-1, -2)
        values = abs(values) if sizes else values.conj() if name in self.case.problem.conjugate else values
        if scaling := self.case.scaling(name):
            parts = {part: _spread(self._read(f"{name}_{part}"), scaling, values.shape) for part in scaling.parts}
            zero, scale = parts.get("zero", np.array(0)), parts.get("scale", np.array(1))
            least = float(limits(F16).smallest_normal) * (scaling.scale == F16)
            values = (values + abs(zero)) * abs(scale) + least if sizes else (values - zero) * scale
            if scaling.ordered:
                values = np.take_along_axis(values, np.argsort(self.arrays[f"{name}_order"].read()), -1)
        if name == "a" and "gather" in self.arrays:
            rows = self.arrays["gather"].read()[0]
            values = np.pad(values, ((0, 1), (0, 0)))[np.where((rows >= 0) & (rows < len(values)), rows, -1)]
        return values

    def _sum(self, sizes: bool) -> np.ndarray:
        """alpha · A @ B + beta · C + bias, or the sum of its terms' magnitudes."""
        case, arrays = self.case, self.arrays
        measure: Callable[[Any], Any] = abs if sizes else lambda each: each
        a, b = self._operand("a", sizes), self._operand("b", sizes).swapaxes(-1, -2)
        bias = measure(self._read("bias")) if "bias" in arrays else None
        if case.groups:
            total = np.zeros((len(a), b.shape[-1]), np.result_type(a, b))
            for group, (start, end) in enumerate(zip((0, *self.ends), self.ends, strict=False)):
                total[start:end] = a[start:end] @ b[group]
            if bias is not None:
                bias = bias[self.ends.searchsorted(np.arange(len(a)), "right").clip(max=case.groups - 1), 0]
        else:
            total = a @ b
        total = measure(case.alpha) * total
        if "c" in arrays and case.beta:
            c = self._read("c")
            total = total + measure(case.beta * (c.take(self.targets, 0, mode="clip") if "scatter" in arrays else c))
        return np.asarray(total if bias is None else total + bias)

    def _share(self) -> float:
        """The bound of a sum of k + 3 terms in any order, each step off by one unit in the last place, since matrix
        units may truncate. So may they tf32 factors; and a weight may be rounded once to its scales' type."""
        problem, k = self.case.problem, self.case.shape.k
        whole = problem.accumulate.integer
        share = (4 if whole and not any(problem.scaling) else k + 3) * _epsilon(F32 if whole else problem.accumulate)
        # A complex sum has twice the terms in each of two parts, and an f64 reference errs as much as an f64 kernel.
        share *= (3 if problem.d.complex else 1) * (2 if problem.accumulate.part.bits == 64 else 1)
        share += _TF32_EPSILON * (problem.a, problem.b).count(TF32)
        share += sum(_epsilon(x.scale if x.scale in (F16, BF16) else F32) for x in problem.scaling if x and x.scale)
        if all(each.bits <= 8 and not each.integer for each in (problem.a, problem.b)):
            share += _NARROW_EPSILON * min(k, _NARROW_TERMS)
        return share

    def _arguments(self) -> list[Range]:
        case, problem, value = self.case, self.case.problem, self._sum(False)
        if problem.scale.integer:
            value = widened(value.astype(np.int64).astype(np.int32))  # which wraps
        found = Range.point(value)
        if not self.exact:
            slack = np.nan_to_num(self._share() * self._sum(True), posinf=0)
            if problem.accumulate.bits < 32:  # each step may underflow
                slack += abs(case.alpha) * case.shape.k * float(limits(problem.accumulate).smallest_normal)
            slack = slack * (1 + 1j) if problem.d.complex else slack
            found = Range(value - slack, value + slack)
        n = case.shape.n
        halves = (np.s_[:n], np.s_[n:]) if case.gate == "halves" else (np.s_[::2], np.s_[1::2])
        own = [found.map(itemgetter((..., half))) for half in halves] if problem.epilogue.gated else [found]
        return own + [Range.point(self._read(f"x{number}")) for number in range(len(problem.epilogue.inputs))]

    def _finished(self, arguments: list[Range]) -> Range:
        problem, shape = self.case.problem, arguments[0].low.shape
        factors = [Range.point(widened(self._read("row_scale")))] if "row_scale" in self.arrays else []
        if not (problem.epilogue.steps or factors):
            return arguments[0]
        size = math.prod(shape)
        places: Any = ...
        if size > _SAMPLES:
            places = np.unravel_index(np.random.default_rng(self.case.seed).integers(size, size=_SAMPLES), shape)

        def sampled(each: Range) -> Range:
            return each.map(lambda x: widened(np.broadcast_to(x, shape)[places]))

        found = ranges.through(problem.epilogue, list(map(sampled, arguments)))
        for factor in factors:
            found = ranges.apply("mul", problem.scale, found, sampled(factor))
        ends = (complex(x, x) if problem.d.complex else x for x in (-np.inf, np.inf))
        whole = Range(*(np.full(shape, end) for end in ends))
        whole.low[places], whole.high[places] = found
        return whole

    def expected(self) -> Iterator[Expected]:
        """After the call, since D's codes go with the scales that it has computed. Those come first."""
        problem, output, values = self.case.problem, self.case.problem.output, self.values
        for name in output.totals:
            codes, axis = widened(self.arrays[name].read()), -1 if name == "a" else -2
            total = Range.point(codes.sum(axis)[..., None, :])
            if self.case.values is Values.RANDOM and not problem.dtype(name).integer:
                slack = (codes.shape[axis] + 1) * _epsilon(F32) * abs(codes).sum(axis)[..., None, :]
                total = total.loosened(0, slack)
            yield Expected(f"{name}_total", total)
        if output.amax:
            yield Expected("amax", self._reach((1, -1), lambda x: x.max(initial=0).reshape(1, 1)))
        if output.scaling and output.computed and math.prod(self.shape):
            yield from self._fitted(output.scaling)
        zero: Any = 0
        if output.scaling and math.prod(self.shape):
            blocks = {part: widened(self.arrays[f"d_{part}"].read()) for part in output.scaling.parts}
            parts = {part: _spread(each, output.scaling, self.shape) for part, each in blocks.items()}
            zero, scale = parts.get("zero", 0), parts.get("scale", np.ones(()))
            values = ranges.corners(np.divide, values, Range.point(scale))
            values = values.loosened(_DIVISION * (abs(np.frexp(scale)[0]) != 0.5)).freed(np.isnan(scale))
            values = values if problem.d.integer else values.map(lambda each: each + zero)
        allowed = ranges.stored(values, problem.d, output.stochastic, zero)
        allowed = allowed if values.exact else allowed.freed(values.free & (not problem.d.complex))
        yield Expected("d", allowed, self.written, values.map(lambda x: x + zero) if problem.d.integer else values)

    def _reach(self, signs: tuple[int, ...], largest: Callable[[np.ndarray], np.ndarray]) -> Range:
        """How far the values go from zero in these directions: NaN if one is."""
        low, high = self.values.map(lambda each: np.where(self.written, widened(each), 0))
        near = np.maximum.reduce([np.maximum(low if sign > 0 else -high, 0) for sign in signs])
        far = np.maximum.reduce([np.maximum(high if sign > 0 else -low, 0) for sign in signs])
        return ranges.stored(Range(largest(near), largest(far)), F32).freed(largest(Range(low, high).free))

    def _fitted(self, scaling: Scaling) -> Iterator[Expected]:
        """The largest magnitude gets the largest code, or unsigned codes span the range. MX has the OCP's rule."""
        assert scaling.scale
        top = float(limits(self.case.problem.d).max)
        written = _largest(np.broadcast_to(self.written, self.shape), scaling)
        span, above, below = (self._reach(x, lambda each: _largest(each, scaling)) for x in ((1, -1), (1,), (-1,)))
        span = ranges.corners(np.add, above, below) if scaling.zero else span
        if scaling.scale == E8M0:
            scale = span.map(lambda x: 2 ** np.maximum(np.floor(np.log2(x, dtype=float)) - int(math.log2(top)), -127))
        else:  # which stays a normal number
            least = max(2.0**-124, float(limits(scaling.scale).smallest_subnormal))
            scale = span.map(lambda x: x / top).loosened(2 * _epsilon(scaling.scale), least)
        scale = scale.map(lambda each: np.where(np.isfinite(span.low), each, np.nan))
        unknown = np.isinf(span.high) & (span.low != span.high)
        yield Expected("d_scale", scale.freed(unknown), written)
        if scaling.zero:
            own = widened(self.arrays["d_scale"].read())
            zero = ranges.stored(below.map(lambda x: x / own).loosened(_DIVISION), self.case.problem.d)
            yield Expected("d_zero", zero.freed(unknown | np.isnan(own)), written)
