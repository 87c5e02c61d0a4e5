"""Writes instructions on virtual registers into a program of the machine passes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

import attrs

from gemmforge.machine.program import Block, Instruction, Pipe, Register
from gemmforge.machine.writing import Item, Writer
from gemmforge_intel_xe.chips import Chip
from gemmforge_intel_xe.isa import GRF, NULL, SCALAR, TYPES, UNSIGNED, Immediate, Message, Op, Region, Source

ALU = Pipe("alu", issue=2, latency=10)
GLOBAL = Pipe("global", issue=2, latency=300, early_write=True)
SHARED = Pipe("shared", issue=2, latency=60)
GATEWAY = Pipe("gateway", issue=2, latency=60, queued=True)
BARRIER = Pipe("barrier", issue=2, latency=2, lazy=True)
_FLAGS = 4


@attrs.define(eq=False)
class Group(Instruction):
    """Instructions that stay together, so that a flag or the accumulator register lives only within one group."""

    ops: Sequence[Op] = ()


def immediate(value: int, type: str = "d") -> Immediate:
    """The low 32 bits."""
    return Immediate((value + (1 << 31)) % (1 << 32) - (1 << 31) if type in ("d", "w") else value % (1 << 32), type)


class Code(Writer):
    def __init__(self, name: str, chip: Chip, sink: Callable[[], list[Item]]) -> None:
        super().__init__(name, sink)
        self.chip, self.grf, self.lanes = chip, chip.grf, chip.lanes
        self._flags = itertools.cycle(range(_FLAGS))

    def registers(self, length: int, type: str = "d") -> Region:
        """Whole GRFs for `length` bytes."""
        return Region(self.program.register((GRF,), -(-length // self.grf)), 0, type)

    def vector(self, type: str = "d") -> Region:
        return self.registers(self.lanes * TYPES[type][0], type)

    def scalar(self, type: str = "d") -> Region:
        dwords = max(TYPES[type][0] // 4, 1)
        return Region(self.program.register((SCALAR,), dwords, dwords), 0, type, 0)

    def like(self, sources: Iterable[Source], type: str = "d") -> Region:
        """A new vector if any of these varies among the lanes, and a new scalar otherwise."""
        varies = any(isinstance(each, Region) and each.stride for each in sources)
        return self.vector(type) if varies else self.scalar(type)

    def op(self, name: str, destination: Region, *sources: Source, lanes: int = 0, test: str = "") -> Op:
        return Op(name, lanes or (self.lanes if destination.stride else 1), destination, sources, test)

    def emit(self, name: str, destination: Region, *sources: Source, lanes: int = 0, test: str = "") -> Region:
        self.group([self.op(name, destination, *sources, lanes=lanes, test=test)])
        return destination

    def compute(self, name: str, *sources: Source, type: str = "d", test: str = "") -> Region:
        return self.emit(name, self.like(sources, type), *sources, test=test)

    def copy(self, target: Region, source: Source) -> Region:
        """As integers, which keep every bit and may change their places in the registers."""
        type = UNSIGNED[target.size]
        bits = immediate(source.value, type) if isinstance(source, Immediate) else source.view(type)
        self.emit("mov", target.view(type), bits)
        return target

    def fill(self, registers: Region, length: int, value: int = 0) -> None:
        for done in range(0, length, 2 * self.grf):
            lanes = min(length - done, 2 * self.grf) // 4
            self.emit("mov", registers.view("d", done, 1), immediate(value), lanes=lanes)

    def compare(self, test: str, left: Source, right: Source, lanes: int, destination: Region | None = None) -> Op:
        """The instruction that sets the next flag, and a destination to −1 or 0."""
        return Op("cmp", lanes, destination or NULL.view(left.type), (left, right), test, next(self._flags))

    def guarded(self, comparison: Op | None, ops: Iterable[Op]) -> list[Op]:
        if comparison is None:
            return list(ops)
        return [comparison, *(op._replace(flag=comparison.flag, predicated=True) for op in ops)]

    def send(self, message: Message, result: Region | None, addresses: Region, data: Region | None = None) -> Op:
        """One for all lanes, unless its address is uniform."""
        lanes = self.lanes if addresses.stride else 1
        return Op("send", lanes, result or NULL, (addresses, data or NULL), message=message)

    def group(
        self, ops: Sequence[Op], pipe: Pipe = ALU, reads: Iterable[int] = (), writes: Iterable[int] = ()
    ) -> Group:
        """Appends instructions; `reads` and `writes` add tokens.

        A write that starts at the first byte of a GRF is taken to define all of it, and any other to keep the rest.
        """
        read, written, effect = dict.fromkeys(reads), dict.fromkeys(writes), False
        for op in ops:
            (target, *sources), (length, *lengths) = (op.destination, *op.sources), op.extents(self.grf)
            units = [unit for pair in zip(sources, lengths, strict=False) for unit in self._units(*pair)]
            results = self._units(target, length)
            if isinstance(target, Region) and results and (target.keeps or target.offset % self._unit_bytes(target)):
                units += results
            read |= {unit: None for unit in units if unit not in written}
            written |= dict.fromkeys(results)
            effect |= not results and op.name not in ("cmp", "mul")
        group = Group(ops[-1].name, pipe, (), list(read), list(written), effect=effect, ops=ops)
        self.sink().append(group)
        return group

    def retarget(self, value: Region, into: Region, names: Sequence[str] = ()) -> bool:
        """Has the last instruction write `into` instead, if it alone made `value`, which nothing else may use.

        With `names`, only if it is one of those, and then in the type of `into`.
        """
        last = self.sink()[-1]
        if not isinstance(last, Group) or bool(value.stride) != bool(into.stride):
            return False
        *before, op = last.ops
        made = op.destination
        if made.size != value.size or made.view(value.type) != value or op.name not in (names or [op.name]):
            return False
        if names and made.type != value.type:
            return False
        self.sink().pop()
        self.group([*before, op._replace(destination=into if names else into.view(made.type))])
        return True

    def _unit_bytes(self, region: Region) -> int:
        return 4 if isinstance(region.home, Register) and region.home.files[0] is SCALAR else self.grf

    def _units(self, region: Source, length: int) -> tuple[int, ...]:
        if isinstance(region, Immediate) or isinstance(region.home, str) or not length:
            return ()
        unit = self._unit_bytes(region)
        last = (region.offset + length - 1) // unit
        assert last < region.home.size, f"{length} bytes from {region} overrun it"
        return region.home.units[region.offset // unit : last + 1]

    def jump(self, target: Block, comparison: Op | None = None) -> None:
        self.group(self.guarded(comparison, [Op("jmpi", 1, function=target.label)]))

    def branch(self, instruction: Instruction) -> tuple[Block, bool] | None:
        if not isinstance(instruction, Group) or instruction.name != "jmpi":
            return None
        return self.labels[instruction.ops[-1].function], instruction.ops[-1].predicated
