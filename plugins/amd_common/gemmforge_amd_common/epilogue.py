"""Selects a Store: the epilogue's formula on runs of a lane's results, rounded and written as widely as they allow."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from gemmforge.core import ir
from gemmforge.core.expr import wrap
from gemmforge.core.formula import Formula
from gemmforge.core.types import DType
from gemmforge.machine.program import Register
from gemmforge_amd_common.context import Context, Element
from gemmforge_amd_common.numbers import Number, Numbers
from gemmforge_amd_common.reach import Place, Reach

_IN_FLIGHT = 32  # registers of loads that run ahead of their use


class _Run(NamedTuple):
    """Results of one lane that are neighbours in memory."""

    place: Place
    sums: Sequence[Element]


def store(context: Context, op: ir.Store, reach_of: Callable[[Context, ir.Window], Reach], widest: int) -> None:
    """`widest` is the most bytes that one access of the edge strategy takes."""
    window, numbers = op.window, Numbers(context)
    inputs = [
        _Input(context, attrs.evolve(window, matrix=each), reach_of, widest) for each in op.formula.leaves("load")
    ]
    reach = reach_of(context, window)

    def finish(run: _Run) -> None:
        def visit(node: Formula, args: list[Sequence[Number]]) -> Sequence[Number]:
            match node.op:
                case "accumulator":
                    return [numbers.read(each, op.source.dtype) for each in run.sums]
                case "scalar":
                    return [numbers.scalar(node.detail)] * len(run.sums)
                case "load":
                    return next(each for each in inputs if each.window.matrix is node.detail).values(run, numbers)
            return [numbers.apply(node.op, *sources) for sources in zip(*args, strict=True)]

        dtype = window.matrix.dtype
        values = numbers.rounded(op.formula.fold(visit), dtype)
        count = _elements(window, window.matrix.contiguous, len(values), widest)
        for first in range(0, len(values), count):
            data = numbers.packed(values[first : first + count], dtype)
            reach.store(data, run.place.moved(window.matrix.contiguous, first), count * dtype.size)

    waiting: deque[tuple[_Run, int]] = deque()
    for run in _runs(context, op):
        waiting.append((run, sum(each.request(run, window.matrix.contiguous) for each in inputs)))
        while waiting and (not inputs or sum(registers for _, registers in waiting) > _IN_FLIGHT):
            finish(waiting.popleft()[0])
    for run, _ in waiting:
        finish(run)


def _runs(context: Context, op: ir.Store) -> Iterator[_Run]:
    """Down each column of runs in turn, so that the guards of rows are few and those of columns short-lived."""
    layout, inner = context.accumulator_layout, op.window.matrix.contiguous
    names = context.accumulator_inputs
    waves = {f"{name}_wave": context.wave_along(context.thread, axis) for axis, name in enumerate(names)}
    lane = tuple(map(wrap, layout.coordinates(lane=context.thread % context.lanes, **waves)))

    atoms = [
        storage.spread.atoms(start, size)
        for storage, start, size in zip(context.storage.values(), op.origin, op.window.shape, strict=True)
    ]
    indices = list(itertools.product(*atoms, range(layout.size("register"))))
    inputs = dict(zip((*names, "register"), np.array(indices).T, strict=True))
    positions = zip(
        *(
            (each - start + 0 * inputs["register"]).tolist()
            for each, start in zip(layout.coordinates(**inputs), op.origin, strict=True)
        ),
        strict=True,
    )
    held = {at: context.sum(*index) for at, index in zip(positions, indices, strict=True)}

    spread = context.storage["ab"[inner]].spread
    length = spread.run * spread.hands if inner == context.first else 1
    for at in sorted((at for at in held if at[inner] % length == 0), key=lambda at: (at[inner], at[1 - inner])):
        place = Place(lane, at)
        yield _Run(place, [held[place.moved(inner, i).more] for i in range(length)])


def _elements(window: ir.Window, axis: int, length: int, widest: int) -> int:
    """How many elements of a run along `axis` one access can take: an edge must never cut through it."""
    matrix, valid = window.matrix, window.valid[axis]
    if matrix.contiguous != axis:
        return 1
    count = max(1, min(length, widest // matrix.dtype.size))
    return count if valid is None else min(count, window.matrix.alignment // matrix.dtype.size)


class _Input:
    """A matrix that the formula reads. One whose rows are all the same is loaded once for each column."""

    def __init__(
        self, context: Context, window: ir.Window, reach_of: Callable[[Context, ir.Window], Reach], widest: int
    ) -> None:
        self.context, self.window, self.widest = context, window, widest
        self.reach = reach_of(context, window)
        self.loaded: dict[Any, Element] = {}
        self.converted: dict[Any, Number] = {}
        self.axis = 0

    def _keys(self, run: _Run) -> list[Any]:
        places = (run.place.moved(self.axis, i).more for i in range(len(run.sums)))
        return [at if self.window.matrix.pitch.hi else at[self.window.matrix.contiguous] for at in places]

    def request(self, run: _Run, axis: int) -> int:
        """Starts the loads that a run along `axis` needs, and returns how many registers they take."""
        self.axis = axis
        size, keys, taken = self.window.matrix.dtype.size, self._keys(run), 0
        count = _elements(self.window, axis, len(keys), self.widest)
        for first in range(0, len(keys), count):
            if keys[first] not in self.loaded:
                data = self.context.code.vgpr(-(-count * size // 4))
                self.reach.load(data, run.place.moved(axis, first), count * size)
                self.loaded |= {keys[first + i]: _loaded(data, i, self.window.matrix.dtype) for i in range(count)}
                taken += data.size
        return taken

    def values(self, run: _Run, numbers: Numbers) -> list[Number]:
        keys = self._keys(run)
        for key in keys:
            if key not in self.converted:
                self.converted[key] = numbers.read(self.loaded[key], self.window.matrix.dtype)
        return [self.converted[key] for key in keys]


def _loaded(data: Register, index: int, dtype: DType) -> Element:
    start, size = index * dtype.size, dtype.part.size
    parts = (data[byte // 4 : -(-(byte + size) // 4)] for byte in range(start, start + dtype.size, size))
    return Element(tuple(parts), start % 4)
