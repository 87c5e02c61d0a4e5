"""What passes and the GEMM have in common, as PTX: variables, loops, branches and the lane operations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gemmforge.core import ir, lanes
from gemmforge.core.expr import Expr, Level, variable, wrap
from gemmforge.core.formula import Formula
from gemmforge.core.kernel import Function
from gemmforge.core.launch import Launch
from gemmforge.errors import Refusal
from gemmforge_nvidia_hopper import formulas
from gemmforge_nvidia_hopper.assembler import Code
from gemmforge_nvidia_hopper.ptx import ACCESSES, KINDS, Address, Register, Writer


def _no_leaves(node: Formula) -> Register:
    raise Refusal(f"only a Store or Compute has a value for {node.op}")


class Control:
    def __init__(self, program: ir.Program, threads: int) -> None:
        self.program, self.writer = program, Writer()
        self.scratch = wrap(0)  # its address in shared memory
        self.writer.variables["workgroup"] = self.writer.make("mov.u32", "%ctaid.x")
        self.thread = self._bind("thread", self.writer.make("mov.u32", "%tid.x"), threads - 1, Level.LANE)

    def _function(self, threads: int, shared: int = 0, cluster: int = 1, held: int = 0) -> Function:
        writer, program = self.writer, self.program
        writer.emit("ret")
        # Widest first, so that no padding is needed.
        arguments = sorted(writer.arguments.values(), key=lambda each: (each.kind != "tensor_maps", "32" in each.kind))
        launch = Launch(program.name, program.grid, threads, tuple(arguments), shared, cluster, overlapped=True)
        return Function(launch, Code(program, writer.values.code, writer.counts, held))

    def _bind(self, name: str, register: Register, hi: int, level: Level, divisor: int = 1) -> Expr:
        self.writer.variables[name] = register
        return variable(name, hi=hi, level=level, divisor=divisor)

    def _follow_previous_launch(self) -> None:
        self.writer.emit("griddepcontrol.launch_dependents")
        self.writer.emit("griddepcontrol.wait")

    def meet(self) -> None:
        self.writer.emit("bar.sync", 0)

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
            case lanes.Let():
                (value,) = self._values([op.value])
                writer.emit(f"mov.{value.kind}", writer.lane_variable(op.name), value)
            case lanes.Index():
                (value,) = self._values([op.value])
                self._assign(op.variable, self._bind(f"word{value.number}", value, (1 << 31) - 1, Level.LANE))
            case lanes.Fetch():
                self._fetch(op)
            case lanes.Put():
                words, (space, address) = self._values(op.words), self._address(op.space, op.address)
                writer.emit(f"st.{space}.{ACCESSES[op.size]}", address, words, guard=writer.guard(op.guard))
            case lanes.Atomic():
                opcode, address = {"add": "add.f32", "max": "max.s32"}[op.kind], writer.address(op.address, 64)
                writer.emit(f"red.global.{opcode}", address, *self._values([op.value]), guard=writer.guard(op.guard))
            case lanes.Exchange():
                (value,) = self._values([op.value])
                writer.emit("shfl.sync.bfly.b32", writer.lane_variable(op.name), value, op.mask, 31, "0xffffffff")
            case lanes.Meet():
                self.meet()
            case _:
                raise Refusal(f"sm90 has no instructions for {type(op).__name__}")

    def _values(self, values: Sequence[Formula]) -> list[Register]:
        known: dict[Formula, Register] = {}
        return [formulas.evaluate(self.writer, each, _no_leaves, known) for each in values]

    def _address(self, space: lanes.Space, address: Expr) -> tuple[str, Address]:
        if space == "scratch":
            return "shared", self.writer.address(self.scratch + address)
        return "global", self.writer.address(address, 64)

    def _fetch(self, op: lanes.Fetch) -> None:
        writer, (space, address) = self.writer, self._address(op.space, op.address)
        words, guard = list(map(writer.lane_variable, op.words)), writer.guard(op.guard)
        for word in words if guard else ():
            writer.emit("mov.b32", word, 0)
        writer.emit(f"ld.{space}.{ACCESSES[op.size]}", words, address, guard=guard)

    def _assign(self, name: Expr, value: Expr) -> None:
        writer, bits = self.writer, 64 if name.wide else 32
        if name.op == "const":  # a variable with one possible value
            return
        source = writer.integer(value, bits)
        if name.detail not in writer.variables or writer.variables[name.detail].kind != f"b{bits}":
            writer.variables[name.detail] = writer.new(KINDS[bits])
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
