"""Runs a case, and compares what the call has written with the reference."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from gemmforge.core.packed import Packed
from gemmforge.core.types import TF32, defaults
from gemmforge.device import Device
from gemmforge.errors import CheckFailed
from gemmforge.quantized.matrix import Quantized
from gemmforge.verify.case import Case, Values
from gemmforge.verify.drawing import Arrays, build, written
from gemmforge.verify.guarded import bits, framed
from gemmforge.verify.ranges import Range, limits, widened
from gemmforge.verify.reference import Expected, Reference

Multiply = Callable[..., Any]  # takes the arguments of `gemmforge.matmul`, and `offsets` and the like for groups
_MAP = (16, 64)  # the most lines and columns
_MODEL = 2.0**-10  # of the largest result: by which a chip and its emulator may differ on a caller's own tile IR
_DEVIATIONS = 6  # of the number of results that stochastic rounding takes upward
_LISTS = {"bias": "bias", "a_total": "a_sums", "b_total": "b_sums"}
_LISTS |= {name: name for name in ("offsets", "gather", "scatter", "amax", "seed")}


@attrs.frozen(eq=False)
class Outcome:
    error: float  # the largest, as a share of its bound; 0 where the result is exact
    results: Mapping[str, np.ndarray]

    @property
    def bits(self) -> bytes:
        """Of the results, with every NaN alike."""
        return b"".join(np.where(x != x, np.zeros_like(bits(x)), bits(x)).tobytes() for x in self.results.values())


def arguments(case: Case, arrays: Arrays) -> dict[str, Any]:
    """`matmul`'s, but for the device."""
    problem, views = case.problem, {name: each.view for name, each in arrays.items()}
    found = {"a": _operand(case, arrays, "a"), "b": _operand(case, arrays, "b"), "alpha": case.alpha}
    found |= {"out_dtype": problem.d} if case.fresh else {"out": _operand(case, arrays, "d")}
    found |= {keyword: views[name][..., 0, :] for name, keyword in _LISTS.items() if name in views}
    found |= {"c": views["c"], "beta": case.beta} if problem.c else {}
    found |= {"row_scale": views["row_scale"][:, 0]} if "row_scale" in views else {}
    if not problem.output.computed:
        found |= {y: views[x] for x, y in (("d_scale", "out_scale"), ("d_zero", "out_zero_point")) if x in views}
    epilogue = problem.epilogue
    if epilogue.steps or epilogue.inputs or epilogue.gated:
        inputs = tuple(views[f"x{number}"] for number in range(len(epilogue.inputs)))
        found |= {"epilogue": epilogue, "inputs": inputs, "gate": case.gate if epilogue.gated else None}
    found |= {"dtype": (problem.a, problem.b)} if TF32 in (problem.a, problem.b) else {}
    found |= {"accumulate": problem.accumulate} if problem.accumulate != defaults(problem.a, problem.b)[1] else {}
    found |= {name: value for name in ("conjugate", "triangle", "batch_invariant") if (value := getattr(problem, name))}
    found |= {} if problem.deterministic else {"deterministic": False}
    for name in found.keys() & {"a", "b", "c", "out"} if problem.batching.pointers else ():
        whole = found[name]
        found[name] = [whole._replace(codes=x) for x in whole.codes] if isinstance(whole, Packed) else list(whole)
    return found


def _operand(case: Case, arrays: Arrays, name: str) -> Any:
    matrix, scaling = arrays[name], case.scaling(name)
    view, shape = matrix.view, matrix.shape
    if name == "d" and not (case.problem.output.computed or matrix.dtype.packing > 1):
        return view
    if name != "d" and not scaling:
        axis = -1 if name == "a" else -2
        return Packed(view, matrix.dtype, axis, shape[axis]) if matrix.dtype.packing > 1 else view
    if name == "b":
        view, shape = view.swapaxes(-1, -2), shape[::-1][:2]
    scale, zero, order, sums = (
        arrays[key].view if (key := f"{name}_{part}") in arrays else None for part in ("scale", "zero", "order", "sums")
    )
    order, block = None if order is None else order[..., 0, :], scaling.block if scaling else None
    found = Quantized(matrix.dtype, view, scale, zero, shape=shape[-2:], block=block, order=order, sums=sums)
    if (key := f"{name}_words") in arrays:  # they count only beside scales that are read-only, as this view is
        found = found.replace(scale=np.broadcast_to(found.scale, found.scale.shape), words=arrays[key].view)
    return found.T if name == "b" else found


def check(case: Case, device: Device, multiply: Multiply, model: Device | None = None) -> Outcome:
    """Runs the case. Raises CheckFailed if a result is wrong or unsteady, or if anything around it was written.

    Nothing says what a caller's own tile IR computes. Its results are compared only with those on a `model`.
    """
    arrays, problem = build(case), case.problem
    reference, keywords = Reference(case, arrays), arguments(case, arrays)
    a, b = keywords.pop("a"), keywords.pop("b")
    blank = {name: arrays[name].view.copy("K") for name in written(case, arrays)}
    before = {name: arrays[name].read() for name in blank}

    def run(on: Device) -> dict[str, np.ndarray]:
        for name, each in blank.items():
            arrays[name].view[...] = each
        with framed(on, list(arrays.values())) as twin:
            returned = multiply(a, b, device=twin, **keywords)
        if case.fresh:
            arrays["d"].view[...] = returned.data
        return {name: arrays[name].read() for name in blank}

    try:
        modelled = run(model)["d"] if model and problem.epilogue.custom else None
        got = run(device)
        with np.errstate(all="ignore"):
            expected = reference.expected() if not problem.epilogue.custom else _near(case, modelled)
            error = max([_compare(case, arrays, got[x.name], x, before) for x in expected], default=0.0)
        steady = problem.deterministic or reference.exact
        for again in range(2, case.runs + 1):
            changed = sum(np.count_nonzero(bits(each) != bits(got[name])) for name, each in run(device).items())
            if changed and steady:
                raise CheckFailed(f"run {again} differs from the first in {changed} elements")
        for name in blank:
            if (byte := arrays[name].trampled()) is not None:
                strides = arrays[name].view.strides
                raise CheckFailed(f"a write outside the result, at byte {byte} of {_shown(name)} (strides {strides})")
    except CheckFailed as failure:
        raise CheckFailed(f"{device.name}, {case}: {failure}") from None
    return Outcome(error, got)


def _near(case: Case, modelled: np.ndarray | None) -> list[Expected]:
    if modelled is None:
        return []
    values, d = widened(modelled), case.problem.d
    slack = _MODEL * abs(values[np.isfinite(values)]).max(initial=0)
    return [Expected("d", Range.point(values).loosened(0 if d.integer else float(limits(d).eps), slack))]


def _shown(name: str) -> str:
    return name.upper() if len(name) == 1 else name


def _compare(case: Case, arrays: Arrays, got: np.ndarray, expected: Expected, before: Mapping[str, Any]) -> float:
    name, allowed, where, ideal = expected
    if where is not True and (strays := np.argwhere((bits(got) != bits(before[name])) & ~where)).size:
        raise CheckFailed(f"{len(strays)} elements that get no result have changed: {_shown(name)}{strays[0].tolist()}")
    dtype, got = arrays[name].dtype, widened(got, np.result_type(allowed.low.real, np.float32))
    if allowed.exact and (got == allowed.low).all():
        return 0.0
    if (wrong := ~allowed.holds(got) & where).any():
        raise CheckFailed(_failure(case, arrays, name, got, allowed, wrong))
    if name == "d" and ideal and case.problem.output.stochastic:
        _check_chances(got, allowed, ideal, where)
    if ideal is None or ideal.exact:
        return 0.0
    bound = abs(ideal.high - ideal.low) / 2 + (0.5 if dtype.integer else abs(got) * float(limits(dtype).eps) / 2)
    shares = abs(got - (ideal.low + ideal.high) / 2) / bound
    return min(float(shares.max(initial=0, where=np.isfinite(shares) & where)), 1.0)


def _check_chances(got: np.ndarray, allowed: Range, ideal: Range, where: Any) -> None:
    """Each of a value's two neighbours is the likelier the nearer it is."""
    chance = (ideal.low - allowed.low) / (allowed.high - allowed.low)
    between = (ideal.low == ideal.high) & (chance > 0) & (chance < 1) & where
    for half in (between & (chance < 0.5), between & (chance >= 0.5)):
        upward, likely = np.count_nonzero((got == allowed.high) & half), chance[half].sum()
        if abs(upward - likely) > _DEVIATIONS * (1 + np.sqrt((chance * (1 - chance))[half].sum())):
            raise CheckFailed(f"{upward} of {half.sum()} results were rounded upward, and not about {likely:.0f}")


def _failure(case: Case, arrays: Arrays, name: str, got: np.ndarray, allowed: Range, wrong: np.ndarray) -> str:
    """A stack's matrices count as one below the other."""
    first = tuple(np.argwhere(wrong)[0].tolist())
    low, high = (np.broadcast_to(each, got.shape)[first] for each in allowed)
    wanted = f"{(low + high) / 2:.9g} ± {abs(high - low) / 2:.3g}" if abs(high - low) > 0 else f"{low:.9g}"
    flat = wrong.reshape(-1, got.shape[-1])
    rows, columns = np.nonzero(flat)
    message = (
        f"{rows.size} of {got.size} elements are wrong, within rows {rows.min()}-{rows.max()} and columns "
        f"{columns.min()}-{columns.max()}: {_shown(name)}{list(first)} is {got[first]:.9g}, not {wanted}"
    )
    if case.values in (Values.PROBE_A, Values.PROBE_B) and got.ndim == 2:
        operand, k = case.values[-1], case.shape.k
        source = [first[0], first[1] % k] if operand == "a" else [first[0] % k, first[1]]
        message += f"; it should be {operand.upper()}{source}, and "
        if any(case.problem.scaling):
            message += f"is {got[first] / low:.9g} times that with its scales"
        else:
            found = np.argwhere(widened(arrays[operand].read()) == got[first])[:4].tolist()
            message += f"has the value of {found or 'no element'}"
    return f"{message}\n{_map(_shown(name), flat, np.isnan(got).reshape(flat.shape))}"


def _map(name: str, wrong: np.ndarray, nan: np.ndarray) -> str:
    """A matrix in a few lines of text. Each character stands for a block whose sides are powers of two."""
    block = [1 << ((size - 1) // most).bit_length() for size, most in zip(wrong.shape, _MAP, strict=True)]
    down, across = (np.arange(0, size, step) for size, step in zip(wrong.shape, block, strict=True))

    def some(marked: np.ndarray) -> np.ndarray:
        return np.logical_or.reduceat(np.logical_or.reduceat(marked, down, 0), across, 1)

    cells = np.select([~some(wrong), some(~wrong), ~some(~nan)], [".", "+", "N"], "#")
    lines = (f"{row:>8} {''.join(line)}" for row, line in zip(down, cells, strict=True))
    legend = f"{name} in blocks of {block[0]}×{block[1]}: . right, + some wrong, # all wrong, N all NaN"
    return "\n".join([legend, *lines])
