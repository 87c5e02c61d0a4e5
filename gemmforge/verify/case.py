"""A case: one call, with its sizes, its values and where each matrix lies."""

import enum
import math
from collections.abc import Iterable
from typing import Any

import attrs
import ml_dtypes
import numpy as np

from gemmforge.core.launch import Entry
from gemmforge.core.problem import VECTOR, Problem, Shape
from gemmforge.core.strategy import Mode
from gemmforge.core.types import DType
from gemmforge.verify.guarded import Guarded, Placement

_BY_ALIGNMENT = {VECTOR: Placement.PADDED, 8: Placement.BY_8, 4: Placement.BY_4}


class Values(enum.StrEnum):
    EXACT = "exact"  # small integers, none zero: every term shows, and no sum is rounded
    RANDOM = "random"  # normally distributed, and compared within a bound
    POISONED = "poisoned"  # exact, but for an infinity or NaN in a few rows of A and columns of B
    PROBE_A = "probe-a"  # B selects, so each result is one element of A, and A's elements differ
    PROBE_B = "probe-b"


def _shape(sizes: Iterable[int]) -> Shape:
    return Shape(*sizes)


@attrs.frozen
class Case:
    """`problem` gives the types and the layout. `beta` counts only if it has a C, which for 0 is full of NaN.

    Unless the values are RANDOM, `alpha` and `beta` need few enough bits to leave the sums exact.
    """

    problem: Problem
    shape: Shape = attrs.field(converter=_shape)
    a: Placement = Placement.DENSE
    b: Placement = Placement.DENSE
    d: Placement = Placement.DENSE
    c: Placement | None = Placement.DENSE  # None: C is D
    values: Values = Values.EXACT
    alpha: float = 1.0
    beta: float = 1.0
    seed: int = 0
    runs: int = 1  # which must all give the same bits

    def __str__(self) -> str:
        problem = self.problem
        c = f", {problem.c} C {self.c or 'in place'}, beta={self.beta}" if problem.c else ""
        bias = f", {problem.bias} bias" if problem.bias else ""
        return (
            f"{self.shape} {problem.a},{problem.b}->{problem.d} {problem.layout}, {self.values} values (seed "
            f"{self.seed}), A {self.a}, B {self.b}, D {self.d}, alpha={self.alpha}{c}{bias}"
        )

    def placed(self, placement: Placement) -> "Case":
        """With every matrix placed alike."""
        return attrs.evolve(self, a=placement, b=placement, d=placement, c=self.c and placement)

    def fitted(self, entry: Entry) -> "Case":
        """The next larger case that an entry built for `problem` serves, aligned no better than it assumes."""
        problem, sizes, facts, strategy = self.problem, self.shape._asdict(), entry.facts, entry.strategy
        width = problem.dimensions("d")[1]
        sizes[width] += -sizes[width] % (facts.alignment(problem, "d") // problem.d.size)
        for name, tile, mode, own in zip("mnk", strategy.tile, strategy.remainders, problem.shape, strict=True):
            if mode in (Mode.IGNORE, Mode.KNOWN):
                sizes[name] += (own * (mode == Mode.KNOWN) - sizes[name]) % tile
        names = "abdc" if problem.c and self.c else "abd"
        placements: dict[str, Any] = {
            name: _BY_ALIGNMENT.get(facts.alignment(problem, name), Placement.ODD) for name in names
        }
        return attrs.evolve(self, shape=sizes.values(), **placements)

    def build(self) -> dict[str, Guarded]:
        """A, B and D, and C and the bias (as one row) where the problem has them, by their names in lower case."""
        problem, sizes, random = self.problem, self.shape._asdict(), np.random.default_rng(self.seed)

        def place(name: str, dimensions: str, placement: Placement) -> Guarded:
            shape = sizes[dimensions[0]], sizes[dimensions[1]]
            return Guarded(problem.dtype(name), shape, problem.dimensions(name) != dimensions, placement)

        matrices = {"a": place("a", "mk", self.a), "b": place("b", "kn", self.b), "d": place("d", "mn", self.d)}
        if problem.c:
            matrices["c"] = place("c", "mn", self.c) if self.c else matrices["d"]
        if problem.bias:
            aligned = self.d in (Placement.DENSE, Placement.PADDED)
            matrices["bias"] = Guarded(problem.bias, (1, sizes["n"]), False, self.d if aligned else Placement.ODD)
        for name, matrix in matrices.items():
            if name != "d" and (name != "c" or self.beta):
                matrix.view[...] = _draw(random, problem.dtype(name), matrix.view.shape, self.values is Values.RANDOM)
        if all(self.shape):
            self._plant(random, {"a": matrices["a"].view, "b": matrices["b"].view.T})
        return matrices

    def _plant(self, random: np.random.Generator, operands: dict[str, np.ndarray]) -> None:
        """Writes what is special about these values. Each operand has k as its second axis."""
        k = self.shape.k
        for name, operand in operands.items():
            dtype, rows = self.problem.dtype(name), len(operand)
            if self.values is Values.POISONED and not dtype.integer:
                for index, value in ((0, np.inf), (k - 1, -np.inf), (k // 2, np.nan))[: rows // 2]:
                    operand[random.integers(rows), index] = value
            elif self.values == f"probe-{name}":
                codes = np.unique(_draw(random, dtype, (8 * operand.size,), True).astype(np.float64))
                operand[...] = np.resize(random.permutation(codes[codes != 0]), operand.shape)
            elif self.values in (Values.PROBE_A, Values.PROBE_B):
                operand[...] = np.arange(rows)[:, None] % k == np.arange(k)


def limits(dtype: DType) -> Any:
    """The type's `finfo` or `iinfo`."""
    describe: Any = ml_dtypes.iinfo if dtype.integer else ml_dtypes.finfo
    return describe(dtype.numpy)


def _draw(random: np.random.Generator, dtype: DType, shape: tuple[int, ...], wide: bool) -> np.ndarray:
    if not wide:
        table = np.array([1, 2, 3] if dtype.numpy.kind == "u" else [-3, -2, -1, 1, 2, 3], dtype.numpy)
        return np.asarray(table[random.integers(len(table), size=shape, dtype=np.uint8)])
    if dtype.integer:
        low, high = max(limits(dtype).min, -128), min(limits(dtype).max, 255)
        return np.asarray(random.integers(low, high, shape, endpoint=True), dtype.numpy)
    values = random.standard_normal(shape, np.float32)
    values[abs(values) < float(limits(dtype).smallest_normal)] = 0  # some matrix units flush these
    return values.astype(dtype.numpy)


def first_use_cases(problem: Problem, tile: tuple[int, int, int], units: int) -> list[Case]:
    """What a kernel must get right on a chip before it is trusted there: ragged, unaligned, filling it, repeated."""
    tile_m, tile_n, tile_k = tile
    across = math.isqrt(units) + 1
    ragged = Case(problem, Shape(tile_m + 3, tile_n + 5, 4 * tile_k + 7), alpha=2.0, beta=-3.0)
    filling = attrs.evolve(ragged, shape=Shape(across * tile_m + 16, across * tile_n + 16, 6 * tile_k + 16), runs=3)
    return [ragged.placed(Placement.PADDED), ragged.placed(Placement.ODD), filling, filling.placed(Placement.ODD)]
