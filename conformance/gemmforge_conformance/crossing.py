"""The conditions that a target's kernels differ in, and rows of them that cover every pair."""

import itertools
import random
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from gemmforge.core.problem import NOTHING, VECTOR, Facts, Problem, Shape
from gemmforge.core.scaling import Scaling
from gemmforge.core.target import Target
from gemmforge.core.types import BF16, F16, F32, I32, DType

# The alignment of A, B and D in bytes; 1 stands for that of an element.
ALIGNMENTS = {
    "aligned": (VECTOR, VECTOR, VECTOR),
    "odd": (1, 1, 1),
    "oddA": (1, VECTOR, VECTOR),
    "oddB": (VECTOR, 1, VECTOR),
    "oddD": (VECTOR, VECTOR, 1),
    "by4": (4, 8, 4),
    "by8": (8, 4, 8),
}
GENERAL = "any"  # as an alignment: nothing is assumed, not even ordinary strides
# What steers the planner to its various tiles. Each size leaves a remainder, for the mode that makes it a constant.
SHAPES = {
    "large": Shape(4112, 4144, 4176),
    "small": Shape(208, 176, 336),
    "flat": Shape(16, 4144, 4176),
}
_RESULTS = {F32: (F32, BF16, F16), I32: (I32, I32, F32)}
_SAMPLES = 64  # rows drawn for each one that is kept


def facts_of(problem: Problem, alignment: str) -> Facts:
    if alignment == GENERAL:
        return NOTHING
    a, b, d = map(max, ALIGNMENTS[alignment], (problem.dtype(matrix).size for matrix in "abd"))
    return Facts(a, b, d, ordinary=True)


class Row(NamedTuple):
    inputs: tuple[DType, DType, DType]  # A, B and the sums
    result: int  # which of the types that the sums can be stored as, or which conjugation
    layout: str
    alignment: str
    addends: str
    shape: str
    scaling: tuple[Scaling | None, Scaling | None] = (None, None)

    @property
    def problem(self) -> Problem:
        a, b, sums = self.inputs
        d = _RESULTS.get(sums, (sums,) * 3)[self.result]
        scale = Problem(d=d, accumulate=sums).scale
        c, bias = {"plain": (None, None), "c": (d, None), "bias": (None, d), "both": (scale, scale)}[self.addends]
        layout = (
            ("r" if a.packing > 1 else self.layout[0]) + ("c" if b.packing > 1 else self.layout[1]) + self.layout[2]
        )
        conjugate = ("", "a", "ab")[self.result] if self.layout[2] == "r" else ("b", "ab", "")[self.result]
        problem = Problem(a, b, d, c, bias, sums, layout, SHAPES[self.shape], conjugate * sums.complex)
        return attrs.evolve(problem, scaling=self.scaling)

    @property
    def facts(self) -> Facts:
        return facts_of(self.problem, self.alignment)

    def __str__(self) -> str:
        problem = self.problem
        types = dict.fromkeys((problem.a, problem.b))
        sums = [f"in{problem.accumulate}"] * (problem.accumulate.bits < 32)
        return "-".join(map(str, (*types, *sums, problem.d, *self[2:-1])))


def factors(target: Target) -> list[Sequence[Any]]:
    """The values of each field of a Row, the usual one first."""
    inputs = list(dict.fromkeys(atom.types for atom in target.atoms))
    layouts = ["".join(letters) for letters in itertools.product("rc", "cr", "rc")]
    return [inputs, (1, 0, 2), layouts, list(ALIGNMENTS), ("plain", "c", "bias", "both"), list(SHAPES)]


class Crossing:
    """Deals rows greedily, each bringing as many values, and pairs of values, as possible that none before it had."""

    def __init__(self, factors: Sequence[Sequence[Hashable]], seed: int) -> None:
        self._factors, self._random = factors, random.Random(seed)
        values = [[(index, value) for value in factor] for index, factor in enumerate(factors)]
        pairs = (pair for two in itertools.combinations(values, 2) for pair in itertools.product(*two))
        self._singles, self._pairs = set(itertools.chain(*values)), dict.fromkeys(pairs)

    def deal(self, fixed: dict[int, Any] | None = None) -> tuple[Any, ...]:
        """The next row; `fixed` gives some of its values by position."""

        def draw() -> tuple[tuple[int, Any], ...]:
            return tuple((dict(enumerate(map(self._random.choice, self._factors))) | (fixed or {})).items())

        def news(row: tuple[tuple[int, Any], ...]) -> tuple[int, int]:
            return len(self._singles.intersection(row)), sum(p in self._pairs for p in itertools.combinations(row, 2))

        best = max((draw() for _ in range(_SAMPLES)), key=news)
        self._singles.difference_update(best)
        for pair in itertools.combinations(best, 2):
            self._pairs.pop(pair, None)
        return tuple(value for _, value in best)

    def rest(self) -> Iterator[tuple[Any, ...]]:
        """Rows until no pair is left."""
        while self._pairs:
            yield self.deal(dict(next(iter(self._pairs))))
