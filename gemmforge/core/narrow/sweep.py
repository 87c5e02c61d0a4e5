"""How a pass goes over a stack of matrices: a team of lanes for each block, and a piece of a row for each lane."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from gemmforge.core import formula, ir, lanes
from gemmforge.core.expr import (
    Expr,
    Integer,
    all_of,
    argument,
    bounded,
    ceil_div,
    equal,
    maximum,
    minimum,
    next_power_of_two,
    wrap,
)
from gemmforge.core.formula import Formula, apply, narrow, widen
from gemmforge.core.lanes import MAX_MASK, PASS_THREADS
from gemmforge.core.problem import VECTOR
from gemmforge.core.state import State
from gemmforge.core.types import DType
from gemmforge.errors import Refusal

PIECE = 8  # elements: of any type they fill whole bytes
NEIGHBOURS = MAX_MASK + 1  # lanes that can exchange their values
_SPAN = 32  # lanes along the contiguous dimension, where a workgroup has several teams
_UNROLLED = 4  # pieces that a lane loads at a time, at most
ELEMENTWISE = (1, NEIGHBOURS * _UNROLLED * PIECE)  # the block of a pass that combines nothing
Read = TypeVar("Read")


def number(word: Formula, dtype: DType) -> Formula:
    """The element whose bits are at the bottom of a word."""
    return widen(word, dtype) if dtype.bits < 32 else word if dtype.integer else word.bits


def code(value: Formula, dtype: DType) -> Formula:
    return narrow(value, dtype) if dtype.bits < 32 else lanes.pack([value], dtype)[0]


class Piece(NamedTuple):
    """A lane's `size` elements from (row, column) on, which exist if `guard` is 1: all of them, or as far as `end`."""

    row: Expr
    column: Expr
    size: int
    guard: Expr
    end: Expr | None

    def inside(self, element: int) -> Expr:
        return self.guard if self.end is None else self.guard & (self.column + element < self.end)

    def _accesses(self, matrix: ir.Matrix) -> tuple[int, list[tuple[Expr, Expr]]]:
        """The bytes that one moves, and each one's address and guard."""
        dtype, start = matrix.dtype, matrix.address + matrix.locate(self.row, self.column)
        if not (matrix.contiguous and matrix.plain):
            places = (matrix.address + matrix.locate(self.row, self.column + each) for each in range(self.size))
            return dtype.size, [(address, self.inside(each)) for each, address in enumerate(places)]
        total = dtype.bytes(self.size)
        size = math.gcd(total, matrix.alignment, VECTOR) if self.end is None else dtype.size
        return size, [(start + at, self.inside(dtype.elements(at))) for at in range(0, total, size)]

    def read(self, state: State, matrix: ir.Matrix) -> list[Formula]:
        """A word for each element, with its code at the bottom. Bytes outside the matrix count as 0."""
        if matrix.dtype.bits > 32:
            raise Refusal(f"a pass reads elements of up to 32 bits, not {matrix.dtype}")
        if self.size > 1 and not matrix.block[1] % self.size:  # they share one
            return self._replace(size=1).read(state, matrix) * self.size
        (size, accesses), bits = self._accesses(matrix), matrix.dtype.bits
        words = [word for address, guard in accesses for word in lanes.fetch_words(state, address, size, guard)]
        width, codes = 8 * min(size, 4), []
        for word, bit in (divmod(each * bits, width) for each in range(self.size)):
            low = apply("shr", words[word], bit) if bit else words[word]
            codes.append(low | words[word + 1] << width - bit if bit + bits > width else low)
        return codes

    def numbers(self, state: State, matrix: ir.Matrix) -> list[Formula]:
        return [number(word, matrix.dtype) for word in self.read(state, matrix)]

    def write(self, state: State, matrix: ir.Matrix, codes: Sequence[Formula]) -> None:
        """Stores codes whose other bits are 0. So are those that fill a row's last bytes."""
        (size, accesses), bits = self._accesses(matrix), matrix.dtype.bits
        width, words = 8 * min(size, 4), []
        if matrix.dtype.packing > 1:
            codes = self.masked(codes)
        for first in range(0, bits * self.size, width):
            shifts = {each: each * bits - first for each in range(self.size) if -bits < each * bits - first < width}
            parts = (_shifted(codes[each], by) for each, by in shifts.items())
            words.append(functools.reduce(lambda x, y: x | y, parts))
        count = len(words) // len(accesses)
        for at, (address, guard) in enumerate(accesses):
            state.emit(lanes.Put(tuple(words[at * count :][:count]), address, size, guard))

    def masked(self, values: Sequence[Formula]) -> list[Formula]:
        """With 0 past the row's end."""
        if self.end is None:
            return list(values)
        left = formula.integer(bounded(minimum(maximum(self.end - self.column, 0), self.size), 0, self.size))
        return [formula.choose("lt", each, left, value, 0) for each, value in enumerate(values)]


def _shifted(word: Formula, by: int) -> Formula:
    return word << by if by > 0 else apply("shr", word, -by) if by else word


class Sweep:
    """The lanes' shares of `layers` matrices of rows × columns, in blocks that may span either (WHOLE).

    `upright` suits matrices whose columns are contiguous. Up to `parts` workgroups share a block's rows.
    """

    def __init__(
        self,
        extents: Sequence[Expr],
        layers: Sequence[Expr],
        block: tuple[int, int] = ELEMENTWISE,
        upright: bool = False,
        parts: int = 1,
    ) -> None:
        self.extents, self.layers, self.block = extents, layers, block
        self.piece = math.gcd(block[1], PIECE)
        pieces = -(-block[1] // self.piece) or PASS_THREADS
        wide = min(next_power_of_two(pieces), PASS_THREADS)
        self.upright = upright and block[0] == 1
        if self.upright:
            self.team = (1, PASS_THREADS // _SPAN)
        elif block[0] == 1 and pieces <= NEIGHBOURS * _UNROLLED:
            self.team = (1, max(wide // _UNROLLED, min(wide, 2)))  # all of a team's lanes work out its scale
        else:
            self.team = (1, PASS_THREADS) if block[0] == 1 else (PASS_THREADS // wide, wide)
        across = self.team[1] if self.upright or math.prod(self.team) == PASS_THREADS else _SPAN
        thread, down = lanes.thread(), PASS_THREADS // across
        self.lane = (thread % down, thread // down) if self.upright else (thread // across, thread % across)
        self.teams = (down // self.team[0], across // self.team[1])
        self.parts = argument(minimum(maximum(ceil_div(extents[0], self.team[0]), 1), parts))
        spans = zip(extents, block, self.teams, strict=True)
        counts = [argument(ceil_div(size, side * teams)) if side else wrap(1) for size, side, teams in spans]
        digits: list[Expr] = []
        self.grid, rest = wrap(1), ir.WORKGROUP
        for count in reversed([*layers, *counts, self.parts]):
            digits.insert(0, bounded(rest % argument(maximum(count, 1)), 0, max(count.hi - 1, 0)))
            rest, self.grid = rest // argument(maximum(count, 1)), bounded(self.grid * count, 0, ir.MAX_TILES)
        self.at, self.part = digits[:-3], digits[-1]
        self.origin = tuple(
            (digit * teams + lane // team) * side
            for digit, teams, lane, team, side in zip(
                digits[-3:-1], self.teams, self.lane, self.team, block, strict=True
            )
        )

    @property
    def layer(self) -> Expr:
        """The matrix's number in the whole stack."""
        number = wrap(0)
        for at, extent in zip(self.at, self.layers, strict=True):
            number = bounded(number * extent + at, 0, ir.MAX_TILES)
        return number

    @property
    def leader(self) -> Piece:
        """The block's first element, in one lane of its team."""
        first = all_of(equal(lane % team, 0) for lane, team in zip(self.lane, self.team, strict=True))
        inside = all_of(x < size for x, size, side in zip(self.origin, self.extents, self.block, strict=True) if side)
        return Piece(self.origin[0], self.origin[1], 1, first & inside & equal(self.part, 0), None)

    def unrolled(self, whole: bool) -> bool:
        """Whether `pieces` makes no loop, so that what it reads can be used afterwards."""
        return whole and self.block[0] == 1 and 0 < self.block[1] <= _UNROLLED * self.team[1] * self.piece

    def cases(self, state: State, work: Callable[[State, bool], None]) -> None:
        """Writes `work` for rows that are whole pieces (True), and for others."""
        whole = argument(equal(self.extents[1] % self.piece, 0))
        state.branch([(whole, lambda body: work(body, True)), (1, lambda body: work(body, False))])

    def pieces(
        self, state: State, whole: bool, read: Callable[[State, Piece], Read], use: Callable[[State, Read], None]
    ) -> None:
        """Reads and uses each of the lane's pieces of its block, reading a few ahead where it can."""

        def piece(down: Integer, across: Integer) -> Piece:
            within = (down + self.lane[0] % self.team[0], across + self.lane[1] % self.team[1] * self.piece)
            row, column = (origin + offset for origin, offset in zip(self.origin, within, strict=True))
            guard = all_of(x < side for x, side in zip(within, self.block, strict=True) if side)
            guard &= (row < self.extents[0]) & (column < self.extents[1])
            return Piece(row, column, self.piece, guard, None if whole else self.extents[1])

        height, width = (side or size for side, size in zip(self.block, self.extents, strict=True))
        step = self.team[1] * self.piece
        if self.unrolled(whole):
            for found in [read(state, piece(0, start)) for start in range(0, self.block[1], step)]:
                use(state, found)
            return
        with (
            _range(state, self.part * self.team[0], height, self.parts * self.team[0]) as (rows, row),
            _range(rows, 0, ceil_div(width, step), 1) as (body, column),
        ):
            use(body, read(body, piece(row, column * step)))

    def combined(self, state: State, op: str, value: Formula, everyone: bool = False) -> Formula:
        """`op` over the values of the team's lanes, or of the whole workgroup's, in all of them."""
        size, thread = PASS_THREADS if everyone else math.prod(self.team), lanes.thread()
        strided = self.upright and not everyone
        for mask in () if strided else (mask for mask in (1, 2, 4) if mask < size):
            value = lanes.let(state, apply(op, value, lanes.exchange(state, value, mask)))
        if size <= NEIGHBOURS and not strided:
            return value
        start = state.scratch(4 * PASS_THREADS)
        place, writes = (
            (thread % _SPAN * size + thread // _SPAN, 1)
            if strided
            else (thread // NEIGHBOURS, equal(thread % NEIGHBOURS, 0))
        )
        lanes.put(state, value.dtype, start + 4 * place, [value], writes, "scratch")
        state.emit(lanes.Meet())
        first, count = (thread % _SPAN * size, size) if strided else (wrap(0), size // NEIGHBOURS)
        others = lanes.fetch(state, value.dtype, start + 4 * first, count=count, space="scratch")
        return lanes.let(state, functools.reduce(functools.partial(apply, op), others))


@contextmanager
def _range(state: State, start: Integer, stop: Integer, step: Integer) -> Iterator[tuple[State, Integer]]:
    """A loop, unless it has one trip."""
    if wrap(start).constant == 0 and wrap(stop).hi <= wrap(step).lo:
        yield state, 0
    else:
        with state.loop(state.unique("sweep"), start, stop, step) as found:
            yield found
