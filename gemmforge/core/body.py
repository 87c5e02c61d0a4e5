"""The one GEMM: what to load, multiply and store for a tile. A lowering of the pipeline decides when."""

import functools
import itertools
from collections.abc import Callable, Sequence

import attrs

from gemmforge.core import batching, factors, ir, lanes, matrices, splitting, sums
from gemmforge.core.edges import Choice, EdgeStrategy
from gemmforge.core.expr import Expr, Integer, all_of, argument, bounded, equal, substitute, variable, wrap
from gemmforge.core.formula import Formula
from gemmforge.core.kernel import Finish
from gemmforge.core.layout import Layout
from gemmforge.core.matrices import HALF
from gemmforge.core.problem import MAX_PITCH, READS_C, K, M
from gemmforge.core.remainders import Dimension, Extent, clean, drive, guarded
from gemmforge.core.results import Result, runs
from gemmforge.core.scaling import promotion
from gemmforge.core.state import State
from gemmforge.core.strategy import Lowering, Route
from gemmforge.core.tiles import Tile, Walk
from gemmforge.core.tiling import fragment_rows, granules
from gemmforge.errors import Refusal


class Gemm:
    """for tile in walk: start; for step in range(tile.steps): load, multiply; finish."""

    def __init__(self, state: State, choices: tuple[Choice, Choice, Choice], custom: Finish | None = None) -> None:
        problem, strategy = state.problem, state.strategy
        for choice in choices:
            route = " then ".join(each.name for each in (choice.adapter, choice.edge) if each)
            state.decide(f"{choice.access.name.upper()} edges: {route}")
        self.operands = tuple(_operand(state, axis, choice) for axis, choice in enumerate(choices[:2]))
        self.result, self.stores = Result(state), choices[2]
        self.custom = custom or self.result.measure
        for choice, matrix in zip(choices, (*(x.matrix for x in self.operands), self.result.matrix), strict=True):
            # Calls that do not meet the entry's facts are put to this test too, so its pitch promises nothing.
            pitch = {f"ld{matrix.name}": variable(f"ld{matrix.name}", hi=MAX_PITCH * matrix.dtype.packing)}
            state.require(substitute(wrap(choice.edge.requirement(matrix)), pitch))
        m, n, k = granules(state.atom, strategy)
        self.accumulator = ir.Fragment("accumulator", state.atom.types[2], strategy.tile[:2])
        # Sums that need scaling, or more bits, every so much of k are first made apart from the accumulator.
        self.period = promotion(problem, state.atom.promote)
        apart = self.period and not state.target.promotes
        self.partial = attrs.evolve(self.accumulator, name="partial") if apart else None
        if self.partial and (strategy.teams > 1 or any(each.grain or each.matrix.pull for each in self.operands)):
            raise Refusal("sums are scaled block by block only where tiles start on those blocks, in one team")

        # A gated product's two matrices each fill half of B's tile, so that a lane holds both values of each result.
        self.paired = splitting.pairs(state.target, problem, strategy, choices[1].edge.halves) and not self.result.apart
        shape, halved = (strategy.tile[0], strategy.tile[1] // (1 + self.paired)), problem.epilogue.gated > self.paired
        self.granules = (m, min(n, shape[1]), k * strategy.teams)
        results = [each for each in (self.result.matrix, self.result.c) if each]
        self.walk = Walk(state, self.operands, results, shape, self.stores.access.grain, halved, self.result.apart)
        cut, layered = self.walk.cut, splitting.reduces(state.target, problem, strategy)
        self.teams = sums.Teams(state, self.accumulator) if strategy.teams > 1 else None
        self.layers = sums.Layers(state, self.result.matrix, argument(cut.per_tile)) if layered else None
        self.parts = sums.Parts(state, self.walk, self.result) if (cut.apart or strategy.stream) > layered else None
        if self.parts and (self.walk.grain or any(each.step > 1 for each in self.operands)):
            raise Refusal("lanes store tiles of neighbouring rows, not interleaved ones")
        if strategy.stream and cut.apart:
            raise Refusal("stream-K stores whole tiles at once, and this epilogue needs a launch of its own")
        if self.parts:
            self.parts.finish(state)

    def start(self, state: State, tile: Tile) -> None:
        if self.period or not (state.atom.asynchronous and tile.steps.lo > 0):  # otherwise the first step overwrites it
            state.emit(ir.Zero(self.accumulator))

    def discard(self, state: State) -> None:
        """Ends the accumulator's life before now, so that a demanding epilogue can use its registers as they drain.

        An allocator cannot tell that a multiply which starts afresh on a run-time flag will not read them.
        """
        if state.atom.asynchronous:
            state.emit(ir.Zero(self.accumulator))

    def depth(self, state: State, tile: Tile, step: Integer) -> Dimension:
        """K at one step, for the remainder driver."""
        return Dimension(2, K + tile.lead - step * state.strategy.tile[2], self.granules[2])

    def windows(self, state: State, operand: ir.Operand, tile: Tile, step: Integer, depth: Extent) -> list[ir.Window]:
        """The operand's part in one step: one window, or one for each half of its rows.

        All tiles share the loop along K, so their rows are guarded in all. A's run on into the next group.
        """
        axis, dimension = operand.axis, self._dimensions(tile)[operand.axis]
        if axis == 0 and self.walk.bands:
            dimension = dimension._replace(remaining=M - tile.origin[0])
        rows = dimension.remaining if state.strategy.cluster[axis] > 1 else guarded(state, dimension).valid
        origin = (tile.origin[axis], step * state.strategy.tile[2] - tile.lead)
        shape, matrix = (self.walk.shape[axis], operand.shape[1]), operand.matrix
        if state.strategy.lowering == Lowering.SKEWED:  # which copies past the end of a tile's range of K
            matrix = attrs.evolve(matrix, extents=(matrix.extents[0], tile.length - tile.lead))
        places = [{**tile.place, HALF: wrap(half)} for half in (0, 1)] if axis and self.paired else [tile.place]
        return [
            ir.Window(matrices.placed(matrix, place), origin, shape, (rows, depth.valid), (operand.step, 1))
            for place in places
        ]

    def load(self, state: State, tile: Tile, step: Integer, slot: ir.Slot, depth: Extent) -> None:
        """Copies one step's tiles straight into an acquired slot."""
        for operand in self.operands:
            for view in views(operand, slot, self.windows(state, operand, tile, step, depth)):
                assert view.source
                state.emit(ir.Copy(operand, view.source, view))

    def multiply(
        self, state: State, tile: Tile, step: Integer, slot: ir.Slot, depth: Extent, zeroed: bool = False
    ) -> None:
        """Adds the product of the tiles that have landed in a slot to the accumulator.

        With `zeroed`, the caller has cleared the accumulator, so steps may come in any order.
        """
        atom = state.atom
        windows = [self.windows(state, operand, tile, step, depth) for operand in self.operands]
        if tile.lead.hi > 0:
            tiles = (x for each, own in zip(self.operands, windows, strict=True) for x in views(each, slot, own))
            with state.when(equal(step, 0) & (tile.lead > 0)) as first:
                first.emit(ir.Clear(tuple(view for view in tiles if view.operand.k_major), tile.lead))
        period = min(self.period, depth.size) if self.partial else depth.size
        for start in range(0, depth.size, period):
            with state.when(depth.valid is None or start == 0 or depth.valid > start) as within:
                if self.partial and not atom.asynchronous:
                    within.emit(ir.Zero(self.partial))
                adds = 0 if self.partial else wrap(step) > 0 if not (zeroed or self.period) else 1
                columns = range(start, min(start + period, depth.size))
                self._products(within, windows, slot, columns, depth.valid, wrap(adds if atom.asynchronous else 1))
                if self.partial:
                    formula = self.result.promoted(tile, self.accumulator, windows[0][0].origin[1] + start)
                    window = self.result_window(tile, *self.extents(state, tile))
                    within.emit(*[ir.Retire(0)] * atom.asynchronous)
                    within.emit(ir.Compute(formula, self.partial, window, self.accumulator))

    def _products(
        self,
        state: State,
        windows: Sequence[Sequence[ir.Window]],
        slot: ir.Slot,
        columns: range,
        depth: Expr | None,
        accumulate: Expr,
    ) -> None:
        """Of these columns of a slot's tiles, of which the first `depth` lie within K."""
        strategy = state.strategy
        span = len(columns) if state.atom.asynchronous else self.granules[2]
        share = span // strategy.teams
        skip = ir.team(strategy) * share
        heights = fragment_rows(strategy)
        for k in columns[::span]:
            with state.when(depth is None or k == columns.start or depth > k) as within:
                valid = None if depth is None else depth - k - skip
                fetch = functools.cache(functools.partial(_fetch, within, valid))
                for origin in itertools.product(
                    *(range(0, each.shape[0], heights[each.axis]) for each in self.operands)
                ):
                    a, b = (
                        fetch(ir.View(operand, slot, (row, k), (height, share), own[row // own[0].shape[0]], skip))
                        for operand, own, row, height in zip(self.operands, windows, origin, heights, strict=True)
                    )
                    within.emit(ir.Mma(self.partial or self.accumulator, (origin[0], origin[1]), a, b, accumulate))

    def finish(self, state: State, tile: Tile) -> None:
        """Applies the epilogue to the accumulator and stores it, or leaves it for a later launch."""

        def with_c(state: State) -> None:  # rare enough to do without a clean body
            window = self.result_window(tile, *self.extents(state, tile))
            state.emit(ir.Store(self._coded(tile, True), self.accumulator, (0, 0), window, self._edge(window)))
            self.discard(state)

        def without_c(state: State) -> None:
            self.store(state, tile, self._coded(tile, False), self.accumulator)

        def with_custom(state: State) -> None:
            assert self.custom
            self.hold(state, tile, [self.accumulator])
            self.custom(state, tile, self.accumulator)
            value = self.result.held(tile, Formula("accumulator", dtype=self.accumulator.dtype))
            self.store(state, tile, value, self.accumulator)

        def by_lanes(state: State) -> None:
            state.emit(lanes.Elements(self.accumulator, functools.partial(self._put, state.fork(), tile)))

        def leave(state: State) -> None:
            assert self.parts
            self.parts.leave(state, tile, self.accumulator)

        self._shift(state, tile)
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

    def hold(self, state: State, tile: Tile, held: Sequence[ir.Fragment], late: bool = False) -> None:
        """Keeps the result in registers for `store`; or, if `late`, each argument of the epilogue's function."""
        in_place = held[0] == self.accumulator

        def compute(reads_c: bool, state: State) -> None:
            window = attrs.evolve(self.result_window(tile, *self.extents(state, tile)), shape=held[0].shape)
            formulas = self.result.arguments(tile, self._sums(), reads_c) if late else [self._coded(tile, reads_c)]
            for formula, fragment in zip(formulas, held, strict=True):
                state.emit(ir.Compute(formula, self.accumulator, window, fragment))
            if reads_c and not in_place:
                self.discard(state)

        if not in_place:
            self._shift(state, tile)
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
                window = self.result_window(tile, m, n).part(origin, shape)
                state.emit(ir.Store(formula, source, origin, window, self._edge(window)))

        with state.when(self._exists(state, tile)) as inside:
            drive(inside, self._dimensions(tile), write)

    def is_clean(self, state: State, tile: Tile) -> Expr:
        """Whether `store` takes the clean body of a split for this tile, or has no other."""
        return clean(state, self._dimensions(tile))

    def extents(self, state: State, tile: Tile) -> list[Extent]:
        return [guarded(state, dimension) for dimension in self._dimensions(tile)]

    def result_window(self, tile: Tile, m: Extent, n: Extent) -> ir.Window:
        a, b = self.operands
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

    def _shift(self, state: State, tile: Tile) -> None:
        """Gives the sums of vectors that were loaded from further back to the lanes that own them."""
        for operand in self.operands:
            if pull := operand.matrix.pull:
                remaining, rows = tile.remaining[operand.axis], self.walk.shape[operand.axis]
                with state.when((remaining > 0) & (remaining < rows)) as edge:
                    start = bounded(remaining, 0, rows - 1) // pull.width * pull.width
                    for half in range(0, operand.shape[0], rows):
                        edge.emit(ir.Shift(self.accumulator, operand.axis, start + half, pull.width, pull.by))

    def _dimensions(self, tile: Tile) -> list[Dimension]:
        return [
            Dimension(axis, tile.remaining[axis], self.granules[axis], tile.origin[axis], self.walk.shape[axis])
            for axis in (0, 1)
        ]

    def _edge(self, window: ir.Window) -> EdgeStrategy:
        whole_rows = window.valid[self.result.matrix.contiguous] is None
        return self.stores.edge if whole_rows else self.stores.unadapted or self.stores.edge

    def _exists(self, state: State, tile: Tile) -> Expr:
        """A cluster, or a band of interleaved tiles, can reach past the matrix by whole tiles."""
        overhanging = (each for each in self.operands if each.step * state.strategy.cluster[each.axis] > 1)
        return all_of(tile.remaining[each.axis] > 0 for each in overhanging) & tile.exists


def views(operand: ir.Operand, slot: ir.Slot, windows: Sequence[ir.Window]) -> list[ir.View]:
    """Where in a slot an operand's windows go."""
    return [ir.View(operand, slot, (i * each.shape[0], 0), each.shape, each) for i, each in enumerate(windows)]


def _fetch(state: State, valid: Expr | None, view: ir.View) -> ir.Fragment | ir.View:
    """Brings part of a tile to where the atom reads it. Both operands get zeros past K's end, as 0 × NaN is NaN."""
    operand, strategy = view.operand, state.strategy
    masked = valid is not None and not operand.edge.zero_fills and state.fold(valid < view.shape[1]).hi
    if operand.route == Route.SHARED:
        if masked:
            raise Refusal(f"{operand.edge.name} leaves K's tail to be masked, which {operand.route} memory cannot do")
        return view
    # Subtiles are for when registers are short: then the fragments of the same rows take turns in one place.
    (row, k), dtype = view.origin, state.atom.types[operand.axis ^ strategy.swap]
    column = 0 if any(strategy.subtile) and not (state.atom.asynchronous or operand.route == Route.REGISTERS) else k
    fragment = ir.Fragment(f"{operand.name}_{row}_{column}", dtype, view.shape, operand)
    if operand.route == Route.REGISTERS and view.source:
        state.emit(
            ir.Copy(operand, view.source.part((row % view.source.shape[0], k + view.skip), view.shape), fragment)
        )
    else:
        state.emit(ir.Read(view, fragment))
    if masked and valid is not None:
        state.emit(ir.Mask(fragment, valid))
    return fragment


def _reads_c(state: State) -> Integer:
    return READS_C > 0 if state.problem.c else 0


def _by_c(state: State, write: Callable[[bool, State], None]) -> None:
    state.branch([(_reads_c(state), functools.partial(write, True)), (1, functools.partial(write, False))])


def _operand(state: State, axis: int, choice: Choice) -> ir.Operand:
    name, strategy, access = "ab"[axis], state.strategy, choice.access
    matrix = matrices.matrix(state, name, "mn"[axis] + "k")
    if state.problem.batching.gather and name == "a":
        matrix = batching.gathered(state, matrix)
    matrix = attrs.evolve(matrix, scales=factors.travelling(state, name))
    if choice.adapter:
        matrix = choice.adapter.rewrite(state, matrix)
    shape = (strategy.tile[axis], strategy.tile[2])
    return ir.Operand(name, axis, matrix, shape, strategy.routes[axis], choice.edge, access.step, access.grain)
