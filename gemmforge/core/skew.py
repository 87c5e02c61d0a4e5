"""The pipeline lowered to a single stream: every wave copies and multiplies, the copies running ahead.

`strategy.prefetch` is how many steps lie between a copy and the last multiply of the same trip round the loop:

    prefetch  stages  one trip
    0         any     copy t;      read t;  multiply t
    1         2       copy t + 1;  read t;  multiply t
    2         2       copy t + 1;  finish multiplying t − 1, from registers;  read t;  begin multiplying t

A staged operand is loaded into registers one trip before it is written to its slot. K's tail goes first, so the loop
holds clean copies only; those past the end load nothing, so it needs no drain but the carried multiply. The ring
starts afresh for each tile, and its slots have no laps. An operand whose route is `registers` uses no slot: it is
loaded where the others are read, and `strategy.lookahead` brings it into the caches before that.

With `strategy.unroll`, a loop of that many steps a trip goes first. Its slots are constants, and it stops while all its
copies still lie within K, so it spends nothing on either; the plain loop takes the last steps.
"""

import functools
import itertools
from typing import NamedTuple

import attrs

from gemmforge.core import ir
from gemmforge.core.body import Gemm, views
from gemmforge.core.expr import Expr, Level, argument, bounded, is_power_of_two, maximum, negate, select, wrap
from gemmforge.core.problem import K
from gemmforge.core.remainders import Dimension, Extent, drive, remainder
from gemmforge.core.state import State
from gemmforge.core.strategy import Mode, Overlap, Route
from gemmforge.core.walk import Tile
from gemmforge.errors import Refusal


def lower(state: State, gemm: Gemm) -> None:
    walk = gemm.walk
    state.emit(*(ir.Warm(each.matrix) for each in gemm.operands if state.strategy.warm and state.problem.plain))
    early = state.strategy.resident and state.strategy.prefetch
    if early:
        walk.look(state)
        _Pipeline(state, gemm, walk.tile(state, walk.first, "first")).request(state)
    with walk.loop(state) as (each_tile, index):

        def request_next(state: State) -> None:
            _Pipeline(state, gemm, walk.tile(state, index + walk.stride, "next")).request(state)

        tile = walk.tile(each_tile, index)
        pipeline = _Pipeline(each_tile, gemm, tile)
        if not early:
            pipeline.request(each_tile)
        pipeline.begin(each_tile)
        carried = pipeline.steady(each_tile)
        if early:
            each_tile.branch([(negate(walk.is_last(index)), request_next), (1, pipeline.request_nothing)])
        each_tile.emit(*[ir.Note("drain")] * bool(carried), *carried)
        gemm.finisher.finish(each_tile, tile)


class _Step(NamedTuple):
    number: Expr
    tail: bool = False
    inside: bool = False  # known to lie wholly within K

    def after(self, steps: int) -> "_Step":
        return self._replace(number=self.number + steps)


class _Pipeline:
    """Of one tile."""

    def __init__(self, state: State, gemm: Gemm, tile: Tile) -> None:
        strategy = state.strategy
        if strategy.prefetch > strategy.stages:
            raise Refusal(f"prefetch {strategy.prefetch} needs at least as many stages")
        if strategy.unroll % strategy.stages:
            raise Refusal(f"unrolling by {strategy.unroll} does not go round {strategy.stages} stages")
        if any(operand.grain for operand in gemm.operands):
            raise Refusal("the skewed lowering starts K at column 0, so it cannot interleave rows")
        if strategy.overlap != Overlap.NONE:
            raise Refusal("the skewed lowering overlaps tiles by starting the next one's copies; it defers no stores")
        self.gemm, self.tile, self.stages, self.depth = gemm, tile, strategy.stages, strategy.tile[2]
        self.ahead = min(strategy.prefetch, strategy.stages - 1)
        self.carries = strategy.prefetch > self.ahead and not state.atom.asynchronous
        self.staged = [operand for operand in gemm.operands if operand.route == Route.STAGED]
        self.stages_early = strategy.prefetch > 0
        self.tail_slot = ir.Slot(wrap(self.stages - 1))

        # In the general mode every step is guarded, the last one included, and there is no tail.
        self.general = strategy.remainders[2] == Mode.GENERAL
        if self.general and strategy.unroll:  # a guarded step may end in a branch, and both loops must carry alike
            self.carries = False
        known, self.length = remainder(state, 2), tile.length
        constant = known == 0 or (known is not None and self.length is K)  # only K's last part has its tail
        self.rest = wrap(0) if self.general else wrap(known or 0) if constant else self.length % self.depth
        self.steps = (self.length + self.depth - 1 if self.general else self.length) // self.depth
        self.tail = _Step(self.steps, tail=True)
        self.opening = [self.tail] * bool(self.rest.hi) + [_Step(wrap(0))] * self.stages_early

    def request(self, state: State) -> None:
        """The part of the prologue that waits for no load, and so can precede the previous tile's epilogue."""
        state.emit(ir.Note("prologue"))
        for step in self.opening:
            self._stage(state, step)
        if not self.staged:
            self._fill_ring(state)
        near, far = state.strategy.lookahead
        for number in range(max(near, far)):
            self._prefetch(state, _Step(wrap(number)), number < near)

    def request_nothing(self, state: State) -> None:
        """Writes the registers that `request` would, so that no path seems to need their old contents."""
        for step, operand in itertools.product(self.opening, self.staged):
            windows = self._windows(state, operand, step)
            state.emit(*(ir.Zero(_staging(view, step)) for view in views(operand, self.tail_slot, windows)))

    def begin(self, state: State) -> None:
        """The rest of the prologue, and K's tail."""
        state.emit(ir.Zero(self.gemm.accumulator))
        if self.staged:
            self._fill_ring(state)
        with state.when(self.rest > 0) as ragged:
            ragged.emit(ir.Note("K tail"), ir.Wait(self.tail_slot, self.ahead))
            multiply = functools.partial(self._multiply, self.steps, self.tail_slot)
            drive(ragged, [Dimension(2, self.rest, self.gemm.granules[2])], multiply)
            ragged.emit(ir.Release(self.tail_slot))

    def steady(self, state: State) -> list[ir.Mma]:
        """The loop over whole steps. Returns the multiplies that its last trip leaves undone."""
        done = self._unrolled(state) if state.strategy.unroll else 0
        index = state.declare("slot", 0, hi=self.stages - 1)
        with state.loop("step", done, self.steps) as (trip, step):
            trip.emit(ir.Note("last steps" if state.strategy.unroll else "main loop"))
            carried = self._step(trip, _Step(step), index, prefetches=not state.strategy.unroll)
            trip.assign(index, self._after(index, 1))
            if not state.strategy.unroll:
                _start_carrying(state, carried)
        for late in range(self.ahead):
            unused = ir.Slot(self._after(index, late))
            state.emit(ir.Wait(unused), ir.Release(unused))
        return carried

    def _unrolled(self, state: State) -> Expr:
        """Returns how many steps it takes."""
        unroll = state.strategy.unroll
        reach = max(self.ahead + (self.stages_early and bool(self.staged)), *state.strategy.lookahead)
        done = maximum(self.length // self.depth - reach, 0) // unroll * unroll
        done = argument(done) if done.level == Level.HOST else done
        with state.loop("step", 0, done, unroll) as (trip, first):
            for number in range(unroll):
                trip.emit(ir.Note(f"its step {number}" if number else "main loop"))
                carried = self._step(trip, _Step(first + number, inside=True), wrap(number % self.stages))
            _start_carrying(state, carried)
        return done

    def _step(self, state: State, step: _Step, index: Expr, prefetches: bool = True) -> list[ir.Mma]:
        """One trip of the table above, on the slot `index`. Returns the multiplies that it leaves to the next."""
        slot, filling, work = ir.Slot(index), ir.Slot(self._after(index, self.ahead)), state.fork()
        self._multiply(step.number, slot, work, self._extent(step) if self.general else Extent(self.depth))
        carried = [op for op in work.ops[-1:] if self.carries and isinstance(op, ir.Mma)]
        state.emit(ir.Acquire(filling))
        if self.ahead:
            state.emit(ir.Wait(slot, self.ahead - 1))
        self._fill(state, step.after(self.ahead), filling)
        for nearest, distance in zip((True, False), state.strategy.lookahead, strict=True):
            if distance and prefetches:
                self._prefetch(state, step.after(distance), nearest)
        if not self.ahead:
            state.emit(ir.Wait(slot))
        state.emit(*carried, *work.ops[: len(work.ops) - len(carried)], ir.Release(slot))
        return carried

    def _extent(self, step: _Step) -> Extent:
        return Extent(self.depth, None if step.inside else self.length - step.number * self.depth)

    def _multiply(self, step: Expr, slot: ir.Slot, state: State, depth: Extent) -> None:
        self.gemm.multiply(state, self.tile, step, slot, depth, zeroed=True)
        if state.atom.asynchronous:
            state.emit(ir.Retire(0))

    def _after(self, index: Expr, steps: int) -> Expr:
        if self.stages == 2:
            return index ^ steps % 2
        if is_power_of_two(self.stages):
            return (index + steps) % self.stages
        return bounded(
            select(index + steps < self.stages, index + steps, index + steps - self.stages), 0, self.stages - 1
        )

    def _fill_ring(self, state: State) -> None:
        with state.when(self.rest > 0) as ragged:
            ragged.emit(ir.Acquire(self.tail_slot))
            self._fill(ragged, self.tail, self.tail_slot)
        for number in map(wrap, range(self.ahead)):
            state.emit(ir.Acquire(ir.Slot(number)))
            self._fill(state, _Step(number), ir.Slot(number))

    def _fill(self, state: State, step: _Step, slot: ir.Slot) -> None:
        """Brings a step into an acquired slot, and starts the next one towards the staging registers."""
        if not (step.tail or self.stages_early):
            self._stage(state, step)
        for operand in self.gemm.operands:
            for view in views(operand, slot, self._windows(state, operand, step)):
                if operand.route == Route.STAGED:
                    state.emit(ir.Write(_staging(view, step), view))
                elif operand.route != Route.REGISTERS and view.source:
                    state.emit(ir.Copy(operand, view.source, view))
        state.emit(ir.Commit(slot))
        if self.stages_early and not step.tail:
            self._stage(state, step.after(1))

    def _stage(self, state: State, step: _Step) -> None:
        for operand in self.staged:
            windows = self._windows(state, operand, step)
            for window, view in zip(windows, views(operand, self.tail_slot, windows), strict=True):
                state.emit(ir.Copy(operand, window, _staging(view, step)))

    def _prefetch(self, state: State, step: _Step, nearest: bool) -> None:
        depth = self._extent(step)
        # A staged operand's own loads run ahead, so beside one that is not staged it needs no help.
        for operand in [each for each in self.gemm.operands if each not in self.staged] or self.staged:
            windows = self.gemm.windows(state, operand, self.tile, step.number, depth)
            state.emit(*(ir.Prefetch(operand, window, nearest) for window in windows))

    def _windows(self, state: State, operand: ir.Operand, step: _Step) -> list[ir.Window]:
        if step.inside or self.general or step.tail:
            depth = Extent(self.depth, self.rest) if step.tail else self._extent(step)
            return self.gemm.windows(state, operand, self.tile, step.number, depth)
        # Whole steps see a matrix that ends before the tail, so each is valid entirely or not at all.
        whole = attrs.evolve(self.tile, length=self.steps * self.depth)
        depth = Extent(self.depth, (self.steps - step.number) * self.depth)
        return self.gemm.windows(state, operand, whole, step.number, depth)


def _start_carrying(state: State, carried: list[ir.Mma]) -> None:
    """The first trip finishes a step that never was: a product of zeros."""
    state.emit(*(ir.Zero(each) for op in carried for each in (op.a, op.b) if isinstance(each, ir.Fragment)))


def _staging(view: ir.View, step: _Step) -> ir.Fragment:
    name = f"{view.operand.name}_{'tail' if step.tail else 'staged'}" + "_second" * bool(view.origin[0])
    return ir.Fragment(name, view.operand.matrix.dtype, view.shape, view.operand)
