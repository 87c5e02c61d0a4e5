"""Selects a Store or a Compute: the formula on runs of a lane's sums, with accesses as wide as they allow."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import attrs

from gemmforge.core import ir
from gemmforge.core.edges import Access
from gemmforge.core.expr import Expr, ceil_div, select, wrap
from gemmforge.core.formula import Formula
from gemmforge.core.problem import VECTOR, Problem
from gemmforge.core.results import function_operations
from gemmforge.core.strategy import Mode
from gemmforge.core.target import Target
from gemmforge.core.types import I32, DType
from gemmforge.errors import Refusal
from gemmforge.machine.program import Register
from gemmforge_amd_common import sums
from gemmforge_amd_common.context import Context, Element
from gemmforge_amd_common.isa import MOVE
from gemmforge_amd_common.numbers import Number, Numbers, types
from gemmforge_amd_common.reach import Offsets, Place, Pointers, Reach

Reacher = Callable[[Context, ir.Window], Reach]
Run = Sequence[Place]  # of one lane, and neighbours in memory

_BRANCH = 128 << 10  # bytes that one reaches
_IN_FLIGHT = 32  # registers of loads that run ahead of their use
_TOGETHER = 4  # elements whose formulas are interleaved: each holds a lane mask and a few VGPRs


def refusal(access: Access) -> str | None:
    """Why D cannot be stored."""
    problem, strategy, known = access.problem, access.strategy, types(access.problem)
    if others := [each for each in (problem.d, problem.c, problem.bias) if each and each not in known]:
        return f"sums of {problem.accumulate} go with {known}, not with {others[0]}"
    results = math.prod(strategy.tile[:2]) // (access.atom.lanes * math.prod(strategy.waves))
    bodies = 1 + (Mode.SPLIT in strategy.remainders[:2]) + bool(problem.c) + bool(problem.triangle)
    if strategy.split == 1 and results * bodies * _length(access.target, problem) > _BRANCH:
        return "the epilogue's code is too long for a branch to cross; a smaller tile or `split` makes it shorter"
    return None


@functools.lru_cache(maxsize=64)
def _length(target: Target, problem: Problem) -> int:
    """Roughly the bytes of the epilogue's function, for each sum."""
    return 8 * sum(op != "bits" for op in function_operations(target, problem)) // (1 + problem.epilogue.gated)


def store(context: Context, op: ir.Store, reach_of: Reacher, widest: int) -> None:
    """`widest` is the most bytes that one access of the edge strategy takes."""
    window, numbers, dtype = op.window, Numbers(context, packs=True), op.window.matrix.dtype
    reach = _reach(context, window, reach_of)
    for run, values in _results(numbers, op, op.origin, dtype, reach_of, widest):
        count = min(len(run), _elements(window, dtype, widest))
        for first in range(0, len(run), count):
            reach.store(numbers.packed(values[first : first + count], dtype), run[first], count * dtype.size)


def compute(context: Context, op: ir.Compute) -> None:
    numbers, dtype = Numbers(context), op.destination.dtype
    for run, values in _results(numbers, op, (0, 0), dtype, Offsets, VECTOR):
        for place, value in zip(run, values, strict=True):
            home = sums.element(context, op.destination, (place.more[0], place.more[1]))
            if dtype.bits < 32 and op.destination == sums.multiplied(context):
                raise Refusal(f"a formula cannot write into the atoms' sums of {dtype}")
            words = [word for part in home.parts for word in part]
            for word, result in zip(words, numbers.packed([value], dtype), strict=True):
                context.code.emit(MOVE if word.files != result.files else "v_mov_b32", word, result)


def _results(
    numbers: Numbers, op: ir.Store | ir.Compute, origin: tuple[int, int], dtype: DType, reach_of: Reacher, widest: int
) -> Iterator[tuple[Run, Sequence[Number]]]:
    """Each run, and its results ready to be packed."""
    context, window = numbers.context, op.window
    inputs: dict[ir.Matrix, _Input] = {}
    for matrix in op.formula.leaves("load"):  # each name has one descriptor, and a gate reads two halves of an array
        name = matrix.name + "'" * sum(each.name == matrix.name for each in inputs)
        inputs[matrix] = _Input(context, attrs.evolve(matrix, name=name), window, reach_of, widest)

    def leaves(run: Run, node: Formula) -> list[Number]:
        if node.op in ("accumulator", "element"):
            fragment, down, across = node.detail or (op.source, 0, 0)
            places = ((each.more[0] + origin[0] + down, each.more[1] + origin[1] + across) for each in run)
            return [numbers.read(sums.element(context, fragment, at), fragment.dtype, node.dtype) for at in places]
        if node.op == "load":
            return [numbers.read(inputs[node.detail].at(each), node.detail.dtype, node.dtype) for each in run]
        if node.op == "position":
            positions = (window.position(each.along(0), each.along(1)) for each in run)
            return [numbers.converted((context.integers.word(at[node.detail]),), I32, node.dtype) for at in positions]
        return []

    def finish(run: Run) -> tuple[Run, Sequence[Number]]:
        values: list[Number] = []
        for first in range(0, len(run), _TOGETHER):
            part = run[first : first + _TOGETHER]
            values += numbers.several(op.formula, len(part), functools.partial(leaves, part))
        if dtype.bits > 8:
            values = [numbers.converted(value, op.formula.dtype, dtype) for value in values]
        return run, numbers.rounded(values, dtype)

    waiting: deque[tuple[Run, int]] = deque()
    for run in _runs(context, origin, window):
        waiting.append((run, sum(each.request(run) for each in inputs.values())))
        while waiting and (not inputs or sum(registers for _, registers in waiting) > _IN_FLIGHT):
            yield finish(waiting.popleft()[0])
    for run, _ in waiting:
        yield finish(run)


def _runs(context: Context, origin: tuple[int, int], window: ir.Window) -> Iterator[Run]:
    """Down each column of runs in turn, so that the guards of rows are few and those of columns short-lived."""
    inner, names = window.matrix.contiguous, context.accumulator_inputs
    waves = {f"{name}_wave": context.wave_along(context.thread, axis) for axis, name in enumerate(names)}
    lane = tuple(map(wrap, context.accumulator_layout.coordinates(lane=context.thread % context.lanes, **waves)))
    spread = context.storage["ab"[inner]].spread
    length = spread.run * spread.hands if inner == context.first else 1
    starts = (at for at in sums.within(context, origin, window.shape) if at[inner] % length == 0)
    for at in sorted(starts, key=lambda at: (at[inner], at[1 - inner])):
        yield [Place(lane, at).moved(inner, each) for each in range(length)]


def _reach(context: Context, window: ir.Window, reach_of: Reacher) -> Reach:
    return (reach_of if Offsets.spans(window) else Pointers)(context, window)


def _elements(window: ir.Window, dtype: DType, widest: int) -> int:
    """How many of a run one access of this type can take. It need not be aligned, but no edge may cut through it."""
    matrix, count = window.matrix, max(1, widest // dtype.size)
    return count if window.valid[matrix.contiguous] is None else min(count, matrix.alignment // matrix.dtype.size)


class _Input:
    """A matrix that the formula reads. Each of its elements is loaded once, however many results share it."""

    def __init__(self, context: Context, matrix: ir.Matrix, window: ir.Window, reach_of: Reacher, widest: int) -> None:
        if matrix.dtype.bits < 8:
            raise Refusal(f"a formula cannot load elements of {matrix.dtype}")
        self.context, axis = context, window.matrix.contiguous
        strides = (matrix.pitch, matrix.spacing)[:: 1 if matrix.contiguous else -1]
        self.sides = [side * (stride.hi > 0) for side, stride in zip(matrix.block, strides, strict=True)]
        dense = self.sides[axis] == 1 and strides[axis].constant == 1
        self.count = _elements(window, matrix.dtype, widest) if dense else 1  # of one load
        origin, self.leads, shape, valid = zip(
            *map(_blocks, self.sides, window.origin, window.shape, window.valid), strict=True
        )
        self.window = ir.Window(attrs.evolve(matrix, block=(1, 1)), origin, shape, valid)
        self.reach = _reach(context, self.window, reach_of)
        self.loaded: dict[Place, Element] = {}

    def _place(self, place: Place) -> Place:
        """In the window of its own elements."""
        parts = (
            (lane, more) if side == 1 else ((lead + lane + more) // side if side else wrap(0)).split()
            for side, lead, lane, more in zip(self.sides, self.leads, *place, strict=True)
        )
        return Place(*zip(*parts, strict=True))

    def request(self, run: Run) -> int:
        """Starts the loads that a run needs, and returns how many registers they take."""
        dtype, places, taken = self.window.matrix.dtype, [self._place(each) for each in run], 0
        count = min(self.count, len(run))
        for first in range(0, len(run), count):
            if places[first] not in self.loaded:
                data = self.context.code.vgpr(-(-count * dtype.size // 4))
                self.reach.load(data, places[first], count * dtype.size)
                self.loaded |= {places[first + i]: _loaded(data, i, dtype) for i in range(count)}
                taken += data.size
        return taken

    def at(self, place: Place) -> Element:
        return self.loaded[self._place(place)]


def _blocks(side: int, origin: Expr, size: int, valid: Expr | None) -> tuple[Expr, Expr, int, Expr | None]:
    """One axis of a window, in blocks of `side`: the first, how far into it the window starts, their number, and how
    many are valid."""
    if side <= 1:
        return origin * side, wrap(0), size if side else 1, valid
    lead = origin % side
    left = None if valid is None else select(valid > 0, ceil_div(lead + valid, side), 0)
    return origin // side, lead, -(-(lead.hi + size) // side), left


def _loaded(data: Register, index: int, dtype: DType) -> Element:
    start, size = index * dtype.size, dtype.part.size
    parts = (data[byte // 4 : -(-(byte + size) // 4)] for byte in range(start, start + dtype.size, size))
    return Element(tuple(parts), start % 4)
