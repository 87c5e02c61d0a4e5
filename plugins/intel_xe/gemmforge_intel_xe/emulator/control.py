"""Runs a launch: branches, barriers, and the order in which bunches take their turns.

Every instruction finishes at once. That hides no missing wait, since no kernel runs before the scoreboard checker has
passed every path through it.
"""

import math
from collections import Counter
from functools import lru_cache

import numpy as np

from gemmforge.emulation import GlobalMemory, Owners
from gemmforge.errors import CheckFailed
from gemmforge_intel_xe.checks import findings
from gemmforge_intel_xe.checks.scoreboard import is_dummy
from gemmforge_intel_xe.emulator import alu, dpas, sends
from gemmforge_intel_xe.emulator.payload import Dispatch
from gemmforge_intel_xe.emulator.threads import RUNNING, Array, Bunch, Step
from gemmforge_intel_xe.reader.chips import Chip
from gemmforge_intel_xe.reader.instruction import Instruction
from gemmforge_intel_xe.reader.zebin import Kernel

_THREADS = 256  # that run at one time
_PATIENCE = 1 << 20  # basic blocks


@lru_cache(maxsize=1 << 16)
def _step(instruction: Instruction, chip: Chip, barriers: int) -> Step | None:
    if instruction.message:
        return sends.prepare(instruction, instruction.message, chip, barriers)
    if instruction.is_dpas:
        return None if is_dummy(instruction) else dpas.prepare(instruction, chip)
    return alu.prepare(instruction, chip) if instruction.destination else None


def _is_barrier(instruction: Instruction) -> bool:
    return instruction.opcode == "sync" and instruction.function == "bar"


def _completion(instruction: Instruction, shared: set[int]) -> Step | None:
    """Tells the workgroup of a wait for tokens that loads from shared memory, or its fences, use."""
    note = instruction.annotation
    tokens = {note.token} if note.use in ("dst", "set") else set()
    if instruction.opcode == "sync" and instruction.function == "allwr":
        tokens |= {token for token in shared if not instruction.sources or instruction.sources[0].start >> token & 1}
    waited = sorted(tokens & shared)
    return (lambda bunch: bunch.world.groups.complete(bunch.ids, waited)) if waited else None


class _Program:
    """A kernel as runs of steps. A run ends with a basic block, or before the wait at a barrier."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._runs: dict[int, tuple[list[tuple[int, Step]], int]] = {}
        self._shared = {
            each.annotation.token
            for each in kernel.instructions.values()
            if each.message and each.message.target == "slm" and each.message.lengths[0]
        }

    def run_from(self, start: int) -> tuple[list[tuple[int, Step]], int]:
        """The steps, each with its instruction's index; and the index of the last instruction."""
        if start not in self._runs:
            kernel, at, steps = self.kernel, start, []
            while True:
                instruction = kernel.instructions[at]
                both = (
                    _completion(instruction, self._shared),
                    _step(instruction, kernel.chip, kernel.stated("barrier_count")),
                )
                steps += [(at, step) for step in both if step]
                if (
                    instruction.jumps
                    or instruction.end
                    or at + 1 in kernel.blocks
                    or _is_barrier(kernel.instructions[at + 1])
                ):
                    break
                at += 1
            self._runs[start] = steps, at
        return self._runs[start]


_program = lru_cache(maxsize=64)(_Program)


def _branch(bunch: Bunch, at: int, instruction: Instruction) -> tuple[Array, int, int]:
    """Which threads jump, where to, and where the others go on."""
    near, *far = (at + jump for jump in instruction.jumps)
    chosen = bunch.predicate(instruction) if instruction.predicate else np.ones((len(bunch.ids), 1), bool)
    if instruction.opcode == "jmpi":
        return chosen[:, 0], near, at + 1
    # A branch of one lane decides for all channels.
    channels = (
        slice(None) if instruction.lanes == 1 else slice(instruction.channel, instruction.channel + instruction.lanes)
    )
    parked, running = bunch.parked[:, channels], bunch.running[:, channels]
    if instruction.opcode == "join":
        parked[parked == at] = RUNNING
    elif instruction.backward:
        again = (running & chosen).any(axis=1)
        parked[running & ~chosen & again[:, None]] = at + 1
        parked[(parked == at + 1) & ~again[:, None]] = RUNNING
        bunch.refresh()
        return again, far[0], at + 1
    else:
        parked[running & chosen] = far[0]
    bunch.refresh()
    return ~bunch.running.any(axis=1), near, at + 1


class _Scheduler:
    """The bunch that is furthest behind runs first, so bunches that parted meet again."""

    def __init__(self, program: _Program, bunches: dict[int, Bunch], executed: Counter[int] | None) -> None:
        self.program, self.ready, self.executed = program, bunches, executed
        self.blocked: dict[int, Bunch] = {}

    def run(self) -> None:
        kernel = self.program.kernel
        for _ in range(_PATIENCE):
            if not self.ready and not self._release():
                return
            at = min(self.ready)
            bunch = self.ready.pop(at)
            if _is_barrier(kernel.instructions[at]):
                _add(self.blocked, at, bunch)
            else:
                self._advance(at, bunch)
        raise kernel.finding(min(self.ready | self.blocked), "the kernel does not end")

    def _release(self) -> bool:
        """Lets the threads go on whose barrier is complete. False if none is left."""
        kernel = self.program.kernel
        for at, bunch in sorted(self.blocked.items()):
            sources = kernel.instructions[at].sources
            try:
                passing = bunch.world.groups.released(bunch.ids, sources[0].start if sources else 0)
            except CheckFailed as finding:
                raise kernel.finding(at, finding) from None
            if passing.any():
                del self.blocked[at]
                if not passing.all():
                    bunch, self.blocked[at] = bunch.part(passing), bunch.part(~passing)
                bunch.world.groups.leave(bunch.ids)
                self._advance(at, bunch)
                return bool(self.ready) or self._release()
        if self.blocked:
            raise kernel.finding(min(self.blocked), "deadlock: a thread of the workgroup never signals this barrier")
        return False

    def _advance(self, start: int, bunch: Bunch) -> None:
        steps, last = self.program.run_from(start)
        try:
            for bunch.at, step in steps:
                step(bunch)
        except CheckFailed as finding:
            raise self.program.kernel.finding(bunch.at, finding) from None
        if self.executed is not None:
            self.executed.update(dict.fromkeys(range(start, last + 1), len(bunch.ids)))
        instruction = self.program.kernel.instructions[last]
        if instruction.jumps:
            jumping, target, following = _branch(bunch, last, instruction)
            if jumping.all() or not jumping.any():
                _add(self.ready, target if jumping[0] else following, bunch)
            else:
                _add(self.ready, target, bunch.part(jumping))
                _add(self.ready, following, bunch.part(~jumping))
        elif not instruction.end:
            _add(self.ready, last + 1, bunch)


def _add(bunches: dict[int, Bunch], at: int, bunch: Bunch) -> None:
    bunches[at] = bunches[at].joined(bunch) if at in bunches else bunch


def run(dispatch: Dispatch, memory: GlobalMemory, executed: Counter[int] | None = None) -> None:
    """Raises CheckFailed for a finding. `executed` counts, for each instruction's index, the threads that ran it."""
    kernel = dispatch.kernel
    if found := findings(kernel):
        raise CheckFailed(found[0])
    dispatch.validate()
    owners = Owners(memory)
    groups, batch = owners.order(math.prod(dispatch.grid)), max(_THREADS // dispatch.threads, 1)
    with np.errstate(all="ignore"):
        for first in range(0, len(groups), batch):
            _Scheduler(_program(kernel), dispatch.start(groups[first : first + batch], memory, owners), executed).run()
    if clash := owners.clash():
        raise kernel.finding(*clash)
