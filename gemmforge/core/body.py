"""The one GEMM: what to load and multiply for a tile.

    for tile in gemm.walk:
        gemm.start(tile)
        for step in range(tile.steps):
            gemm.load(tile, step, slot)        # global memory to a slot of the ring
            gemm.multiply(tile, step, slot)    # that slot into the accumulator
        gemm.finisher.finish(tile)             # the epilogue and the store

A lowering of the pipeline (`skew`, `roles`) writes those loops, and decides who does each part and how far ahead.
"""

import functools
import itertools
from collections.abc import Sequence

import attrs

from gemmforge.core import batching, ir, matrices, splitting
from gemmforge.core.edges import Choice
from gemmforge.core.expr import Expr, Integer, equal, wrap
from gemmforge.core.finishing import Finisher
from gemmforge.core.kernel import Finish
from gemmforge.core.matrices import HALF
from gemmforge.core.narrow import gemm_scales
from gemmforge.core.problem import K, M
from gemmforge.core.remainders import Dimension, Extent, guarded
from gemmforge.core.results import Result
from gemmforge.core.scaling import promotion
from gemmforge.core.state import State
from gemmforge.core.strategy import Lowering, Route
from gemmforge.core.tiling import fragment_rows, granules
from gemmforge.core.walk import Tile, Walk
from gemmforge.errors import Refusal


class Gemm:
    def __init__(self, state: State, choices: tuple[Choice, Choice, Choice], custom: Finish | None = None) -> None:
        """`choices` say how A, B and D are reached."""
        problem, strategy, (a, b, d) = state.problem, state.strategy, choices
        for choice in choices:
            state.decide(f"{choice.access.name.upper()} edges: {choice}")
        self.operands = (_operand(state, 0, a), _operand(state, 1, b))
        self.result = Result(state)
        for choice, matrix in zip(choices, (*(x.matrix for x in self.operands), self.result.matrix), strict=True):
            state.require(wrap(choice.edge.requirement(matrix)))

        # Sums that need scaling, or more bits, every so much of k are first made apart from the accumulator.
        self.accumulator = ir.Fragment("accumulator", state.atom.types[2], strategy.tile[:2])
        self.period = promotion(problem, state.atom.promote)
        self.partial = (
            attrs.evolve(self.accumulator, name="partial") if self.period and not state.target.promotes else None
        )
        if self.partial and (strategy.teams > 1 or any(each.grain or each.matrix.pull for each in self.operands)):
            raise Refusal("sums are scaled block by block only where tiles start on those blocks, in one team")

        # A gated product's two matrices each fill half of B's tile, so that a lane holds both values of each result.
        # Where they cannot, each has tiles of its own.
        self.paired = splitting.pairs(state.target, problem, strategy, b.edge.halves)
        shape = (strategy.tile[0], strategy.tile[1] // (1 + self.paired))
        halved = problem.epilogue.gated and not self.paired

        m, n, k = granules(state.atom, strategy)
        self.granules = (m, min(n, shape[1]), k * strategy.teams)
        results = [each for each in (self.result.matrix, self.result.c) if each]
        self.walk = Walk(state, self.operands, results, shape, d.access.grain, halved)
        self.finisher = Finisher(state, self.walk, self.result, d, self.accumulator, self.granules, self.paired, custom)

    def start(self, state: State, tile: Tile) -> None:
        if self.period or not (state.atom.asynchronous and tile.steps.lo > 0):  # otherwise the first step overwrites it
            state.emit(ir.Zero(self.accumulator))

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
        windows = [self.windows(state, operand, tile, step, depth) for operand in self.operands]
        if tile.lead.hi > 0:  # interleaved rows start before column 0
            tiles = (x for each, own in zip(self.operands, windows, strict=True) for x in views(each, slot, own))
            with state.when(equal(step, 0) & (tile.lead > 0)) as first:
                first.emit(ir.Clear(tuple(view for view in tiles if view.operand.k_major), tile.lead))
        if self.partial:
            self._promoting(state, tile, windows, slot, depth)
        else:
            afresh = state.atom.asynchronous and not (zeroed or self.period)  # see `start`
            accumulate = wrap(step) > 0 if afresh else wrap(1)
            self._products(state, tile, windows, slot, range(depth.size), depth.valid, accumulate)

    def _promoting(
        self, state: State, tile: Tile, windows: Sequence[Sequence[ir.Window]], slot: ir.Slot, depth: Extent
    ) -> None:
        """Sums each period of k from zero, and adds that to the accumulator with its scales."""
        assert self.partial
        asynchronous = state.atom.asynchronous
        for start in range(0, depth.size, self.period):
            with state.when(depth.valid is None or start == 0 or depth.valid > start) as within:
                if not asynchronous:
                    within.emit(ir.Zero(self.partial))
                columns = range(start, min(start + self.period, depth.size))
                self._products(within, tile, windows, slot, columns, depth.valid, wrap(not asynchronous))
                if asynchronous:
                    within.emit(ir.Retire(0))
                formula = self.result.promoted(tile, self.accumulator, windows[0][0].origin[1] + start)
                window = self.finisher.guarded_window(state, tile)
                within.emit(ir.Compute(formula, self.partial, window, self.accumulator))

    def _products(
        self,
        state: State,
        tile: Tile,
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
        wanted = tile.remaining[0] if self.walk.bands else None  # every group has a last, partial band
        down, across = (range(0, each.shape[0], heights[each.axis]) for each in self.operands)
        for k in columns[::span]:
            with state.when(depth is None or k == columns.start or depth > k) as within:
                valid = None if depth is None else depth - k - skip
                fetch = functools.cache(functools.partial(_fetch, within, valid))
                for origin in itertools.product(down, across):
                    a, b = (
                        fetch(ir.View(operand, slot, (row, k), (height, share), own[row // own[0].shape[0]], skip))
                        for operand, own, row, height in zip(self.operands, windows, origin, heights, strict=True)
                    )
                    within.emit(ir.Mma(self.partial or self.accumulator, origin, a, b, accumulate, wanted))

    def depth(self, state: State, tile: Tile, step: Integer) -> Dimension:
        """K at one step, for the remainder driver."""
        return Dimension(2, K + tile.lead - step * state.strategy.tile[2], self.granules[2])

    def windows(self, state: State, operand: ir.Operand, tile: Tile, step: Integer, depth: Extent) -> list[ir.Window]:
        """The operand's part in one step: one window, or one for each half of its rows.

        All tiles share the loop along K, so their rows are guarded in all. A's run on into the next group.
        """
        axis, dimension = operand.axis, self.finisher.dimensions(tile)[operand.axis]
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


def _operand(state: State, axis: int, choice: Choice) -> ir.Operand:
    name, strategy, access = "ab"[axis], state.strategy, choice.access
    matrix = matrices.matrix(state, name, "mn"[axis] + "k")
    if state.problem.batching.gather and name == "a":
        matrix = batching.gathered(state, matrix)
    matrix = attrs.evolve(matrix, scales=gemm_scales.travelling(state, name))
    if choice.adapter:
        matrix = choice.adapter.rewrite(state, matrix)
    shape = (strategy.tile[axis], strategy.tile[2])
    return ir.Operand(name, axis, matrix, shape, strategy.routes[axis], choice.edge, access.step, access.grain)
