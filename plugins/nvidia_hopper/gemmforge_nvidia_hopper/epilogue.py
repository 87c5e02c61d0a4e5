"""Evaluates a formula on the accumulator's registers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, wrap
from gemmforge.core.formula import ACCUMULATOR, Formula
from gemmforge.core.types import F32, DType
from gemmforge_nvidia_hopper.ptx import KINDS, Register, Writer, access_type

if TYPE_CHECKING:
    from gemmforge_nvidia_hopper.selector import Selector


class Epilogue:
    """`window` places the whole tile, for the formula's loads."""

    def __init__(
        self, selector: Selector, formula: Formula, source: ir.Fragment, window: ir.Window, dtype: DType
    ) -> None:
        self.writer, self.formula, self.window, self.dtype = selector.writer, formula, window, dtype
        self.source, self.finished = selector.registers(source), formula == ACCUMULATOR and source.dtype == dtype
        self.layout, self.scale = selector.accumulator_layout, selector.program.problem.scale
        self.own = self.layout.coordinates(wave=selector.wave, lane=selector.lane)
        self.loaded: dict[Expr, list[Register]] = {}

    def words(self, elements: range) -> list[Register]:
        """These elements of the result, packed."""
        packed = 4 // self.dtype.size
        if self.finished:
            return self.source[elements.start // packed : elements.stop // packed]
        if packed == 1:
            return [self._value(element) for element in elements]
        pairs = ((self._value(element), self._value(element + 1)) for element in elements[::2])
        return [self.writer.make(f"cvt.rn.{self.dtype}x2.f32", high, low) for low, high in pairs]

    def element(self, element: int) -> Register:
        """One element of the result, in a register of its own size."""
        return convert(self.writer, self._value(element), self.scale, self.dtype)

    def _value(self, element: int) -> Register:
        return evaluate(self.writer, self.formula, self.source[element], lambda matrix: self._load(matrix, element))

    def _load(self, matrix: ir.Matrix, element: int) -> Register:
        """Each address is loaded once, and two neighbours together where they are aligned."""
        writer, window, size = self.writer, self.window, matrix.dtype.size
        count = 2 if self.layout.run("register", matrix.contiguous) > 1 and matrix.alignment >= 2 * size else 1
        row, column = (
            own + more
            for own, more in zip(self.own, self.layout.coordinates(register=element // count * count), strict=True)
        )
        address = matrix.address + matrix.locate(*window.position(row, column))
        if address not in self.loaded:
            if matrix.pitch.constant == 0:  # one row serves all
                window = attrs.evolve(window, origin=(wrap(0), window.origin[1]), valid=(None, window.valid[1]))
            self.loaded[address] = load(writer, matrix, address, window.inside(row, column), count, self.scale)
        return self.loaded[address][element % count]


def evaluate(
    writer: Writer, formula: Formula, accumulator: Register, load: Callable[[ir.Matrix], Register]
) -> Register:
    bits = 64 if accumulator.kind == "b64" else 32

    def visit(node: Formula, args: list[Any]) -> Any:
        match node.op:
            case "accumulator":
                return accumulator
            case "scalar":
                return writer.scalar(node.detail, bits)
            case "load":
                return load(node.detail)
        return writer.make(f"{node.op}.rn.f{bits}", *args, kind=KINDS[bits])

    result: Register = formula.fold(visit)
    return result


def load(
    writer: Writer, matrix: ir.Matrix, address: Expr, wanted: Expr, count: int, dtype: DType = F32
) -> list[Register]:
    """One or two neighbouring elements as `dtype`; zeros where they are not wanted."""
    bits, guard = matrix.dtype.bits, writer.guard(wanted)
    raw = [writer.make(f"mov.b{bits}", 0, kind=KINDS[bits]) for _ in range(count)]
    writer.emit(f"ld.global.{access_type(raw)}", raw, writer.address(address, 64), guard=guard)
    return [convert(writer, each, matrix.dtype, dtype) for each in raw]


def convert(writer: Writer, value: Register, source: DType, dtype: DType) -> Register:
    opcode = f"cvt{'.rn' * (dtype.bits < source.bits)}.{dtype}.{source}"
    return value if source == dtype else writer.make(opcode, value, kind=KINDS[dtype.bits])
