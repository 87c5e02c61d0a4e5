"""What the parts of the selector share while they work on one function: its code, arguments, layouts and LDS ring."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Level, evaluate, variable
from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import VECTOR
from gemmforge.core.scaling import promotion
from gemmforge.core.target import Atom, CopyAtom, Target
from gemmforge.core.types import U8, DType
from gemmforge.errors import Refusal
from gemmforge.machine.program import Register
from gemmforge_amd_common import tiling
from gemmforge_amd_common.integers import Integers
from gemmforge_amd_common.isa import LDS_OFFSETS, VGPR, Dialect
from gemmforge_amd_common.products import Product
from gemmforge_amd_common.scales import Patch, parts

T = TypeVar("T")

COPIES, READS = "copies", "reads"  # series of memory operations: into the ring, and out of it
_KEPT_BESIDE_SCALES = 12  # words of arguments
_PASS_THREADS = 256  # of a function that multiplies nothing


@attrs.frozen
class Features:
    """What the selector asks of an AMD target's `details`."""

    dialect: Dialect
    banks: tiling.Banks
    rounds_to_bf16: bool  # has v_cvt_pk_bf16_f32
    converts: int = attrs.field(default=0, kw_only=True)  # fp4 or fp8 codes that one instruction widens and scales
    lds_halves: int = attrs.field(default=1, kw_only=True)  # of a unit, each as large as a workgroup's limit
    packs_bf16: bool = attrs.field(default=False, kw_only=True)  # has v_pk_mul_bf16 and v_pk_fma_bf16

    def modifiers(self, atom: Atom) -> str:
        """What follows the operands of an atom's instruction."""
        return ""

    def sum_bits(self, atom: Atom) -> int:
        """How far apart a lane's sums lie in the atom's registers."""
        return atom.types[2].bits


def transposing_read(target: Target, atom: Atom, dtype: DType) -> CopyAtom | None:
    """The read that trades elements of this size between lanes, as the matrix unit wants them."""
    reads = (copy for copy in target.copies if copy.fetched and not atom.vector)
    return next((each for each in reads if each.fetched.size("register") == dtype.elements(each.width)), None)  # type: ignore[union-attr]


def direct_load(target: Target, alignment: int) -> CopyAtom | None:
    """The widest load into LDS that rows of this alignment allow. Edges rely on the zeros that it writes."""
    loads = (copy for copy in target.copies if copy.destination == "shared" and copy.out_of_range == "zero")
    return max((copy for copy in loads if copy.width <= alignment), key=lambda copy: copy.width, default=None)


class Element(NamedTuple):
    """Where one number lies: its one part or its real and imaginary ones, and a 16-bit number's place in its word."""

    parts: tuple[Register, ...]
    byte: int = 0


class Storage(NamedTuple):
    """One operand's tile in a slot."""

    spread: tiling.Spread
    fragments: Layout  # what the atoms take
    dtype: DType  # in which `reads` and `layout` count: the operand's, or bytes if its elements share them
    reads: Layout  # what lanes address to get that
    transposing: CopyAtom | None
    layout: Layout  # in LDS
    start: int  # bytes into the slot
    patches: tuple[Patch, ...]  # its scales and zero points, which follow it

    @property
    def end(self) -> int:
        return self.patches[-1].end if self.patches else self.start + self.dtype.bytes(self.layout.size("offset"))

    @property
    def width(self) -> int:
        """Bytes of one read."""
        return self.transposing.width if self.transposing else tiling.read_width(self.reads, COLUMN, self.dtype)


class Context:
    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.features: Features = program.target.details
        self.lanes = self.features.dialect.wave_size
        waves = math.prod(program.strategy.waves) * program.strategy.teams
        self.threads = self.lanes * waves if program.operands else program.threads or _PASS_THREADS
        self.thread = variable("thread", hi=self.threads - 1, level=Level.LANE)
        self.wave = variable("wave", hi=self.threads // self.lanes - 1, level=Level.WAVE)

        self.integers = Integers(program.name, self.features.dialect)
        self.code = self.integers.code
        self._remembered: dict[Any, Any] = {}

        # Tokens. Reads of the ring follow `landed`, writes to it follow `free`; commits and waits keep `order`.
        self.landed, self.free, self.order = (self.code.program.token() for _ in range(3))
        # A transpose follows the operand before it into LDS. Hoisted, it would wait for the last trip's last loads.
        self.written = self.code.program.token()
        self.slot_bytes = 0
        self.storage: dict[str, Storage] = {}
        for operand in program.operands:
            self.storage[operand.name] = self._storage(operand, self.slot_bytes)
            self.slot_bytes = self.storage[operand.name].end
            self._spare_scalars(operand.matrix)

    def _spare_scalars(self, matrix: ir.Matrix) -> None:
        """Scales leave few SGPRs, so most arguments, and all that is derived from these, wait for their use."""
        for each in parts(matrix).values():
            self.integers.kernargs.kept = _KEPT_BESIDE_SCALES
            for value in (each.address, each.pitch, matrix.pitch, matrix.extents[1], self.wave):
                self.integers.kernargs.passing |= value.variables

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
        wave, (down, across) = thread // self.lanes, self.program.strategy.waves
        return wave // down % across if axis else wave % down

    def copied(self, operand: ir.Operand) -> tuple[int, int]:
        """What one Copy brings of an operand's tile: all, or half the rows."""
        copies = (op for op in ir.walk(self.program.body) if isinstance(op, ir.Copy) and op.operand == operand)
        return next((op.source.shape for op in copies), operand.shape)

    def lds_address(self, view: ir.View, offset: Expr, more: int) -> tuple[Register, str]:
        """The address register and offset modifier of the element `offset + more` of an operand's tile."""
        storage = self.storage[view.operand.name]
        return self.slot_address(view.slot, storage.dtype.bytes(offset + more) + storage.start)

    def slot_address(self, slot: ir.Slot, byte: Expr) -> tuple[Register, str]:
        """The same for any byte of a slot."""
        address, constant = (byte + slot.index * self.slot_bytes).split()
        # The register takes what the field cannot; a swizzle may leave either part negative.
        field = constant % LDS_OFFSETS if constant >= 0 else 0
        if slot.index.op == "const":
            return self.integers.vector(address + constant - field), f"offset:{field}" * bool(field)
        moving = slot.index * self.slot_bytes
        still = address - moving + constant - field
        register = self.integers.shared(
            (still, moving),
            still.variables | moving.variables,
            lambda: self.code.vector("v_add_u32", self.integers.word(moving), self.integers.vector(still)),
        )
        return register, f"offset:{field}" * bool(field)

    def read_slot(self, name: str, result: Register, address: Register, modifiers: str) -> None:
        self.code.emit(name, result, address, modifiers=modifiers, reads=[self.landed]).joins = READS

    def skipped(self, view: ir.View, thread: Any) -> Any:
        """The columns that a view skips, by the thread's number rather than by its team."""
        team = thread // (self.lanes * math.prod(self.program.strategy.waves))
        return team * evaluate(view.skip, {"team": 1})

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
        files = (VGPR,) if atom.vector or atom.float_scales else self.features.dialect.accumulator_files
        down, across = (each.spread.atoms(0, each.spread.rows) for each in self.storage.values())
        if promotion(self.program.problem) and len(down) * len(across) * size <= VGPR.count // 4:
            files = (VGPR,)  # where the vector unit reaches them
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
        program, (rows, depth), dtype = self.program, operand.shape, operand.matrix.dtype
        transposing = None if operand.k_major else transposing_read(program.target, program.atom, dtype)
        spread = tiling.Spread(program.atom, rows, program.strategy.waves[operand.axis], side=operand.axis ^ self.first)
        dealt = attrs.evolve(spread, hands=max(2, VECTOR // (spread.run * program.problem.d.size)))
        # Dealing would halve the bytes that a transposing read takes from each vector, and so its banks.
        if operand.axis == self.first and not transposing and self._can_deal(dealt):
            spread = dealt
        fragments = spread.fragments(depth)
        copied, unit = attrs.evolve(spread, rows=self.copied(operand)[0]), dtype if dtype.packing == 1 else U8

        def addressed(spread: tiling.Spread) -> Layout:
            reads = tiling.fetched_by(transposing, spread.fragments(depth)) if transposing else spread.fragments(depth)
            return reads if unit == dtype else tiling.in_bytes(reads, dtype)

        edge: Any = operand.edge
        stacked = copied if edge.stacks_halves else spread
        layout = edge.arrange(addressed(stacked), ROW if transposing else COLUMN, unit, self.features.banks)
        if stacked.rows < rows:
            if layout.swizzle and layout.size("offset") % (layout.swizzle.source * layout.swizzle.size):
                raise Refusal(f"half of a tile of {rows} rows is less than its swizzle's period")
            layout = layout.repeat("offset", 2, ROW)
        storage = Storage(spread, fragments, unit, addressed(spread), transposing, layout, start, ())
        for part, matrix in parts(operand.matrix).items():
            patch = edge.patch(part, matrix, copied, operand.shape, self.threads, storage.end)
            storage = storage._replace(patches=(*storage.patches, patch))
        return storage

    def _can_deal(self, spread: tiling.Spread) -> bool:
        """Whether it widens the stores, and every sub-tile that the program names is still whole atoms."""
        sizes = []
        for op in ir.walk(self.program.body):
            if isinstance(op, ir.Store):
                matrix = op.window.matrix
                if matrix.contiguous != self.first or spread.run * matrix.dtype.size >= VECTOR:
                    return False
                sizes.append(op.window.shape[self.first])
            elif isinstance(op, ir.Compute):
                sizes.append(op.window.shape[self.first])
            elif isinstance(op, ir.Copy) and op.operand.axis == self.first:
                sizes.append(op.source.shape[0])
            elif isinstance(op, ir.Mma):
                sizes.append((op.a, op.b)[self.first].shape[0])
        return math.gcd(*sizes) % spread.grain == 0 and spread.run * self.program.problem.d.size < VECTOR
