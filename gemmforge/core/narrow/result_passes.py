"""The pass that turns finished values into D's codes and scales: after a GEMM, or alone as `quantize`."""

import functools
from collections.abc import Callable, Sequence

from gemmforge.core import batching, codes, ir, lanes
from gemmforge.core.expr import Expr, Level, argument, equal, minimum, round_up, wrap
from gemmforge.core.formula import Formula, apply, choose, integer
from gemmforge.core.lanes import PASS_THREADS
from gemmforge.core.layout import Layout
from gemmforge.core.matrices import GROUPS
from gemmforge.core.narrow import rounding, stacks
from gemmforge.core.narrow.stacks import Bindings, Stack
from gemmforge.core.narrow.sweep import ELEMENTWISE, NEIGHBOURS, Piece, Sweep, code
from gemmforge.core.problem import MAX_SIZE, VECTOR, M
from gemmforge.core.scaling import WHOLE
from gemmforge.core.state import State
from gemmforge.core.types import I32, DType
from gemmforge.core.walk import Tile
from gemmforge.errors import Refusal

PARTS = 4 * PASS_THREADS  # workgroups that share a block which is the whole matrix
Values = tuple[Piece, list[Formula]]
Reader = Callable[[State, Piece], Values]


def after_gemm(state: State, dtype: DType) -> Bindings:
    """Has the GEMM store its values in the workspace, in this type, and makes D of them."""
    result, stack = stacks.operand(state, "d"), Stack(state, "d")
    pitch = argument(round_up(result.extents[result.contiguous], dtype.elements(VECTOR)))
    first, bindings = stack.reserve(result, dtype, pitch, result.contiguous)
    state.decide(f"a pass makes D of {dtype} values in the workspace")
    _Encoder(state, stack, first).write()
    return bindings


def alone(state: State) -> None:
    """Makes D of the values in A, which is m × n."""
    stack, first = Stack(state, "d"), stacks.operand(state, "a")
    _Encoder(state, stack, first).write()


class _Encoder:
    def __init__(self, state: State, stack: Stack, source: ir.Matrix) -> None:
        self.state, self.stack, self.source, self.output = state, stack, source, state.problem.output
        self.result, self.batching = stacks.operand(state, "d"), state.problem.batching
        self.scales = stacks.scales(state, "d", self.output.scaling)
        block = self.output.scaling.block if self.output.computed and self.output.scaling else ELEMENTWISE
        if block[1] % self.result.dtype.packing:
            raise Refusal(f"blocks of {block[1]} columns would share bytes of {self.result.dtype}")
        if self.batching.scatter and block[0] != 1:
            raise Refusal("rows that are scattered have scales of their own: a block has one row")
        self.parts = PARTS if block == (WHOLE, WHOLE) else 1
        self.sweep = Sweep((M, self.result.extents[1]), stack.extents, block, not source.contiguous, self.parts)
        self.end = state.reserve(wrap(4)) if self.batching.groups else None  # holds the rows that the groups cover

    def write(self) -> None:
        state, sweep = self.state, self.sweep
        if self.output.amax or self.end is not None:
            with state.after("start", 1) as body:
                self._start(body)
        shared = None
        if self.parts > 1:
            shared = state.reserve(8 * sweep.grid)
            with state.after("measure", sweep.grid) as body:
                self._enter(body)
                sweep.cases(body, lambda case, whole: self._share(case, whole, shared))
        with state.after("encode", sweep.grid) as body:
            self._enter(body)
            sweep.cases(body, lambda case, whole: self._encode(case, whole, shared))

    def _start(self, state: State) -> None:
        first = equal(lanes.thread(), 0)
        if self.output.amax:
            clear_amax(state)
        if self.end is not None:
            groups, last = GROUPS, lanes.let(state, lanes.zero(I32))
            with state.loop("group", 0, groups, PASS_THREADS) as (body, start):
                group = start + lanes.thread()
                (end,) = lanes.fetch(body, I32, stacks.word("offsets") + 4 * group, group < groups)
                body.emit(lanes.Let(last, apply("max", last, end)))
            last = apply("min", self.sweep.combined(state, "max", last, everyone=True), integer(M))
            lanes.put(state, I32, self.end, [last], first)

    def _enter(self, state: State) -> None:
        at = self.sweep.at
        self.values, self.codes = (self.stack.matrix(state, at, each) for each in (self.source, self.result))
        self.own = {part: self.stack.matrix(state, at, each) for part, each in self.scales.items()}
        self.rows = (
            M if self.end is None else lanes.index(state, lanes.fetch(state, I32, self.end)[0], 0, MAX_SIZE, Level.WAVE)
        )
        self.seed = lanes.fetch(state, I32, stacks.word("seed"))[0] if self.output.stochastic else None

    def _placed(self, state: State, piece: Piece) -> Piece:
        """In D, where rows that no group covers stay as they are."""
        piece = piece._replace(guard=piece.guard & (piece.row < self.rows))
        if not self.batching.scatter:
            return piece
        row, guard = batching.listed_row(state, "scatter", piece.row, piece.guard)
        return piece._replace(row=row, guard=guard)

    def _read(self, state: State, piece: Piece) -> Values:
        piece = self._placed(state, piece)
        return piece, piece.numbers(state, self.values)

    def _measure(self, state: State, whole: bool, read: Reader) -> list[Formula]:
        """The block's `reaches`, or those of this workgroup's part of it."""
        furthest = [lanes.let(state, lanes.zero(I32)) for _ in self.own]

        def widen(state: State, found: Values) -> None:
            reaches = (rounding.reaches(value.real, self.output.scaling) for value in found[1])
            for name, *more in zip(furthest, *reaches, strict=True):
                state.emit(lanes.Let(name, functools.reduce(_max, more, name)))

        self.sweep.pieces(state, whole, read, widen)
        return [self.sweep.combined(state, "max", each) for each in furthest]

    def _share(self, state: State, whole: bool, shared: Expr) -> None:
        furthest = self._measure(state, whole, self._read)
        lanes.put(state, I32, shared + 8 * ir.WORKGROUP, furthest, equal(lanes.thread(), 0))

    def _gather(self, state: State, shared: Expr) -> list[Formula]:
        """What all the block's workgroups have shared."""
        first, parts = shared + 8 * (ir.WORKGROUP - self.sweep.part), range(0, PARTS, PASS_THREADS)
        places = [lanes.thread() + start for start in parts]
        found = [lanes.fetch(state, I32, first + 8 * at, at < self.sweep.parts, len(self.own)) for at in places]
        return [self.sweep.combined(state, "max", functools.reduce(_max, each)) for each in zip(*found, strict=True)]

    def _fit(self, state: State, furthest: list[Formula]) -> rounding.Fit:
        """Stores the block's scale and zero point."""
        assert self.output.scaling
        fit = rounding.fit(furthest, self.output.scaling, self.result.dtype, functools.partial(lanes.let, state))
        leader = self._placed(state, self.sweep.leader)
        leader.write(state, self.own["scale"], [fit.scale])
        if fit.zero is not None:
            leader.write(state, self.own["zero"], [code(fit.zero, self.own["zero"].dtype)])
        return fit

    def _given(self, state: State, piece: Piece) -> list[tuple[Formula | None, Formula | None]]:
        found = {part: piece.numbers(state, each) for part, each in self.own.items()}
        factors, absent = [apply("rcp", each) for each in found.get("scale", ())], [None] * piece.size
        return list(zip(factors or absent, found.get("zero", absent), strict=True))

    def _encode(self, state: State, whole: bool, shared: Expr | None) -> None:
        kept: dict[Piece, Values] = {}

        def read(state: State, piece: Piece) -> Values:
            if piece not in kept or not self.sweep.unrolled(whole):
                kept[piece] = self._read(state, piece)
            return kept[piece]

        fitted, dtype = None, self.result.dtype
        if self.output.computed:
            fitted = self._fit(
                state, self._measure(state, whole, read) if shared is None else self._gather(state, shared)
            )
        largest = lanes.let(state, lanes.zero(I32)) if self.output.amax else None

        def encode(state: State, given: Values) -> None:
            (piece, values), found = given, []
            row = integer(piece.row) + integer(self.sweep.layer) * integer(M)
            factors = [(fitted.factor, fitted.zero)] * piece.size if fitted else self._given(state, piece)
            limit = fitted.limit if fitted else None
            for at, (value, (factor, zero)) in enumerate(zip(values, factors, strict=True)):
                random = None if self.seed is None else codes.noise(self.seed, row, integer(piece.column) + at)
                found.append(code(rounding.rounded(value, dtype, factor, zero, random, limit), dtype))
            piece.write(state, self.codes, found)
            if largest is not None:
                sizes = (rounding.reaches(value.real, None)[0] for value in values)
                state.emit(lanes.Let(largest, functools.reduce(_max, sizes, largest)))

        self.sweep.pieces(state, whole, read, encode)
        if largest is not None:
            largest = self.sweep.combined(state, "max", largest, everyone=True)
            state.emit(lanes.Atomic("max", largest, stacks.word("amax"), equal(lanes.thread(), 0)))


def measure(state: State, tile: Tile, values: ir.Fragment) -> None:
    """Raises `amax` to the largest magnitude of a tile's values, while they are in registers."""

    def write(layout: Layout, sums: Sequence[Formula]) -> ir.Block:
        body, thread = state.fork(), lanes.thread(layout.size("thread"))
        largest, own = lanes.let(body, lanes.zero(I32)), layout.coordinates(thread=thread)
        left = [
            lanes.let(body, integer(minimum(end, size) - x))
            for end, size, x in zip(tile.remaining, values.shape, own, strict=True)
        ]
        for register, value in enumerate(sums):
            size = rounding.reaches(value, None)[0]
            for x, end in zip(layout.coordinates(register=register), left, strict=True):
                size = choose("lt", int(x), end, size, 0)
            body.emit(lanes.Let(largest, _max(largest, size)))
        for mask in (1, 2, 4):
            body.emit(lanes.Let(largest, _max(largest, lanes.exchange(body, largest, mask))))
        body.emit(lanes.Atomic("max", largest, stacks.word("amax"), equal(thread % NEIGHBOURS, 0)))
        return body.block

    state.emit(ir.Note("amax"), lanes.Elements(values, write))


def clear_amax(state: State) -> None:
    lanes.put(state, I32, stacks.word("amax"), [lanes.zero(I32)], equal(lanes.thread(), 0))


def _max(x: Formula, y: Formula) -> Formula:
    return apply("max", x, y)
