"""The tile IR as PTX: a producer warp issues TMA into a ring of mbarriers, and warpgroups issue `wgmma`."""

from collections.abc import Iterator
from contextlib import contextmanager

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Integer, Level, equal, variable, wrap
from gemmforge.core.kernel import Function
from gemmforge.core.launch import Launch
from gemmforge.core.layout import Layout
from gemmforge.core.strategy import Lowering
from gemmforge.core.tiling import accumulator_layout
from gemmforge.errors import Refusal
from gemmforge_nvidia_hopper import loads, reduction, tma, vectors
from gemmforge_nvidia_hopper.assembler import Code
from gemmforge_nvidia_hopper.budget import BARRIER, MAX_WAVES, SHARED, SharedMemory, Threads, shared_limit
from gemmforge_nvidia_hopper.epilogue import Epilogue
from gemmforge_nvidia_hopper.products import Products
from gemmforge_nvidia_hopper.ptx import KINDS, Address, Register, Writer
from gemmforge_nvidia_hopper.target import WARP, WARPGROUP


def select(program: ir.Program) -> Function:
    selector = Selector(program)
    return selector.gemm() if program.operands else selector.preparation()


class Selector:
    """Edge strategies get this object: `writer` emits, and the rest says where things are."""

    def __init__(self, program: ir.Program) -> None:
        self.program, self.strategy, self.atom = program, program.strategy, program.atom
        self.writer = writer = Writer()
        self.first = int(self.strategy.swap)  # the axis of D along which the atom's 64 rows run
        self.waves = self.strategy.waves[self.first]
        self.consumer_threads = self.waves * WARPGROUP
        self.members = self.strategy.cluster[0] * self.strategy.cluster[1]
        self.stores_in_flight = False
        self.products = Products(self)
        self._fragments: dict[ir.Fragment, list[Register]] = {}

        writer.variables["workgroup"] = writer.make("mov.u32", "%ctaid.x")
        self.thread = self._bind("thread", writer.make("mov.u32", "%tid.x"), 1023, Level.LANE)
        self.lane = self.thread % WARPGROUP

    def preparation(self) -> Function:
        self._follow_previous_launch()
        self.thread = self._bind("thread", self.writer.variables["thread"], vectors.TRANSFER_THREADS - 1, Level.LANE)
        self.block(self.program.body)
        return self._function(vectors.TRANSFER_THREADS)

    def gemm(self) -> Function:
        program, strategy, writer = self.program, self.strategy, self.writer
        if strategy.lowering != Lowering.ROLES:
            raise Refusal("sm90 runs its pipeline as producer and consumer roles")
        if strategy.waves[1 - self.first] > 1:
            raise Refusal("sm90's waves divide the tile along the atom's first axis only")
        if self.atom.asynchronous and strategy.tile[1 - self.first] != self.atom.shape[1]:
            raise Refusal("one wgmma spans the tile along its second axis")
        if self.waves > MAX_WAVES or strategy.resident > 2 or self.members > 4 or strategy.chunk % 8:
            raise Refusal(
                "sm90 takes up to 3 multiplying waves, 2 resident workgroups, clusters of 4, chunks in eights"
            )
        self.memory = SharedMemory.of(
            program.problem, strategy, {each.name: (each.edge, each.matrix.alignment) for each in program.operands}
        )
        if self.memory.bytes > shared_limit(strategy):
            raise Refusal(f"it needs {self.memory.bytes} bytes of shared memory; sm90 has {shared_limit(strategy)}")
        self.arrangements = {each: self.memory.arrangements[each.axis] for each in program.operands}
        edge = program.operands[self.first].edge
        self.hands = edge.hands(program.operands[self.first]) if isinstance(edge, loads.BoxLoads) else 1
        self.accumulator_layout = self.arrange_accumulator()

        writer.variables["shared"] = writer.make("mov.u32", "shared")
        # The shuffle tells ptxas that the value is the same in every lane.
        index = writer.make("shfl.sync.idx.b32", writer.integer(self.thread // WARP), 0, 31, "0xffffffff")
        self._warp = self._bind("warp", index, (self.consumer_threads + WARPGROUP) // WARP - 1, Level.WAVE)
        self.wave = self._bind("wave", writer.register(self._warp // 4), self.waves - 1, Level.WAVE)
        self.warp = self._warp % 4
        self.staging = (
            SHARED + self.memory.staging + self.wave * ((self.memory.barriers - self.memory.staging) // self.waves)
        )
        self._start_barriers()
        self.block(program.body)
        return self._function(Threads.of(strategy).total, self.memory.bytes, self.members)

    def _function(self, threads: int, shared: int = 0, cluster: int = 1) -> Function:
        writer, program = self.writer, self.program
        writer.emit("ret")
        # Widest first, so that no padding is needed.
        arguments = sorted(writer.arguments.values(), key=lambda each: (each.kind != "tensor_maps", "32" in each.kind))
        launch = Launch(program.name, program.grid, threads, tuple(arguments), shared, cluster, overlapped=True)
        held = sum(len(words) for words in self._fragments.values())
        return Function(launch, Code(program, writer.values.code, writer.counts, held))

    # Where things are

    def _bind(self, name: str, register: Register, hi: int, level: Level, divisor: int = 1) -> Expr:
        self.writer.variables[name] = register
        return variable(name, hi=hi, level=level, divisor=divisor)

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
            words = fragment.shape[0] * fragment.shape[1] * fragment.dtype.bits // bits // self.consumer_threads
            self._fragments[fragment] = [self.writer.new(KINDS[bits]) for _ in range(words)]
        return self._fragments[fragment]

    def tile_address(self, operand: ir.Operand, slot: ir.Slot) -> Expr:
        return SHARED + slot.index * self.memory.slot + self.memory.tiles[operand.axis]

    def element_address(self, view: ir.View, row: Integer, column: Integer) -> Expr:
        operand = view.operand
        position = tma.in_memory_order(operand.matrix, (view.origin[0] + row, view.origin[1] + column))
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

    def block(self, block: ir.Block) -> None:
        for op in block:
            self.operation(op)

    def operation(self, op: ir.Op) -> None:
        writer = self.writer
        match op:
            case ir.Note():
                writer.note(op.text)
            case ir.Assign():
                self._assign(op.variable, op.value)
            case ir.Loop():
                with self.loop(op):
                    self.block(op.body)
            case ir.If():
                with self.when(op.condition, ir.assigned(op.then + op.otherwise), op.otherwise):
                    self.block(op.then)
            case ir.Roles():
                self._roles(op)
            case ir.Acquire():
                self._wait(self.empty_barrier(op.slot), op.slot.lap ^ 1)
                self._ring = op.slot
                self.expected = wrap(0)  # bytes; each Copy adds its own
            case ir.Commit():
                with self.when(self.issuer < 1, hoist=True):
                    barrier, size = writer.address(self.full_barrier(op.slot)), writer.integer(self.expected)
                    writer.emit("mbarrier.arrive.expect_tx.shared::cta.b64", "_", barrier, size, guard=writer.elect())
            case ir.Wait():
                self._wait(self.full_barrier(op.slot), op.slot.lap)
            case ir.Release():
                self._release(op.slot)
            case ir.Copy():
                op.operand.edge.select(self, op)
            case ir.Read():
                self.products.read(op)
            case ir.Clear():
                loads.clear(self, op)
            case ir.Zero():
                for word in self.registers(op.fragment):
                    writer.emit(f"mov.{word.kind}", word, 0)
            case ir.Mma():
                self.products.multiply(op)
            case ir.Retire():
                writer.emit("wgmma.wait_group.sync.aligned", op.pending)
            case ir.Compute():
                with writer.sealed():
                    epilogue = Epilogue(self, op.formula, op.source, op.window, op.destination.dtype)
                    words = epilogue.words(range(self.accumulator_layout.size("register")))
                    for kept, word in zip(self.registers(op.destination), words, strict=True):
                        writer.emit("mov.b32", kept, word)
            case ir.Store():
                op.edge.select(self, op)
            case ir.Reduce():
                reduction.reduce(self, op)
            case ir.Transfer():
                vectors.transfer(writer, op, self.thread)
            case _:
                raise Refusal(f"sm90 has no instructions for {type(op).__name__}")

    def _assign(self, name: Expr, value: Expr) -> None:
        writer, bits = self.writer, 64 if name.wide else 32
        source = writer.integer(value, bits)
        if name.detail not in writer.variables or writer.variables[name.detail].kind != f"b{bits}":
            writer.variables[name.detail] = writer.new("b64" if name.wide else "b32")
        writer.emit(f"mov.b{bits}", writer.variables[name.detail], source)
        writer.values.forget(name.variables)

    @contextmanager
    def loop(self, op: ir.Loop) -> Iterator[None]:
        """What is emitted inside is the loop's body."""
        writer, name = self.writer, op.variable.detail
        top, end = writer.label(f"each_{name}"), writer.label(f"after_{name}")
        self._assign(op.variable, op.start)
        counter, stop, step = writer.variables[name], writer.integer(op.stop), writer.integer(op.step)
        entered = None if (op.start < op.stop).lo else writer.predicate(op.start < op.stop)
        with writer.values.block(ir.assigned((op,))) as code:
            if entered:  # after what is hoisted out of the loop, which later code may use too
                writer.emit("bra.uni", end, guard=entered, negated=True)
            writer.place(top)
            writer.values.code.append('    .pragma "nounroll";')
            yield
            writer.emit("add.s32", counter, counter, step)
            writer.emit("bra.uni", top, guard=writer.make("setp.lt.s32", counter, stop, kind="pred"))
        writer.values.code.extend(code)
        writer.place(end)

    @contextmanager
    def when(
        self, condition: Expr, changing: frozenset[str] = frozenset(), otherwise: ir.Block = (), hoist: bool = False
    ) -> Iterator[None]:
        """What is emitted inside runs if a condition holds that is the same in all lanes of a warp."""
        writer = self.writer
        if condition.constant == 1:
            yield
            return
        skip, end, taken = writer.label("else"), writer.label("end"), writer.predicate(condition)
        with writer.values.block(changing, sealed=not hoist) as code:
            writer.emit("bra.uni", skip if otherwise else end, guard=taken, negated=True)
            yield
        writer.values.code.extend(code)
        if otherwise:
            writer.emit("bra.uni", end)
            writer.place(skip)
            with writer.values.block(changing, sealed=True) as code:
                self.block(otherwise)
            writer.values.code.extend(code)
        writer.place(end)

    def _start_barriers(self) -> None:
        writer = self.writer
        writer.note("ring: a slot is full when its bytes have landed, and empty when each warp of the cluster lets go")
        with self.when(self._warp < 1):
            leader, readers = writer.elect(), self.consumer_threads // WARP * self.members
            writers = self.memory.arrivals
            for slot in (ir.Slot(wrap(index)) for index in range(self.strategy.stages)):
                for barrier, count in ((self.full_barrier(slot), writers), (self.empty_barrier(slot), readers)):
                    writer.emit("mbarrier.init.shared::cta.b64", writer.address(barrier), count, guard=leader)
            writer.emit("fence.mbarrier_init.release.cluster")
        if self.members > 1:
            self._meet_cluster()
        else:
            writer.emit("bar.sync", 0)

    def _meet_cluster(self) -> None:
        self.writer.emit("barrier.cluster.arrive.relaxed.aligned")
        self.writer.emit("barrier.cluster.wait.aligned")

    def _follow_previous_launch(self) -> None:
        self.writer.emit("griddepcontrol.launch_dependents")
        self.writer.emit("griddepcontrol.wait")

    def _roles(self, op: ir.Roles) -> None:
        writer, threads = self.writer, Threads.of(self.strategy)
        produce, issuers = writer.label("producer"), self.memory.issuers
        writer.emit("bra.uni", produce, guard=writer.predicate(self._warp >= self.consumer_threads // WARP))
        with writer.values.block(ir.assigned(op.consumer), sealed=True) as code:
            writer.note("consumers")
            if threads.consumer > threads.launch:
                writer.emit("setmaxnreg.inc.sync.aligned.u32", threads.consumer)
            self._follow_previous_launch()
            self.block(op.consumer)
            if self.stores_in_flight:
                writer.emit("cp.async.bulk.wait_group.read", 0)
            self._leave()
            writer.emit("ret")
        writer.values.code.extend(code)
        writer.place(produce)
        if threads.consumer > threads.launch:
            writer.emit("setmaxnreg.dec.sync.aligned.u32", threads.producer)
        with self.when(self.warp < issuers, ir.assigned(op.producer)):
            self.issuer = self._bind("issuer", writer.register(self.warp), issuers - 1, Level.WAVE)
            with writer.values.block(ir.assigned(op.producer), sealed=True) as code:
                self._follow_previous_launch()
                self.block(op.producer)
                if self.members > 1:
                    self._drain_ring()
            with self.when(self.issuer < 1):  # only now are all the maps known
                for maps in [each.value for each in writer.arguments.values() if isinstance(each.value, tuple)]:
                    for index in range(len(maps)):
                        writer.emit("prefetch.tensormap", Address(writer.tensor_map(maps, index)))
            writer.values.code.extend(code)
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

    def _release(self, slot: ir.Slot) -> None:
        writer, peer = self.writer, self.thread % WARP
        guard = writer.predicate(peer < self.members)
        if not self.atom.asynchronous:  # no Retire has waited for the lanes' reads, and TMA would overtake them
            writer.emit("fence.proxy.async.shared::cta")
        if self.members == 1:
            writer.emit("mbarrier.arrive.shared::cta.b64", "_", writer.address(self.empty_barrier(slot)), guard=guard)
        else:
            own = writer.integer(self.empty_barrier(slot))
            remote = writer.make("mapa.shared::cluster.u32", own, writer.integer(peer % self.members))
            writer.emit("mbarrier.arrive.shared::cluster.b64", "_", Address(remote), guard=guard)
