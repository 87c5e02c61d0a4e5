"""Interval arithmetic: the values that a right kernel may give, through a recorded epilogue and into a stored type."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmforge.core.epilogue import Epilogue
from gemmforge.core.types import F32, I32, DType

_APPROXIMATE = 2.0**-19  # of a function's value; or absolute, for those that are no better near their zeros


class Range(NamedTuple):
    """For each element. NaN at both ends stands for NaN, and the whole line for anything at all, NaN too."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def point(cls, value: Any) -> "Range":
        return cls(value := np.asarray(value), value)

    @property
    def exact(self) -> bool:
        return self.low is self.high

    @property
    def free(self) -> np.ndarray:
        found: np.ndarray = (self.low == -np.inf) & (self.high == np.inf)
        return found

    def map(self, rising: Callable[[np.ndarray], np.ndarray]) -> "Range":
        return Range.point(rising(self.low)) if self.exact else Range(rising(self.low), rising(self.high))

    def freed(self, where: np.ndarray) -> "Range":
        if not where.any():
            return self
        return Range(np.where(where, -np.inf, self.low), np.where(where, np.inf, self.high))

    def loosened(self, relative: Any, absolute: Any = 0.0) -> "Range":
        low, high = (each * (1 + way * relative * np.sign(each)) for each, way in zip(self, (-1, 1), strict=True))
        return Range(low - absolute, high + absolute)

    def holds(self, got: np.ndarray) -> np.ndarray:
        """The sign of a zero and the payload of a NaN are the kernel's own choice."""
        if got.dtype.kind == "c":
            found = self.map(np.real).holds(got.real) & self.map(np.imag).holds(got.imag)
        else:
            found = (self.low <= got) & (got <= self.high) | self.free
        return np.asarray(found | np.isnan(got) & np.isnan(self.low))


def limits(dtype: DType) -> Any:
    """The type's `finfo` or `iinfo`."""
    library = sys.modules[dtype.numpy.type.__module__]  # numpy or ml_dtypes, which only its own types import
    return (library.iinfo if dtype.integer else library.finfo)(dtype.numpy)


def widened(array: np.ndarray, real: Any = np.float64) -> np.ndarray:
    """In this real type, or the complex one that has such parts."""
    return array.astype(np.result_type(real, np.complex64) if array.dtype.kind == "c" else real)


def _hull(values: Sequence[np.ndarray]) -> Range:
    low, high = (functools.reduce(each, values) for each in (np.minimum, np.maximum))
    return Range(low, high).freed(np.isnan(low) & ~np.isnan(functools.reduce(np.fmin, values)))


def corners(function: Callable[..., Any], *args: Range) -> Range:
    """Of a function that is monotonic in each argument."""
    found = _hull([function(*each) for each in itertools.product(*(x[x.exact :] for x in args))])
    return found.freed(functools.reduce(np.logical_or, (x.free for x in args)))


def _rounded(x: Range, dtype: DType) -> Range:
    """A result may be rounded, or stay as it is inside a fused operation. A subnormal one may count as zero."""
    if dtype != F32:
        return x.loosened(2.0**-51)
    tiny = float(limits(F32).smallest_normal)
    ends = [*x, *(each.astype(np.float32) for each in x.loosened(2.0**-51))]  # f64 may have made a tie of it
    return _hull([*ends, *(np.where(abs(each) < tiny, 0, each) for each in x)])


_EXACT: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_EXACT |= {"abs": np.abs, "rint": np.rint, "convert": np.positive}
_BITWISE: dict[str, Any] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_BITWISE |= {"shl": np.left_shift, "sar": np.right_shift, "shr": lambda x, by: x.view("u4") >> by.view("u4")}
_RELATIVE: dict[str, Any] = {"rcp": np.reciprocal, "exp2": np.exp2, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x)}
_ABSOLUTE: dict[str, Any] = {"log2": np.log2, "tanh": np.tanh}
_ABSOLUTE |= {"erf": np.vectorize(math.erf, otypes=[float])}
_ABSOLUTE |= {"tail": np.vectorize(lambda x: math.erfc(x / math.sqrt(2)) / 2, otypes=[float])}


def approximate(epilogue: Epilogue) -> bool:
    """Whether two chips may give other bits for the same exact sums."""
    return any(step.op in _RELATIVE | _ABSOLUTE for step in epilogue.steps)


def apply(op: str, dtype: DType, *args: Range) -> Range:
    """One operation of a formula, whose result has this type."""
    if op == "fma":
        return apply("add", dtype, apply("mul", dtype, *args[:2]), args[2])
    if dtype.complex:
        return _complex(op, dtype.part, *args)
    if dtype.integer and op == "convert":
        return stored(args[0], I32).freed(args[0].free)
    if dtype.integer:
        whole = (np.asarray(x.low).astype(np.int32) for x in args)
        value = np.asarray((_EXACT | _BITWISE)[op](*whole)).astype(np.int32).astype(float)
        return Range.point(value).freed(functools.reduce(np.logical_or, (x.low != x.high for x in args)))
    found = corners((_EXACT | _RELATIVE | _ABSOLUTE)[op], *args)
    around_zero = (args[0].low <= 0) & (args[0].high >= 0)
    if op == "abs":
        found = found._replace(low=np.where(around_zero & ~found.free, 0, found.low))
    elif op not in _EXACT:
        found = found.loosened(_APPROXIMATE, _APPROXIMATE * (op in _ABSOLUTE))
    return _rounded(found.freed(around_zero & (op in ("rcp", "rsqrt"))), dtype)


def _complex(op: str, part: DType, x: Range, y: Range) -> Range:
    (a, b), (c, d) = ((each.map(np.real), each.map(np.imag)) for each in (x, y))
    if op == "mul":
        a, c, b, d = (apply(op, part, *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
    ops = ("sub", "add") if op == "mul" else (op, op)
    real, imaginary = apply(ops[0], part, a, c), apply(ops[1], part, b, d)
    return Range(real.low + 1j * imaginary.low, real.high + 1j * imaginary.high)


def _select(test: str, x: Range, y: Range, then: Range, otherwise: Range) -> Range:
    always = {"lt": x.high < y.low, "le": x.high <= y.low, "eq": (x.high <= y.low) & (y.high <= x.low)}[test]
    maybe = {"lt": x.low < y.high, "le": x.low <= y.high, "eq": (x.low <= y.high) & (y.low <= x.high)}[test]
    choices = zip(then, _hull([*then, *otherwise]), otherwise, strict=True)
    return Range(*(np.where(always, yes, np.where(maybe, either, no)) for yes, either, no in choices))


def through(epilogue: Epilogue, arguments: Sequence[Range]) -> Range:
    """The function's values, computed from its recorded steps in f64, with none of the code that spells them."""
    found: list[Range] = []
    for step in epilogue.steps:
        args = [found[each] for each in step.args]
        if step.op == "argument":
            found.append(arguments[int(step.detail)].map(widened))
        elif step.op == "constant":
            data = int(step.detail).to_bytes(step.dtype.size, "little")
            found.append(Range.point(widened(np.frombuffer(data, step.dtype.numpy))))
        elif step.op == "bits":
            own = (F32 if step.dtype.integer else I32).numpy
            value = widened(args[0].low.astype(own).view(step.dtype.numpy))
            found.append(Range.point(value).freed((args[0].low != args[0].high) | (args[0].low == 0)))
        else:
            found.append(_select(step.detail, *args) if step.op == "select" else apply(step.op, step.dtype, *args))
    return found[-1] if found else arguments[0]


@functools.cache
def numbers(dtype: DType) -> np.ndarray:
    """The value of each code of a type of up to 16 bits."""
    with np.errstate(invalid="ignore"):
        return widened(np.arange(1 << dtype.bits, dtype=f"u{dtype.size}").view(dtype.numpy))


def stored(x: Range, dtype: DType, either_way: bool = False, zero: Any = 0) -> Range:
    """As this type holds them: rounded to the nearest, or `either_way`. Integers and narrow floats saturate."""
    if dtype.integer:
        x = x.map(lambda each: np.where(np.isnan(each), 0.0, widened(each)))
        x = Range(np.floor(x.low), np.ceil(x.high)) if either_way else x.map(np.rint)
        return x.map(lambda each: np.clip(each + zero, limits(dtype).min, limits(dtype).max))
    if dtype.bits <= 8:
        largest, nan = float(limits(dtype).max), np.nan if dtype.bits == 8 else 0
        x = x.map(lambda each: np.where(np.isnan(each), nan, np.clip(each, -largest, largest)))
    if either_way and dtype.bits <= 16:
        ladder = np.unique(numbers(dtype))  # which ends with NaN, if the type has one
        return Range(ladder[ladder.searchsorted(x.low, "right") - 1], ladder[ladder.searchsorted(x.high)])
    wide = np.float64 if dtype.part.bits == 64 else np.float32
    return x.map(lambda each: widened(widened(each, wide).astype(dtype.numpy), wide))
