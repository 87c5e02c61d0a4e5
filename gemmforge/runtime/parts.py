"""The arrays and the numbers that a problem's calls have, by name."""

from typing import NamedTuple

from gemmforge.core.problem import Problem
from gemmforge.core.scaling import Scaling, sum_block
from gemmforge.core.types import F32, I32, DType

SCALES = ("alpha", "beta", "alpha_imag", "beta_imag")
UNSTACKED = ("amax", "seed")  # one for a whole batch


class Part(NamedTuple):
    dtype: DType
    holds: str  # in words
    pitched: bool = False  # a matrix, which has `ld` and its name; or else contiguous
    written: bool = False


def parts(problem: Problem) -> dict[str, Part]:
    found = {
        name: Part(dtype, _order(problem.layout[min("abcd".index(name), 2)]), True, name == "d")
        for name in "abcd"
        if (dtype := problem.dtype(name))
    }
    if problem.bias:
        found["bias"] = Part(problem.bias, "n elements")
    for number, each in enumerate(problem.epilogue.inputs):
        holds = {"": "one element", "mn": _order(problem.layout[2])}.get(each.along, f"{each.along} elements")
        found[f"x{number}"] = Part(each.dtype, f"the epilogue's input {number}: {holds}", each.along == "mn")
    batching = problem.batching
    for name, kind, holds in (
        ("offsets", batching.groups and I32, "each group's end row"),
        ("gather", batching.gather and I32, "for each of m rows, its row of A"),
        ("scatter", batching.scatter and I32, "for each of m rows, its row of D"),
        ("row_scale", batching.row_scale, "m factors"),
    ):
        if kind:
            found[name] = Part(kind, holds)
    for name, rows, scaling in zip("ab", "mn", problem.scaling, strict=True):
        if scaling is None:
            continue
        found |= _scales(name, f"{rows} by k", scaling, False)
        if scaling.ordered:
            found[f"{name}_order"] = Part(I32, "for each of k codes, its column")
        if scaling.summed:
            found[f"{name}_sums"] = Part(I32, f"{rows} rows of sums of codes, over {sum_block(problem) or 'all'} of k")
        if scaling.worded:
            found[f"{name}_words"] = Part(I32, f"for each 128 of k, {rows} words of four scales", True)
    output = problem.output
    if output.scaling:
        found |= _scales("d", "m by n", output.scaling, output.computed)
    if output.amax:
        found["amax"] = Part(F32, "the values' largest magnitude", written=True)
    if output.stochastic:
        found["seed"] = Part(I32, "one element")
    for name in output.totals:
        dtype = I32 if problem.dtype(name).integer else F32
        found[f"{name}_total"] = Part(dtype, f"{'m' if name == 'a' else 'n'} sums along k", written=True)
    return found


def _scales(name: str, size: str, scaling: Scaling, written: bool) -> dict[str, Part]:
    (rows, columns), (down, _, across) = scaling.block, size.split()
    blocks = [f"{side} of {axis}" for side, axis in ((rows, down), (columns, across)) if side]
    holds = f"one for every {' by '.join(blocks)}, {_order(scaling.layout)}" if blocks else "one element"
    return {f"{name}_{end}": Part(dtype, holds, True, written) for end, dtype in scaling.parts.items()}


def _order(letter: str) -> str:
    return "row-major" if letter == "r" else "column-major"


def counts(problem: Problem) -> list[str]:
    """The sizes beside m, n and k."""
    batching = problem.batching
    names = [f"batch{each}" for each in range(batching.dimensions)]
    names += ["groups"] * batching.groups + ["a_rows"] * batching.gather + ["d_rows"] * batching.scatter
    return names + ["bias_spacing"] * bool(problem.bias and problem.epilogue.gated)


def distances(problem: Problem, array: str | None = None) -> list[str]:
    """Between the matrices of one array, or of all."""
    names = parts(problem) if array is None else [array]
    return [each for name in names if name not in UNSTACKED for each in problem.distances(name)]


def integers(problem: Problem) -> list[str]:
    """All that a launch plan may read, but for SCALES."""
    usual = ["m", "n", "k", *"abcd", "bias", "workspace", "lda", "ldb", "ldc", "ldd", "reads_c", "units"]
    arrays = [each for name, part in parts(problem).items() for each in (name, f"ld{name}")[: 1 + part.pitched]]
    return list(
        dict.fromkeys(
            usual + ["a_rows", "d_rows"] * problem.batching.groups + arrays + counts(problem) + distances(problem)
        )
    )
