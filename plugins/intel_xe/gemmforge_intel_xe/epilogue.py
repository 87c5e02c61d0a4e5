"""Applies the epilogue's formula to the accumulator, a vector at a time, and stores the result."""

from __future__ import annotations

import math

from gemmforge.core import ir
from gemmforge.core.expr import Expr, all_of, opaque
from gemmforge.core.formula import Formula
from gemmforge.core.types import BF16, F16, F32, F64, I32, DType
from gemmforge.errors import Refusal
from gemmforge_intel_xe import blocks, gather, messages
from gemmforge_intel_xe.chips import ROWS
from gemmforge_intel_xe.code import immediate
from gemmforge_intel_xe.context import Context
from gemmforge_intel_xe.isa import ELEMENTS, Region

TYPES = {
    F32: (F32, BF16, F16),
    F64: (F64,),
    I32: (I32,),
}  # of D, C and the bias, by the type that the epilogue works in


class Epilogue:
    """Vectors are named by the atoms `i` and `j` of the first and second operand, and a row of the first's."""

    def __init__(self, context: Context, op: ir.Store) -> None:
        self.context, self.code, self.op, self.matrix = context, context.code, op, op.window.matrix
        self.type = ELEMENTS[context.program.problem.scale.name]
        self.axes = (context.first, 1 - context.first)
        self.first, self.second = (context.spreads[axis] for axis in self.axes)
        self.atoms = [context.spreads[axis].atoms(op.window.shape[axis]) for axis in self.axes]
        self.start = self.matrix.address + self.matrix.locate(*op.window.origin)
        self._loaded: dict[tuple[str, Expr], Region] = {}

    def position(self, i: int, row: int, j: int, lane: Expr | int = 0) -> tuple[Expr, Expr]:
        """In the window."""
        down, across = (self.context.wave_along(axis) for axis in self.axes)
        first, second = self.first.row(down, i) + row, self.second.row(across, j) + lane
        return (second, first) if self.context.first else (first, second)

    def offset(self, matrix: ir.Matrix, position: tuple[Expr, Expr]) -> Expr:
        return matrix.locate(*(index * step for index, step in zip(position, self.op.window.step, strict=True)))

    def value(self, i: int, row: int, j: int) -> Region:
        context, code, origin = self.context, self.code, self.op.origin
        sums = context.sums(self.first.atoms(origin[self.axes[0]]) + i, self.second.atoms(origin[self.axes[1]]) + j)

        def visit(node: Formula, args: list[Region]) -> Region:
            match node.op:
                case "accumulator":
                    vector = sums.view(ELEMENTS[self.op.source.dtype.name], row * context.sums_bytes // ROWS, 1)
                    return vector if vector.type == self.type else code.compute("mov", vector, type=self.type)
                case "scalar":
                    return context.argument(node.detail)
                case "load":
                    return self._load(node.detail, self.position(i, row, j, context.lane))
                case "add":
                    return code.compute("add", *args, type=self.type)
                case "mul" | "fma" if self.type == "d":
                    product = context.integers.multiply(args[0], args[1], high=False)
                    return code.compute("add", product, args[2]) if args[2:] else product
                case "mul":
                    return code.compute("mul", *args, type=self.type)
                case "fma":
                    return code.compute("mad", args[2], args[1], args[0], type=self.type)
            raise Refusal(f"{context.program.target.name} has no instructions for {node.op}")

        return self.op.formula.fold(visit)

    def _load(self, matrix: ir.Matrix, position: tuple[Expr, Expr]) -> Region:
        """A bias is loaded once for the vectors of one atom."""
        key = (matrix.name, self.offset(matrix, position))
        if key not in self._loaded:
            words = gather.Reach(self.context, self.op.window, matrix, None).elements(*position)
            self._loaded[key] = self._widen(words, matrix.dtype)
        return self._loaded[key]

    def _widen(self, words: Region, dtype: DType) -> Region:
        if dtype == BF16:
            return self.code.compute("shl", words, immediate(16), type="ud").view("f")
        return self.code.compute("mov", words.view("hf"), type="f") if dtype == F16 else words.view(self.type)

    def _in_words(self, value: Region) -> Region:
        """Rounded to D's type, each element at the bottom of its lane's word."""
        if self.matrix.dtype.size >= 4:
            return value
        return self.code.emit("mov", self.code.vector().view(ELEMENTS[self.matrix.dtype.name]), value)

    def _pack(self, into: Region, i: int, row: int, j: int) -> None:
        """Rounded to D's type, and without gaps."""
        value, type = self.value(i, row, j), ELEMENTS[self.matrix.dtype.name]
        if type == "hf":  # only bf may change its place in the register as it is converted
            value, type = self._in_words(value).view("uw"), "uw"
        if type != self.type or not self.code.retarget(value, into):
            self.code.emit("mov", into.view(type, stride=1), value)

    def store_2d(self) -> None:
        size, lanes, grf = self.matrix.dtype.size, self.context.lanes, self.code.grf
        surface = blocks.Surface(self.context, self.op.window, size)
        across = math.gcd(self.second.together, blocks.WIDEST // (lanes * size))
        length = across * lanes * size
        message = messages.block_2d(messages.STORE_2D, size, 0, ROWS * length // grf)
        for i in range(self.atoms[0]):
            for j in range(0, self.atoms[1], across):
                data = self.code.registers(ROWS * length)
                for row in range(ROWS):
                    for each in range(across):
                        self._pack(data.view(skip=row * length + each * lanes * size), i, row, j + each)
                line, column = (self.position(i, 0, j)[axis] for axis in self.axes)
                surface.send(message, line, column, (across * lanes, ROWS, 1), data)
                self._loaded.clear()

    def store(self) -> None:
        """Whole aligned rows go as blocks, and anything else element by element, under a mask."""
        window, matrix = self.op.window, self.matrix
        aligned = math.gcd(self.start.divisor, matrix.alignment) >= 4 or window.step != (1, 1)
        whole = matrix.contiguous == self.axes[1] and window.valid[matrix.contiguous] is None and aligned
        across = math.gcd(self.second.together, 256 // (self.context.lanes * matrix.dtype.size)) if whole else 1
        for i in range(self.atoms[0]):
            for j in range(0, self.atoms[1], across):
                for row in range(ROWS):
                    self._store_row(i, row, j, across) if whole else self._store_elements(i, row, j)
                self._loaded.clear()

    def _store_row(self, i: int, row: int, j: int, atoms: int) -> None:
        code, length, position = self.code, self.context.lanes * self.matrix.dtype.size, self.position(i, row, j)
        data = code.registers(atoms * length)
        for each in range(atoms):
            self._pack(data.view(skip=each * length), i, row, j + each)
        address = self.context.integers.address(self.start + self.offset(self.matrix, position), False)
        send = code.send(messages.block("ugm", messages.STORE, atoms * length, code.grf), None, address, data)
        gather.issue(self.context, [send], self._inside(position, self.axes[0]))

    def _store_elements(self, i: int, row: int, j: int) -> None:
        context, position = self.context, self.position(i, row, j, self.context.lane)
        data = self._in_words(self.value(i, row, j))
        lanes = self.offset(self.matrix, self.position(0, 0, 0, context.lane))
        address = context.integers.address(self.start + opaque(lanes), True)
        address = context.integers.advance(address, self.offset(self.matrix, position) - lanes)
        send = self.code.send(messages.scattered("ugm", messages.STORE, self.matrix.dtype.size), None, address, data)
        gather.issue(context, [send], self._inside(position, *self.axes))

    def _inside(self, position: tuple[Expr, Expr], *axes: int) -> Expr:
        window = self.op.window
        conditions = []
        for axis in axes:
            if (valid := window.valid[axis]) is not None:
                conditions.append(position[axis] < valid)
                if window.origin[axis].lo < 0:
                    conditions.append(position[axis] + window.origin[axis] >= 0)
        return all_of(conditions)
