"""Finds a kernel's main loop, and follows one workgroup into it to learn what its accesses cost.

The emulator's ALU computes the addresses. No matrix is touched: whatever depends on loaded data is unknown and skipped.
"""

import re
from collections import OrderedDict
from collections.abc import Iterable
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import numpy as np

from gemmforge.emulation import GlobalMemory
from gemmforge.errors import CheckFailed
from gemmforge_amd_common.cycles.timing import Cost, Timing, cost_of
from gemmforge_amd_common.emulator import alu, dispatch, vmem
from gemmforge_amd_common.emulator.lds import conflict_cycles
from gemmforge_amd_common.emulator.values import reader
from gemmforge_amd_common.emulator.waves import Array, Waves
from gemmforge_amd_common.listing.instruction import Instruction, Unit, decode
from gemmforge_amd_common.listing.operands import EXEC_BITS
from gemmforge_amd_common.listing.program import Descriptor, Program

_TRIPS = 3  # one to fill the cache, and two since a step may be half a line
_ARGUMENTS = 1 << 46
_WIDTH = re.compile(r"_[biuf](\d+)$")


class Loop(NamedTuple):
    """Blocks are known by their first instruction."""

    head: int
    blocks: frozenset[int]
    onward: frozenset[tuple[int, int]]  # the branches that lead to it and round it, through no other loop twice


class Event(NamedTuple):
    """An instruction as one wave executes it."""

    instruction: Instruction
    cost: Cost
    banks: float = 0  # cycles of LDS
    conflicts: float = 0  # of those
    addressing: float = 0  # cycles of the first cache, or of the tensor data mover
    missed: float = 0  # bytes of the lines that it has to fetch
    guessed: bool = False  # its addresses depend on loaded data, and are taken to be ideal


class Path(NamedTuple):
    before: list[Event]  # only barriers and priorities, which set waves apart
    trips: list[list[Event]]


def main_loop(program: Program, kernel: str, timing: Timing) -> Loop | None:
    """The first loop with the most multiply-adds in a trip, of those that hold no other loop that multiplies."""
    forward: dict[int, list[int]] = {}
    latches: dict[int, list[int]] = {}
    stack = [(start := program.labels[kernel], iter(program.blocks[start].successors))]
    forward[start] = []
    while stack:
        block, successors = stack[-1]
        if (following := next(successors, None)) is None:
            stack.pop()
        elif any(following == each for each, _ in stack):
            latches.setdefault(following, []).append(block)
        else:
            forward[block].append(following)
            if following not in forward:
                forward[following] = []
                stack.append((following, iter(program.blocks[following].successors)))
    backward = list(TopologicalSorter(forward).static_order())

    def reaching(ends: Iterable[int]) -> set[int]:
        found = set(ends)
        for block in backward:
            if not found.isdisjoint(forward[block]):
                found.add(block)
        return found

    def work(blocks: Iterable[int]) -> int:
        code = (program.code[at] for block in blocks for at in program.blocks[block].span)
        return sum(cost_of(each, program.chip, timing).multiply_adds for each in code)

    loops = {head: reaching(ends) - (reaching([head]) - {head}) for head, ends in sorted(latches.items())}
    works = {head: found for head, blocks in loops.items() if (found := work(blocks))}
    inner = [head for head in works if not (loops[head] - {head}) & works.keys()]
    if not inner:
        return None
    head = max(inner, key=works.__getitem__)
    before, inside = reaching([head]) - {head}, loops[head]
    onward = {(block, to) for block in before for to in forward[block] if to in before or to == head}
    onward |= {(block, to) for block in inside for to in forward[block] if to in inside}
    return Loop(head, frozenset(inside), frozenset(onward | {(latch, head) for latch in latches[head]}))


class _Arguments(GlobalMemory):
    """Any other word is a multiple of 1,024 of its own, which serves as a size, a stride or half of a pointer."""

    def __init__(self, arguments: bytes) -> None:
        super().__init__()
        self.arguments = arguments

    def gather(self, addresses: Array, width: int) -> Array:
        def word(at: int) -> bytes:
            own = self.arguments[at : at + 4] if at >= 0 else b""
            return own.ljust(4, b"\0") if own else (4096 + at % 256 * 256).to_bytes(4, "little")

        words = (word(int(at) - _ARGUMENTS + more) for at in addresses.flat for more in range(0, width, 4))
        return np.frombuffer(b"".join(words), np.uint8).reshape(*addresses.shape, width)


class Tracer:
    def __init__(self, program: Program, loop: Loop, timing: Timing, cache: int) -> None:
        self.program, self.chip, self.loop, self.timing = program, program.chip, loop, timing
        self.lines: OrderedDict[int, None] = OrderedDict()  # the first cache, the least recently used first
        self.room = cache // timing.line

    def paths(self, descriptor: Descriptor, threads: int, arguments: bytes) -> list[Path]:
        """Of each wave. A branch goes by its condition only where both ways lead on to the loop's next trip."""
        program, loop = self.program, self.loop
        found: dict[Any, Path] = {}
        waves = dispatch.first_workgroup(program, descriptor, (threads, 1, 1), _ARGUMENTS, _Arguments(arguments))
        pending = [(waves, Path([], []), 0)]
        while pending:
            waves, path, unknown = pending.pop()
            span, successors = program.blocks[waves.at]
            if waves.at == loop.head:
                if len(path.trips) == _TRIPS:
                    found |= dict.fromkeys(waves.index.tolist(), path)
                    continue
                path.trips.append([])
            for instruction in program.code[span.start : span.stop]:
                if path.trips or instruction.name.startswith(("s_barrier", "s_setprio")):
                    (path.trips or [path.before])[-1].extend(self._events(instruction, waves, unknown))
                unknown = self._execute(instruction, waves, unknown)
            ways = [to for to in successors if (span.start, to) in loop.onward] or successors[:1]
            parts = [(waves, ways[0])]
            if len(ways) == 2:
                taking = dispatch.parts(waves, dispatch.taken(waves, instruction.name))
                parts = [(part, ways[taken]) for part, taken in taking]
            for part, to in parts:
                part.at = to
                own = Path(list(path.before), list(map(list, path.trips)))
                if own.trips and instruction.target and to == program.labels[instruction.target]:
                    own.trips[-1][-1] = Event(instruction, Cost(self.timing.branch))
                pending.append((part, own, unknown))
        return [found[wave] for wave in sorted(found)]

    def _execute(self, instruction: Instruction, waves: Waves, unknown: int) -> int:
        """Returns the registers that are unknown afterwards."""
        unit = instruction.unit
        if unit not in (Unit.SALU, Unit.VALU, Unit.SMEM) or instruction.reads & unknown:
            return unknown | instruction.writes
        try:
            (vmem.build_scalar if unit is Unit.SMEM else alu.build)(instruction, self.chip)(waves)
        except CheckFailed:
            return unknown | instruction.writes
        if instruction.writes & EXEC_BITS:
            waves.refresh_active()
        return unknown & ~instruction.writes

    def _events(self, instruction: Instruction, waves: Waves, unknown: int) -> list[Event]:
        if instruction.name != "s_barrier":
            return [self._event(instruction, waves, unknown)]
        signal, wait = (decode(f"s_barrier_{half} -1", self.chip) for half in ("signal", "wait"))
        return [Event(signal, Cost(0)), Event(wait, Cost(0))]

    def _event(self, instruction: Instruction, waves: Waves, unknown: int) -> Event:
        event = Event(instruction, cost_of(instruction, self.chip, self.timing))
        if instruction.name.startswith("tensor"):
            return self._tensor(event, waves, unknown)
        if instruction.unit not in (Unit.LDS, Unit.VMEM) or not (bits := _WIDTH.search(instruction.name)):
            return event
        return (self._lds if instruction.unit is Unit.LDS else self._memory)(event, waves, unknown, int(bits[1]) // 8)

    def _lds(self, event: Event, waves: Waves, unknown: int, width: int) -> Event:
        instruction, chip, name = event.instruction, self.chip, event.instruction.name
        loads, double, source = bool(instruction.outputs), "2addr" in name, instruction.inputs[0]
        banks = chip.banks if chip.family != "cdna4" or (loads and width >= 8) else 32
        phases, conflicts = max(chip.lanes * max(width, 4) // (4 * banks), 1), 0.0
        guessed = bool(source.bits & unknown)
        if re.match("ds_(load|store)", name) and not guessed:  # an offset moves all lanes alike
            addresses = waves.v[source.first].astype(np.intp) + instruction.number("offset")
            conflicts = conflict_cycles(chip, addresses, width, loads, waves.active) / waves.count * (1 + double)
        return event._replace(banks=phases * (1 + double) + conflicts, conflicts=conflicts, guessed=guessed)

    def _memory(self, event: Event, waves: Waves, unknown: int, width: int) -> Event:
        """The cache serves a few lanes together, in one cycle for each line that they touch."""
        instruction, chip, timing = event.instruction, self.chip, self.timing
        buffer, into_lds = instruction.name.startswith("buffer"), "lds" in instruction.text.replace("_", " ").split()
        reads = "load" in instruction.name
        sources = list(instruction.inputs)
        if instruction.counter == "async" or not (reads or "prefetch" in instruction.name):
            del sources[0 if buffer or (reads and into_lds) else 1]  # the data, or its place in LDS
        vector, scalar = sources[:2]
        if guessed := any(each.bits & unknown for each in sources[: 2 + buffer]):
            addresses = np.arange(waves.count * chip.lanes).reshape(waves.count, -1) * width
        else:
            base = reader(scalar._replace(size=2), "i64", chip)(waves) & (1 << 48) - 1
            lanes = reader(vector, "i64" if vector.size == 2 else "u32", chip)(waves).astype(np.int64)
            lanes = lanes * (width if "scale_offset" in instruction.modifiers else 1)
            more = reader(sources[2], "u32", chip)(waves) if buffer else 0
            addresses = np.broadcast_to(base + lanes + more + instruction.number("offset"), waves.v.shape[1:])
        lines = (addresses[..., None] + np.array([0, width - 1])) // timing.line
        if waves.active is not None:
            lines[~waves.active] = -1
        together = timing.addressing // (4 if width <= 4 else 16)
        groups = np.sort(lines.reshape(-1, 2 * together), axis=1)
        cycles = (np.diff(groups, axis=1, prepend=-1) > 0).sum(axis=1).clip(1).sum()
        missed = 0 if not reads else chip.lanes * width if guessed else self._fetch(lines[lines >= 0]) / waves.count
        banks = into_lds * chip.lanes * max(width, 4) / (4 * chip.banks)
        return event._replace(banks=banks, addressing=int(cycles) / waves.count, missed=missed, guessed=guessed)

    def _fetch(self, lines: Array) -> int:
        missed = 0
        for line in np.unique(lines).tolist():
            missed += self.lines.pop(line, True) is True
            self.lines[line] = None
        while len(self.lines) > self.room:
            self.lines.popitem(last=False)
        return missed * self.timing.line

    def _tensor(self, event: Event, waves: Waves, unknown: int) -> Event:
        """The mover takes a cycle for each line of each row (CDNA5 10.11 has the descriptor's fields)."""
        first, second = (waves.s[each.first :, :, 0].astype(np.int64) for each in event.instruction.inputs[:2])
        if event.instruction.reads & unknown:
            return event._replace(guessed=True)
        size, lines, moved = 1 << (second[0] >> 16 & 3), 0, 0
        for wave in np.flatnonzero(first[0]):
            length, rows = (second[3, wave] >> 16) * size[wave], max(second[4, wave] & 0xFFFF, 1)
            starts = first[2, wave] + np.arange(rows) * second[5, wave] * size[wave]
            lines += int((-(-(starts % self.timing.line + length) // self.timing.line)).sum())
            moved += int(length * rows)
        return event._replace(banks=moved / waves.count / (4 * self.chip.banks), addressing=lines / waves.count)
