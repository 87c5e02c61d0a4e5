"""Follows every path through a kernel, and finds registers that are used before the scoreboard has released them.

Where Intel's two generators differ, the compiler decides: a branch counts as an integer instruction, and a jump that
is taken outlasts the in-order pipes. Code that counts no branches, as nGEN's does, waits at least as long.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from gemmforge_intel_xe.checks.footprints import ARCHITECTURE, footprint, name, registers
from gemmforge_intel_xe.reader.chips import Chip
from gemmforge_intel_xe.reader.instruction import BRANCHES, FILES, FLOATS, Instruction
from gemmforge_intel_xe.reader.zebin import Kernel, successors

_DEPTHS = {"F": 10, "I": 10, "L": 14, "M": 18}  # instructions that may still be in each in-order pipe
_CONTROL = 0xF << FILES["cr"]
_EVEN = int("01" * (FILES["r"] + 256 * 64 >> 1), 2)
_CHAIN = -1  # the token of an Atomic chain that has not yet reached its last member

Use = tuple[int, int]  # the bytes read and the bytes written


def unit(instruction: Instruction, chip: Chip) -> str:
    """An in-order pipe's letter, the name of a unit that works out of order, or nothing."""
    if instruction.message:
        return instruction.message.target
    if instruction.is_dpas:
        return "dpas"
    if instruction.opcode == "math":
        return "M" if chip.wide else "math"
    if not instruction.destination:
        return "I" if instruction.opcode in BRANCHES else ""
    if instruction.destination.type == "df" or (not chip.wide and any(each.size == 8 for each in instruction.operands)):
        return "L"
    return "F" if instruction.destination.type in FLOATS else "I"


def is_dummy(instruction: Instruction) -> bool:
    """Has no effect: a mov to null, or the DPAS with which Intel's compiler opens a chain on Xe-HPG."""
    if instruction.opcode == "mov" and instruction.destination:
        return not instruction.destination.stored and not instruction.condition
    if not (instruction.is_dpas and instruction.atomic and instruction.lanes == 8):
        return False
    destination, addend, right, left = instruction.operands
    return not addend.stored and destination.start == right.start == left.start


def _implied_pipe(instruction: Instruction) -> str:
    types = {source.type for source in instruction.sources}
    if not instruction.destination:
        return ""
    return "L" if "df" in types else "F" if types <= FLOATS else "I"


class _Held(NamedTuple):
    """What the instructions of one unit hold under one token."""

    reads: int
    writes: int
    tail: int = 0  # of `reads`: what `.src` does not release
    later: int = 0  # tokens that the unit has taken since; it reads its sources in order
    waited: bool = False  # `reads` is down to the tail

    def merged(self, other: "_Held") -> "_Held":
        reads, writes, tail = (a | b for a, b in zip(self[:3], other[:3], strict=True))
        later = (self.later if self.reads else -1) & (other.later if other.reads else -1) if reads else 0
        return _Held(reads, writes, tail, later, self.waited and other.waited)


def _tail(instruction: Instruction, chip: Chip) -> int:
    """Xe-HPC's erratum: a send may not have read its last two registers when its `.src` is released.

    They are safe after `.dst`, after a later send's `.src`, or once an in-order instruction has read them.
    """
    if not (chip.early_release and instruction.message):
        return 0
    lengths = zip(instruction.sources, instruction.message.lengths[1:], strict=True)
    starts = [source.start + n * chip.grf for source, length in lengths for n in range(length)]
    return sum((1 << chip.grf) - 1 << start for start in set(starts[-2:]))


@attrs.define
class _Pending:
    """What may still be under way, on any path to this point."""

    pipes: dict[str, tuple[Use, ...]]  # newest first
    tokens: dict[tuple[int, str], _Held]  # by token and unit

    def copy(self) -> "_Pending":
        return _Pending(self.pipes.copy(), self.tokens.copy())

    def merged(self, other: "_Pending") -> "_Pending":
        both = self.copy()
        for pipe, theirs in other.pipes.items():
            ours = self.pipes[pipe]
            common = ((a | c, b | d) for (a, b), (c, d) in zip(ours, theirs, strict=False))
            both.pipes[pipe] = (*common, *ours[len(theirs) :], *theirs[len(ours) :])
        for key, held in other.tokens.items():
            both.hold(key, held)
        return both

    def hold(self, key: tuple[int, str], held: _Held) -> None:
        self.tokens[key] = self.tokens[key].merged(held) if key in self.tokens else held

    def release(self, tokens: int, use: str) -> None:
        for key, held in list(self.tokens.items()):
            own = key[0] != _CHAIN and tokens >> key[0] & 1
            if held.later & tokens:
                held = _Held(0, held.writes)
            elif own:
                held = held._replace(reads=held.reads & held.tail, waited=True)
            self.tokens[key] = held
            if (own and use != "src") or not (held.reads or held.writes):
                del self.tokens[key]

    def wait(self, instruction: Instruction) -> None:
        note = instruction.annotation
        if note.distance:
            for pipe in _DEPTHS if note.pipe == "A" else note.pipe or _implied_pipe(instruction):
                self.pipes[pipe] = self.pipes[pipe][: note.distance - 1]
        # A busy token's new owner waits for the old one, unless it is predicated off or ends a chain.
        certain = not instruction.predicate and (_CHAIN, "dpas") not in self.tokens
        if note.use in ("src", "dst") or (note.use and certain):
            self.release(1 << note.token, note.use)
        if instruction.opcode == "sync" and instruction.function in ("allrd", "allwr"):
            tokens = instruction.sources[0].start if instruction.sources else -1
            self.release(tokens, "src" if instruction.function == "allrd" else "dst")

    def hazards(self, own: str, use: Use, chip: Chip) -> Iterator[str]:
        reads, writes = use
        general = reads & ~ARCHITECTURE  # the hardware orders reads of flags and accumulators
        touched = general | writes
        # From Xe-HPC on, a pipe does not order writes to the two bytes of a word.
        siblings = ((writes & _EVEN) << 1 | writes >> 1 & _EVEN) & ~writes if chip.wide else 0
        for pipe, uses in self.pipes.items():
            blocked = general | siblings if pipe == own else touched
            for distance, (read, written) in enumerate(uses, 1):
                if clash := written & blocked:
                    yield f"{name(clash, chip)} is still being written: it needs {pipe}@{min(distance, 7)}"
                elif pipe != own and (clash := read & writes):
                    yield f"{name(clash, chip)} is still being read: it needs {pipe}@{min(distance, 7)}"
        for (token, other), held in self.tokens.items():
            if clash := held.writes & touched:
                wait = "an end to the Atomic chain" if token == _CHAIN else f"${token}.dst"
                yield f"{name(clash, chip)} is still being written: it needs {wait}"
            elif (other != own or own == "math") and (clash := held.reads & writes):
                wait = f"${token}.dst, since {chip.name} releases .src early" if held.waited else f"${token}.src"
                yield f"{name(clash, chip)} is still being read: it needs {wait}"

    def issue(self, instruction: Instruction, own: str, use: Use, chip: Chip) -> None:
        token = instruction.annotation.token
        if own in _DEPTHS:
            self.pipes[own] = (use, *self.pipes[own][: _DEPTHS[own] - 1])
            for key, held in self.tokens.items() if chip.early_release else ():
                if held.waited and held.reads:
                    self.tokens[key] = held._replace(reads=held.reads & ~registers(instruction, chip))
        elif own and instruction.annotation.use == "set":
            for key, held in self.tokens.items() if own != "math" and not instruction.predicate else ():
                if key[1] == own and held.reads and key[0] != _CHAIN:
                    self.tokens[key] = held._replace(later=held.later | 1 << token)
            self.hold((token, own), _Held(*use, _tail(instruction, chip)))
            if chain := self.tokens.pop((_CHAIN, own), None):
                self.hold((token, own), chain)
        elif instruction.is_dpas:
            self.hold((_CHAIN, own), _Held(*use))


def _annotation(kernel: Kernel, at: int) -> Iterator[str]:
    """The rules that need no history."""
    instruction, chip = kernel.instructions[at], kernel.chip
    note, own = instruction.annotation, unit(instruction, chip)
    if note.use and note.token >= (count := chip.tokens[kernel.stated("grf_count") > 128]):
        yield f"there are only {count} tokens"
    if len(own) > 1 and note.use != "set" and not instruction.end and not (instruction.is_dpas and instruction.atomic):
        yield "it works out of order, so it needs a token"
    if len(own) <= 1 and note.use == "set":
        yield "it works in order, so it cannot set a token"
    if footprint(instruction, chip)[0] & _CONTROL and (note.pipe, note.distance) != ("A", 1):
        yield "a read of cr0 needs A@1"
    if footprint(instruction, chip)[1] & _CONTROL:
        following = kernel.instructions[at + 1].annotation
        if (following.pipe, following.distance) != ("A", 1):
            yield "the instruction after a write to cr0 needs A@1"
    if instruction.atomic:
        after = kernel.instructions.get(at + 1, instruction)
        shapes = [(each.opcode, each.predicate, [x.type for x in each.operands]) for each in (instruction, after)]
        if not instruction.is_dpas or shapes[0] != shapes[1]:
            yield "an Atomic chain holds only DPAS of one kind"
        elif note.use == "set" or after.annotation.distance or after.annotation.use in ("src", "dst"):
            yield "an Atomic chain waits before its first member, and sets a token on its last"


def check(kernel: Kernel) -> Iterator[tuple[int, str]]:
    chip, instructions, idle = kernel.chip, kernel.instructions, dict.fromkeys(_DEPTHS, ())
    for at in instructions:
        yield from ((at, message) for message in _annotation(kernel, at))
    units = {at: unit(instruction, chip) for at, instruction in instructions.items()}
    uses = {at: (0, 0) if is_dummy(each) else footprint(each, chip) for at, each in instructions.items()}

    def run(start: int, pending: _Pending, found: list[tuple[int, str]] | None) -> _Pending:
        for at in kernel.blocks[start]:
            instruction = instructions[at]
            pending.wait(instruction)
            if found is not None and instruction.destination:
                found += [(at, message) for message in pending.hazards(units[at], uses[at], chip)]
            pending.issue(instruction, units[at], uses[at], chip)
        return pending

    before = {entry: _Pending(dict(idle), {}) for entry in kernel.entries}
    waiting = sorted(before)
    while waiting:
        start = heapq.heappop(waiting)
        after, last = run(start, before[start].copy(), None), kernel.blocks[start][-1]
        for target in successors(last, instructions[last]):
            carried = after if target == last + 1 else _Pending(dict(idle), after.tokens)
            merged = before[target].merged(carried) if target in before else carried
            if before.get(target) != merged:
                before[target] = merged
                if target not in waiting:
                    heapq.heappush(waiting, target)
    found: list[tuple[int, str]] = []
    for start, pending in before.items():
        run(start, pending.copy(), found)
    yield from found
