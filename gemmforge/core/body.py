"""The one GEMM: what to load, multiply and store for a tile. A lowering of the pipeline decides when."""

import functools
import itertools
from collections.abc import Callable

from gemmforge.core import formula, ir
from gemmforge.core.edges import Choice, EdgeStrategy
from gemmforge.core.expr import Expr, Integer, all_of, argument, bounded, equal, substitute, variable, wrap
from gemmforge.core.formula import ACCUMULATOR, Formula
from gemmforge.core.problem import MAX_ADDRESS, MAX_PITCH, NARROW_PITCH, READS_C, K, M, N
from gemmforge.core.remainders import Dimension, Extent, clean, drive, guarded
from gemmforge.core.splitting import Partials
from gemmforge.core.state import State
from gemmforge.core.strategy import Route
from gemmforge.core.tiles import Tile, Walk
from gemmforge.core.tiling import fragment_rows, granules
from gemmforge.errors import Refusal


class Gemm:
    """for tile in walk: start; for step in range(tile.steps): load, multiply; finish."""

    def __init__(self, state: State, choices: tuple[Choice, Choice, Choice]) -> None:
        for choice in choices:
            route = " then ".join(each.name for each in (choice.adapter, choice.edge) if each)
            state.decide(f"{choice.access.name.upper()} edges: {route}")
        self.operands = tuple(_operand(state, axis, choice) for axis, choice in enumerate(choices[:2]))
        self.result, self.stores = _matrix(state, "d", "mn"), choices[2]
        for choice, matrix in zip(choices, (*(each.matrix for each in self.operands), self.result), strict=True):
            # Calls that do not meet the entry's facts are put to this test too, so its pitch promises nothing.
            pitch = {f"ld{matrix.name}": variable(f"ld{matrix.name}", hi=MAX_PITCH * matrix.dtype.packing)}
            state.require(substitute(wrap(choice.edge.requirement(matrix)), pitch))
        self.walk = Walk(state, self.operands, self.result, self.stores.access.grain)
        self.partials = None if state.strategy.split == 1 else Partials(state, self.result, argument(self.walk.parts))
        self.accumulator = ir.Fragment("accumulator", state.atom.types[2], state.strategy.tile[:2])
        self.granules = granules(state.atom, state.strategy)

    def start(self, state: State, tile: Tile) -> None:
        if not (state.atom.asynchronous and tile.steps.lo > 0):  # otherwise the first step overwrites it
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

    def window(self, state: State, operand: ir.Operand, tile: Tile, step: Integer, depth: Extent) -> ir.Window:
        """The operand's part in one step. All tiles share the loop along K, so its rows are guarded in all."""
        rows = guarded(state, self._dimensions(tile)[operand.axis])
        if state.strategy.cluster[operand.axis] > 1:
            rows = Extent(rows.size, tile.remaining[operand.axis])
        origin = (tile.origin[operand.axis], step * state.strategy.tile[2] - tile.lead)
        return ir.Window(operand.matrix, origin, operand.shape, (rows.valid, depth.valid), (operand.step, 1))

    def load(self, state: State, tile: Tile, step: Integer, slot: ir.Slot, depth: Extent) -> None:
        """Copies one step's tiles straight into an acquired slot."""
        for operand in self.operands:
            window = self.window(state, operand, tile, step, depth)
            state.emit(ir.Copy(operand, window, ir.View(operand, slot, (0, 0), operand.shape, window)))

    def multiply(
        self, state: State, tile: Tile, step: Integer, slot: ir.Slot, depth: Extent, zeroed: bool = False
    ) -> None:
        """Adds the product of the tiles that have landed in a slot to the accumulator.

        With `zeroed`, the caller has cleared the accumulator, so steps may come in any order.
        """
        atom = state.atom
        windows = [self.window(state, operand, tile, step, depth) for operand in self.operands]
        tiles = [
            ir.View(each, slot, (0, 0), each.shape, window) for each, window in zip(self.operands, windows, strict=True)
        ]
        if tile.lead.hi:
            with state.when(equal(step, 0) & (tile.lead > 0)) as first:
                first.emit(ir.Clear(tuple(view for view in tiles if view.operand.k_major), tile.lead))
        span = depth.size if atom.asynchronous else self.granules[2]
        accumulate = wrap(step) > 0 if atom.asynchronous and not zeroed else wrap(1)
        heights = fragment_rows(state.strategy)
        for k in range(0, depth.size, span):
            with state.when(depth.valid is None or k == 0 or depth.valid > k) as within:
                valid = None if depth.valid is None else depth.valid - k
                fetch = functools.cache(functools.partial(_fetch, within, valid))
                for origin in itertools.product(
                    *(range(0, each.shape[0], heights[each.axis]) for each in self.operands)
                ):
                    a, b = (
                        fetch(ir.View(view.operand, slot, (row, k), (height, span), view.source))
                        for view, row, height in zip(tiles, origin, heights, strict=True)
                    )
                    within.emit(ir.Mma(self.accumulator, (origin[0], origin[1]), a, b, accumulate))

    def finish(self, state: State, tile: Tile) -> None:
        """Applies the epilogue to the accumulator and stores it."""

        def with_c(state: State) -> None:  # rare enough to do without a clean body
            window = self.result_window(tile, *self.extents(state, tile))
            state.emit(ir.Store(_epilogue(state, True), self.accumulator, (0, 0), window, self._edge(window)))
            self.discard(state)

        def without_c(state: State) -> None:
            self.store(state, tile, _epilogue(state, False), self.accumulator)

        self._shift(state, tile)
        if self.partials:
            self.store(state, tile, Formula("accumulator", dtype=self.accumulator.dtype), self.accumulator)
            return
        with state.when(self._exists(state, tile)) as inside:
            inside.emit(ir.Note("epilogue"))
            inside.branch([(_reads_c(state), with_c), (1, without_c)])

    def hold(self, state: State, tile: Tile, held: ir.Fragment) -> None:
        """Applies the epilogue to the accumulator, and keeps the result in registers for `store`."""

        def compute(formula: Formula, state: State) -> None:
            window = self.result_window(tile, *self.extents(state, tile))
            state.emit(ir.Compute(formula, self.accumulator, window, held))
            if any(matrix.name == "c" for matrix in formula.leaves("load")):
                self.discard(state)

        self._shift(state, tile)
        with state.when(self._exists(state, tile)) as inside:
            inside.emit(ir.Note("epilogue"))
            with_epilogue(inside, compute)

    def store(
        self, state: State, tile: Tile, formula: Formula, source: ir.Fragment, part: tuple[range, range] | None = None
    ) -> None:
        """Stores the tile, or these rows and columns of it."""
        rows, columns = part or (range(source.shape[0]), range(source.shape[1]))

        def write(state: State, m: Extent, n: Extent) -> None:
            shape = (min(rows.stop, m.size) - rows.start, min(columns.stop, n.size) - columns.start)
            if min(shape) > 0:
                window = self.result_window(tile, m, n).part((rows.start, columns.start), shape)
                state.emit(ir.Store(formula, source, (rows.start, columns.start), window, self._edge(window)))

        with state.when(self._exists(state, tile)) as inside:
            drive(inside, self._dimensions(tile), write)

    def is_clean(self, state: State, tile: Tile) -> Expr:
        """Whether `store` takes the clean body of a split for this tile, or has no other."""
        return clean(state, self._dimensions(tile))

    def extents(self, state: State, tile: Tile) -> list[Extent]:
        return [guarded(state, dimension) for dimension in self._dimensions(tile)]

    def result_window(self, tile: Tile, m: Extent, n: Extent) -> ir.Window:
        a, b = self.operands
        matrix = self.partials.matrix(tile.part) if self.partials else self.result
        return ir.Window(matrix, tile.origin, (m.size, n.size), (m.valid, n.valid), (a.step, b.step))

    def _shift(self, state: State, tile: Tile) -> None:
        """Gives the sums of vectors that were loaded from further back to the lanes that own them."""
        for operand in self.operands:
            if pull := operand.matrix.pull:
                remaining = tile.remaining[operand.axis]
                with state.when((remaining > 0) & (remaining < operand.shape[0])) as edge:
                    start = bounded(remaining, 0, operand.shape[0] - 1) // pull.width * pull.width
                    edge.emit(ir.Shift(self.accumulator, operand.axis, start, pull.width, pull.by))

    def _dimensions(self, tile: Tile) -> list[Dimension]:
        return [Dimension(axis, tile.remaining[axis], self.granules[axis], tile.origin[axis]) for axis in (0, 1)]

    def _edge(self, window: ir.Window) -> EdgeStrategy:
        whole_rows = window.valid[self.result.contiguous] is None
        return self.stores.edge if whole_rows else self.stores.unadapted or self.stores.edge

    def _exists(self, state: State, tile: Tile) -> Expr:
        """A cluster, or a band of interleaved tiles, can reach past the matrix by whole tiles."""
        overhanging = (each for each in self.operands if each.step * state.strategy.cluster[each.axis] > 1)
        return all_of(tile.remaining[each.axis] > 0 for each in overhanging)


def _fetch(state: State, valid: Expr | None, view: ir.View) -> ir.Fragment | ir.View:
    """Brings part of a tile to where the atom reads it. Both operands get zeros past K's end, as 0 × NaN is NaN."""
    operand = view.operand
    masked = valid is not None and not operand.edge.zero_fills and state.fold(valid < view.shape[1]).hi
    if operand.route == Route.SHARED:
        if masked:
            raise Refusal(f"{operand.edge.name} leaves K's tail to be masked, which {operand.route} memory cannot do")
        return view
    # Subtiles are for when registers are short: then the fragments of the same rows take turns in one place.
    column = 0 if any(state.strategy.subtile) and not state.atom.asynchronous else view.origin[1]
    fragment = ir.Fragment(f"{operand.name}_{view.origin[0]}_{column}", operand.matrix.dtype, view.shape, operand)
    if operand.route == Route.REGISTERS and view.source:
        state.emit(ir.Copy(operand, view.source.part(view.origin, view.shape), fragment))
    else:
        state.emit(ir.Read(view, fragment))
    if masked and valid is not None:
        state.emit(ir.Mask(fragment, valid))
    return fragment


def with_epilogue(state: State, work: Callable[[Formula, State], None]) -> None:
    """Writes `work` for the formula that reads C, if there is one, and for the formula that does not."""

    def write(reads_c: bool, state: State) -> None:
        work(_epilogue(state, reads_c), state)

    state.branch([(_reads_c(state), functools.partial(write, True)), (1, functools.partial(write, False))])


def _reads_c(state: State) -> Integer:
    return READS_C > 0 if state.problem.c else 0


def _epilogue(state: State, reads_c: bool) -> Formula:
    Formula = functools.partial(formula.Formula, dtype=state.problem.scale)
    value = Formula("scalar", detail="alpha") * Formula("accumulator")
    if reads_c:
        value += Formula("scalar", detail="beta") * Formula("load", detail=_matrix(state, "c", "mn"))
    if bias := state.problem.bias:
        address = variable("bias", hi=MAX_ADDRESS, divisor=bias.size)
        value += Formula("load", detail=ir.Matrix("bias", bias, address, (M, N), 1, wrap(0), bias.size))
    return value


def _matrix(state: State, name: str, axes: str) -> ir.Matrix:
    """One of the call's matrices, with these dimensions as its axes and the entry's facts in its expressions."""
    dtype, alignment = state.problem.dtype(name), state.facts.alignment(state.problem, name)
    limit = dtype.elements(NARROW_PITCH - 1 if state.facts.ordinary else MAX_PITCH)
    rows, columns = ({"m": M, "n": N, "k": K}[letter] for letter in axes)
    address = variable(name, hi=MAX_ADDRESS, divisor=alignment)
    pitch = variable(f"ld{name}", hi=limit, divisor=dtype.aligned(alignment))
    return ir.Matrix(
        name, dtype, address, (rows, columns), axes.index(state.problem.dimensions(name)[1]), pitch, alignment
    )


def _operand(state: State, axis: int, choice: Choice) -> ir.Operand:
    name, strategy, access = "ab"[axis], state.strategy, choice.access
    matrix = _matrix(state, name, "mn"[axis] + "k")
    if choice.adapter:
        matrix = choice.adapter.rewrite(state, matrix)
    shape = (strategy.tile[axis], strategy.tile[2])
    return ir.Operand(name, axis, matrix, shape, strategy.routes[axis], choice.edge, access.step, access.grain)
