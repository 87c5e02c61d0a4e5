"""The tile IR as PTX: a producer warp issues TMA into a ring of mbarriers, and warpgroups issue `wgmma`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import attrs

from gemmforge.core import ir, lanes
from gemmforge.core.expr import Expr, Integer, Level, equal, wrap
from gemmforge.core.expr import select as choose
from gemmforge.core.formula import Formula
from gemmforge.core.kernel import Function
from gemmforge.core.layout import Layout
from gemmforge.core.problem import VECTOR
from gemmforge.core.strategy import Lowering
from gemmforge.core.tiling import accumulator_layout
from gemmforge.errors import Refusal
from gemmforge_nvidia_hopper import lane_loads, loads, scales, tma
from gemmforge_nvidia_hopper.budget import (
    BARRIER,
    MAX_WAVES,
    SHARED,
    SharedMemory,
    Threads,
    shared_limit,
    shared_request,
)
from gemmforge_nvidia_hopper.control import Control
from gemmforge_nvidia_hopper.epilogue import Epilogue, Place
from gemmforge_nvidia_hopper.passes import Pass
from gemmforge_nvidia_hopper.products import Products
from gemmforge_nvidia_hopper.ptx import KINDS, Address, Register
from gemmforge_nvidia_hopper.target import ATOM_ROWS, WARP, WARPGROUP

WAVE_BARRIERS, TURN_BARRIERS = 2, 2 + MAX_WAVES  # the first named barrier of each kind


def select(program: ir.Program) -> Function:
    return Selector(program).gemm() if program.operands else Pass(program).function()


class Selector(Control):
    """Edge strategies get this object: `writer` emits, and the rest says where things are."""

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program, 1024)
        self.strategy, self.atom = program.strategy, program.atom
        self.first = int(self.strategy.swap)  # the axis of D along which the atom's 64 rows run
        self.waves = self.strategy.waves[self.first]  # of one team
        self.consumer_threads = self.waves * self.strategy.teams * WARPGROUP  # that work on one tile
        self.members = self.strategy.cluster[0] * self.strategy.cluster[1]
        self.stores_in_flight = False
        self.streamed: int | None = None  # see `tma.streaming`
        self.landing: list[tuple[Expr, list[Callable[[], None]]]] = []  # stores that the producer may owe the slot
        self.products = Products(self)
        self.lane = self.thread % WARPGROUP
        self._fragments: dict[ir.Fragment, list[Register]] = {}
        self._places: dict[tuple[int, int], dict[Place, int]] = {}

    def gemm(self) -> Function:
        program, strategy, writer = self.program, self.strategy, self.writer
        if strategy.lowering != Lowering.ROLES:
            raise Refusal("sm90 runs its pipeline as producer and consumer roles")
        if strategy.waves[1 - self.first] > 1:
            raise Refusal("sm90's waves divide the tile along the atom's first axis only")
        if self.atom.asynchronous and strategy.tile[1 - self.first] != self.atom.shape[1]:
            raise Refusal("one wgmma spans the tile along its second axis")
        multiplying = self.waves * strategy.teams * strategy.turns
        if multiplying > MAX_WAVES or strategy.resident > 4 or self.members > 4 or strategy.chunk % 8:
            raise Refusal(
                "sm90 takes up to 3 multiplying waves, 4 resident workgroups, clusters of 4, chunks in eights"
            )
        self.memory = SharedMemory.of(
            program.problem, strategy, {each.name: (each.edge, each.matrix.alignment) for each in program.operands}
        )
        scratch = self.memory.bytes + -self.memory.bytes % VECTOR
        self.scratch, size = SHARED + scratch, scratch + program.scratch if program.scratch else self.memory.bytes
        if size > shared_limit(strategy):
            raise Refusal(f"it needs {size} bytes of shared memory; sm90 has {shared_limit(strategy)}")
        self.arrangements = {each: self.memory.arrangements[each.axis] for each in program.operands}
        edge = program.operands[self.first].edge
        self.hands = edge.hands(program.operands[self.first]) if isinstance(edge, loads.BoxLoads) else 1
        self.accumulator_layout = self.arrange_accumulator()

        writer.variables["shared"] = writer.make("mov.u32", "shared")
        # The shuffle tells ptxas that the value is the same in every lane.
        index = writer.make("shfl.sync.idx.b32", writer.integer(self.thread // WARP), 0, 31, "0xffffffff")
        self._warp = self._bind("warp", index, (multiplying + 1) * WARPGROUP // WARP - 1, Level.WAVE)
        self.wave = self._warp // 4
        if strategy.teams > 1:
            self._bind("team", writer.register(self.wave // self.waves), strategy.teams - 1, Level.WAVE)
            self.wave %= self.waves
        self.wave = self._bind("wave", writer.register(self.wave), self.waves - 1, Level.WAVE)
        self.warp, self.seat = self._warp % 4, self.wave  # its place among the waves that store
        if strategy.turns > 1:  # each is one wave, whose threads count from 0
            self.seat = self._bind("turn", writer.register(self._warp // 4), 1, Level.WAVE)
            self._bind("thread", writer.register(self.lane), WARPGROUP - 1, Level.LANE)
        self.staging_bytes = (self.memory.barriers - self.memory.staging) // (self.waves * strategy.turns)
        self.staging = SHARED + self.memory.staging + self.seat * self.staging_bytes
        if self.memory.span:
            self._assign(scales.SPANS, wrap(0))
        outside = ir.walk(tuple(op for op in program.body if not isinstance(op, ir.Roles)))
        if any(isinstance(op, lanes.Fetch | lanes.Put | lanes.Atomic) for op in outside):
            self._follow_previous_launch()
        self.block(program.body)
        held = sum(len(words) for words in self._fragments.values())
        return self._function(Threads.of(strategy).total, shared_request(strategy, size), self.members, held)

    # Where things are

    def pin(self, value: Expr) -> Expr:
        """A variable that holds an address, so that expressions built on it stay small."""
        register = self.writer.make("mov.b64", self.writer.integer(value, 64), kind="b64")
        return self._bind(f"pinned{register.number}", register, 1 << 60, Level.WAVE, value.divisor)

    def arrange_accumulator(self) -> Layout:
        return self.dealt(accumulator_layout(self.atom, self.strategy), self.first)

    def dealt(self, layout: Layout, axis: int) -> Layout:
        """The layout with the atom's rows in the order that the first operand's edge strategy reads them in."""
        return layout.dealt(axis, self.hands, 8 * self.hands)

    def registers(self, fragment: ir.Fragment) -> list[Register]:
        if fragment not in self._fragments:
            bits = max(fragment.dtype.bits, 32)
            words = fragment.shape[0] * fragment.shape[1] * fragment.dtype.bits // bits // (self.waves * WARPGROUP)
            self._fragments[fragment] = [self.writer.new(KINDS[bits]) for _ in range(words)]
        return self._fragments[fragment]

    def layout(self, shape: tuple[int, int]) -> Layout:
        """Of a fragment that is laid out as the accumulator: it has those of its registers that lie within `shape`."""
        inputs = dict(self.accumulator_layout.inputs)
        inputs["register"] = tuple(
            digit if digit.axis is None else digit._replace(size=min(digit.size, -(-shape[digit.axis] // digit.stride)))
            for digit in inputs["register"]
        )
        try:
            if (layout := Layout.of(swizzle=None, **inputs)).shape == shape:
                return layout
        except ValueError:
            pass
        raise Refusal(f"{shape[0]}×{shape[1]} of the tile's sums are not whole registers of every lane")

    def places(self, fragment: ir.Fragment) -> dict[Place, int]:
        """For each of a lane's elements of such a fragment, in the order of its registers, its number."""
        if fragment.shape not in self._places:
            layout = self.layout(fragment.shape)
            numbers = range(layout.size("register"))
            self._places[fragment.shape] = {layout.coordinates(register=number): number for number in numbers}
        return self._places[fragment.shape]

    def tile_address(self, operand: ir.Operand, slot: ir.Slot) -> Expr:
        return SHARED + slot.index * self.memory.slot + self.memory.tiles[operand.axis]

    def table_address(self, slot: ir.Slot) -> Expr:
        memory = self.memory
        if not memory.span:
            return SHARED + slot.index * memory.slot + memory.tiles[2]
        ring = memory.slot * self.strategy.stages
        return SHARED + ring + scales.SPANS % 2 * ((memory.staging - ring) // 2)

    def _span_barrier(self, place: Integer) -> Expr:
        """Says that its place is empty. The slot of a span's first step says that it is full."""
        return SHARED + self.memory.barriers + (2 * self.strategy.stages + place) * BARRIER

    def element_address(self, view: ir.View, row: Integer, column: Integer) -> Expr:
        operand = view.operand
        position = tma.in_memory_order(operand.matrix, (view.origin[0] + row, view.origin[1] + view.skip + column))
        return self.tile_address(operand, view.slot) + self.arrangements[operand].offset(*position, view.source)

    def full_barrier(self, slot: ir.Slot) -> Expr:
        return SHARED + self.memory.barriers + slot.index * BARRIER

    def empty_barrier(self, slot: ir.Slot) -> Expr:
        return self.full_barrier(slot) + self.strategy.stages * BARRIER

    def sharers(self, operand: ir.Operand) -> tuple[Expr, Expr]:
        """This workgroup's place among those of its cluster that need the same tile of the operand, and their mask."""
        down, across = self.strategy.cluster
        row, column = ir.WORKGROUP % self.members % down, ir.WORKGROUP % self.members // down
        own, place, stride, count = (row, column, down, across) if operand.axis == 0 else (column * down, row, 1, down)
        pattern = sum(1 << stride * each for each in range(count))
        return place, sum((equal(own, each) * (pattern << each) for each in range(own.hi + 1)), wrap(0))

    # Operations

    def operation(self, op: ir.Op) -> None:
        writer = self.writer
        match op:
            case ir.Roles():
                self._roles(op)
            case ir.Loop() if any(isinstance(each, ir.Acquire) for each in op.body):
                self._follow_previous_launch()  # no sooner: finding the tile takes hundreds of cycles
                for condition, axis in tma.streaming(self.program):
                    self.streamed = axis
                    with self.when(condition, ir.assigned((op,)), hoist=True):
                        self._steps(op)
            case ir.Loop() if any(isinstance(each, ir.Wait) for each in op.body):
                self._steps(op)
            case ir.Acquire():
                self._wait(self.empty_barrier(op.slot), op.slot.lap ^ 1)
                self._ring = op.slot
                self.expected = wrap(0)  # bytes; each Copy adds its own
            case ir.Commit():
                if self.landing:
                    lane_loads.land(self, op.slot)
                with self.when(self.issuer < 1, hoist=True):
                    barrier, size = writer.address(self.full_barrier(op.slot)), writer.integer(self.expected)
                    writer.emit("mbarrier.arrive.expect_tx.shared::cta.b64", "_", barrier, size, guard=writer.elect())
            case ir.Wait():
                self._wait(self.full_barrier(op.slot), op.slot.lap)
                if "copies" in self.strategy.edges:  # their lanes cannot fence what has not landed
                    writer.emit("fence.proxy.async.shared::cta")
            case ir.Release():
                self._release(op.slot)
            case ir.Handover():
                writer.emit("bar.arrive", writer.integer(TURN_BARRIERS + 1 - ir.TURN), 2 * WARPGROUP)
            case ir.Takeover():
                writer.emit("bar.sync", writer.integer(TURN_BARRIERS + ir.TURN), 2 * WARPGROUP)
            case ir.Prefetch() if self.memory.by_lanes:
                raise Refusal("sm90 looks ahead only through tensor maps")
            case ir.Copy() | ir.Prefetch():
                op.operand.edge.select(self, op)
            case ir.Read():
                self.products.read(op)
            case ir.Clear():
                loads.clear(self, op)
            case ir.Zero():
                for word in self.registers(op.fragment):
                    writer.emit(f"mov.{word.kind}", word, 0)
            case ir.Mma():
                rows = op.wanted if self.atom.asynchronous and not self.first else None
                with self.when(wrap(1) if rows is None else rows > op.origin[0] + self.wave * ATOM_ROWS, hoist=True):
                    self.products.multiply(op)
            case ir.Retire():
                writer.emit("wgmma.wait_group.sync.aligned", op.pending)
            case ir.Compute():
                with writer.sealed():
                    epilogue = Epilogue(self, op.formula, op.source, op.window, op.destination.dtype)
                    epilogue.start(places := list(self.places(op.destination)))
                    for kept, word in zip(self.registers(op.destination), epilogue.words(places), strict=True):
                        writer.emit(f"mov.{kept.kind}", kept, word)
            case ir.Store():
                op.edge.select(self, op)
            case lanes.Elements():
                self._elements(op)
            case _:
                super().operation(op)

    def _steps(self, op: ir.Loop) -> None:
        """The loop along K, with what this target adds to it: spans of scales, and bursts that outlast their step."""
        slot = next((each.slot for each in op.body if isinstance(each, ir.Wait)), None)  # a consumer's
        body, previous = op.body, None
        if slot and self.products.run_on(body):
            previous = ir.Slot(choose(slot.index > 0, slot.index, self.strategy.stages) - 1)
            body = tuple(each for each in body if not isinstance(each, ir.Retire | ir.Release))
            self.products.owed.append(functools.partial(self._release, previous, op.variable > 0))
        advance: ir.Block = ()
        if self.memory.span:
            self._span_starts, ends = scales.span_ends(op, self.memory.span)
            advance = (ir.Assign(scales.SPANS, (scales.SPANS + ends) % 4),)
        with self.loop(attrs.evolve(op, body=body + advance)):
            self.block(body)
            if advance and slot:
                barrier = self.writer.address(self._span_barrier(scales.SPANS % 2))
                guard = self.writer.predicate(ends & (self.thread % WARP < 1))
                self.writer.emit("mbarrier.arrive.shared::cta.b64", "_", barrier, guard=guard)
            self.block(advance)
        if previous:
            self.operation(ir.Retire(0))
            self._release(previous, op.stop > 0)

    @contextmanager
    def filling_tables(self) -> Iterator[None]:
        """What is emitted inside runs in the steps that bring scales, once there is room for them."""
        with self.when(self._span_starts if self.memory.span else wrap(1)):
            if self.memory.span:
                self._wait(self._span_barrier(scales.SPANS % 2), scales.SPANS // 2 ^ 1)
            yield

    def meet(self) -> None:
        if self.strategy.turns > 1:
            self.meet_wave()
        else:
            self.writer.emit("bar.sync", 1, self.consumer_threads)

    def meet_wave(self) -> None:
        self.writer.emit("bar.sync", self.writer.integer(WAVE_BARRIERS + self.seat), WARPGROUP)

    def _elements(self, op: lanes.Elements) -> None:
        fragment, layout = op.fragment, self.layout(op.fragment.shape)
        if fragment.dtype.bits < 32:
            raise Refusal(f"lanes cannot name the elements of {fragment.name}, which share their registers")
        registers, dtype = self.registers(fragment), lanes.number_type(fragment.dtype)
        sums = [Formula("lane", (), f"{fragment.name}_{register.number}", dtype) for register in registers]
        self.writer.lane_variables |= zip(sums, registers, strict=True)
        threads = (*layout.digits("lane"), *layout.digits("wave"))
        block = op.write(Layout.of(thread=threads, register=layout.digits("register")), sums)
        with self.writer.sealed(ir.assigned(block)):
            self.block(block)

    def _start_barriers(self) -> None:
        writer = self.writer
        writer.note("ring: a slot is full when its bytes have landed, and empty when each warp of the cluster lets go")
        with self.when(self._warp < 1):
            leader, readers = writer.elect(), self.consumer_threads // WARP * self.members
            writers = self.memory.arrivals
            for slot in (ir.Slot(wrap(index)) for index in range(self.strategy.stages)):
                for barrier, count in ((self.full_barrier(slot), writers), (self.empty_barrier(slot), readers)):
                    writer.emit("mbarrier.init.shared::cta.b64", writer.address(barrier), count, guard=leader)
            for barrier in map(self._span_barrier, range(2 * bool(self.memory.span))):
                writer.emit(
                    "mbarrier.init.shared::cta.b64", writer.address(barrier), readers // self.members, guard=leader
                )
            writer.emit("fence.mbarrier_init.release.cluster")
        if self.members > 1:
            self._meet_cluster()
        else:
            writer.emit("bar.sync", 0)

    def _meet_cluster(self) -> None:
        self.writer.emit("barrier.cluster.arrive.relaxed.aligned")
        self.writer.emit("barrier.cluster.wait.aligned")

    def _roles(self, op: ir.Roles) -> None:
        """What only warms a cache runs while another warp starts the barriers, and while the previous launch ends."""
        writer, issuers = self.writer, self.memory.issuers
        producing = self._warp >= (Threads.of(self.strategy).total - WARPGROUP) // WARP
        self.issuer = self._bind("issuer", writer.register(self.warp), issuers - 1, Level.WAVE)
        early = max((i for i, x in enumerate(op.producer, 1) if ir.Prefetch in map(type, ir.walk((x,)))), default=0)
        with writer.values.block(ir.assigned((op,)), sealed=True) as roles:
            self._start_barriers()
            self._part(producing, op.consumer, op.producer[early:])
        with self.when(producing & (self.warp < issuers), ir.assigned(op.producer[:early])):
            with self.when(self.issuer < 1):  # only now are all the maps known
                for maps in [each.value for each in writer.arguments.values() if isinstance(each.value, tuple)]:
                    for index in range(len(maps)):
                        writer.emit("prefetch.tensormap", Address(writer.tensor_map(maps, index)))
            self.block(op.producer[:early])  # L2 is coherent, so what the previous launch still writes does no harm
        writer.values.code.extend(roles)

    def _part(self, producing: Expr, consumer: ir.Block, producer: ir.Block) -> None:
        writer, threads, produce = self.writer, Threads.of(self.strategy), self.writer.label("producer")
        writer.emit("bra.uni", produce, guard=writer.predicate(producing))
        with writer.sealed(ir.assigned(consumer)):
            writer.note("consumers")
            if threads.consumer > threads.launch:
                writer.emit("setmaxnreg.inc.sync.aligned.u32", threads.consumer)
            self._follow_previous_launch()
            self.block(consumer)
            if self.stores_in_flight:
                writer.emit("cp.async.bulk.wait_group.read", 0)
            self._leave()
            writer.emit("ret")
        writer.place(produce)
        if threads.consumer > threads.launch:
            writer.emit("setmaxnreg.dec.sync.aligned.u32", threads.producer)
        with self.when(self.warp < self.memory.issuers, ir.assigned(producer)):
            if any(isinstance(each, lanes.Fetch) for each in ir.walk(producer)):
                self._follow_previous_launch()
            self.block(producer)
            if self.members > 1:
                self._drain_ring()
        self._leave()

    def _drain_ring(self) -> None:
        """Waits for the peers' last releases: a relaxed barrier does not, and one that finds its target gone faults."""
        self.writer.note("drain the ring")
        for index in map(wrap, range(self.strategy.stages)):
            self._wait(self.empty_barrier(ir.Slot(index)), self._ring.lap ^ (index >= self._ring.index))

    def _leave(self) -> None:
        if self.members > 1:  # a peer may still signal this workgroup's barriers
            self._meet_cluster()

    def _wait(self, barrier: Expr, parity: Expr) -> None:
        writer = self.writer
        address, phase, again = writer.address(barrier), writer.integer(parity), writer.label("wait")
        writer.place(again)
        done = writer.make("mbarrier.try_wait.parity.shared::cta.b64", address, phase, kind="pred")
        writer.emit("bra.uni", again, guard=done, negated=True)

    def _release(self, slot: ir.Slot, wanted: Integer = 1) -> None:
        writer, peer = self.writer, self.thread % WARP
        guard = writer.predicate((peer < self.members) & wanted)
        if not self.atom.asynchronous:  # no Retire has waited for the lanes' reads, and TMA would overtake them
            writer.emit("fence.proxy.async.shared::cta")
        if self.members == 1:
            writer.emit("mbarrier.arrive.shared::cta.b64", "_", writer.address(self.empty_barrier(slot)), guard=guard)
        else:
            own = writer.integer(self.empty_barrier(slot))
            remote = writer.make("mapa.shared::cluster.u32", own, writer.integer(peer % self.members))
            writer.emit("mbarrier.arrive.shared::cluster.b64", "_", Address(remote), guard=guard)
