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
from gemmforge.core.types import BF16, F16, F32, DType
from gemmforge.machine.program import Register
from gemmforge_amd_common.code import Source
from gemmforge_amd_common.context import Context
from gemmforge_amd_common.copies import HALVES
from gemmforge_amd_common.isa import MOVE
from gemmforge_amd_common.reach import Place, Reach

TYPES = (BF16, F16, F32)
_OPERATIONS = {"add": "v_add_f32", "mul": "v_mul_f32", "fma": "v_fma_f32"}
_IN_FLIGHT = 32  # registers of loads that run ahead of their use
_BF16_NAN = 0x7FC00000


class _Run(NamedTuple):
    """Results of one lane that are neighbours in memory."""

    place: Place
    registers: Sequence[Register]


def store(context: Context, op: ir.Store, reach_of: Callable[[Context, ir.Window], Reach], widest: int) -> None:
    """`widest` is the most bytes that one access of the edge strategy takes."""
    window, code = op.window, context.code
    inputs = [
        _Input(context, attrs.evolve(window, matrix=each), reach_of, widest) for each in op.formula.leaves("load")
    ]
    reach = reach_of(context, window)

    def finish(run: _Run) -> None:
        def visit(node: Formula, args: list[Sequence[Source]]) -> Sequence[Source]:
            match node.op:
                case "accumulator":
                    return [code.vector(MOVE, register) for register in run.registers]
                case "scalar":
                    return [context.argument(node.detail)] * len(run.registers)
                case "load":
                    return next(each for each in inputs if each.window.matrix is node.detail).values(run)
            return [code.vector(_OPERATIONS[node.op], *sources) for sources in zip(*args, strict=True)]

        dtype = window.matrix.dtype
        values = _rounded(context, op.formula.fold(visit), dtype)
        count = _elements(window, window.matrix.contiguous, len(values), widest)
        for first in range(0, len(values), count):
            data = _packed(context, values[first : first + count], dtype)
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
    names = ("first", "second")[:: -1 if context.first else 1]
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
    held = {at: context.accumulators[i, j][word] for at, (i, j, word) in zip(positions, indices, strict=True)}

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
        self.loaded: dict[Any, tuple[Register, int]] = {}
        self.converted: dict[Any, Register] = {}
        self.axis = 0

    def _keys(self, run: _Run) -> list[Any]:
        places = (run.place.moved(self.axis, i).more for i in range(len(run.registers)))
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
                self.loaded |= {keys[first + i]: (data[i * size // 4], i * size % 4) for i in range(count)}
                taken += data.size
        return taken

    def values(self, run: _Run) -> list[Register]:
        keys = self._keys(run)
        for key in keys:
            if key not in self.converted:
                self.converted[key] = self._widened(*self.loaded[key])
        return [self.converted[key] for key in keys]

    def _widened(self, word: Register, byte: int) -> Register:
        code, dtype = self.context.code, self.window.matrix.dtype
        if dtype == BF16:
            return code.vector("v_and_b32", 0xFFFF0000, word) if byte else code.vector("v_lshlrev_b32", 16, word)
        if dtype == F16:
            return code.vector("v_cvt_f32_f16", code.vector("v_lshrrev_b32", 16, word) if byte else word)
        return word


def _rounded(context: Context, values: Sequence[Source], dtype: DType) -> Sequence[Source]:
    """Rounded to nearest even, unless packing does that: f16 in the low half of a word, bf16 in the high half."""
    code, integers = context.code, context.integers
    if dtype == F16:
        return [code.vector("v_cvt_f16_f32", value) for value in values]
    if dtype != BF16 or context.features.rounds_to_bf16:
        return values
    result = []
    for value in values:  # the comparison goes first, as its mask takes two instructions to arrive
        is_nan = code.compare("u_f32", value, value)
        odd = code.vector("v_bfe_u32", value, 16, 1)
        nearest = code.vector("v_add3_u32", value, odd, integers.constant(0x7FFF))
        result.append(code.vector("v_cndmask_b32", nearest, integers.vector(_BF16_NAN), is_nan))
    return result


def _packed(context: Context, values: Sequence[Source], dtype: DType) -> Register:
    code = context.code
    data = code.vgpr(-(-len(values) * dtype.size // 4))
    if dtype == F32 or (dtype == F16 and len(values) == 1):
        return code.copy(data, values)
    for word, low, high in zip(data, values[::2], values[1::2] or values, strict=True):
        if dtype == BF16 and context.features.rounds_to_bf16:
            code.emit("v_cvt_pk_bf16_f32", word, low, high)
        else:
            code.emit("v_perm_b32", word, high, low, context.integers.constant(HALVES[dtype == BF16]))
    return data
