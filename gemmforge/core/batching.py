"""What a tile reads on the device to find its matrices: arrays of pointers, the table of groups, and gathered rows."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs

from gemmforge.core import ir, lanes
from gemmforge.core.expr import (
    Expr,
    Level,
    argument,
    bounded,
    ceil_div,
    maximum,
    minimum,
    round_up,
    select,
    variable,
    wrap,
)
from gemmforge.core.formula import Formula, apply, choose, integer
from gemmforge.core.matrices import GROUPS, Place, copy_pitch, pointed
from gemmforge.core.problem import MAX_ADDRESS, MAX_SIZE, READS_C, VECTOR, M
from gemmforge.core.state import State
from gemmforge.core.types import I32

_IN_FLIGHT = 8  # offsets that the table's pass loads at a time
_FEW = 32  # groups, all of which each lane goes through
_MOST_TOGETHER = 16  # bands of one group that a walk goes down
_PIECES = 4  # of a gathered row, that a lane loads at a time


def pointers(state: State, matrices: Iterable[ir.Matrix], place: Place) -> dict[str, Expr]:
    """The addresses of those of these matrices that come from arrays of pointers."""
    return {  # a call that does not read C need not have an array for it
        each.name: lanes.pointer(
            state, each.address + place["batch0"] * 8, each.alignment, READS_C | (each.name != "c")
        )
        for each in matrices
        if pointed(state, each)
    }


def _lane(count: Expr) -> tuple[Expr, Expr]:
    """In a pass with a lane for each of so many things: which this lane has, and whether there is such a one."""
    number = ir.WORKGROUP * lanes.PASS_THREADS + lanes.thread()
    number = bounded(number, 0, min(count.hi, ir.MAX_TILES) + lanes.PASS_THREADS)
    return number, number < count


class Band(NamedTuple):
    group: Expr
    start: Expr  # its first row
    end: Expr  # of the group; no more than `start` past the last band


class Bands:
    """Each group's rows in bands of one height. A pass lists them in order, so a tile finds its own in one load.

    A walk goes down a run of up to `together` bands before it moves along n. Runs end with their group, so that the
    tiles in progress at one time share one B.
    """

    def __init__(self, state: State, height: int, together: int) -> None:
        self.height, self.together = height, min(together, _MOST_TOGETHER)
        self.room = argument(M // height + GROUPS)  # for the most bands that there can be
        self.address = state.reserve(self.room * VECTOR)
        with state.before("bands", ceil_div(self.room, lanes.PASS_THREADS)) as body:
            self._list(body, height)

    def _list(self, state: State, height: int) -> None:
        """Each lane goes through a share of the groups, and keeps the one that its band falls in."""
        own, exists = _lane(self.room)
        share = argument(select(GROUPS > _FEW, ceil_div(GROUPS, lanes.PASS_THREADS), GROUPS))
        number, start, total, *entry = (lanes.let(state, lanes.zero(I32)) for _ in range(7))
        with state.when(GROUPS > _FEW) as many:
            ends, totals = _survey(many, share, height)
            for step in (1 << power for power in reversed(range((lanes.PASS_THREADS - 1).bit_length()))):
                passed = _before(many, totals, _share(many, number) + step)
                many.emit(lanes.Let(number, choose("lt", integer(own), passed, number, number + step)))
            for kept, address in ((start, ends), (total, totals)):
                many.emit(lanes.Let(kept, _before(many, address, _share(many, number))))
            many.emit(lanes.Let(entry[3], _before(many, totals, wrap(lanes.PASS_THREADS))))
        for body, group, end in _groups(state, _share(state, number), share, start):
            before = lanes.let(body, integer(own) - total)
            body.emit(lanes.Let(total, total + _bands(body, start, end, height)))
            above = lanes.index(body, apply("max", before, 0), 0, self.room.hi) % self.together  # in the band's run
            listed = (integer(group * self.together + above), start + before * height, end)
            for kept, value in zip(entry, listed, strict=False):
                mine = choose("lt", integer(own), total, value, kept)
                body.emit(lanes.Let(kept, choose("lt", before, 0, kept, mine)))
        lanes.put(state, I32, self.address + own * VECTOR, [*entry[:3], apply("max", entry[3], total)], exists)

    def block(self, state: State, number: Expr, across: Expr, name: str) -> tuple[Band, Expr]:
        """The band and the column of a block. Row by row, its number would have it in a band of the same run."""
        words = lanes.fetch(state, I32, self.address + number // across * VECTOR, count=4)
        limits = (GROUPS.hi * self.together - 1, MAX_SIZE, MAX_SIZE)
        place, start, end = (lanes.index(state, x, 0, hi, Level.WAVE) for x, hi in zip(words, limits, strict=False))
        above, below = place % self.together, ceil_div(maximum(end - start, 1), self.height)
        rows = state.declare(f"{name}_bands", minimum(above + below, self.together))
        within = state.declare(f"{name}_within", bounded(above * across + number % across, 0, number.hi))
        column = state.declare(f"{name}_column", bounded(_quotient(within, rows), 0, across.hi - 1))
        row = bounded(within - column * rows, 0, self.together - 1)
        start = bounded(start + (row - above) * self.height, 0, MAX_SIZE)
        return Band(place // self.together, start, end), column

    def count(self) -> Expr:
        return variable("bands", hi=self.room.hi, level=Level.WAVE)

    def read_count(self, state: State) -> None:
        state.emit(lanes.Index(self.count(), lanes.fetch(state, I32, self.address + 12)[0]))


def _quotient(value: Expr, divisor: Expr) -> Expr:
    """By one of a few numbers, of which only the device knows which. The estimate is short by at most one."""
    scale = 1 << 31
    inverse = wrap(scale - 1)
    for each in range(2, divisor.hi + 1):
        inverse = select(divisor < each, inverse, scale // each)
    estimate = bounded(value * inverse // scale, 0, value.hi) if divisor.hi > 1 else value
    return estimate + (bounded(value - estimate * divisor, 0, value.hi) >= divisor)


def _share(state: State, number: Formula) -> Expr:
    return lanes.index(state, number, 0, lanes.PASS_THREADS - 1)


def _bands(state: State, start: Formula, end: Formula, height: int) -> Formula:
    return integer(ceil_div(lanes.index(state, end - start, 0, MAX_SIZE), height))


def _groups(state: State, number: Expr, share: Expr, start: Formula) -> Iterator[tuple[State, Expr, Formula]]:
    """Writes a loop over that share of the groups. Yields each group and its end, to which `start` then moves on."""
    offsets = variable("offsets", hi=MAX_ADDRESS, divisor=4)
    with state.loop(state.unique("group"), 0, share, _IN_FLIGHT) as (body, done):
        stop = minimum((number + 1) * share, GROUPS)
        groups = [number * share + done + each for each in range(_IN_FLIGHT)]
        found = [lanes.fetch(body, I32, offsets + group * 4, group < stop)[0] for group in groups]
        for group, offset in zip(groups, found, strict=True):
            yield body, group, (end := lanes.let(body, apply("min", apply("max", offset, start), integer(M))))
            body.emit(lanes.Let(start, end))


def _survey(state: State, share: Expr, height: int) -> tuple[int, int]:
    """With a share for each lane: where scratch memory has each one's last end, and the bands up to there."""
    own, (reach, total) = lanes.thread(), (lanes.let(state, lanes.zero(I32)) for _ in range(2))
    list(_groups(state, own, share, reach))
    ends = _scan(state, "max", reach)
    start = lanes.let(state, _before(state, ends, own))
    for body, _, end in _groups(state, own, share, start):
        body.emit(lanes.Let(total, total + _bands(body, start, end, height)))
    return ends, _scan(state, "add", total)


def _scan(state: State, op: str, value: Formula) -> int:
    """Where scratch memory has, for each lane, `op` over its value and those of all earlier lanes. None is negative."""
    own, reach = lanes.thread(), 1
    while True:
        address = state.scratch(4 * lanes.PASS_THREADS)
        lanes.put(state, I32, address + 4 * own, [value], space="scratch")
        state.emit(lanes.Meet())
        if reach >= lanes.PASS_THREADS:
            return address
        earlier = [_before(state, address, own + 1 - each * reach) for each in (1, 2, 3)]
        value, reach = lanes.let(state, functools.reduce(functools.partial(apply, op), earlier, value)), 4 * reach


def _before(state: State, address: int, number: Expr) -> Formula:
    """The word of scratch memory before that one, or 0 if there is none."""
    return lanes.fetch(state, I32, address + 4 * maximum(number - 1, 0), number > 0, space="scratch")[0]


def listed_row(state: State, array: str, row: Expr, wanted: Expr) -> tuple[Expr, Expr]:
    """The row that `gather` or `scatter` names for this one, and whether it is wanted and in range."""
    rows = variable({"gather": "a_rows", "scatter": "d_rows"}[array], hi=MAX_SIZE)
    number: Formula = lanes.fetch(state, I32, variable(array, hi=MAX_ADDRESS, divisor=4) + row * 4, wanted)[0]
    within = choose("lt", number, integer(rows), apply("max", number, -1), -1)
    found = lanes.index(state, within, -1, MAX_SIZE)
    return maximum(found, 0), wanted & (found >= 0)


def gathered(state: State, matrix: ir.Matrix) -> ir.Matrix:
    """A matrix with a row for each of A's, after a pass has copied the rows that `gather` names into the workspace."""
    dtype, width = matrix.dtype, matrix.extents[1]
    pitch, unit = copy_pitch(dtype, width, matrix.alignment), matrix.alignment if matrix.contiguous else dtype.size
    pitch = argument(bounded(pitch, 0, matrix.pitch.hi) if state.facts.ordinary else pitch)
    address, pieces = state.reserve(M * dtype.bytes(pitch)), ceil_div(dtype.bytes(round_up(width, dtype.packing)), unit)
    state.require((M <= ir.MAX_TILES) & (pieces <= ir.MAX_TILES // 8))
    pieces = argument(bounded(pieces, 0, ir.MAX_TILES // 8))
    across = argument(maximum(minimum(ceil_div(pieces, _PIECES), ir.MAX_TILES // M), 1))  # lanes that share a row
    count = argument(bounded(M * across, 0, ir.MAX_TILES))

    def locate(row: Expr, piece: Expr) -> Expr:
        offset = matrix.locate(row, 0) + piece * unit if matrix.contiguous else matrix.locate(row, piece)
        return matrix.address + offset

    with state.before(f"gather_{matrix.name}", ceil_div(count, lanes.PASS_THREADS)) as body:
        number, exists = _lane(count)
        row, own = number // across, number % across
        source, wanted = listed_row(body, "gather", row, exists)
        copy = address + row * dtype.bytes(pitch)
        with body.loop("piece", 0, pieces, across * _PIECES) as (trip, first):
            places = [first + own + each * across for each in range(_PIECES)]
            found = [lanes.fetch_words(trip, locate(source, at), unit, wanted & (at < pieces)) for at in places]
            for at, words in zip(places, found, strict=True):
                trip.emit(lanes.Put(tuple(words), copy + at * unit, unit, exists & (at < pieces)))
    return attrs.evolve(matrix, name=f"{matrix.name}_gathered", address=address, contiguous=1, pitch=pitch)
