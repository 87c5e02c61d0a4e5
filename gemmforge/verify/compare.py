"""The reference result, its error bound, and the comparison."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from gemmforge.core.types import TF32, DType, defaults
from gemmforge.device import Device
from gemmforge.errors import CheckFailed
from gemmforge.verify.case import Case, Values, limits, widened
from gemmforge.verify.guarded import bits, framed

Multiply = Callable[..., Any]  # takes the arguments of `gemmforge.matmul`
_EXACT_IN_F32 = 1 << 15  # terms of at most 18, with four bits to spare for alpha
_MAP = (16, 64)  # the most lines and columns
_TF32_EPSILON = 2.0**-10


@attrs.frozen
class Outcome:
    error: float  # the largest, as a share of its bound; 0 where the result is exact
    bits: str  # a digest of the result, with every NaN alike


def check(case: Case, device: Device, multiply: Multiply) -> Outcome:
    """Runs the case. Raises CheckFailed if the result is wrong or unsteady, or if anything around it was written."""
    matrices = case.build()
    views = {name: matrix.view for name, matrix in matrices.items()}
    problem = case.problem
    operands: dict[str, Any] = {name: views[name] for name in "ab"}
    for name in "ab":
        if problem.dtype(name).packing > 1:
            matrices[name], operands[name] = case.packed(name, views[name])
    out, before = views["d"], views["d"].copy("K")
    wanted, bound = reference(case, views)
    options: dict[str, Any] = {"out": out, "alpha": case.alpha}
    if TF32 in (problem.a, problem.b):
        options["dtype"] = problem.a, problem.b
    if problem.accumulate != defaults(problem.a, problem.b)[1]:
        options["accumulate"] = problem.accumulate
    if problem.conjugate:
        options["conjugate"] = problem.conjugate
    if "c" in views:
        options |= {"c": views["c"], "beta": case.beta}
    if "bias" in views:
        options["bias"] = views["bias"][0]

    def run() -> np.ndarray:
        out[...] = before
        with framed(device, list(matrices.values())) as twin:
            multiply(operands["a"], operands["b"], device=twin, **options)
        return np.array(out)

    try:
        got = run()
        error = _compare(case, views, got, wanted, bound)
        for again in range(2, case.runs + 1):
            if changed := np.count_nonzero(bits(run()) != bits(got)):
                raise CheckFailed(f"run {again} differs from the first in {changed} elements")
        if (byte := matrices["d"].trampled()) is not None:
            raise CheckFailed(f"a write outside the result, at byte {byte} of D (strides {out.strides})")
    except CheckFailed as failure:
        raise CheckFailed(f"{device.name}, {case}: {failure}") from None
    return Outcome(
        error, hashlib.sha256(np.where(got != got, np.zeros_like(bits(got)), bits(got)).tobytes()).hexdigest()
    )


def reference(case: Case, views: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """The right result, and how far from it each element may be; None if the result is exact once rounded.

    The bound is that of a sum of k + 3 terms in any order, each step off by one unit in the last place (matrix units
    may truncate), which is then rounded to the nearest value of D's type. tf32 factors may be truncated too.
    """
    problem, k = case.problem, case.shape.k
    exact = case.values is not Values.RANDOM or problem.scale.integer
    wide: Any = np.float32 if case.values in (Values.EXACT, Values.POISONED) and k < _EXACT_IN_F32 else np.float64
    a, b = (widened(views[name], wide) for name in "ab")
    a, b = (each.conj() if name in problem.conjugate else each for name, each in (("a", a), ("b", b)))
    terms = [case.beta * widened(views["c"], wide)] if problem.c and case.beta else []
    terms += [widened(views["bias"], wide)] if problem.bias else []
    with np.errstate(invalid="ignore", over="ignore"):
        result: np.ndarray = sum(terms, case.alpha * (a @ b))
        if exact:
            return (result.astype(np.int64) if problem.d.integer else result).astype(problem.d.numpy), None
    share = 4 * _epsilon(problem.scale) if problem.accumulate.integer else (k + 3) * _epsilon(problem.accumulate)
    # A complex sum has twice the terms in each of two parts, and an f64 reference errs as much as an f64 kernel.
    share *= (3 if problem.d.complex else 1) * (2 if problem.accumulate.part.bits == 64 else 1)
    share += _TF32_EPSILON * (problem.a, problem.b).count(TF32)
    summing = share * sum(map(abs, terms), abs(case.alpha) * (abs(a) @ abs(b)))
    if problem.accumulate.bits < 32:  # each step may underflow
        summing += abs(case.alpha) * k * float(limits(problem.accumulate).smallest_normal)
    rounding = (abs(result) + summing) * _epsilon(problem.d) / 2
    return result, summing + rounding + float(limits(problem.d).smallest_subnormal)


def _epsilon(dtype: DType) -> float:
    return float(limits(dtype).eps)


def _compare(
    case: Case, views: Mapping[str, np.ndarray], got: np.ndarray, wanted: np.ndarray, bound: np.ndarray | None
) -> float:
    if bound is None and np.array_equal(bits(got), bits(wanted)):
        return 0.0
    with np.errstate(invalid="ignore"):
        got, wanted = widened(got), widened(wanted)
        if bound is None:  # the sign of a zero and the payload of a NaN are the kernel's own choice
            shares = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, np.inf)
        elif case.problem.d.complex:
            shares = abs(got - wanted) / bound
        else:
            largest = float(limits(case.problem.d).max)  # an infinity stands for any value beyond it
            shares = abs(np.clip(got, -largest, largest) - np.clip(wanted, -largest, largest)) / bound
    rows, columns = np.nonzero(~(shares <= 1))
    if not rows.size:
        return float(shares.max(initial=0))
    first = int(rows[0]), int(columns[0])
    message = (
        f"{rows.size} of {got.size} elements are wrong, within rows {rows.min()}-{rows.max()} and columns "
        f"{columns.min()}-{columns.max()}: D{list(first)} is {got[first]:.9g}, not {wanted[first]:.9g}"
    )
    if bound is not None:
        message += f" ± {bound[first]:.3g}"
    if case.values in (Values.PROBE_A, Values.PROBE_B):
        name, k = case.values[-1], case.shape.k
        source = [first[0], first[1] % k] if name == "a" else [first[0] % k, first[1]]
        found = np.argwhere(widened(views[name]) == got[first])[:4].tolist()
        message += f"; it should be {name.upper()}{source}, and has the value of {found or 'no element'}"
    raise CheckFailed(f"{message}\n{_map(~(shares <= 1), np.isnan(got))}")


def _map(wrong: np.ndarray, nan: np.ndarray) -> str:
    """D in a few lines of text. Each character stands for a block whose sides are powers of two."""
    block = [1 << ((size - 1) // most).bit_length() for size, most in zip(wrong.shape, _MAP, strict=True)]
    down, across = (np.arange(0, size, step) for size, step in zip(wrong.shape, block, strict=True))

    def some(marked: np.ndarray) -> np.ndarray:
        return np.logical_or.reduceat(np.logical_or.reduceat(marked, down, 0), across, 1)

    cells = np.select([~some(wrong), some(~wrong), ~some(~nan)], [".", "+", "N"], "#")
    lines = (f"{row:>8} {''.join(line)}" for row, line in zip(down, cells, strict=True))
    return "\n".join([f"D in blocks of {block[0]}×{block[1]}: . right, + some wrong, # all wrong, N all NaN", *lines])
