"""The lane operations. A lane variable is a vector or, if it is set once and all lanes agree on it, a scalar."""

from __future__ import annotations

from collections import Counter
from typing import NoReturn

from gemmforge.core import ir, lanes
from gemmforge.core.expr import Expr, Level, variable
from gemmforge.core.formula import Formula
from gemmforge.errors import Refusal
from gemmforge_intel_xe import messages
from gemmforge_intel_xe.chips import ROWS
from gemmforge_intel_xe.code import GLOBAL, SHARED
from gemmforge_intel_xe.context import Context
from gemmforge_intel_xe.formulas import Formulas
from gemmforge_intel_xe.isa import ELEMENTS, Message, Region, Source
from gemmforge_intel_xe.ring import Ring

Operation = lanes.Let | lanes.Index | lanes.Fetch | lanes.Put | lanes.Atomic | lanes.Exchange | lanes.Meet
_UNITS = {"global": "ugm", "scratch": "slm"}


def _no_leaf(node: Formula) -> NoReturn:
    raise Refusal(f"lane operations have no value for {node!r}")


class Lanes:
    def __init__(self, context: Context, ring: Ring) -> None:
        self.context, self.code, self.ring, self.variables = context, context.code, ring, context.variables
        self._memory = self.code.program.token()
        self._settings: Counter[Formula | Expr] = Counter()
        self._count(context.program.body)

    def _count(self, block: ir.Block) -> None:
        for op in ir.walk(block):
            if isinstance(op, lanes.Let | lanes.Exchange):
                self._settings[op.name] += 1
            elif isinstance(op, lanes.Fetch | lanes.Index):
                self._settings.update(op.words if isinstance(op, lanes.Fetch) else [op.variable])

    def elements(self, op: lanes.Elements) -> ir.Block:
        """The block that it stands for."""
        context, dtype, sums = self.context, lanes.number_type(op.fragment.dtype), []
        for i, j in context.atoms(op.fragment.shape):
            for row in range(ROWS):
                sums.append(Formula("lane", (), (op.fragment.name, i, row, j), dtype))
                self.variables[sums[-1]] = context.sums(op.fragment, i, j, row)
        block = op.write(context.layout(op.fragment.shape), sums)
        self._count(block)
        return block

    def select(self, op: Operation) -> None:
        formulas = Formulas(self.context)
        match op:
            case lanes.Let():
                value = formulas.value(op.value, _no_leaf)
                formulas.deliver(value, self._home(op.name, value))
            case lanes.Index():
                self._index(op, formulas.value(op.value, _no_leaf))
            case lanes.Fetch():
                self._fetch(op)
            case lanes.Put():
                message = messages.scattered(_UNITS[op.space], messages.STORE, min(op.size, 4), len(op.words))
                self._send(message, op, None, self._data(formulas, op.words))
            case lanes.Atomic():
                message = messages.scattered("ugm", messages.ATOMICS[op.kind], 4)
                self._send(message, op, None, self._data(formulas, (op.value,)))
            case lanes.Exchange():
                self._bind(op.name, self._exchange(formulas.vector(formulas.value(op.value, _no_leaf)), op.mask))
            case lanes.Meet():
                self.ring.fence()
                self.ring.signal()
                self.ring.wait()

    def _home(self, name: Formula, value: Source) -> Region:
        if name not in self.variables:
            type = ELEMENTS[name.dtype.name]
            self.variables[name] = (
                self.code.like([value], type) if self._settings[name] == 1 else self.code.vector(type)
            )
        return self.variables[name]

    def _bind(self, name: Formula, value: Region) -> None:
        """To registers that nothing else has."""
        if name not in self.variables and (value.stride or self._settings[name] == 1):
            self.variables[name] = value
        else:
            self.code.copy(self._home(name, value), value)

    def _index(self, op: lanes.Index, value: Source) -> None:
        name = op.variable
        if name.level == Level.LANE and self._settings[name] == 1 and not (isinstance(value, Region) and value.stride):
            name = variable(name.detail, lo=name.lo, hi=name.hi, divisor=name.divisor, level=Level.WAVE)
            self.context.renamed[name.detail] = name
        if name.op != "const":
            self.context.integers.store(name, [value])

    def _data(self, formulas: Formulas, words: tuple[Formula, ...]) -> Region:
        """A vector for each, side by side."""
        held = [self.variables.get(each.args[0] if each.op == "bits" else each) for each in words]
        if (
            (first := held[0])
            and first.stride
            and held == [first.view(skip=i * self.code.grf) for i in range(len(held))]
        ):
            return first
        data = self.code.registers(len(words) * self.code.grf)
        targets = [data.view(skip=i * self.code.grf) for i in range(len(words))]
        formulas.write([(each, _no_leaf) for each in words], targets)
        return data

    def _fetch(self, op: lanes.Fetch) -> None:
        code, unit = self.code, _UNITS[op.space]
        uniform = op.size >= 4 and all(self.context.own(each).level < Level.LANE for each in (op.address, op.guard))
        if uniform:
            message, length = messages.block(unit, messages.LOAD, op.size, code.grf), op.size
        else:
            message = messages.scattered(unit, messages.LOAD, min(op.size, 4), len(op.words))
            length = len(op.words) * code.grf
        data, guarded = code.registers(length), self.context.own(op.guard).constant != 1
        if guarded:
            code.fill(data, length)
        self._send(message, op, data._replace(keeps=guarded), None, not uniform)
        for i, name in enumerate(op.words):
            self._bind(name, data.view(skip=4 * i, stride=0) if uniform else data.view(skip=i * code.grf))

    def _send(
        self,
        message: Message,
        op: lanes.Fetch | lanes.Put | lanes.Atomic,
        result: Region | None,
        data: Region | None,
        scattered: bool = True,
    ) -> None:
        context, code = self.context, self.code
        address, guard = context.own(op.address), context.own(op.guard)
        if guard.constant == 0:
            return
        reads, writes = ([self._memory], []) if result else ([], [self._memory])
        if message.unit == "slm":
            send = self.ring.send(message, address + self.ring.length, scattered, result, data)
            reads += self.ring.tokens
        else:
            send = context.send(message, address, scattered, result, data)
        ops = code.guarded(context.integers.compare(guard, context.lanes), [send])
        code.group(ops, SHARED if message.unit == "slm" else GLOBAL, reads, writes)

    def _exchange(self, value: Region, mask: int) -> Region:
        """Within fours, and then between them."""
        code, count = self.code, self.context.lanes
        if within := mask & 3:
            source, value, period = value, code.vector(), 2 if within == 1 else 4
            for i in range(period):
                own, other = value.view(skip=4 * i, stride=period), source.view(skip=4 * (i ^ within), stride=period)
                code.emit("mov", own, other, lanes=count // period)
        if mask & 4:
            source, value = value, code.vector()
            for i in range(0, count, 4):
                code.emit("mov", value.view(skip=4 * i), source.view(skip=4 * (i ^ 4)), lanes=4)
        return value
