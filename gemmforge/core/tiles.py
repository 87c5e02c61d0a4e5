"""The persistent iterator: which tiles of D a workgroup computes, in what order, and over which range of K."""

from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, argument, bounded, ceil_div, equal, maximum, minimum, select, wrap
from gemmforge.core.problem import MAX_SIZE, UNITS, K, M, N
from gemmforge.core.splitting import filling
from gemmforge.core.state import State

MAX_OVERHANG = 1 << 15  # by which a cluster's or an interleaved band's last tile may start past the matrix


@attrs.frozen
class Tile:
    origin: tuple[Expr, Expr]  # in D
    remaining: tuple[Expr, Expr]  # rows and columns, in the tile's own steps, from there to D's end
    lead: Expr  # the range of K starts this far before column 0; in a later part of K, that is negative
    steps: Expr  # along K
    part: Expr  # of K


class Walk:
    """Clusters of workgroups take blocks of tiles in turn; a cluster of one takes single tiles.

    Blocks are numbered down groups of `strategy.group` tiles along m, snaking along n, so that those in progress at one
    time share their operands in the cache.
    """

    def __init__(self, state: State, operands: tuple[ir.Operand, ...], result: ir.Matrix, grain: int) -> None:
        """With a `grain`, tiles start back at a multiple of that many bytes along the result's rows."""
        self.strategy, self.operands, self.result, self.grain = state.strategy, operands, result, grain
        cluster, sizes = self.strategy.cluster, [M, N]
        sizes[result.contiguous] += max(grain - result.alignment, 0) // result.dtype.size
        self.counts = tuple(
            argument(ceil_div(size, operand.shape[0] * operand.step * across) * operand.step)
            for size, operand, across in zip(sizes, operands, cluster, strict=True)
        )
        self.blocks = argument(bounded(self.counts[0] * self.counts[1], 1, ir.MAX_TILES // 4))
        members = cluster[0] * cluster[1]
        room = ceil_div(UNITS * self.strategy.resident - members + 1, members)
        leads = (each.matrix.dtype.elements(each.grain) - 1 for each in operands if each.grain)
        steps = ceil_div(K + sum(leads), self.strategy.tile[2])
        self.parts = wrap(self.strategy.split or filling(maximum(room, 0) // self.blocks, steps, minimum, maximum))
        self.part_steps = ceil_div(steps, self.parts)
        self.count = argument(bounded(self.blocks * self.parts, 1, ir.MAX_TILES // 4))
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
        index, part = bounded(index, 0, self.count.hi), wrap(0)
        if self.strategy.split != 1:
            index, part = index % self.blocks, state.declare(f"{name}_part", index // self.blocks)
        group = index // argument(minimum(across * height, self.count))
        within = bounded(index - group * argument(minimum(across * height, self.count)), 0, self.count.hi)
        last, last_height = equal(group, argument((down - 1) // height)), (down - 1) % height + 1
        column = select(last, within // last_height, within // height)
        row = group * height + within - column * select(last, argument(last_height), height)
        block = (row, select(equal(group % 2, 0), column, across - 1 - column))
        members = (self.member % self.strategy.cluster[0], self.member // self.strategy.cluster[0])

        # A cluster's tiles are the same class of rows in neighbouring bands, so that they move alike.
        origins, lead = [], wrap(0)
        for operand, number, member, width in zip(self.operands, block, members, self.strategy.cluster, strict=True):
            band = operand.shape[0] * operand.step
            number = bounded(number, 0, ir.MAX_TILES)
            start = bounded(number // operand.step * width + member, 0, (MAX_SIZE + MAX_OVERHANG) // band) * band
            origins.append(start + number % operand.step)
        if self.grain:
            inner = self.result.contiguous
            origins[inner] -= self.result.misalignment(origins[1 - inner], self.grain) // self.result.dtype.size
        m, n = (state.declare(f"{name}_{letter}", origin) for letter, origin in zip("mn", origins, strict=True))
        for operand, origin in zip(self.operands, (m, n), strict=True):
            if operand.grain:
                back = operand.matrix.misalignment(origin, operand.grain) // operand.matrix.dtype.size
                lead = state.declare(f"{name}_lead", back)
        remaining = (ceil_div(M - m, self.operands[0].step), ceil_div(N - n, self.operands[1].step))
        depth = bounded(K, int(state.facts.ordinary), K.hi) + lead
        steps = ceil_div(depth, self.strategy.tile[2])
        if self.strategy.split != 1:
            skipped = minimum(bounded(part * argument(self.part_steps), 0, K.hi), steps)
            lead, steps = lead - skipped * self.strategy.tile[2], minimum(steps - skipped, argument(self.part_steps))
        return Tile((m, n), remaining, lead, bounded(steps, 0, steps.hi), part)
