"""What the parts of the selector share while they work on one function: its code, arguments, layouts and registers."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Level, variable
from gemmforge.core.launch import Argument
from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import MAX_ADDRESS
from gemmforge.core.types import F32, F64, I32, DType
from gemmforge.errors import Refusal
from gemmforge_intel_xe.chips import DEPTH, ROWS, Chip, opcode, word_bytes
from gemmforge_intel_xe.integers import Integers
from gemmforge_intel_xe.isa import ELEMENTS, GRF, SCALAR, Region
from gemmforge_intel_xe.zebin import argument_places

_ARGUMENT_BYTES = 256
_SCALES: dict[DType, Any] = {F32: "f32", F64: "f64", I32: "i32"}
_PASS_WAVES = 16  # of a function that multiplies nothing


@attrs.frozen
class Spread:
    """How one operand's rows go to the waves (hardware threads) and their atoms.

    A wave's *image* is its atoms for one atom's depth of k, as they lie in registers, and in SLM too.
    """

    first: bool  # whether it is the atom's first operand
    lanes: int
    bits: int  # of an element
    word: int  # bytes
    rows: int
    waves: int
    together: int  # a wave's atoms that lie side by side
    halved: bool  # for dpasw, each thread of a fused pair holds half of every atom

    @property
    def height(self) -> int:
        """The rows of an atom."""
        return ROWS if self.first else self.lanes

    @property
    def packed(self) -> int:
        """The elements of a word."""
        return 8 * self.word // self.bits

    @property
    def words(self) -> int:
        """Of an atom's row."""
        return DEPTH // self.word

    @property
    def atom_bytes(self) -> int:
        return self.height * DEPTH >> self.halved

    def atoms(self, rows: int) -> int:
        """How many each wave has in this many rows."""
        return rows // (self.height * self.waves)

    def row(self, wave: Any, atom: int) -> Any:
        """Where one of a wave's atoms starts."""
        return ((atom // self.together * self.waves + wave) * self.together + atom % self.together) * self.height

    @cached_property
    def image(self) -> Layout:
        """Rows by words, over the inputs offset (in words), half and wave."""
        if self.first:
            rows = ROWS >> self.halved
            atom = Layout.of(offset=[(self.words, COLUMN, 1), (rows, ROW, 1)], half=[(ROWS // rows, ROW, rows)])
        else:
            atom = Layout.of(offset=[(self.lanes, ROW, 1), (self.words, COLUMN, 1)], half=[])
        band = atom.repeat("offset", self.together, ROW).repeat("wave", self.waves, ROW)
        return band.repeat("offset", self.atoms(self.rows) // self.together, ROW)


class Context:
    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.chip: Chip = program.target.details
        self.lanes: int = self.chip.lanes
        self.waves = math.prod(program.strategy.waves) if program.operands else _PASS_WAVES
        self.lane = variable("lane", hi=self.lanes - 1, level=Level.LANE)
        self.wave = variable("wave", hi=self.waves - 1, level=Level.WAVE)
        self.first = int(program.strategy.swap)  # the axis of D along which the atom's first operand has its rows

        self.integers = Integers(program.name, self.chip, self.argument)
        self.code = self.integers.code
        self.header = Region(self.code.program.pinned(GRF, 0), 0, "ud")  # r0, from the thread dispatcher
        self.loop: ir.Loop | None = None  # the one along K, while writing code that runs in each of its trips
        self.order = self.code.program.token()  # keeps fragments' 2D loads between the products that they were among
        self.arguments: list[Argument] = []
        self.argument_registers = Region(self.code.program.pinned(SCALAR, 0, _ARGUMENT_BYTES // 4), stride=0)
        self._arguments: dict[Expr | str, Region] = {}
        self._registers: dict[Any, Region] = {}
        self.spreads = [self._spread(operand) for operand in program.operands]

    def argument(self, value: Expr | str) -> Region:
        """An integer that the host computes, or one of the call's scales."""
        if value not in self._arguments:
            if isinstance(value, str):
                scale = self.program.problem.scale
                name, kind, type = value, _SCALES[scale], ELEMENTS[scale.name]
            else:
                name = value.detail if value.op == "variable" else f"derived_{len(self.arguments)}"
                kind, type = ("pointer" if value.hi >= MAX_ADDRESS else "i64", "q") if value.wide else ("i32", "d")
            self.arguments.append(Argument(name, kind, value))
            *_, (offset, size) = argument_places(self.arguments)
            if offset + size > _ARGUMENT_BYTES:
                raise Refusal(f"its arguments take more than {_ARGUMENT_BYTES} bytes")
            self._arguments[value] = self.argument_registers.view(type, offset)
        return self._arguments[value]

    def registers(self, key: Any, length: int) -> Region:
        """The same GRFs each time, since a fragment keeps its value round a loop."""
        if key not in self._registers:
            self._registers[key] = self.code.registers(length)
        return self._registers[key]

    def image_bytes(self, fragment: ir.Fragment) -> int:
        assert fragment.operand
        spread = self.spreads[fragment.operand.axis]
        return spread.atoms(fragment.shape[0]) * spread.atom_bytes

    def image(self, fragment: ir.Fragment) -> Region:
        """A fragment's registers: whole vectors of words."""
        assert fragment.operand
        length = self.image_bytes(fragment)
        return self.registers(fragment, length + -length % (self.lanes * self.spreads[fragment.operand.axis].word))

    @property
    def sums_bytes(self) -> int:
        """Of one atom of the accumulator."""
        return ROWS * self.lanes * self.spreads[0].word

    def sums(self, first: int, second: int) -> Region:
        """The accumulator's atom for these atoms of the two operands: a vector for each row of the first."""
        return self.registers((first, second), self.sums_bytes)

    def wave_along(self, axis: int) -> Expr:
        """Neighbouring waves share the first operand's rows, as the two threads of a dpasw must."""
        across = self.program.strategy.waves[1 - self.first]
        return self.wave // across if axis == self.first else self.wave % across

    def place(self, axis: int, offset: Any) -> tuple[Any, Any]:
        """The row and the word, within an atom's depth, at an offset in this wave's image of an operand."""
        return self.spreads[axis].image.coordinates(offset=offset, half=self.wave % 2, wave=self.wave_along(axis))

    def _spread(self, operand: ir.Operand) -> Spread:
        """A wave's atoms lie side by side as far as every part of the tile that the program names stays whole."""
        program, axis, dtype = self.program, operand.axis, operand.matrix.dtype
        first, waves = axis == self.first, program.strategy.waves[axis]
        parts = [op.window.shape[axis] for op in ir.walk(program.body) if isinstance(op, ir.Store)]
        parts += [(op.a, op.b)[axis].shape[0] for op in ir.walk(program.body) if isinstance(op, ir.Mma)]
        together = math.gcd(*parts) // waves // (ROWS if first else self.lanes)
        halved = first and opcode(program.atom) == "dpasw"
        return Spread(first, self.lanes, dtype.bits, word_bytes(dtype), operand.shape[0], waves, together, halved)
