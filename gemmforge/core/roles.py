"""The pipeline lowered to roles: one wave fills the ring while the others empty it, both running on across tiles."""

import functools

from gemmforge.core import ir
from gemmforge.core.body import Gemm
from gemmforge.core.expr import Expr, argument, equal, minimum, negate, select, wrap
from gemmforge.core.formula import ACCUMULATOR
from gemmforge.core.problem import M, N
from gemmforge.core.remainders import drive, guarded
from gemmforge.core.state import State
from gemmforge.core.strategy import Overlap, Route
from gemmforge.core.walk import Tile
from gemmforge.errors import Refusal

FEW, MANY_TIMES = 192, 16


def streams(axis: int) -> Expr:
    """Whether this operand is most of a call's bytes, and all that read a part of it do so at about one time."""
    own, other = (N, M) if axis else (M, N)
    return argument((other <= FEW) & (own >= MANY_TIMES * other))


def lower(state: State, gemm: Gemm) -> None:
    if set(state.strategy.routes) - {Route.SHARED, Route.DIRECT}:
        raise Refusal("a producer wave copies straight to shared memory: the routes are shared and direct")
    producer, consumer = state.fork(), state.fork()
    _produce(producer, gemm)
    _consume(consumer, gemm)
    state.emit(ir.Roles(producer.block, consumer.block))


def _produce(state: State, gemm: Gemm) -> None:
    if state.strategy.lookahead[1]:
        with state.when(streams(0) | streams(1)) as streaming:
            _look_ahead(streaming, gemm)
    slot = _first_slot(state)
    with gemm.walk.loop(state) as (each_tile, index):
        tile = gemm.walk.tile(each_tile, index)
        with each_tile.loop("step", 0, tile.steps) as (each_step, step):
            each_step.emit(ir.Acquire(slot))
            gemm.load(each_step, tile, step, slot, guarded(state, gemm.depth(state, tile, step)))
            each_step.emit(ir.Commit(slot))
            _advance(each_step, slot)


def _look_ahead(state: State, gemm: Gemm) -> None:
    """Asks the cache for the first steps. That reads no value, so it may run beside the launch before."""
    if state.problem.batching.groups or state.problem.batching.pointers:
        raise Refusal("a producer looks ahead only to tiles whose place it need not read")
    tile = gemm.walk.tile(state, gemm.walk.first, "early")
    with state.loop("early_step", 0, minimum(tile.steps, state.strategy.lookahead[1])) as (each_step, step):
        depth = guarded(state, gemm.depth(state, tile, step))
        for operand in gemm.operands:
            each_step.emit(*(ir.Prefetch(operand, x, False) for x in gemm.windows(state, operand, tile, step, depth)))


def _consume(state: State, gemm: Gemm) -> None:
    strategy, asynchronous = state.strategy, state.atom.asynchronous
    # With no fragments to overwrite, a step's multiplies can still be running while the next step's are issued.
    lagging = asynchronous and set(strategy.routes) == {Route.SHARED} and strategy.stages > 1 and not gemm.period
    slot = _first_slot(state)
    previous = ir.Slot(state.declare("previous_slot", 0, hi=strategy.stages - 1)) if lagging else slot
    deferred = _Deferred(state, gemm) if strategy.overlap == Overlap.DEFERRED else None
    turns = strategy.turns > 1
    waiting = state.declare("waiting", ir.TURN, hi=1) if turns else wrap(0)  # whether the item is the other set's

    def multiply(tile: Tile, index: Expr, state: State) -> None:
        if turns:  # the sums then hold no registers through the epilogue
            state.emit(ir.Zero(gemm.accumulator))
            with state.when(index > gemm.walk.first) as later:
                later.emit(ir.Takeover())
        else:
            gemm.start(state, tile)
        with state.loop("step", 0, tile.steps) as (each_step, step):
            each_step.emit(ir.Wait(slot))
            depth = gemm.depth(state, tile, step)
            drive(each_step, [depth], lambda state, extent: gemm.multiply(state, tile, step, slot, extent))
            if lagging:
                each_step.emit(ir.Retire(1))
                with each_step.when(step > 0) as later:
                    later.emit(ir.Release(previous))
                each_step.assign(previous.index, slot.index)
            if deferred:
                deferred.store_part(each_step, step)
            if not lagging:
                each_step.emit(*[ir.Retire(0)] * asynchronous, ir.Release(slot))
            _advance(each_step, slot)
        with state.when(negate(gemm.walk.is_last(index)) if turns else 0) as more:
            more.emit(ir.Handover())
        if lagging:
            state.emit(ir.Retire(0))
            with state.when(tile.steps > 0) as any_steps:
                any_steps.emit(ir.Release(previous))
        if deferred:
            deferred.hold(state, tile, gemm.walk.is_last(index))
        else:
            gemm.finisher.finish(state, tile)

    with gemm.walk.loop(state) as (each_tile, index):
        tile = gemm.walk.tile(each_tile, index)
        passing = functools.partial(_pass_over, slot, tile.steps)
        each_tile.branch([(waiting, passing), (1, functools.partial(multiply, tile, index))])
        each_tile.assign(waiting, 1 - waiting)


class _Deferred:
    """Keeps a finished tile in registers, and stores one part of it in each of the next tile's first steps."""

    def __init__(self, state: State, gemm: Gemm) -> None:
        strategy = state.strategy
        if gemm.finisher.parts or gemm.partial or gemm.result.matrix.dtype.bits < 16:
            raise Refusal("only finished results of 16 or 32 bits can be held for the next tile to store")
        self.gemm = gemm
        self.held = ir.Fragment("held", gemm.result.matrix.dtype, gemm.walk.shape)
        first, second = (1, 0) if strategy.swap else (0, 1)
        sizes = {first: gemm.granules[first], second: strategy.chunk or gemm.walk.shape[second]}
        rows, columns = (
            [range(start, min(start + sizes[axis], size)) for start in range(0, size, sizes[axis])]
            for axis, size in enumerate(gemm.walk.shape)
        )
        self.parts = [(each, other) for each in rows for other in columns]
        self.pending = state.declare("pending", 0, hi=len(self.parts))  # parts of the held tile to store
        self.tile = gemm.walk.tile(state, gemm.walk.first, "held")
        state.emit(ir.Zero(self.held))

    def store_part(self, state: State, step: Expr) -> None:
        with state.when(step < self.pending) as storing:
            storing.known |= {self.gemm.finisher.is_clean(state, self.tile)}
            storing.emit(ir.Note("store part of the previous tile"))
            last = len(self.parts) - 1
            storing.branch(
                [
                    (i == last or equal(step, i), functools.partial(self._store, part))
                    for i, part in enumerate(self.parts)
                ]
            )

    def hold(self, state: State, tile: Tile, last: Expr) -> None:
        self.gemm.finisher.hold(state, tile, self.held)
        for kept, own in zip(*((*each.origin, *each.place.values()) for each in (self.tile, tile)), strict=True):
            state.assign(kept, own)
        # A next tile whose origin of k differs may take one step less than this one.
        # Edge tiles go at once too, which keeps their code and its registers out of the loop.
        now = (
            last
            | negate(self.gemm.finisher.is_clean(state, tile))
            | (tile.steps - int(tile.lead.hi > 0) < len(self.parts))
        )
        state.assign(self.pending, select(now, 0, len(self.parts)))
        with state.when(now) as at_once:
            self._store(None, at_once)
            self.gemm.finisher.discard(at_once)

    def _store(self, part: tuple[range, range] | None, state: State) -> None:
        self.gemm.finisher.store(state, self.tile, ACCUMULATOR, self.held, part)


def _first_slot(state: State) -> ir.Slot:
    return ir.Slot(state.declare("slot", 0, hi=state.strategy.stages - 1), state.declare("lap", 0, hi=1))


def _pass_over(slot: ir.Slot, steps: Expr, state: State) -> None:
    stages = state.strategy.stages
    state.assign(slot.lap, slot.lap ^ (slot.index + steps) // stages % 2)
    state.assign(slot.index, (slot.index + steps) % stages)


def _advance(state: State, slot: ir.Slot) -> None:
    wraps = equal(slot.index, state.strategy.stages - 1)
    state.assign(slot.lap, slot.lap ^ wraps)
    state.assign(slot.index, select(wraps, 0, slot.index + 1))
