"""Applies a formula to a fragment of sums, a few vectors at a time, and keeps or stores the result."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gemmforge.core import ir
from gemmforge.core.expr import Expr, all_of, opaque
from gemmforge.core.formula import Formula
from gemmforge.core.lanes import number_type
from gemmforge.core.problem import M, N
from gemmforge.core.types import I32
from gemmforge.errors import Refusal
from gemmforge_intel_xe import blocks, gather, messages
from gemmforge_intel_xe.chips import ROWS
from gemmforge_intel_xe.context import Context
from gemmforge_intel_xe.formulas import TOGETHER, Formulas
from gemmforge_intel_xe.isa import ELEMENTS, UNSIGNED, Region, Source


class Vector(NamedTuple):
    """Named by the atoms `i` and `j` of the first and second operand, and a row of the first's."""

    i: int
    row: int
    j: int


class Sums:
    def __init__(self, context: Context, op: ir.Store | ir.Compute, origin: tuple[int, int] = (0, 0)) -> None:
        self.context, self.code, self.op, self.origin, self.window = context, context.code, op, origin, op.window
        self.axes = (context.first, 1 - context.first)
        self.first, self.second = (context.spreads[axis] for axis in self.axes)
        self._loaded: dict[Any, Region] = {}

    def position(self, i: int, row: Expr | int, j: int, lane: Expr | int = 0) -> tuple[Expr, Expr]:
        """In the window."""
        down, across = (self.context.wave_along(axis) for axis in self.axes)
        first, second = self.first.row(down, i) + row, self.second.row(across, j) + lane
        return (second, first) if self.context.first else (first, second)

    def write(self, formula: Formula, vectors: Sequence[Vector], targets: Sequence[Region]) -> None:
        Formulas(self.context).write([(formula, functools.partial(self._leaf, each)) for each in vectors], targets)

    def _leaf(self, vector: Vector, node: Formula) -> Source:
        match node.op:
            case "accumulator":
                return self._element(vector, self.op.source, 0, 0)
            case "element":
                return self._element(vector, *node.detail)
            case "position":
                place = self.window.position(*self.position(*vector, self.context.lane))
                return self.context.integers.word(place[node.detail])
            case "load":
                return self._load(vector, node)
        raise Refusal(f"a tile has no value for {node!r}")

    def _element(self, vector: Vector, fragment: ir.Fragment, *further: int) -> Region:
        i, j = (self.context.spreads[axis].atoms(self.origin[axis] + further[axis]) for axis in self.axes)
        return self.context.sums(fragment, i + vector.i, j + vector.j, vector.row)

    def _load(self, vector: Vector, node: Formula) -> Region:
        """What varies only across the lanes is loaded once, and what varies only down an atom as one vector."""
        context, matrix, (i, row, j) = self.context, node.detail, vector
        down, across = (matrix.locate(*((M, 0), (0, N))[axis]).constant != 0 for axis in self.axes)

        def load(position: tuple[Expr, Expr]) -> Region:
            formulas, words = Formulas(context), gather.Reach(context, self.window, matrix, None).elements(*position)
            return formulas.register(formulas.convert(formulas.number(words, matrix.dtype), node.dtype))

        if down and across:
            return load(self.position(i, row, j, context.lane))
        if (key := (node, i * down, j * across)) not in self._loaded:
            self._loaded[key] = load(self.position(i, context.lane % ROWS, j, context.lane * across))
        values = self._loaded[key]
        return values if across else values.view(skip=row * down * values.size, stride=0)


def compute(context: Context, op: ir.Compute) -> None:
    if op.destination.dtype.bits < 32:
        raise Refusal(f"{context.program.target.name} keeps sums in 32 or 64 bits, not in {op.destination.dtype}")
    sums, formula = Sums(context, op), op.formula.to(number_type(op.destination.dtype))
    for i, j in context.atoms(op.window.shape):
        targets = [context.sums(op.destination, i, j, row) for row in range(ROWS)]
        sums.write(formula, [Vector(i, row, j) for row in range(ROWS)], targets)


class Epilogue(Sums):
    def __init__(self, context: Context, op: ir.Store) -> None:
        super().__init__(context, op, op.origin)
        self.matrix, dtype = op.window.matrix, op.window.matrix.dtype
        self.formula = op.formula.to(I32 if dtype.bits == 8 else number_type(dtype))
        self.type = ELEMENTS[dtype.name] if dtype.bits == 16 else UNSIGNED[dtype.size]
        self.atoms = [context.spreads[axis].atoms(op.window.shape[axis]) for axis in self.axes]
        self.start = self.matrix.address + self.matrix.locate(*op.window.origin)

    def offset(self, position: tuple[Expr, Expr]) -> Expr:
        return self.matrix.locate(*(index * step for index, step in zip(position, self.window.step, strict=True)))

    def _packed(self, vectors: Sequence[Vector]) -> Region:
        """In D's type, and without gaps."""
        length = self.context.lanes * self.matrix.dtype.size
        data = self.code.registers(len(vectors) * length, self.type)
        self.write(self.formula, vectors, [data.view(skip=i * length) for i in range(len(vectors))])
        return data

    def store_2d(self) -> None:
        size, lanes = self.matrix.dtype.size, self.context.lanes
        surface = blocks.Surface(self.context, self.window, size)
        across = math.gcd(self.second.together, blocks.WIDEST // (lanes * size))
        message = messages.block_2d(messages.STORE_2D, size, 0, ROWS * across * lanes * size // self.code.grf)
        for i in range(self.atoms[0]):
            for j in range(0, self.atoms[1], across):
                data = self._packed([Vector(i, row, j + each) for row in range(ROWS) for each in range(across)])
                line, column = (self.position(i, 0, j)[axis] for axis in self.axes)
                surface.send(message, line, column, (across * lanes, ROWS, 1), data)

    def store(self) -> None:
        """Whole aligned rows go as blocks, and anything else element by element, under a mask."""
        window, matrix = self.window, self.matrix
        aligned = math.gcd(self.start.divisor, matrix.alignment) >= 4 or window.step != (1, 1)
        whole = matrix.contiguous == self.axes[1] and window.valid[matrix.contiguous] is None and aligned
        across = math.gcd(self.second.together, 256 // (self.context.lanes * matrix.dtype.size)) if whole else 1
        for i in range(self.atoms[0]):
            for j in range(0, self.atoms[1], across):
                for row in range(0, ROWS, 1 if whole else TOGETHER):
                    self._store_row(i, row, j, across) if whole else self._store_elements(i, row, j)

    def _store_row(self, i: int, row: int, j: int, atoms: int) -> None:
        code, length, position = self.code, self.context.lanes * self.matrix.dtype.size, self.position(i, row, j)
        data = self._packed([Vector(i, row, j + each) for each in range(atoms)])
        address = self.context.integers.address(self.start + self.offset(position), False)
        send = code.send(messages.block("ugm", messages.STORE, atoms * length, code.grf), None, address, data)
        gather.issue(self.context, [send], self._inside(position, self.axes[0]))

    def _store_elements(self, i: int, first: int, j: int) -> None:
        """Of a few rows. Each element lies at the bottom of its lane's word."""
        context, size = self.context, self.matrix.dtype.size
        vectors = [Vector(i, first + each, j) for each in range(TOGETHER)]
        words = [self.code.vector(UNSIGNED[max(size, 4)]) for _ in vectors]
        self.write(self.formula, vectors, [each.view(self.type) if size == 2 else each for each in words])
        lanes = self.offset(self.position(0, 0, 0, context.lane))
        for vector, data in zip(vectors, words, strict=True):
            position = self.position(*vector, context.lane)
            address = context.integers.address(self.start + opaque(lanes), True)
            address = context.integers.advance(address, self.offset(position) - lanes)
            send = self.code.send(messages.scattered("ugm", messages.STORE, size), None, address, data)
            gather.issue(context, [send], self._inside(position, *self.axes))

    def _inside(self, position: tuple[Expr, Expr], *axes: int) -> Expr:
        conditions = []
        for axis in axes:
            if (valid := self.window.valid[axis]) is not None:
                conditions.append(position[axis] < valid)
                if self.window.origin[axis].lo < 0:
                    conditions.append(position[axis] + self.window.origin[axis] >= 0)
        return all_of(conditions)
