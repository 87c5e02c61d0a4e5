"""What the parts of the selector share while they work on one function: its code, arguments, layouts and registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Level, linear, opaque, substitute, variable
from gemmforge.core.formula import Formula
from gemmforge.core.launch import Argument, argument_places
from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.types import F32, F64, I32, DType
from gemmforge.errors import Refusal
from gemmforge_intel_xe import messages
from gemmforge_intel_xe.chips import DEPTH, ROWS, Chip, opcode, word_bytes
from gemmforge_intel_xe.integers import Integers
from gemmforge_intel_xe.isa import ELEMENTS, GRF, SCALAR, Message, Op, Region

ARGUMENT_BLOCK = 256  # bytes of scalars that are set aside at a time
_MOST_ARGUMENTS = 1024  # bytes: every OpenCL device takes as many
_SCALES: dict[DType, Any] = {F32: "f32", F64: "f64", I32: "i32"}
_COPYING_WAVES = 16  # of a function that realigns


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
        self.team = math.prod(program.strategy.waves)  # the waves of one
        passing = program.threads // self.lanes or _COPYING_WAVES
        self.waves = self.team * program.strategy.teams if program.operands else passing
        self.lane = variable("lane", hi=self.lanes - 1, level=Level.LANE)
        self.wave = variable("wave", hi=self.waves - 1, level=Level.WAVE)
        self.first = int(program.strategy.swap)  # the axis of D along which the atom's first operand has its rows

        self.integers = Integers(program.name, self.chip, self.argument)
        self.code = self.integers.code
        self.header = Region(self.code.program.pinned(GRF, 0), 0, "ud")  # r0, from the thread dispatcher
        self.loop: ir.Loop | None = None  # the one along K, while writing code that runs in each of its trips
        self.order = self.code.program.token()  # keeps fragments' 2D loads between the products that they were among
        self.arguments: list[Argument] = []
        self.argument_blocks: list[Region] = []
        self.variables: dict[Formula, Region] = {}  # of the lanes
        self.renamed = {"thread": self.wave * self.lanes + self.lane}  # variables of expressions, in this chip's terms
        self.staged: dict[ir.Fragment, ir.Window] = {}  # fragments on their way to SLM, and where they came from
        self.cleared: set[Region] = set()  # atoms of sums that are known to be zero
        self._arguments: dict[Expr | str, Region] = {}
        self._registers: dict[Any, Region] = {}
        self.spreads = [self._spread(operand) for operand in program.operands]

    def argument(self, value: Expr | str) -> Region:
        """An integer that the host computes, or one of the call's scales."""
        if value not in self._arguments:
            if isinstance(value, str):
                scale = self.program.problem.scale
                argument, type = Argument(value, _SCALES[scale], value), ELEMENTS[scale.name]
            else:
                argument, type = Argument.integer(value, len(self.arguments)), "q" if value.wide else "d"
            self.arguments.append(argument)
            *_, (offset, size) = argument_places(self.arguments)
            if offset + size > _MOST_ARGUMENTS:
                raise Refusal(f"its arguments take more than {_MOST_ARGUMENTS} bytes")
            if not offset % ARGUMENT_BLOCK:
                scalars = self.code.program.pinned(SCALAR, offset // 4, ARGUMENT_BLOCK // 4)
                self.argument_blocks.append(Region(scalars, stride=0))
            self._arguments[value] = self.argument_blocks[-1].view(type, offset % ARGUMENT_BLOCK)
        return self._arguments[value]

    def own(self, value: Expr) -> Expr:
        """In waves and lanes, which shows what the lanes have in common."""
        return substitute(value, self.renamed)

    def send(self, message: Message, address: Expr, lanes: bool, result: Region | None, data: Region | None) -> Op:
        """To global memory. Messages whose addresses differ by a constant share most of the work for them."""
        address, constant = address.split()
        if self.chip.immediate_offsets and constant % 4 == 0 and 0 < constant <= messages.MOST_OFFSET:
            message, constant = messages.displaced(message, constant), 0
        varying = linear(0, {term: each for term, each in address.terms()[1].items() if term.level == Level.LANE})
        address += opaque(varying) - varying + constant
        return self.code.send(message, result, self.integers.address(address, lanes), data)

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

    def sums(self, fragment: ir.Fragment, first: int, second: int, row: int = 0) -> Region:
        """The sums for these atoms of the two operands: a vector for each row of the first, from `row` on."""
        vector = self.lanes * fragment.dtype.size
        return self.registers((fragment.name, first, second), ROWS * vector).view(
            ELEMENTS[fragment.dtype.name], row * vector, 1
        )

    def atoms(self, shape: tuple[int, int]) -> Iterator[tuple[int, int]]:
        """A wave's, of the first and the second operand, in this much of the tile."""
        first, second = (range(self.spreads[axis].atoms(shape[axis])) for axis in (self.first, 1 - self.first))
        return itertools.product(first, second)

    def layout(self, shape: tuple[int, int]) -> Layout:
        """Of one team's sums. Registers count through the rows of an atom, and then as `atoms` does."""
        layout = Layout.of(thread=[(self.lanes, COLUMN, 1)], register=[(ROWS, ROW, 1)])
        for along, axis in ((COLUMN, 1 - self.first), (ROW, self.first)):
            spread = self.spreads[axis]
            layout = layout.repeat("register", spread.together, along).repeat("thread", spread.waves, along)
            layout = layout.repeat("register", spread.atoms(shape[axis]) // spread.together, along)
        return layout.transposed() if self.first else layout

    def wave_along(self, axis: int) -> Expr:
        """Neighbouring waves share the first operand's rows, as the two threads of a dpasw must."""
        across = self.program.strategy.waves[1 - self.first]
        return self.wave % self.team // across if axis == self.first else self.wave % across

    def place(self, axis: int, offset: Any) -> tuple[Any, Any]:
        """The row and the word, within an atom's depth, at an offset in this wave's image of an operand."""
        return self.spreads[axis].image.coordinates(offset=offset, half=self.wave % 2, wave=self.wave_along(axis))

    def _spread(self, operand: ir.Operand) -> Spread:
        """A wave's atoms lie side by side as far as every part of the tile that the program names stays whole."""
        program, axis, dtype = self.program, operand.axis, operand.matrix.dtype
        first, waves = axis == self.first, program.strategy.waves[axis]
        parts = [op.window.shape[axis] for op in ir.walk(program.body) if isinstance(op, ir.Store | ir.Compute)]
        parts += [(op.a, op.b)[axis].shape[0] for op in ir.walk(program.body) if isinstance(op, ir.Mma)]
        together = math.gcd(*parts) // waves // (ROWS if first else self.lanes)
        halved = first and opcode(program.atom) == "dpasw"
        return Spread(first, self.lanes, dtype.bits, word_bytes(dtype), operand.shape[0], waves, together, halved)
