"""A case: one call, with its sizes, its values and where each matrix lies."""

import enum
import math
from collections.abc import Iterable
from typing import Any

import attrs
import ml_dtypes
import numpy as np

from gemmforge.core.expr import evaluate
from gemmforge.core.launch import Entry
from gemmforge.core.packed import Packed
from gemmforge.core.problem import VECTOR, Problem, Shape
from gemmforge.core.strategy import Mode
from gemmforge.core.types import F16, TF32, U8, DType
from gemmforge.verify.guarded import Guarded, Placement

_BY_ALIGNMENT = {VECTOR: Placement.PADDED, 8: Placement.BY_8, 4: Placement.BY_4}


class Values(enum.StrEnum):
    EXACT = "exact"  # small integers, none zero: every term shows, and no sum is rounded
    RANDOM = "random"  # normally distributed, and compared within a bound
    POISONED = "poisoned"  # exact, but for an infinity or NaN in a few rows of A and columns of B
    EXTREME = "extreme"  # integers: ±127, or 255 if unsigned, with one sign to a row
    SUBNORMAL = "subnormal"  # exact, with A scaled to the smallest values of its type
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
    alpha: complex = 1.0
    beta: complex = 1.0
    seed: int = 0
    runs: int = 1  # which must all give the same bits

    def __str__(self) -> str:
        problem = self.problem
        c = f", {problem.c} C {self.c or 'in place'}, beta={self.beta}" if problem.c else ""
        bias = f", {problem.bias} bias" if problem.bias else ""
        bias += f", conjugating {problem.conjugate}" if problem.conjugate else ""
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
        call = attrs.evolve(problem, shape=Shape(**sizes)).dense_call()
        for name, placement in placements.items():
            dtype = problem.dtype(name)
            call[f"ld{name}"] = dtype.elements(placement.locate(1, problem.width(name, call), dtype.size)[1])
        if not evaluate(entry.condition, call | {"ldc": call["ldd"]}):  # an edge strategy asks for a least pitch
            placements |= {name: Placement.ROOMY for name, each in placements.items() if each == Placement.PADDED}
        return attrs.evolve(self, shape=sizes.values(), **placements)

    def build(self) -> dict[str, Guarded]:
        """A, B and D, and C and the bias (as one row) where the problem has them, by their names in lower case."""
        problem, sizes, random = self.problem, self.shape._asdict(), np.random.default_rng(self.seed)

        def place(name: str, dimensions: str, placement: Placement) -> Guarded:
            shape = sizes[dimensions[0]], sizes[dimensions[1]]
            if problem.dtype(name).packing > 1:  # it is `packed` that lies where the case says
                return Guarded(problem.dtype(name), shape, False, Placement.DENSE)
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

    def packed(self, name: str, operand: np.ndarray) -> tuple[Guarded, Packed]:
        """A 4-bit operand as kernels read it, with ones in each row's spare half. Rows that overlap change it."""
        own = Packed.of(operand, -1 if name == "a" else -2)
        if own.k % 2:
            np.moveaxis(own.codes, own.axis, 0)[-1] |= 0xF0
        placed = Guarded(U8, (own.codes.shape[0], own.codes.shape[1]), name == "b", getattr(self, name))
        placed.view[...] = own.codes
        own = own._replace(codes=placed.view)
        operand[...] = own.unpacked()
        return placed, own

    def _plant(self, random: np.random.Generator, operands: dict[str, np.ndarray]) -> None:
        """Writes what is special about these values. Each operand has k as its second axis."""
        k = self.shape.k
        for name, operand in operands.items():
            dtype, rows = self.problem.dtype(name), len(operand)
            if self.values in (Values.EXACT, Values.POISONED) and self.problem.accumulate.bits < 32:
                # Narrow sums stay exact in any order only with few terms, each ±1. Every k has its turn in some row.
                terms = int(2 / limits(self.problem.accumulate).eps)
                kept = np.add.outer(np.arange(rows), np.arange(k)) % -(-k // terms) == 0 if name == "a" else 1
                operand[...] = np.sign(operand.astype(np.float32)) * kept
            if self.values is Values.POISONED and not dtype.integer:
                infinity = np.nan if dtype.complex else np.inf  # libraries differ on complex infinities
                for index, value in ((0, infinity), (k - 1, -infinity), (k // 2, np.nan))[: rows // 2]:
                    operand[random.integers(rows), index] = value
            elif self.values is Values.EXTREME and dtype.integer:
                signs = random.choice([1, -1 if limits(dtype).min else 1], (rows, 1))
                operand[...] = signs * int(limits(dtype).max)
            elif self.values is Values.SUBNORMAL and name == "a":
                operand[...] = widened(operand) * float(limits(dtype).smallest_subnormal)
            elif self.values == f"probe-{name}":
                drawn = _draw(random, F16 if dtype == TF32 else dtype, (8 * operand.size,), True)
                codes = np.unique(widened(drawn))
                operand[...] = np.resize(random.permutation(codes[codes != 0]), operand.shape)
            elif self.values in (Values.PROBE_A, Values.PROBE_B):
                operand[...] = (np.arange(rows)[:, None] % k == np.arange(k)).astype(np.float32)


def limits(dtype: DType) -> Any:
    """The type's `finfo` or `iinfo`."""
    describe: Any = ml_dtypes.iinfo if dtype.integer else ml_dtypes.finfo
    return describe(dtype.numpy)


def widened(array: np.ndarray, real: Any = np.float64) -> np.ndarray:
    """In this real type, or the complex one that has such parts."""
    return array.astype(np.result_type(real, np.complex64) if array.dtype.kind == "c" else real)


def _draw(random: np.random.Generator, dtype: DType, shape: tuple[int, ...], wide: bool) -> np.ndarray:
    if dtype.complex:
        real, imaginary = (_draw(random, dtype.part, shape, wide) for _ in range(2))
        return np.asarray(real + 1j * imaginary, dtype.numpy)
    if not wide:
        table = np.array([1, 2, 3] if dtype.name[0] == "u" else [-3, -2, -1, 1, 2, 3], dtype.numpy)
        return np.asarray(table[random.integers(len(table), size=shape, dtype=np.uint8)])
    if dtype.integer:
        low, high = max(limits(dtype).min, -128), min(limits(dtype).max, 255)
        return random.integers(low, high, shape, endpoint=True).astype(dtype.numpy)
    precision: Any = np.float64 if dtype.bits == 64 else np.float32
    values: np.ndarray = random.standard_normal(shape, precision)
    values[abs(values) < float(limits(dtype).smallest_normal)] = 0  # some matrix units flush these
    return values.astype(dtype.numpy)


def first_use_cases(problem: Problem, tile: tuple[int, int, int], units: int) -> list[Case]:
    """What a kernel must get right on a chip before it is trusted there: ragged, unaligned, filling it, repeated."""
    tile_m, tile_n, tile_k = tile
    across = math.isqrt(units) + 1
    ragged = Case(problem, Shape(tile_m + 3, tile_n + 5, 4 * tile_k + 7), alpha=2.0, beta=-3.0)
    filling = attrs.evolve(ragged, shape=Shape(across * tile_m + 16, across * tile_n + 16, 9 * tile_k + 16), runs=3)
    return [ragged.placed(Placement.PADDED), ragged.placed(Placement.ODD), filling, filling.placed(Placement.ODD)]
