"""The tile IR: what one workgroup does, in whole tiles. Which lane does what is left to layouts, at selection.

Operands are rows × k, so A is m × k and B is n × k; the accumulator and D are m × n. Conditions and loop bounds are the
same in every lane of a wave. A host-level variable is a kernel argument. `lanes` has the operations on single lanes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from gemmforge.core.expr import Expr, Integer, Level, all_of, select, variable, wrap
from gemmforge.core.formula import Formula
from gemmforge.core.problem import Facts, Problem
from gemmforge.core.strategy import Route, Strategy
from gemmforge.core.target import Atom, Target
from gemmforge.core.types import DType

if TYPE_CHECKING:
    from gemmforge.core.edges import EdgeStrategy

MAX_TILES = (1 << 30) - 1
WORKGROUP = variable("workgroup", hi=MAX_TILES, level=Level.WAVE)
TURN = variable("turn", hi=1, level=Level.WAVE)  # of two sets of waves that take tiles in turn


def team(strategy: Strategy) -> Expr:
    """Of the waves that share out each step's range of k: a wave's number over `waves[0] × waves[1]`."""
    return variable("team", hi=strategy.teams - 1, level=Level.WAVE)


class Layer(NamedTuple):
    """One dimension of a stack of matrices."""

    at: Expr  # which of them
    extent: Expr  # how many; the host knows this,
    stride: Expr  # and the bytes from one to the next, perhaps 0
    name: str = ""


@attrs.frozen(cache_hash=True)
class Scales:
    """An operand's values are (code − zero) × scale. Both matrices are read at the codes' own rows and columns."""

    scale: Matrix | None
    zero: Matrix | None


@attrs.frozen(cache_hash=True)
class Pull:
    """Rows are loaded in vectors of `width` elements, and a partial last one from `by` elements earlier."""

    width: int
    by: Expr


@attrs.frozen(cache_hash=True)
class Matrix:
    """A matrix in global memory.

    In a window its address and extents may be the tile's own, at wave level: in a batch, a group or a part of K.
    """

    name: str
    dtype: DType
    address: Expr
    extents: tuple[Expr, Expr]
    contiguous: int  # the axis whose stride is 1
    pitch: Expr  # the other axis's stride, in elements
    alignment: int  # bytes, of every row's start
    pull: Pull | None = None
    stack: tuple[Layer, ...] = ()  # for copy engines: what `address` has added to `base`, the innermost last
    scales: Scales | None = None  # that an edge strategy which `expands` has to apply
    # Only scales and a formula's loads have these two:
    block: tuple[int, int] = (1, 1)  # rows and columns that share one element; 0 for all
    spacing: Expr = attrs.field(factory=lambda: wrap(1))  # the stride along `contiguous`, in elements

    @property
    def plain(self) -> bool:
        """Whether neighbours along `contiguous` are neighbours in memory, and rows lie `pitch` apart, perhaps 0."""
        return self.block == (1, 1) and self.spacing.constant == 1

    @property
    def base(self) -> Expr:
        """The start of the stack. The host knows it, unless the address was read from an array of pointers."""
        return sum((-layer.at * layer.stride for layer in self.stack), self.address)

    def locate(self, row: Integer, column: Integer) -> Expr:
        """An element's distance from the first, in bytes."""
        if self.block != (1, 1):
            row, column = (wrap(x) // side if side else 0 for x, side in zip((row, column), self.block, strict=True))
        outer, inner = (row, column) if self.contiguous else (column, row)
        return self.dtype.bytes(self.pitch) * outer + self.dtype.bytes(self.spacing * inner)

    def misalignment(self, row: Integer, grain: int) -> Expr:
        """Bytes from the last multiple of `grain` to the start of one of the rows in memory."""
        period = max(grain // self.alignment, 1)
        return (self.address % grain + self.dtype.bytes(self.pitch) % grain * (wrap(row) % period)) % grain


@attrs.frozen(cache_hash=True)
class Window:
    """Element (i, j) of the window is element origin + (i, j) × step of the matrix.

    Along each axis the first `valid` elements lie before the matrix's end: any integer, so perhaps none or more than
    all. None says that all do. The origin is negative only where an edge strategy has moved the tile back.
    """

    matrix: Matrix
    origin: tuple[Expr, Expr]
    shape: tuple[int, int]
    valid: tuple[Expr | None, Expr | None]
    step: tuple[int, int] = (1, 1)

    def position(self, row: Integer, column: Integer) -> tuple[Expr, Expr]:
        return self.origin[0] + row * self.step[0], self.origin[1] + column * self.step[1]

    def inside(self, row: Integer, column: Integer) -> Expr:
        before_end = (wrap(x) < n for x, n in zip((row, column), self.valid, strict=True) if n is not None)
        after_start = (
            x >= 0 for x, origin in zip(self.position(row, column), self.origin, strict=True) if origin.lo < 0
        )
        return all_of([*before_end, *after_start])

    def pulled(self, start: Integer) -> Expr:
        """Elements by which the vector that starts here along the contiguous axis is moved back."""
        pull, valid = self.matrix.pull, self.valid[self.matrix.contiguous]
        return wrap(0) if pull is None or valid is None else select(valid - pull.width < start, pull.by, 0)

    def part(self, origin: tuple[Integer, Integer], shape: tuple[int, int]) -> Window:
        rows, columns = (None if valid is None else valid - x for valid, x in zip(self.valid, origin, strict=True))
        return Window(self.matrix, self.position(*origin), shape, (rows, columns), self.step)


@attrs.frozen(cache_hash=True)
class Operand:
    """A or B on its way to the matrix unit. Unless its route avoids shared memory, each slot holds a `shape` of it."""

    name: str
    axis: int  # of the accumulator that its rows run along
    matrix: Matrix
    shape: tuple[int, int]
    route: Route
    edge: EdgeStrategy
    step: int = 1  # between the rows of one tile
    grain: int = 0  # bytes: its range of k starts back at a multiple of this, so perhaps before column 0

    @property
    def scales(self) -> Scales | None:
        """For their types and blocks: a window's matrix has those of its own tile."""
        return self.matrix.scales

    @property
    def k_major(self) -> bool:
        return self.matrix.contiguous == 1


@attrs.frozen(cache_hash=True)
class Slot:
    """A place in the ring. `lap` is the parity of the times that its owner has gone round."""

    index: Expr
    lap: Expr = attrs.field(factory=lambda: wrap(0))


@attrs.frozen(cache_hash=True)
class View:
    """Part of an operand's tile in a slot, and the window that was copied there."""

    operand: Operand
    slot: Slot
    origin: tuple[int, int]
    shape: tuple[int, int]
    source: Window | None = None  # for edge strategies whose arrangement in the slot depends on the addresses
    skip: Expr = attrs.field(factory=lambda: wrap(0))  # columns that the wave's team adds to `origin`: whole granules


@attrs.frozen(cache_hash=True)
class Fragment:
    """A tile in registers, spread over the waves. It can be written again, and keeps its value round a loop."""

    name: str
    dtype: DType
    shape: tuple[int, int]
    operand: Operand | None = None  # None: laid out as the accumulator


class Op:
    """The base of the operations."""

    __slots__ = ()


class Computing(Op):
    """The base of those that hold formulas, which `State.emit` spells in the target's operations."""

    __slots__ = ()


Block = tuple[Op, ...]


@attrs.frozen
class Assign(Op):
    """Gives a wave-level variable a value. Expressions that mention it mean its value when their operation runs."""

    variable: Expr
    value: Expr


@attrs.frozen
class Loop(Op):
    """for variable in range(start, stop, step); the body changes none of the four."""

    variable: Expr
    start: Expr
    stop: Expr
    step: Expr
    body: Block


@attrs.frozen
class If(Op):
    condition: Expr
    then: Block
    otherwise: Block = ()


@attrs.frozen
class Roles(Op):
    """Runs `producer` on one more wave, beside `consumer` on those that multiply, of each TURN."""

    producer: Block
    consumer: Block


@attrs.frozen
class Note(Op):
    """A comment in the assembly."""

    text: str


@attrs.frozen
class Acquire(Op):
    """Waits until every wave has released what the slot held."""

    slot: Slot


@attrs.frozen
class Commit(Op):
    """Ends the copies and writes into an acquired slot."""

    slot: Slot


@attrs.frozen
class Wait(Op):
    """Waits until all that was committed to the slot, by every wave, has landed."""

    slot: Slot
    younger: int = 0  # at least this many commits have followed the slot's; they may stay in flight


@attrs.frozen
class Release(Op):
    """Says that this wave's reads of the slot are over."""

    slot: Slot


@attrs.frozen
class Handover(Op):
    """Lets the other TURN's waves go on to the ring's next slots."""


@attrs.frozen
class Takeover(Op):
    """Waits for their Handover."""


@attrs.frozen
class Copy(Op):
    """Starts loading a window through the operand's edge strategy.

    What lies outside the matrix arrives as zeros if that strategy `zero_fills`, and as anything at all otherwise; so do
    the elements before the start of a row, always. An edge strategy that `halves` may be given half the rows of a tile.
    """

    operand: Operand
    source: Window
    destination: View | Fragment


@attrs.frozen
class Prefetch(Op):
    """Asks for a window's valid part to be brought into a cache. The waves share the work, and nothing waits for it."""

    operand: Operand
    source: Window
    nearest: bool  # the compute unit's own cache, rather than the last level


@attrs.frozen
class Warm(Op):
    """Touches the pages of a matrix, so that their addresses are translated before a load needs them.

    The workgroups share the work, and nothing waits for it.
    """

    matrix: Matrix


@attrs.frozen
class Write(Op):
    """Puts what a Copy brought into registers in its slot."""

    source: Fragment
    destination: View


@attrs.frozen
class Clear(Op):
    """Zeroes the first few `columns` of views that have landed. All multiplying waves take part."""

    views: tuple[View, ...]
    columns: Expr


@attrs.frozen
class Read(Op):
    source: View
    destination: Fragment


@attrs.frozen
class Mask(Op):
    """Zeroes a fragment's columns from `valid` on."""

    fragment: Fragment
    valid: Expr


@attrs.frozen
class Zero(Op):
    fragment: Fragment


@attrs.frozen
class Mma(Op):
    """accumulator[origin onward] = a @ b.T + (what it held, if `accumulate`; always 1 for a synchronous atom)."""

    accumulator: Fragment
    origin: tuple[int, int]
    a: Fragment | View
    b: Fragment | View
    accumulate: Expr
    wanted: Expr | None = None  # the accumulator's rows that are of use; the others may be left as they are


@attrs.frozen
class Retire(Op):
    """Waits until at most the last `pending` asynchronous Mma operations are unfinished."""

    pending: int


@attrs.frozen
class Shift(Op):
    """Moves the `width` sums from `start` along an axis down `by` places, undoing a Pull. The last become anything."""

    accumulator: Fragment
    axis: int
    start: Expr  # a multiple of `width`
    width: int
    by: Expr


@attrs.frozen
class Compute(Computing):
    """destination = formula(source), rounded to its type. `window` places the tile for the formula's loads."""

    formula: Formula
    source: Fragment
    window: Window
    destination: Fragment


@attrs.frozen
class Store(Computing):
    """Writes formula(source[origin onward]), rounded to the matrix's type, to the valid part of the window.

    For a type of 8 bits the formula gives the code itself, as an i32.
    """

    formula: Formula
    source: Fragment
    origin: tuple[int, int]
    window: Window
    edge: EdgeStrategy


@attrs.frozen
class Transfer(Op):
    """Copies the valid part of a window, at any alignment, to one of the same shape in aligned scratch memory.

    The source has contiguous rows, and so has the destination unless the target offers `adapters.Transpose`. The rest
    of the last vector of a destination's row or column may be overwritten with anything.
    """

    source: Window
    destination: Window


@attrs.frozen
class Reduce(Computing):
    """result = formula(the sum, in order, of `count` matrices like `partials` that lie `size` bytes apart).

    It covers this many of their 16-byte vectors, counted from the start of each. Their rows' padding is undefined.
    Only a target with "reduce" among its `operations` is given this, in place of a pass of lane operations.
    """

    formula: Formula
    partials: Matrix
    count: Expr
    size: Expr
    start: Expr
    vectors: int
    result: Matrix


@attrs.frozen(eq=False)
class Program:
    """One device function. One without operands is a pass before or after the GEMM, which uses no ring and no atom."""

    name: str
    target: Target
    problem: Problem
    facts: Facts
    strategy: Strategy
    grid: Expr
    body: Block
    operands: tuple[Operand, ...] = ()
    threads: int = 0  # of a pass of lane operations, which has no use for the strategy; 0 for any other program
    scratch: int = 0  # bytes of shared memory for lane operations, aligned to 16
    # Names of a call that stand for something else in this program, such as an operand's copy in the workspace.
    bindings: Mapping[str, Expr] = attrs.Factory(dict)

    @property
    def atom(self) -> Atom:
        return self.target.atom(self.strategy.atom)


def walk(block: Block) -> Iterator[Any]:
    """Every operation of a block, nested ones too, in the order of the text."""
    for op in block:
        yield op
        match op:
            case Loop():
                yield from walk(op.body)
            case If():
                yield from walk(op.then + op.otherwise)
            case Roles():
                yield from walk(op.producer + op.consumer)


def assigned(block: Block) -> frozenset[str]:
    """The names of the variables that a block changes."""
    return frozenset(op.variable.detail for op in walk(block) if hasattr(op, "variable"))
