"""What becomes of a tile's sums: the epilogue and the store, or the workspace, for a later launch to finish."""

import functools
from collections.abc import Callable, Sequence

import attrs

from gemmforge.core import ir, lanes, partial_sums, splitting
from gemmforge.core.edges import Choice, EdgeStrategy
from gemmforge.core.expr import Expr, Integer, all_of, argument, bounded, ceil_div, equal, wrap
from gemmforge.core.formula import Formula
from gemmforge.core.kernel import Finish
from gemmforge.core.layout import Layout
from gemmforge.core.problem import READS_C, K
from gemmforge.core.remainders import Dimension, Extent, clean, drive, guarded
from gemmforge.core.results import Result, runs
from gemmforge.core.scaling import sum_block, zero_groups
from gemmforge.core.state import State
from gemmforge.core.walk import Tile, Walk
from gemmforge.errors import Refusal


class Finisher:
    def __init__(
        self,
        state: State,
        walk: Walk,
        result: Result,
        stores: Choice,
        accumulator: ir.Fragment,
        granules: tuple[int, int, int],
        paired: bool,
        custom: Finish | None,
    ) -> None:
        """With `paired`, the accumulator holds both values of a gated product, side by side."""
        problem, strategy = state.problem, state.strategy
        self.walk, self.result, self.stores, self.accumulator = walk, result, stores, accumulator
        self.granules, self.paired, self.custom = granules, paired, custom or result.measure
        cut, layered = walk.cut, splitting.reduces(state.target, problem, strategy)
        self.teams = partial_sums.Teams(state, self.accumulator) if strategy.teams > 1 else None
        self.layers = partial_sums.Layers(state, result.matrix, argument(cut.per_tile)) if layered else None
        parted = (cut.apart or strategy.stream) and not layered
        self.parts = partial_sums.Parts(state, walk, result, paired) if parted else None
        if self.parts and (walk.grain or any(each.step > 1 for each in walk.operands)):
            raise Refusal("lanes store tiles of neighbouring rows, not interleaved ones")
        if self.parts:
            self.parts.finish(state)

    def discard(self, state: State) -> None:
        """Ends the accumulator's life before now, so that a demanding epilogue can use its registers as they drain.

        An allocator cannot tell that a multiply which starts afresh on a run-time flag will not read them.
        """
        if state.atom.asynchronous:
            state.emit(ir.Zero(self.accumulator))

    def finish(self, state: State, tile: Tile) -> None:
        """Applies the epilogue to the accumulator and stores it, or leaves it for a later launch."""

        def with_c(state: State) -> None:  # rare enough to do without a clean body
            window = self.guarded_window(state, tile)
            state.emit(ir.Store(self._coded(tile, True), self.accumulator, (0, 0), window, self._edge(window)))
            self.discard(state)

        def without_c(state: State) -> None:
            self.store(state, tile, self._coded(tile, False), self.accumulator)

        def with_custom(state: State) -> None:
            assert self.custom
            self.hold(state, tile, self.accumulator)
            self.custom(state, tile, self.accumulator)
            value = self.result.held(tile, Formula("accumulator", dtype=self.accumulator.dtype))
            self.store(state, tile, value, self.accumulator)

        def by_lanes(state: State) -> None:
            state.emit(lanes.Elements(self.accumulator, functools.partial(self._put, state.fork(), tile)))

        def leave(state: State) -> None:
            assert self.parts
            self.parts.leave(state, tile, self.accumulator)

        self._settle(state, tile)
        if self.teams:
            self.teams.merge(state)
        with state.when(equal(ir.team(state.strategy), 0)) as leading:
            if self.layers:
                return self.store(leading, tile, Formula("accumulator", dtype=self.accumulator.dtype), self.accumulator)
            with leading.when(self._exists(state, tile)) as inside:
                inside.emit(ir.Note("epilogue"))
                apart = equal(tile.direct, 0) if not state.strategy.atomic else 0
                cases = [(apart, leave), (self.result.by_lanes | self._on_diagonal(state, tile), by_lanes)]
                return inside.branch(
                    [*cases, (bool(self.custom), with_custom), (_reads_c(state), with_c), (1, without_c)]
                )

    def hold(self, state: State, tile: Tile, held: ir.Fragment) -> None:
        """Keeps the result in registers for `store`."""
        in_place = held == self.accumulator

        def compute(reads_c: bool, state: State) -> None:
            window = attrs.evolve(self.guarded_window(state, tile), shape=held.shape)
            state.emit(ir.Compute(self._coded(tile, reads_c), self.accumulator, window, held))
            if reads_c and not in_place:
                self.discard(state)

        if not in_place:
            self._settle(state, tile)
        with state.when(self._exists(state, tile)) as inside:
            inside.emit(ir.Note("epilogue"))
            _by_c(inside, compute)

    def with_epilogue(self, state: State, tile: Tile, work: Callable[[Formula, State], None]) -> None:
        """Writes `work` for the formula that reads C, if there is one, and for the formula that does not."""
        _by_c(state, lambda reads_c, state: work(self._coded(tile, reads_c), state))

    def store(
        self,
        state: State,
        tile: Tile,
        formula: Formula,
        source: ir.Fragment,
        part: tuple[range, range] | None = None,
    ) -> None:
        """Stores the tile, or these rows and columns of it."""
        rows, columns = part or map(range, self.walk.shape)

        def write(state: State, m: Extent, n: Extent) -> None:
            origin = (rows.start, columns.start)
            shape = (min(rows.stop, m.size) - rows.start, min(columns.stop, n.size) - columns.start)
            if min(shape) > 0:
                window = self._window(tile, m, n).part(origin, shape)
                state.emit(ir.Store(formula, source, origin, window, self._edge(window)))

        with state.when(self._exists(state, tile)) as inside:
            drive(inside, self.dimensions(tile), write)

    def is_clean(self, state: State, tile: Tile) -> Expr:
        """Whether `store` takes the clean body of a split for this tile, or has no other."""
        return clean(state, self.dimensions(tile))

    def guarded_window(self, state: State, tile: Tile) -> ir.Window:
        """The tile's part of D, for code that has no clean body."""
        return self._window(tile, *(guarded(state, dimension) for dimension in self.dimensions(tile)))

    def dimensions(self, tile: Tile) -> list[Dimension]:
        return [
            Dimension(axis, tile.remaining[axis], self.granules[axis], tile.origin[axis], self.walk.shape[axis])
            for axis in (0, 1)
        ]

    def _window(self, tile: Tile, m: Extent, n: Extent) -> ir.Window:
        a, b = self.walk.operands
        matrix = self.layers.matrix(tile.part) if self.layers else self.result.placed(self.result.matrix, tile)
        return ir.Window(matrix, tile.origin, (m.size, n.size), (m.valid, n.valid), (a.step, b.step))

    def _sums(self) -> list[Formula]:
        dtype = self.result.sums_type
        halves = [Formula("element", (), (self.accumulator, 0, half * self.walk.shape[1]), dtype) for half in (0, 1)]
        return halves if self.paired else [Formula("accumulator", dtype=dtype)]

    def _coded(self, tile: Tile, reads_c: bool) -> Formula:
        return self.result.coded(self.result.formula(tile, self._sums(), reads_c))

    def _put(self, state: State, tile: Tile, layout: Layout, values: Sequence[Formula]) -> ir.Block:
        body = state.fork()
        self.result.put(body, tile, runs(state, layout, values, self.result.matrix.contiguous), state.strategy.atomic)
        return body.block

    def _on_diagonal(self, state: State, tile: Tile) -> Expr:
        """Whether the tile reaches into the triangle that is not written."""
        if not state.problem.triangle:
            return wrap(0)
        line = int(state.problem.triangle == "upper")
        return tile.origin[line] < tile.origin[1 - line] + self.walk.shape[1 - line] - 1

    def _settle(self, state: State, tile: Tile) -> None:
        """Makes the accumulator the tile's own sums. Its first part of K, in one team, takes out all zero points."""
        self._shift(state, tile)
        if zero_groups(state.problem):
            leading = (tile.lead >= 0) & equal(ir.team(state.strategy), 0) & self._exists(state, tile)
            block = sum_block(state.problem)
            with state.when(leading) as first, first.loop("zero_group", 0, ceil_div(K, block)) as (body, group):
                formula, window = self.result.centred(tile, group * block), self.guarded_window(body, tile)
                body.emit(ir.Compute(formula, self.accumulator, window, self.accumulator))

    def _shift(self, state: State, tile: Tile) -> None:
        """Gives the sums of vectors that were loaded from further back to the lanes that own them."""
        for operand in self.walk.operands:
            if pull := operand.matrix.pull:
                remaining, rows = tile.remaining[operand.axis], self.walk.shape[operand.axis]
                with state.when((remaining > 0) & (remaining < rows)) as edge:
                    start = bounded(remaining, 0, rows - 1) // pull.width * pull.width
                    for half in range(0, operand.shape[0], rows):
                        edge.emit(ir.Shift(self.accumulator, operand.axis, start + half, pull.width, pull.by))

    def _edge(self, window: ir.Window) -> EdgeStrategy:
        whole_rows = window.valid[self.result.matrix.contiguous] is None
        return self.stores.edge if whole_rows else self.stores.unadapted or self.stores.edge

    def _exists(self, state: State, tile: Tile) -> Expr:
        """A cluster, or a band of interleaved tiles, can reach past the matrix by whole tiles."""
        overhanging = (each for each in self.walk.operands if each.step * state.strategy.cluster[each.axis] > 1)
        return all_of(tile.remaining[each.axis] > 0 for each in overhanging) & tile.exists


def _reads_c(state: State) -> Integer:
    return READS_C > 0 if state.problem.c else 0


def _by_c(state: State, write: Callable[[bool, State], None]) -> None:
    state.branch([(_reads_c(state), functools.partial(write, True)), (1, functools.partial(write, False))])
