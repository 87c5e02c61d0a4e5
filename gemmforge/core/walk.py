"""The one iterator: which tiles of which product a workgroup computes, in what order, and over which range of K."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import attrs

from gemmforge.core import batching, ir, matrices, orders, splitting
from gemmforge.core.expr import Expr, argument, bounded, ceil_div, maximum, minimum, select, wrap
from gemmforge.core.matrices import HALF, Place
from gemmforge.core.problem import MAX_SIZE, UNITS, K, M, N
from gemmforge.core.splitting import MAX_ITEMS
from gemmforge.core.state import State

MAX_OVERHANG = 1 << 15  # by which a cluster's or an interleaved band's last tile may start past the matrix


@attrs.frozen
class Tile:
    origin: tuple[Expr, Expr]  # in D
    remaining: tuple[Expr, Expr]  # rows and columns, in the tile's own steps, from there to D's end, or its group's
    end: Expr  # that end, along m
    place: Place
    exists: Expr  # 0 for an item that is only there to keep the numbering simple; it has no steps
    lead: Expr  # the range of K starts this far before column 0; in a later part of K, that is negative
    steps: Expr  # along K
    length: Expr  # of that range
    part: Expr = attrs.field(factory=lambda: wrap(0))  # which of the workspace's sums it leaves,
    direct: Expr = attrs.field(factory=lambda: wrap(1))  # unless it stores its result itself

    def clipped(self, shape: tuple[int, int]) -> "Tile":
        """With nothing remaining beyond its own shape."""
        return attrs.evolve(
            self, remaining=(minimum(self.remaining[0], shape[0]), minimum(self.remaining[1], shape[1]))
        )


class Walk:
    """Clusters of workgroups take items in turn: each a block of tiles, and a range of K. A cluster may be of one.

    Blocks are numbered through each product in an order that has those in progress at one time share their operands in
    the cache. With `halved`, each of a gated product's two matrices has blocks of its own.
    """

    def __init__(
        self,
        state: State,
        operands: tuple[ir.Operand, ...],
        results: Sequence[ir.Matrix],
        shape: tuple[int, int],
        grain: int,
        halved: bool,
    ) -> None:
        """Tiles have this `shape` in D, and with a `grain` start back at a multiple of that many bytes along its rows.

        `results` are D and perhaps C.
        """
        problem, strategy, result = state.problem, state.strategy, results[0]
        self.strategy, self.operands, self.results, self.shape, self.grain = strategy, operands, results, shape, grain
        cluster, sizes = strategy.cluster, [M, N]
        sizes[result.contiguous] += max(grain - result.alignment, 0) // result.dtype.size
        down, across = (
            argument(ceil_div(size, rows * operand.step * members) * operand.step)
            for size, rows, operand, members in zip(sizes, shape, operands, cluster, strict=True)
        )
        span = (shape[0] * cluster[0], shape[1] * cluster[1])
        self.bands = batching.Bands(state, span[0], orders.height(strategy)) if problem.batching.groups else None
        self.triangle = orders.Triangle(problem.triangle, (down, across), span) if problem.triangle else None
        self.counts = self.triangle.counts if self.triangle else (self.bands.room if self.bands else down, across)
        self.batch, self.halves = matrices.batch(state), 1 + halved
        tiles = math.prod(self.batch.values(), start=self.counts[0] * self.counts[1] * self.halves)
        if state.facts.ordinary or not problem.plain:  # in the last entry's tiles, one such D would fit no memory
            state.require(tiles <= MAX_ITEMS)
        self.blocks = argument(bounded(self.counts[0] * self.counts[1], 1, MAX_ITEMS))
        self.members = cluster[0] * cluster[1]
        room = ceil_div(UNITS * strategy.resident - self.members + 1, self.members)
        self.cut = self._cut(state, argument(bounded(tiles, 1, MAX_ITEMS)), room)
        self.count = self.cut.items
        self.stride = argument(minimum(self.count, select(room > 0, room, 1))) if strategy.resident else self.count
        self.grid = self.stride * self.members
        self.member = ir.WORKGROUP % self.members
        # The chip deals workgroups out over its dies; renumbering keeps neighbouring tiles on one die's cache.
        index, dies = ir.WORKGROUP // self.members, state.target.dies
        die = index % dies
        renumbered = die * (self.stride // dies) + minimum(die, self.stride % dies) + index // dies
        self.first = bounded(renumbered, 0, self.count.hi - 1)
        self.stop = self.count
        if self.bands:  # every workgroup has at least one item, since a pipeline may start on it early
            stop = self.cut.stop if isinstance(self.cut, splitting.Stream) else self._used(self.cut.per_tile)
            self.stop = maximum(stop, self.stride)

    def _used(self, per_tile: Expr) -> Expr:
        """The items of those bands that the groups turn out to have."""
        assert self.bands
        row = argument(bounded(self.counts[1] * self.halves * per_tile, 1, MAX_ITEMS))
        return bounded(self.bands.count() * row, 0, MAX_ITEMS)

    def _cut(self, state: State, tiles: Expr, room: Expr) -> splitting.Whole:
        leads = (each.matrix.dtype.elements(each.grain) - 1 for each in self.operands if each.grain)
        steps = ceil_div(K + sum(leads), self.strategy.tile[2])
        if self.strategy.stream:
            used = self._used(wrap(1)) if self.bands else tiles
            return splitting.Stream(state, tiles, used, room, steps, apart=self.halves > 1)
        if self.strategy.split == 1:
            return splitting.Whole(tiles, apart=self.halves > 1)
        layered = splitting.reduces(state.target, state.problem, self.strategy)
        return splitting.Even(state, tiles, room if self.strategy.resident else UNITS // self.members, steps, layered)

    @contextmanager
    def loop(self, state: State) -> Iterator[tuple[State, Expr]]:
        """Yields the state of the loop over this workgroup's items, and the index to give to `tile`."""
        if not self.strategy.resident:
            yield state, self.first
            return
        if self.bands:
            self.bands.read_count(state)
        with state.loop("tile", self.first, self.stop, self.stride) as (body, index):
            yield body, index

    def look(self, state: State) -> None:
        """Reads what the items' places depend on, for code outside `loop`."""
        if self.bands and self.strategy.stream:
            self.bands.read_count(state)

    def is_last(self, index: Expr) -> Expr:
        return index + self.stride >= self.stop if self.strategy.resident else wrap(1)

    def tile(self, state: State, index: Expr, name: str = "tile") -> Tile:
        """Computes where an item lies, into variables whose names start with `name`."""
        item = self.cut.item(state, bounded(index, 0, self.count.hi), name)
        tile, depth = self.whole(state, item.tile, self.member, name), self.strategy.tile[2]
        tile = attrs.evolve(tile, part=item.part, direct=item.direct, exists=tile.exists & item.exists)
        if item.steps is None and tile.exists.lo:
            return tile
        lead, steps = tile.lead, tile.steps
        if item.steps is not None:
            skipped = minimum(bounded(item.first, 0, K.hi), steps)
            lead, steps = lead - skipped * depth, minimum(steps - skipped, item.steps)
        steps = bounded(select(tile.exists, steps, 0), 0, steps.hi)
        if not splitting.reduces(state.target, state.problem, self.strategy):  # so that less is live, and done again
            lead, steps = state.declare(f"{name}_start", lead), state.declare(f"{name}_steps", steps)
        length = bounded(minimum(maximum(K + lead, 0), steps * depth), 0, K.hi + tile.lead.hi)
        return attrs.evolve(tile, lead=lead, steps=steps, length=length)

    def whole(self, state: State, number: Expr, member: Expr, name: str) -> Tile:
        """One member's tile of a block, with all of K."""
        place = {HALF: number % 2} if self.halves > 1 else {}
        number, exists, end = number // self.halves, wrap(1), M
        if self.batch:
            product = state.declare(f"{name}_product", number // self.blocks)
            number = bounded(number - product * self.blocks, 0, MAX_ITEMS)
            place |= matrices.numbered(self.batch, product)
            place |= batching.pointers(state, (*(each.matrix for each in self.operands), *self.results), place)
        count = self.count if splitting.reduces(state.target, state.problem, self.strategy) else self.blocks
        if self.bands:
            (place["group"], top, end), column = self.bands.block(state, number, self.counts[1], name)
            block, exists = (wrap(0), column), top < end
        else:
            block = orders.position(self.strategy, number, *self.counts, count)
        if self.triangle:
            pair, along = (bounded(each, 0, MAX_ITEMS) for each in block)
            block, exists = self.triangle.unfold(
                state.declare(f"{name}_pair", pair), state.declare(f"{name}_along", along)
            )
            exists = state.declare(f"{name}_exists", exists)
        members = (member % self.strategy.cluster[0], member // self.strategy.cluster[0])

        # A cluster's tiles are the same class of rows in neighbouring bands, so that they move alike.
        origins, lead, result = [], wrap(0), self.results[0]
        for operand, rows, at, own, width in zip(
            self.operands, self.shape, block, members, self.strategy.cluster, strict=True
        ):
            band, at = rows * operand.step, bounded(at, 0, ir.MAX_TILES)
            start = bounded(at // operand.step * width + own, 0, (MAX_SIZE + MAX_OVERHANG) // band) * band
            origins.append(start + at % operand.step)
        if self.bands:
            origins[0] = top + members[0] * self.shape[0]
        if self.grain:
            inner, moved = result.contiguous, matrices.placed(result, place)
            origins[inner] -= moved.misalignment(origins[1 - inner], self.grain) // result.dtype.size
        m, n = (state.declare(f"{name}_{letter}", origin) for letter, origin in zip("mn", origins, strict=True))
        place = {key: state.declare(f"{name}_at_{key}", value) for key, value in place.items()}
        for operand, origin in zip(self.operands, (m, n), strict=True):
            if operand.grain:
                matrix = matrices.placed(operand.matrix, place)
                lead = state.declare(f"{name}_lead", matrix.misalignment(origin, operand.grain) // matrix.dtype.size)
        remaining = (ceil_div(end - m, self.operands[0].step), ceil_div(N - n, self.operands[1].step))
        steps = ceil_div(bounded(K, int(state.facts.ordinary), K.hi) + lead, self.strategy.tile[2])
        return Tile((m, n), remaining, end, place, exists, lead, bounded(steps, 0, steps.hi), K + lead)
