"""A case's arrays: their shapes, places and values."""

from typing import Any

import numpy as np

from gemmforge.core.scaling import sum_block
from gemmforge.core.types import E8M0, F16, F32, I32, TF32, DType
from gemmforge.quantized.prepacking import in_words
from gemmforge.verify.case import Case, Values
from gemmforge.verify.guarded import Guarded, Placement
from gemmforge.verify.ranges import limits, numbers, widened

Arrays = dict[str, Guarded]
_PROBES = (Values.PROBE_A, Values.PROBE_B)
_SLACK = 32  # grains
_SPARE_ROWS = 3  # of an A that is gathered, or a D that is scattered


def build(case: Case) -> Arrays:
    """By their names in a call. A list of numbers is a single row, or for A's rows a single column."""
    return _Drawing(case).arrays


def written(case: Case, arrays: Arrays) -> list[str]:
    names = ("d", "amax", "a_total", "b_total", *("d_scale", "d_zero") * case.problem.output.computed)
    return [name for name in names if name in arrays]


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
    if dtype.bits >= 8:
        values[abs(values) < float(limits(dtype).smallest_normal)] = 0  # some matrix units flush these
    return values.astype(dtype.numpy)


class _Drawing:
    def __init__(self, case: Case) -> None:
        self.case, self.random, self.wide = case, np.random.default_rng(case.seed), case.values is Values.RANDOM
        self.arrays: Arrays = {}
        problem, batching, (m, n, k) = case.problem, case.problem.batching, case.shape
        columns, d_rows = n * (1 + problem.epilogue.gated), m + _SPARE_ROWS * (batching.scatter and not case.fresh)
        self._operand("a", m + _SPARE_ROWS * batching.gather, k)
        self._operand("b", columns, k)

        upright = problem.layout[2] == "c"
        d = self._place("d", problem.d, (*case.batch, d_rows, n), upright, case.d)
        if case.fresh:
            d.view[...] = 0
        if problem.c:
            self.arrays["c"] = self._place("c", problem.c, d.shape, upright, case.c) if case.c else d
            self._fill(*["c"] * bool(case.beta))
        if problem.bias:
            placement = case.d if case.d in (Placement.DENSE, Placement.PADDED) else Placement.ODD
            self._place("bias", problem.bias, (*[case.groups] * batching.groups, 1, columns), False, placement)
            self._fill("bias")
        for number, each in enumerate(problem.epilogue.inputs):
            stack = () if batching.pointers else case.batch
            shape = (*stack, m if "m" in each.along else 1, n if "n" in each.along else 1)
            if each.along == "mn":
                self._place(f"x{number}", each.dtype, shape, upright, case.others)
            else:
                self._list(f"x{number}", each.dtype, shape)
            self._fill(f"x{number}")
        if batching.groups:
            self._route(m)
        self._outputs(d_rows, n)

    def _place(self, name: str, dtype: DType, shape: tuple[int, ...], upright: bool, placement: Placement) -> Guarded:
        apart = name.partition("_")[0] == self.case.apart
        start, pitch = self.random.integers(_SLACK, size=2).tolist() if self.case.slack else (0, 0)
        placed = Guarded(dtype, shape, upright, placement, apart, (start, pitch), self.case.piled)
        return self.arrays.setdefault(name, placed)

    def _list(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Guarded:
        placement = self.case.others if self.case.others in (Placement.LAST, Placement.PADDED) else Placement.ODD
        return self._place(name, dtype, shape, shape[-1] == 1, placement)

    def _fill(self, *names: str) -> None:
        for array in map(self.arrays.__getitem__, names):
            array.write(_draw(self.random, array.dtype, array.shape, self.wide))

    def _stack(self, name: str) -> tuple[int, ...]:
        case = self.case
        if case.groups:
            return (case.groups,) * (name == "b")
        if name == case.shared and not case.problem.batching.pointers:
            return (1,) * len(case.batch)
        broadcast = None if case.shared or len(case.batch) < 2 else 0 if name == "b" else len(case.batch) - 1
        return tuple(1 if axis == broadcast else extent for axis, extent in enumerate(case.batch))

    def _operand(self, name: str, rows: int, k: int) -> None:
        case, random, stack = self.case, self.random, self._stack(name)
        dtype, scaling = case.problem.dtype(name), case.scaling(name)

        def turned(array: np.ndarray) -> np.ndarray:
            return array if name == "a" else array.swapaxes(-1, -2)

        codes = _draw(random, dtype, (*stack, rows, k), self.wide)
        if codes.size:
            self._plant(name, codes.reshape(-1, k))
        upright = case.problem.layout[name == "b"] == "c"
        matrix = self._place(name, dtype, turned(codes).shape, upright, getattr(case, name))
        matrix.write(turned(codes))
        if scaling is None:
            return
        self._scales(name, (*stack, *scaling.extents(rows, k)))
        if scaling.worded:
            words = in_words(self.arrays[f"{name}_scale"].read())
            self._place(f"{name}_words", I32, words.shape, False, Placement.LAST).write(words)
        if scaling.ordered:
            order = random.permuted(np.broadcast_to(np.arange(k), (*stack, 1, k)), axis=-1)
            self._place(f"{name}_order", I32, order.shape, False, Placement.LAST).write(order)
        if scaling.summed:
            starts = np.arange(0, k, block) if (block := sum_block(case.problem)) else np.zeros(1, int)
            padded = np.pad(widened(turned(matrix.read())), [(0, 0)] * (codes.ndim - 1) + [(0, 1)])
            sums = np.add.reduceat(padded, starts, -1)
            self._place(f"{name}_sums", I32, sums.shape, False, Placement.LAST).write(sums)

    def _scales(self, name: str, shape: tuple[int, ...]) -> None:
        """No scale equals that of the block before it, along either side; and no code equals its zero point."""
        case, random, scaling = self.case, self.random, self.case.scaling(name)
        assert scaling
        for part, dtype in scaling.parts.items():
            array = self._place(f"{name}_{part}", dtype, shape, scaling.layout == "c", case.others)
            if name == "d" and case.problem.output.computed:
                continue
            kinds = 32 if case.values in _PROBES and dtype == E8M0 else 4
            steps = 2 * random.integers(kinds // 2, size=shape) + sum(np.indices(shape, sparse=True)) % 2
            signs = 1 if dtype == E8M0 or dtype.name[0] == "u" or name == "d" else random.choice([-1, 1], shape)
            if part == "zero":
                array.write(_draw(random, dtype, shape, True) if self.wide else signs * (steps + 4))
                continue
            values = signs * 2.0 ** (steps - kinds // 2 + 1 + (random.random(shape) if self.wide else 0))
            if case.values is Values.POISONED and name != "d" and values.size and shape[-2] > 2:
                values[..., random.integers(shape[-2]), -1] = np.nan
            array.write(values.astype(np.float32))

    def _route(self, m: int) -> None:
        """Some groups are empty, the last rows have none, and a few rows' numbers are out of range."""
        case, random, batching = self.case, self.random, self.case.problem.batching
        ends = np.sort(random.integers(m + 1, size=case.groups))
        ends[-1], ends[case.groups // 2 :][: case.groups > 2] = m, ends[case.groups // 2 - 1]
        ends = np.array(case.ends) if case.ends else np.minimum(ends, m - 2 * (m > 8))
        self._list("offsets", I32, (1, case.groups)).write(ends[None])
        for name, matrix in (("gather", "a"), ("scatter", "d")):
            if getattr(batching, name):
                rows = self.arrays[matrix].shape[0]
                listed = random.choice(rows, m, replace=name == "gather")
                strays = random.permutation(m)[: min(m // 4, 4)]
                listed[strays] = (-1, rows, 2**31 - 1, -(2**31))[: len(strays)]
                self._list(name, I32, (1, m)).write(listed[None])
        if batching.row_scale:
            self._list("row_scale", batching.row_scale, (m, 1))
            self._fill("row_scale")

    def _outputs(self, rows: int, n: int) -> None:
        case, output = self.case, self.case.problem.output
        if output.scaling:
            self._scales("d", (*case.batch, *output.scaling.extents(rows, n)))
        if output.amax:
            self._list("amax", F32, (1, 1))
        if output.stochastic:
            self._list("seed", I32, (1, 1)).write(self.random.integers(-(2**31), 2**31, (1, 1)))
        for name in output.totals:
            operand = self.arrays[name]
            stack, size = case.batch or operand.shape[:-2], operand.shape[-2 if name == "a" else -1]
            self._list(f"{name}_total", I32 if operand.dtype.integer else F32, (*stack, 1, size))

    def _plant(self, name: str, operand: np.ndarray) -> None:
        """Writes what is special about these values into rows × k codes."""
        problem, values, random = self.case.problem, self.case.values, self.random
        dtype, (rows, k) = problem.dtype(name), operand.shape
        if values in (Values.EXACT, Values.POISONED) and problem.accumulate.bits < 32:
            # Narrow sums stay exact in any order only with few terms, each ±1. Every k has its turn in some row.
            terms = int(2 / limits(problem.accumulate).eps)
            kept = np.add.outer(np.arange(rows), np.arange(k)) % -(-k // terms) == 0 if name == "a" else 1
            operand[...] = np.sign(operand.astype(np.float32)) * kept
        if values is Values.POISONED and not dtype.integer and dtype.bits >= 8:
            infinity = np.nan if dtype.complex else np.inf  # libraries differ on complex infinities
            for index, value in ((0, infinity), (k - 1, -infinity), (k // 2, np.nan))[: rows // 2]:
                operand[random.integers(rows), index] = value
        elif values is Values.EXTREME and dtype.integer:
            signs = random.choice([1, -1 if limits(dtype).min else 1], (rows, 1))
            operand[...] = signs * int(limits(dtype).max)
        elif values is Values.SUBNORMAL and name == "a":
            operand[...] = widened(operand) * float(limits(dtype).smallest_subnormal)
        elif values == f"probe-{name}":
            codes = np.unique(widened(_draw(random, F16 if dtype == TF32 else dtype, (8 * operand.size,), True)))
            operand[...] = np.resize(random.permutation(codes[codes != 0]), operand.shape)
        elif values in _PROBES:
            operand[...] = (np.arange(rows)[:, None] % k == np.arange(k)).astype(np.float32)
        elif values == f"codes-{name}" and dtype.bits <= 8:
            operand[...] = 0
            operand[np.arange(rows), np.arange(rows) % k] = np.resize(numbers(dtype), rows)
