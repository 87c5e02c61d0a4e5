"""Sums of parts of K: among a workgroup's teams, and in the workspace, where a later launch adds them up in order."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import attrs

from gemmforge.core import ir, lanes
from gemmforge.core.expr import Expr, argument, bounded, ceil_div, equal, minimum, round_up, wrap
from gemmforge.core.formula import Formula, apply
from gemmforge.core.layout import Layout
from gemmforge.core.problem import MAX_ADDRESS, VECTOR
from gemmforge.core.results import Result, Run, runs
from gemmforge.core.state import State
from gemmforge.core.walk import Tile, Walk
from gemmforge.errors import Refusal

MAX_SUMS = ir.MAX_TILES * VECTOR  # bytes in one layer, so that its vectors have 32-bit indices
_IN_FLIGHT = 4  # parts that a lane loads at a time


def _add(state: State, totals: Sequence[Formula], parts: Sequence[Sequence[Formula]]) -> None:
    for total, *others in zip(totals, *parts, strict=True):
        state.emit(lanes.Let(total, functools.reduce(functools.partial(apply, "add"), others, total)))


class Teams:
    """Adds the sums of the other teams to the first one's, through scratch memory."""

    def __init__(self, state: State, accumulator: ir.Fragment) -> None:
        self.accumulator, self.dtype = accumulator, lanes.number_type(accumulator.dtype)
        self.size = self.dtype.bytes(math.prod(accumulator.shape))
        self.address = state.scratch(self.size * (state.strategy.teams - 1))

    def merge(self, state: State) -> None:
        def write(layout: Layout, sums: Sequence[Formula]) -> ir.Block:
            body, teams, threads = state.fork(), state.strategy.teams, layout.size("thread")
            own, team = lanes.thread(threads * teams) % threads, ir.team(state.strategy)
            width = math.gcd(len(sums), self.dtype.elements(VECTOR))
            vectors = [
                (self.address + self.dtype.bytes(first * threads + own * width), sums[first : first + width])
                for first in range(0, len(sums), width)
            ]
            for address, values in vectors:
                lanes.put(body, self.dtype, address + (team - 1) * self.size, values, team > 0, "scratch")
            body.emit(lanes.Meet())
            for address, values in vectors:
                others = (address + other * self.size for other in range(teams - 1))
                _add(body, values, [lanes.fetch(body, self.dtype, x, equal(team, 0), width, "scratch") for x in others])
            body.emit(lanes.Meet())  # before the next tile's sums take their place
            return body.block

        state.emit(ir.Note("add up the teams"), lanes.Elements(self.accumulator, write))


class Parts:
    """Each part's sums as a small matrix of their own, which lanes write and read."""

    def __init__(self, state: State, walk: Walk, result: Result, paired: bool) -> None:
        """With `paired`, a part has both values of a gated product, side by side."""
        self.walk, self.result, self.axis, self.paired = walk, result, result.matrix.contiguous, paired
        self.shape = (walk.shape[0], walk.shape[1] * (1 + paired))
        self.dtype = lanes.number_type(state.problem.accumulate)
        self.size = self.dtype.bytes(math.prod(self.shape))
        self.address = None if state.strategy.atomic else state.reserve(walk.cut.parts * walk.members * self.size)

    def _locate(self, part: Expr, member: Expr, row: Expr, column: Expr) -> Expr:
        assert self.address is not None
        outer, inner = (row, column) if self.axis else (column, row)
        within = self.dtype.bytes(outer * self.shape[self.axis] + inner)
        return self.address + (part * self.walk.members + member) * self.size + within

    def leave(self, state: State, tile: Tile, accumulator: ir.Fragment) -> None:
        def write(layout: Layout, sums: Sequence[Formula]) -> ir.Block:
            body = state.fork()
            for row, column, values in runs(state, layout, sums, self.axis):
                own = column % self.walk.shape[1] if self.paired else column
                inside = (row < tile.remaining[0]) & (own < tile.remaining[1])
                address = self._locate(tile.part, self.walk.member, row, column)
                lanes.put(body, self.dtype, address, [each for (each,) in values], inside)
            return body.block

        state.emit(ir.Note("leave the sums of this part"), lanes.Elements(accumulator, write))

    def finish(self, state: State) -> None:
        """Adds the pass that gives D its value: from the parts' sums, or from none, for them to be added to."""
        cut, width = self.walk.cut, self.dtype.elements(VECTOR)
        with self._each_vector(state, width) as (body, tile, number, member, row, column):
            inside = (row < tile.remaining[0]) & (column < tile.remaining[1])
            values = range(self.walk.halves + self.paired)
            halves = [[lanes.let(body, lanes.zero(self.dtype)) for _ in range(width)] for _ in values]
            for half, totals in enumerate(halves if self.address is not None else ()):
                own, beside = (0, half * self.walk.shape[1]) if self.paired else (half, 0)
                first, count = cut.parts_of(body, number + own)
                first = body.declare(f"first_part{half}", bounded(first, 0, ir.MAX_TILES))
                count = body.declare(f"parts{half}", bounded(count, 1, min(count.hi, ir.MAX_TILES)))
                with body.loop("part", 0, count, _IN_FLIGHT) as (trip, done):
                    parts = [done + each for each in range(min(_IN_FLIGHT, count.hi))]
                    places = [
                        (self._locate(first + each, member, row, column + beside), inside & (each < count))
                        for each in parts
                    ]
                    _add(trip, totals, [lanes.fetch(trip, self.dtype, *each, width) for each in places])
            self.result.put(body, tile, [Run(row, column, list(zip(*halves, strict=True)))])

    @contextmanager
    def _each_vector(self, state: State, width: int) -> Iterator[tuple[State, Tile, Expr, Expr, Expr, Expr]]:
        """A pass with a lane for each vector of each tile: its state, the tile, its block, member, row and column."""
        walk, vectors = self.walk, self.size // (1 + self.paired) // VECTOR
        if walk.shape[self.axis] % width:
            raise Refusal(f"a tile's rows are not whole vectors of {width} sums")
        chunks = -(-vectors // lanes.PASS_THREADS)
        grid = walk.cut.summed // walk.halves * walk.members * chunks
        state.require(grid <= ir.MAX_TILES)
        launch: AbstractContextManager[State] = (state.before if self.address is None else state.after)("sum", grid)
        with launch as body:
            own = body.declare("own", ir.WORKGROUP // chunks)
            walk.look(body)
            number = walk.cut.first_summed + own // walk.members * walk.halves
            listed = wrap(1)
            if walk.bands and state.strategy.stream:  # the grid is for the most tiles that there can be
                listed, number = number < walk.cut.tiles, minimum(number, walk.cut.tiles - 1)
            number = bounded(number, 0, walk.cut.tiles.hi)
            tile = walk.whole(body, number, own % walk.members, "tile")
            vector = ir.WORKGROUP % chunks * lanes.PASS_THREADS + lanes.thread()
            across = walk.shape[self.axis] // width
            outer, inner = vector // across, vector % across * width
            row, column = (outer, inner) if self.axis else (inner, outer)
            with body.when(tile.exists & listed) as existing:
                yield existing, tile.clipped(walk.shape), number, own % walk.members, row, column


class Layers:
    """For a target's own Reduce: a matrix of sums for each part of K, shaped like D, with aligned rows."""

    def __init__(self, state: State, result: ir.Matrix, count: Expr) -> None:
        dtype, (rows, width) = state.problem.accumulate, result.extents[:: 1 if result.contiguous else -1]
        pitch = argument(round_up(width, dtype.elements(VECTOR)))
        self.result, self.count = result, count
        state.require(rows <= MAX_SUMS // dtype.bytes(pitch))
        self.size = argument(bounded(rows * dtype.bytes(pitch), 0, MAX_SUMS))
        address = state.reserve(bounded(self.size * count, 0, MAX_ADDRESS))
        self.first = attrs.evolve(result, name="partials", dtype=dtype, address=address, pitch=pitch, alignment=VECTOR)
        self.grid = ceil_div(self.size, lanes.PASS_THREADS * VECTOR)

    def matrix(self, part: Expr) -> ir.Matrix:
        return attrs.evolve(self.first, address=self.first.address + self.size * part)

    def reduce(self, formula: Formula, state: State) -> None:
        start = bounded(ir.WORKGROUP * lanes.PASS_THREADS, 0, ir.MAX_TILES)
        state.emit(ir.Reduce(formula, self.first, self.count, self.size, start, lanes.PASS_THREADS, self.result))
