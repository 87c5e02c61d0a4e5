"""Schedules a function and places its registers: in the small file if it fits, and DPAS operands in different banks."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

import attrs

from gemmforge.core.kernel import Function
from gemmforge.errors import Refusal
from gemmforge.machine.allocate import Budget, allocate
from gemmforge.machine.liveness import remove_dead_code
from gemmforge.machine.program import MARKER, File, Instruction, Program, Register
from gemmforge.machine.schedule import schedule
from gemmforge_intel_xe.chips import LARGE_FILE, SMALL_FILE, Chip
from gemmforge_intel_xe.code import Group
from gemmforge_intel_xe.isa import GRF, MATRIX, SCALAR, Region

# Successive attempts: the GRFs that the scheduler leaves to scalars and gaps, and the sends that a payload outlives.
_ATTEMPTS = ((24, 3), (36, 1), (LARGE_FILE, 0))


@attrs.frozen
class Thread:
    """What a `Function` holds on Xe."""

    chip: Chip
    program: Program
    comments: Sequence[str]
    shared_bytes: int
    barriers: bool
    accumulators: int  # GRFs
    file: int = 0  # once it is allocated: 128 or 256,
    vectors: int = 0  # the GRFs in use at the bottom of the file,
    scalars: int = 0  # and those at its top


class _Sharing(Budget):
    """Vectors and scalars share one file, `granule` scalars to a GRF."""

    def room(self, file: File, used: Mapping[File, int]) -> int:
        if file is GRF:
            return self.total + -used.get(SCALAR, 0) // self.granule
        return min(file.count, (self.total - used.get(GRF, 0)) * self.granule)


class _Banks:
    """Keeps the three sources of each DPAS out of each other's bank, and its first two out of each other's bundle."""

    def __init__(self, program: Program, chip: Chip) -> None:
        self.chip = chip
        self.rivals: dict[Register, set[tuple[int, Register, int, bool]]] = defaultdict(set)
        groups = (each for block in program.blocks for each in block if isinstance(each, Group))
        for op in (op for group in groups if group.name in MATRIX for op in group.ops):
            places = [(each.home, each.offset // chip.grf) for each in op.sources if isinstance(each, Region)]
            for (i, (own, offset)), (j, (other, theirs)) in itertools.permutations(enumerate(places), 2):
                if isinstance(own, Register) and isinstance(other, Register):  # and not null
                    self.rivals[own].add((offset, other, theirs, i + j == 1))

    def suits(self, register: Register, index: int) -> bool:
        chip = self.chip
        for offset, other, theirs, whole_bundle in self.rivals.get(register, ()):
            first, second = index + offset, other.index + theirs
            if other.file and (
                chip.bundle(first) == chip.bundle(second) if whole_bundle else chip.conflict(first, second)
            ):
                return False
        return True


def _linger(program: Program, sends: int) -> None:
    """Keeps each payload's registers for this many more sends: to overwrite one, a thread waits until it is read."""
    for block in program.blocks if sends else ():
        recent: deque[set[int]] = deque()
        instructions = []
        for each in block.instructions:
            for units in recent:
                units.difference_update(each.writes)
            instructions.append(each)
            if each.name == "send":
                recent.append(set(each.reads))
                if len(recent) > sends:
                    instructions.append(Instruction("linger", MARKER, reads=list(recent.popleft())))
        block.instructions = [*instructions, Instruction("linger", MARKER, reads=list(set().union(*recent)))]


def allocate_registers(function: Function) -> Function:
    thread: Thread = function.code
    program, chip = thread.program, thread.chip
    remove_dead_code(program)
    selected, banks = [block.instructions for block in program.blocks], _Banks(program, chip)
    large = function.launch.threads // chip.lanes <= chip.threads(LARGE_FILE)
    files = [SMALL_FILE] * (thread.accumulators < SMALL_FILE // 2 or not large) + [LARGE_FILE] * large
    reason = Refusal("it runs out of registers")
    for file, (headroom, sends) in itertools.product(files, _ATTEMPTS):
        for block, instructions in zip(program.blocks, selected, strict=True):
            block.instructions = instructions
        schedule(program, GRF, file - headroom)
        _linger(program, sends)
        try:
            used = allocate(program, [_Sharing((GRF, SCALAR), file, chip.lanes)], banks.suits)
        except Refusal as refusal:
            reason = refusal
        else:
            scalars = -(-used[SCALAR] * 4 // chip.grf)
            return Function(function.launch, attrs.evolve(thread, file=file, vectors=used[GRF], scalars=scalars))
    raise reason
