"""The instruction selector: walks the tile IR, and writes a thread's start and end, its control flow and barriers."""

from __future__ import annotations

from gemmforge.core import ir, lanes
from gemmforge.core.launch import Launch, argument_places
from gemmforge.errors import Refusal
from gemmforge.machine.program import Instruction, Program, Register
from gemmforge.machine.writing import Item
from gemmforge_intel_xe import epilogue, expansion, gather, messages, multiply
from gemmforge_intel_xe.chips import ROWS, SMALL_FILE, opcode
from gemmforge_intel_xe.code import GLOBAL, immediate
from gemmforge_intel_xe.context import ARGUMENT_BLOCK, Context
from gemmforge_intel_xe.isa import CONTROL, DRAIN, Immediate, Region
from gemmforge_intel_xe.lanes import Lanes, Operation
from gemmforge_intel_xe.ring import Ring

_ARGUMENT_GRAIN = 32  # bytes: the driver rounds the cross-thread data up to this


class Selector(Context):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.ring, strategy, name = Ring(self), program.strategy, program.target.name
        self.each_lane = Lanes(self, self.ring)
        if self.ring.total > program.target.shared_bytes:
            raise Refusal(f"it takes {self.ring.total} bytes of SLM, and there are {program.target.shared_bytes}")
        if self.waves > self.chip.threads(SMALL_FILE) or strategy.cluster != (1, 1):
            raise Refusal(f"{name} has no clusters, and at most {self.chip.threads(SMALL_FILE)} threads in a workgroup")
        if program.operands and opcode(program.atom) == "dpasw" and strategy.waves[1 - self.first] % 2:
            raise Refusal("dpasw pairs up threads along its second operand, so their number there must be even")
        if strategy.teams > 1 and self.team % 2 and not self.chip.wide:
            raise Refusal(f"{name} fuses threads in pairs, which have to be in one team")

    def select(self) -> tuple[Launch, Program]:
        code, variables = self.code, self.integers.variables
        code.emit("or", CONTROL, CONTROL.view(stride=0), immediate(self.chip.denormals, "ud"), lanes=1)
        variables["wave"] = code.compute("mov", self.header.view("ub", 8, 0))
        variables["team"] = self.integers.register(self.wave // self.team)
        variables[ir.WORKGROUP.detail] = self.header.view("d", 4, 0)
        counting = code.emit("mov", code.vector("uw"), Immediate(0x76543210, "uv"), lanes=8)
        if self.lanes > 8:
            code.emit("add", counting.view(skip=16), counting, Immediate(8, "uw"), lanes=8)
        variables["lane"] = code.compute("mov", counting)
        body = self._nested(self.program.body)
        self._load_arguments()
        code.sink().extend(body)
        self._end()
        launch = Launch(self.program.name, self.program.grid, self.waves * self.lanes, tuple(self.arguments))
        return launch, code.finish(code.sink())

    def _load_arguments(self) -> None:
        code, end = self.code, max(offset + size for offset, size in argument_places(self.arguments))
        block = code.compute("and", self.header.view(stride=0), immediate(-_ARGUMENT_GRAIN, "ud"), type="ud")
        done, end = 0, end + -end % _ARGUMENT_GRAIN
        while done < end:
            length = min(1 << (end - done).bit_length() - 1, ARGUMENT_BLOCK)
            scalars = self.argument_blocks[done // ARGUMENT_BLOCK].view(skip=done % ARGUMENT_BLOCK)
            address = code.emit("add", code.vector("ud").view(stride=0), block, immediate(done, "ud"))
            send = code.send(messages.arguments(length, code.grf), scalars, address)
            code.group([send], GLOBAL)
            done += length

    def _end(self) -> None:
        """The assembler adds the last message, whose register depends on the size of the file."""
        self.code.start(self.code.new_block("end"))
        if not self.chip.wide:  # as Intel's compiler does for Xe-HPG
            receipt = self.code.vector()
            self.code.group([self.code.send(messages.TILE_FENCE, receipt, self.header.view(stride=0))], GLOBAL)
            self.code.group([self.code.op("mov", receipt, receipt)]).effect = True
        self.code.group([self.code.op("mov", self.header, self.header)]).effect = True

    def _nested(self, block: ir.Block, changing: frozenset[str] = frozenset(), sealed: bool = True) -> list[Item]:
        with self.integers.values.block(ir.assigned(block) | changing, sealed) as items:
            ops = _loads_first(block)
            self.cleared.clear()
            for op, following in zip(ops, (*ops[1:], None), strict=False):
                if not (isinstance(op, ir.Acquire) and isinstance(following, ir.Wait)):  # one barrier serves both
                    for each in expansion.split(self, op) if self.program.atom.burst > 1 else [op]:
                        self._operation(each)
            self.cleared.clear()
        return items

    def _operation(self, op: ir.Op) -> None:
        if isinstance(op, ir.Computing):
            self.cleared.clear()
        if isinstance(op, Operation):
            return self.each_lane.select(op)
        match op:
            case ir.Note():
                self.code.start(self.code.new_block(op.text.replace(" ", "_"), op.text))
            case ir.Assign():
                self.integers.assign(op.variable, self.own(op.value))
            case ir.If():
                self._if(op)
            case ir.Loop():
                self._loop(op)
            case ir.Acquire() | ir.Wait() if self.ring.length:
                self.ring.signal()
                self.ring.wait()
            case ir.Commit() if self.ring.length:
                self.ring.fence()
            case ir.Acquire() | ir.Wait() | ir.Commit() | ir.Release():
                pass
            case ir.Copy() | ir.Prefetch():
                op.operand.edge.select(self, op)
            case ir.Store():
                op.edge.select(self, op)
            case ir.Compute():
                epilogue.compute(self, op)
            case lanes.Elements():
                items = self._nested(self.each_lane.elements(op))
                self.code.sink().extend(items)
            case expansion.Expand():
                expansion.expand(self, op)
            case ir.Write():
                self.ring.write(op)
            case ir.Read():
                self.ring.read(op)
            case ir.Transfer():
                gather.transfer(self, op)
            case ir.Warm():
                gather.warm(self, op)
            case ir.Mask():
                multiply.mask(self, op)
            case ir.Mma():
                multiply.multiply(self, op)
            case ir.Zero():
                self._zero(op.fragment)
            case _:
                raise Refusal(f"{self.program.target.name} has no instructions for {type(op).__name__}")
        return None

    def _zero(self, fragment: ir.Fragment) -> None:
        if fragment.operand is None:
            for i, j in self.atoms(fragment.shape):
                self.code.fill(self.sums(fragment, i, j), ROWS * self.lanes * fragment.dtype.size)
                self.cleared.add(self.sums(fragment, i, j))
        elif staging := self.ring.holding(fragment):
            for registers, length in staging:
                self.code.fill(registers, length)
        else:
            self.code.fill(self.image(fragment), self.image_bytes(fragment))

    def _if(self, op: ir.If) -> None:
        code = self.code
        otherwise, end = code.new_block("else"), code.new_block("endif")
        code.jump(otherwise if op.otherwise else end, self.integers.compare(self.own(op.condition), 1, holds=False))
        loop, self.loop = self.loop, None
        then = self._nested(op.then)
        code.sink().extend(then)
        if op.otherwise:
            code.jump(end)
            code.start(otherwise)
            rest = self._nested(op.otherwise)
            code.sink().extend(rest)
        self.loop = loop
        code.start(end)

    def _loop(self, op: ir.Loop) -> None:
        """Only the innermost loop has values hoisted out of it, and they end with it."""
        code, integers, name = self.code, self.integers, op.variable.detail
        innermost = not any(isinstance(each, ir.Loop) for each in ir.walk(op.body))
        # Without SLM, a barrier keeps the threads near enough to profit from each other's prefetches.
        paced = innermost and not self.ring.length and self.waves > 1 and any(self.program.strategy.lookahead)
        paced &= any(isinstance(each, ir.Mma) for each in ir.walk(op.body))
        top, end = code.new_block(f"{name}_loop"), code.new_block(f"{name}_done")
        integers.assign(op.variable, self.own(op.start))
        counter, (stop, step) = integers.variables[name], (integers.word(self.own(x)) for x in (op.stop, op.step))
        code.jump(end, code.compare("ge", counter, stop, 1))
        with integers.values.block(frozenset(), sealed=True) as items:
            integers.moving, self.loop = (ir.assigned((op,)), op) if innermost else (frozenset(), None)
            with integers.values.block(ir.assigned((op,)), sealed=not innermost) as body:
                if paced:
                    self.ring.signal()
                inner = self._nested(op.body, op.variable.variables, not innermost)
                body += inner
                if paced:
                    self.ring.wait()
            integers.moving, self.loop = frozenset(), None
            counted = step == immediate(1) and not any(_mentions(each, counter) for each in body)
            if counted:
                code.emit("add", counter, -counter, stop)
            # Whatever is pending on the way in would cost a wait in every trip.
            code.group([DRAIN])
            items += [top, *body]
        code.sink().extend(items)
        integers.values.forget(ir.assigned((op,)))
        if counted:  # nothing reads the counter, so it can run down to zero
            code.jump(top, code.compare("gt", counter, immediate(-1), 1, counter)._replace(name="add"))
        else:
            code.emit("add", counter, counter, step)
            code.jump(top, code.compare("lt", counter, stop, 1))
        code.start(end)


def _mentions(item: Item, scalar: Region) -> bool:
    return isinstance(item, Instruction) and isinstance(scalar.home, Register) and scalar.home.units[0] in item.reads


def _loads_first(block: ir.Block) -> list[ir.Op]:
    """Moves the loads of the next fragments above the product before them, which then hides their latency."""
    ops: list[ir.Op] = []
    for op in block:
        last = ops[-1] if ops else None
        if isinstance(op, ir.Copy) and isinstance(last, ir.Mma) and op.destination not in (last.a, last.b):
            ops.insert(-1, op)
        else:
            ops.append(op)
    return ops
