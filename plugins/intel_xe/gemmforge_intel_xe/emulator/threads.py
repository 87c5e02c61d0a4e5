"""The state of a launch's threads. Those at one instruction form a bunch, and each numpy call serves a whole bunch."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from gemmforge.emulation import GlobalMemory, Owners
from gemmforge_intel_xe.emulator.groups import Groups
from gemmforge_intel_xe.reader.instruction import FILES, Instruction

Array = NDArray[Any]
POISON = 0x7FFF  # repeated, a NaN in every float type and a large integer
RUNNING, ABSENT = -1, -2  # of a channel that waits for no `join`


@attrs.frozen
class World:
    """What lies outside the threads."""

    memory: GlobalMemory
    owners: Owners
    groups: Groups
    arguments: Array  # the block that the prologue loads, from address `base` on
    base: int
    headers: Array  # the first 32 bytes of each thread's r0


class Bunch:
    def __init__(self, world: World, ids: Array, registers: Array, parked: Array) -> None:
        self.world = world
        self.ids = ids  # ascending
        self.registers = registers  # threads × bytes
        self.parked = parked  # threads × 32: the instruction at which each channel goes on
        self.at = 0  # the instruction that is running
        self.views = {kind: registers.view(kind) for kind in "BbHhIiQqefd"}
        self.refresh()

    def refresh(self) -> None:
        """To be called when `parked` has changed."""
        self.running = self.parked == RUNNING
        everywhere = self.running.all(axis=0)
        self.whole = 32 if everywhere.all() else int(everywhere.argmin())  # leading channels that run in all threads

    def part(self, rows: Array) -> "Bunch":
        return Bunch(self.world, self.ids[rows], self.registers[rows], self.parked[rows])

    def joined(self, other: "Bunch") -> "Bunch":
        ids = np.sort(np.concatenate([self.ids, other.ids]))
        registers = np.empty((len(ids), self.registers.shape[1]), np.uint8)
        parked = np.empty((len(ids), 32), np.int32)
        for each in (self, other):
            rows = ids.searchsorted(each.ids)
            registers[rows], parked[rows] = each.registers, each.parked
        return Bunch(self.world, ids, registers, parked)

    def bytes(self, start: int, size: int) -> Array:
        return self.registers[:, start : start + size]

    def flags(self, start: int) -> Array:
        """The 32 bits from a flag register on."""
        return np.unpackbits(self.bytes(start, 4), axis=1, bitorder="little").view(bool)

    def set_flags(self, instruction: Instruction, values: Array, enabled: Array | None) -> None:
        bits = self.flags(instruction.flag)
        lanes = bits[:, instruction.channel : instruction.channel + instruction.lanes]
        np.copyto(lanes, values, where=True if enabled is None else enabled)
        self.bytes(instruction.flag, 4)[...] = np.packbits(bits, axis=1, bitorder="little")

    def predicate(self, instruction: Instruction) -> Array:
        bits, first = self.flags(instruction.flag), instruction.channel
        if instruction.predicate != "each":
            groups = bits.reshape(len(bits), -1, instruction.group)
            bits = (groups.any(axis=2) if instruction.predicate == "any" else groups.all(axis=2)).repeat(
                groups.shape[2], 1
            )
        bits = bits[:, first : first + instruction.lanes]
        return ~bits if instruction.invert else bits

    def enabled(self, instruction: Instruction, predicated: bool = True) -> Array | None:
        """The lanes that execute, as threads × lanes; None if all do."""
        first, last = instruction.channel, instruction.channel + instruction.lanes
        lanes = None if instruction.no_mask or last <= self.whole else self.running[:, first:last]
        if predicated and instruction.predicate:
            return self.predicate(instruction) if lanes is None else lanes & self.predicate(instruction)
        return lanes

    @property
    def control(self) -> int:
        return int(self.views["I"][0, FILES["cr"] // 4])


Step = Callable[[Bunch], None]


def workgroups(bunch: Bunch, shape: tuple[int, ...], rows: Array | slice = slice(None)) -> Array:
    """For each element of an array with a row for each of these threads."""
    groups = bunch.world.groups
    return np.broadcast_to(
        groups.numbers[bunch.ids[rows] // groups.threads].reshape(-1, *[1] * (len(shape) - 1)), shape
    )


def store(bunch: Bunch, addresses: Array, data: Array, enabled: Array | None) -> None:
    """Writes global memory, and logs who did. `addresses` has a row for each thread, and `data` one more axis."""
    ids, groups = (
        np.broadcast_to(bunch.ids.reshape(-1, *[1] * (addresses.ndim - 1)), addresses.shape),
        bunch.world.groups,
    )
    if enabled is not None:
        ids, addresses, data = ids[enabled], addresses[enabled], data[enabled]
    if addresses.size:
        group, thread = np.divmod(ids.ravel(), groups.threads)
        bunch.world.memory.scatter(addresses, data)
        width, barriers = data.nbytes // addresses.size, int(groups.waits[bunch.ids[0]])
        bunch.world.owners.record(addresses.ravel(), width, groups.numbers[group], thread, barriers, bunch.at)
