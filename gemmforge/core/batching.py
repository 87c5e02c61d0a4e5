"""What a tile reads on the device to find its matrices: arrays of pointers, the table of groups, and gathered rows."""

from collections.abc import Iterable
from typing import NamedTuple

import attrs

from gemmforge.core import ir, lanes
from gemmforge.core.expr import Expr, Level, argument, bounded, ceil_div, maximum, round_up, variable, wrap
from gemmforge.core.formula import Formula, apply, choose, integer
from gemmforge.core.matrices import GROUPS, Place, pointed
from gemmforge.core.problem import LINE, MAX_ADDRESS, MAX_SIZE, NARROW_PITCH, READS_C, VECTOR, M
from gemmforge.core.state import State
from gemmforge.core.types import I32

_IN_FLIGHT = 8  # offsets that the table's pass loads at a time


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
    """Each group's rows in bands of one height. A pass lists them in order, so a tile finds its own in one load."""

    def __init__(self, state: State, height: int, multiple: int) -> None:
        """The list has room for the most bands that there can be, rounded up to `multiple`."""
        self.room = argument(round_up(M // height + GROUPS, multiple))
        self.address = state.reserve(self.room * VECTOR)
        with state.before("bands", ceil_div(self.room, lanes.PASS_THREADS)) as body:
            self._list(body, height)

    def _list(self, state: State, height: int) -> None:
        """Each lane goes through all the groups, and keeps the one that its band falls in."""
        own, exists = _lane(self.room)
        entry = [lanes.let(state, lanes.zero(I32)) for _ in range(4)]
        total, start = entry[3], lanes.let(state, lanes.zero(I32))
        offsets = variable("offsets", hi=MAX_ADDRESS, divisor=4)
        with state.loop("group", 0, GROUPS, _IN_FLIGHT) as (body, first):
            groups = [first + each for each in range(_IN_FLIGHT)]
            ends = [lanes.fetch(body, I32, offsets + group * 4, group < GROUPS)[0] for group in groups]
            for group, offset in zip(groups, ends, strict=True):
                end = lanes.let(body, apply("min", apply("max", offset, start), integer(M)))
                rows = lanes.index(body, end - start, 0, MAX_SIZE)
                before = lanes.let(body, integer(own) - total)
                body.emit(lanes.Let(total, total + integer(ceil_div(rows, height))))
                for kept, value in zip(entry, (integer(group), start + before * height, end), strict=False):
                    mine = choose("lt", integer(own), total, value, kept)
                    body.emit(lanes.Let(kept, choose("lt", before, 0, kept, mine)))
                body.emit(lanes.Let(start, end))
        lanes.put(state, I32, self.address + own * VECTOR, entry, exists)

    def band(self, state: State, number: Expr) -> Band:
        words = lanes.fetch(state, I32, self.address + number * VECTOR, count=4)
        limits = (GROUPS.hi - 1, MAX_SIZE, MAX_SIZE)
        return Band(*(lanes.index(state, word, 0, hi, Level.WAVE) for word, hi in zip(words, limits, strict=False)))

    def count(self) -> Expr:
        return variable("bands", hi=self.room.hi, level=Level.WAVE)

    def read_count(self, state: State) -> None:
        state.emit(lanes.Index(self.count(), lanes.fetch(state, I32, self.address + 12)[0]))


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
    pitch = argument(round_up(maximum(width, 1), dtype.aligned(LINE)))
    unit = matrix.alignment if matrix.contiguous else dtype.size
    across = argument(maximum(ceil_div(dtype.bytes(round_up(width, dtype.packing)), unit), 1))
    state.require((M * across <= ir.MAX_TILES) & (dtype.bytes(pitch) < NARROW_PITCH if state.facts.ordinary else 1))
    address, count = state.reserve(M * dtype.bytes(pitch)), argument(bounded(M * across, 0, ir.MAX_TILES))
    with state.before(f"gather_{matrix.name}", ceil_div(count, lanes.PASS_THREADS)) as body:
        number, exists = _lane(count)
        row, piece = number // across, number % across
        source, wanted = listed_row(body, "gather", row, exists & (width > 0))
        offset = matrix.locate(source, 0) + piece * unit if matrix.contiguous else matrix.locate(source, piece)
        words = lanes.fetch_words(body, matrix.address + offset, unit, wanted)
        body.emit(lanes.Put(tuple(words), address + row * dtype.bytes(pitch) + piece * unit, unit, wrap(exists)))
    pitch = argument(bounded(pitch, 0, matrix.pitch.hi)) if state.facts.ordinary else pitch
    return attrs.evolve(matrix, name=f"{matrix.name}_gathered", address=address, contiguous=1, pitch=pitch)
