"""The persistent iterator: which tiles of D a workgroup computes, in what order, and over which range of K."""

from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, argument, bounded, ceil_div, equal, minimum, select, wrap
from gemmforge.core.problem import MAX_SIZE, UNITS, VECTOR, K, M, N
from gemmforge.core.state import State

MAX_OVERHANG = 1 << 15  # by which a cluster's or an interleaved band's last tile may start past the matrix


@attrs.frozen
class Tile:
    origin: tuple[Expr, Expr]  # in D
    remaining: tuple[Expr, Expr]  # rows and columns, in the tile's own steps, from there to D's end
    lead: Expr  # the range of K starts this far before column 0
    steps: Expr  # along K


class Walk:
    """Clusters of workgroups take blocks of tiles in turn; a cluster of one takes single tiles.

    Blocks are numbered down groups of `strategy.group` tiles along m, snaking along n, so that those in progress at one
    time share their operands in the cache.
    """

    def __init__(self, state: State, operands: tuple[ir.Operand, ...]) -> None:
        self.strategy, self.operands = state.strategy, operands
        cluster = self.strategy.cluster
        self.counts = tuple(
            argument(ceil_div(ceil_div(size, operand.shape[0] * operand.step) * operand.step, across))
            for size, operand, across in zip((M, N), operands, cluster, strict=True)
        )
        self.count = argument(bounded(self.counts[0] * self.counts[1], 1, ir.MAX_TILES // 4))
        members = cluster[0] * cluster[1]
        room = ceil_div(UNITS * self.strategy.resident - members + 1, members)
        self.stride = argument(minimum(self.count, select(room > 0, room, 1))) if self.strategy.resident else self.count
        self.grid = self.stride * members
        self.member = ir.WORKGROUP % members
        # The chip deals workgroups out over its dies; renumbering keeps neighbouring tiles on one die's cache.
        index, dies = ir.WORKGROUP // members, state.target.dies
        die = index % dies
        renumbered = die * (self.stride // dies) + minimum(die, self.stride % dies) + index // dies
        self.first = bounded(renumbered, 0, self.count.hi - 1)

    @contextmanager
    def loop(self, state: State) -> Iterator[tuple[State, Expr]]:
        """Yields the state of the loop over this workgroup's tiles, and the index to give to `tile`."""
        if not self.strategy.resident:
            yield state, self.first
            return
        with state.loop("tile", self.first, self.count, self.stride) as (body, index):
            yield body, index

    def is_last(self, index: Expr) -> Expr:
        return index + self.stride >= self.count if self.strategy.resident else wrap(1)

    def tile(self, state: State, index: Expr, name: str = "tile") -> Tile:
        """Computes where a tile lies, into variables whose names start with `name`."""
        down, across = self.counts
        height = max(self.strategy.group // self.strategy.cluster[0], 1)
        index = bounded(index, 0, self.count.hi)
        group = index // argument(minimum(across * height, self.count))
        within = bounded(index - group * argument(minimum(across * height, self.count)), 0, self.count.hi)
        last, last_height = equal(group, argument((down - 1) // height)), (down - 1) % height + 1
        column = select(last, within // last_height, within // height)
        row = group * height + within - column * select(last, argument(last_height), height)
        block = (row, select(equal(group % 2, 0), column, across - 1 - column))
        members = (self.member % self.strategy.cluster[0], self.member // self.strategy.cluster[0])

        origins, remaining, lead = [], [], wrap(0)
        for operand, size, letter in zip(self.operands, (M, N), "mn", strict=True):
            rows, step = operand.shape[0], operand.step
            number = block[operand.axis] * self.strategy.cluster[operand.axis] + members[operand.axis]
            number = bounded(number, 0, (MAX_SIZE + MAX_OVERHANG) // rows)
            origin = state.declare(f"{name}_{letter}", number // step * (rows * step) + number % step)
            origins.append(origin)
            remaining.append(ceil_div(size - origin, step))
            if step > 1:
                matrix = operand.matrix
                start = matrix.address % VECTOR + matrix.pitch * matrix.dtype.size % VECTOR * (origin % step)
                lead = state.declare(f"{name}_lead", start % VECTOR // matrix.dtype.size)
        depth = bounded(K, int(state.facts.ordinary), K.hi) + lead
        return Tile(
            (origins[0], origins[1]), (remaining[0], remaining[1]), lead, ceil_div(depth, self.strategy.tile[2])
        )
