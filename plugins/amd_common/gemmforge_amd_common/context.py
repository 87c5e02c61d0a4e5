"""What the parts of the selector share while they work on one function: its code, arguments, layouts and LDS ring."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Level, variable
from gemmforge.core.launch import Argument
from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import MAX_ADDRESS, VECTOR
from gemmforge.core.target import Atom, CopyAtom, Target
from gemmforge.errors import Refusal
from gemmforge.machine.program import Register
from gemmforge_amd_common import tiling
from gemmforge_amd_common.codeobject import argument_places
from gemmforge_amd_common.integers import Integers
from gemmforge_amd_common.isa import LDS_OFFSETS, SGPR, VGPR, Dialect
from gemmforge_amd_common.products import Product

T = TypeVar("T")

COPIES, READS = "copies", "reads"  # series of memory operations: into the ring, and out of it
_ARGUMENTS = (4, 64)  # the first SGPR that holds arguments, and how many may
_PASS_THREADS = 256  # of a function that multiplies nothing


@attrs.frozen
class Features:
    """What the selector asks of an AMD target's `details`."""

    dialect: Dialect
    banks: tiling.Banks
    rounds_to_bf16: bool  # has v_cvt_pk_bf16_f32

    def modifiers(self, atom: Atom) -> str:
        """What follows the operands of an atom's instruction."""
        return ""

    def sum_bits(self, atom: Atom) -> int:
        """How far apart a lane's sums lie in the atom's registers."""
        return atom.types[2].bits


def transposing_read(target: Target, atom: Atom) -> CopyAtom | None:
    """The read that trades elements of the atom's size between lanes, as the matrix unit wants them."""
    reads = (copy for copy in target.copies if copy.fetched and not atom.vector)
    return next((each for each in reads if each.fetched.size("register") == atom.types[0].elements(each.width)), None)  # type: ignore[union-attr]


def direct_load(target: Target, alignment: int) -> CopyAtom | None:
    """The widest load into LDS that rows of this alignment allow."""
    loads = (copy for copy in target.copies if copy.destination == "shared" and copy.width <= alignment)
    return max(loads, key=lambda copy: copy.width, default=None)


class Element(NamedTuple):
    """Where one number lies: its one part or its real and imaginary ones, and a 16-bit number's place in its word."""

    parts: tuple[Register, ...]
    byte: int = 0


class Storage(NamedTuple):
    """One operand's tile in a slot."""

    spread: tiling.Spread
    fragments: Layout  # what the atoms take
    reads: Layout  # what lanes address to get that
    transposing: CopyAtom | None
    layout: Layout  # in LDS
    start: int  # bytes into the slot


class Context:
    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.features: Features = program.target.details
        self.lanes = self.features.dialect.wave_size
        self.threads = self.lanes * math.prod(program.strategy.waves) if program.operands else _PASS_THREADS
        self.thread = variable("thread", hi=self.threads - 1, level=Level.LANE)
        self.wave = variable("wave", hi=self.threads // self.lanes - 1, level=Level.WAVE)

        self.integers = Integers(program.name, self.features.dialect, self.argument)
        self.code = self.integers.code
        self.arguments: list[Argument] = []
        self.argument_registers = self.code.program.pinned(SGPR, *_ARGUMENTS)
        self._arguments: dict[Expr | str, Register] = {}
        self._remembered: dict[Any, Any] = {}

        # Tokens. Reads of the ring follow `landed`, writes to it follow `free`; commits and waits keep `order`.
        self.landed, self.free, self.order = (self.code.program.token() for _ in range(3))
        self.slot_bytes = 0
        self.storage: dict[str, Storage] = {}
        for operand in program.operands:
            storage = self.storage[operand.name] = self._storage(operand, self.slot_bytes)
            self.slot_bytes += storage.layout.size("offset") * operand.matrix.dtype.bits // 8

    def argument(self, value: Expr | str) -> Register:
        """The SGPRs of an integer that the host computes, or of one of the call's scales."""
        if value not in self._arguments:
            if isinstance(value, str):
                self.arguments.append(Argument(value, self.program.problem.scale.part.name, value))  # type: ignore[arg-type]
            else:
                name = value.detail if value.op == "variable" else f"derived_{len(self.arguments)}"
                wide = "pointer" if value.hi >= MAX_ADDRESS else "i64"
                self.arguments.append(Argument(name, wide if value.wide else "i32", value))  # type: ignore[arg-type]
            *_, (offset, size) = argument_places(self.arguments)
            if offset + size > 4 * self.argument_registers.size:
                raise Refusal("its arguments do not fit the scalar registers")
            self._arguments[value] = self.argument_registers[offset // 4 : (offset + size) // 4]
        return self._arguments[value]

    def remembered(self, key: Any, make: Callable[[], T]) -> T:
        """For what is costly to derive and emits no code."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return cast(T, self._remembered[key])

    def families(
        self, where: Callable[[Any, Any], Sequence[Any]], indices: Sequence[Any]
    ) -> Iterator[tuple[tuple[Expr, ...], tuple[int, ...]]]:
        return tiling.families(where, indices, self.thread, self.threads)

    def wave_along(self, thread: Any, axis: int) -> Any:
        """A thread's wave, counted along m or n."""
        wave, down = thread // self.lanes, self.program.strategy.waves[0]
        return wave // down if axis else wave % down

    def lds_address(self, view: ir.View, offset: Expr, more: int) -> tuple[Register, str]:
        """The address register and offset modifier of the element `offset + more` of an operand's tile."""
        dtype, start = view.operand.matrix.dtype, self.storage[view.operand.name].start
        address, constant = (dtype.bytes(offset) + start + view.slot.index * self.slot_bytes).split()
        constant += dtype.bytes(more)
        # The register takes what the field cannot; a swizzle may leave either part negative.
        field = constant % LDS_OFFSETS if constant >= 0 else 0
        if view.slot.index.op == "const":
            return self.integers.vector(address + constant - field), f"offset:{field}" * bool(field)
        moving = view.slot.index * self.slot_bytes
        still = address - moving + constant - field
        register = self.integers.shared(
            (still, moving),
            still.variables | moving.variables,
            lambda: self.code.vector("v_add_u32", self.integers.word(moving), self.integers.vector(still)),
        )
        return register, f"offset:{field}" * bool(field)

    @property
    def first(self) -> int:
        """The axis of D along which the atom's first operand has its rows."""
        return int(self.program.strategy.swap)

    @cached_property
    def accumulator_layout(self) -> Layout:
        """Over D's axes."""
        first, second = (self.storage[name].spread for name in "ab"[:: -1 if self.first else 1])
        layout = tiling.accumulator_layout(first, second)
        return layout.transposed() if self.first else layout

    @cached_property
    def accumulators(self) -> dict[tuple[int, int], Register]:
        """By the number of the atom along m and along n."""
        atom = self.program.atom
        size = atom.accumulator.size("register") * self.sum_bits // 32
        files = (VGPR,) if atom.vector else self.features.dialect.accumulator_files
        down, across = (each.spread.atoms(0, each.spread.rows) for each in self.storage.values())
        return {(i, j): self.code.program.register(files, size, size) for i in down for j in across}

    @cached_property
    def product(self) -> Product:
        atom = self.program.atom
        return atom.details or Product(atom.name.partition(".")[0], self.features.modifiers(atom))

    @cached_property
    def sum_bits(self) -> int:
        atom = self.program.atom
        return atom.types[2].bits if atom.vector else self.features.sum_bits(atom)

    @property
    def accumulator_inputs(self) -> tuple[str, ...]:
        """The inputs of `accumulator_layout` that count atoms along m and along n."""
        return ("first", "second")[:: -1 if self.first else 1]

    def sum(self, i: int, j: int, index: int) -> Element:
        """One of a lane's sums in an atom."""
        count, size = self._site
        site, within = divmod(index, count)
        parts = self.sum_bits // size
        starts = [((site * parts + part) * count + within) * size for part in range(parts)]
        words = tuple(self.accumulators[i, j][start // 32 : -(-(start + size) // 32)] for start in starts)
        return Element(words, starts[0] % 32 // 8)

    @cached_property
    def _site(self) -> tuple[int, int]:
        """The sums of one instruction, and the bits of each part of a sum."""
        atom = self.program.atom
        return self.product.sums(atom), self.sum_bits // (1 + atom.types[2].complex)

    def _storage(self, operand: ir.Operand, start: int) -> Storage:
        program, (rows, depth) = self.program, operand.shape
        transposing = None if operand.k_major else transposing_read(program.target, program.atom)
        spread = tiling.Spread(program.atom, rows, program.strategy.waves[operand.axis], side=operand.axis ^ self.first)
        dealt = attrs.evolve(spread, hands=max(2, VECTOR // (spread.run * program.problem.d.size)))
        # Dealing would halve the bytes that a transposing read takes from each vector, and so its banks.
        if operand.axis == self.first and not transposing and self._can_deal(dealt):
            spread = dealt
        fragments = spread.fragments(depth)
        reads = tiling.fetched_by(transposing, fragments) if transposing else fragments
        inner = ROW if transposing else COLUMN
        arrange = operand.edge.arrange  # type: ignore[attr-defined]
        layout = arrange(reads, inner, operand.matrix.dtype, self.features.banks)
        return Storage(spread, fragments, reads, transposing, layout, start)

    def _can_deal(self, spread: tiling.Spread) -> bool:
        """Whether it widens the stores, and every sub-tile that the program names is still whole atoms."""
        sizes = []
        for op in ir.walk(self.program.body):
            if isinstance(op, ir.Store):
                matrix = op.window.matrix
                if matrix.contiguous != self.first or spread.run * matrix.dtype.size >= VECTOR:
                    return False
                sizes.append(op.window.shape[self.first])
            elif isinstance(op, ir.Mma):
                sizes.append((op.a, op.b)[self.first].shape[0])
        return math.gcd(*sizes) % spread.grain == 0
