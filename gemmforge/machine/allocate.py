"""Gives each virtual register an aligned place in one of its files, or refuses: nothing is ever spilled.

A lifetime is an integer with two bits for each instruction, one for its reads and one for its writes. So lifetimes
have holes, each unit of a tuple has its own, and a conflict is one `&`.
"""

from collections.abc import Callable, Mapping, Sequence

import attrs

from gemmforge.errors import Refusal
from gemmforge.machine.liveness import live_out
from gemmforge.machine.program import File, Program, Register


@attrs.frozen
class Budget:
    """A limit on several files together, each counted in whole granules."""

    files: tuple[File, ...]
    total: int
    granule: int = 1

    def room(self, file: File, used: Mapping[File, int]) -> int:
        """How many registers `file` may have, given what the others use."""
        if file not in self.files:
            return file.count
        others = sum(-(-used.get(other, 0) // self.granule) for other in self.files if other is not file)
        return min(file.count, self.total - others * self.granule)


def lifetimes(program: Program) -> list[int]:
    """The lifetime of each virtual unit."""
    lives = [0] * len(program.owners)
    position = 0
    for block, live in live_out(program).items():
        instructions = list(block)
        start = position
        position += 2 * len(instructions) + 2
        ends = dict.fromkeys(live, 1 << position)
        now = position - 2
        for instruction in reversed(instructions):
            now -= 2
            written = 1 << (now if instruction.pipe.early_write else now + 1)
            after = 4 << now
            for unit in instruction.writes:
                lives[unit] |= ends.pop(unit, after) - written
            read = 2 << now
            for unit in instruction.reads:
                if unit not in ends:
                    ends[unit] = read
        first = 1 << start
        for unit, end in ends.items():
            lives[unit] |= end - first
    return lives


def allocate(
    program: Program, budgets: Sequence[Budget] = (), suits: Callable[[Register, int], bool] | None = None
) -> dict[File, int]:
    """Places every register, rewrites the instructions to physical units, and returns how much of each file is used.

    `suits` can rule out an index for a register, by the places of the registers before it: that is how banks are kept
    apart. A refusal leaves the instructions as they were, so that they can be scheduled again.
    """
    lives = lifetimes(program)
    wanted = {
        register: masks
        for register in dict.fromkeys(program.owners)
        if register.files and any(masks := lives[register.units[0] : register.units[-1] + 1])
    }
    taken = {file: [0] * file.count for register in wanted for file in register.files}
    used = dict.fromkeys(taken, 0)

    def hardest_first(register: Register) -> tuple[bool, int, int, int]:
        # Long lives go first and pack densely. The rest go by size and then in order of birth, which colours
        # intervals of one size with the fewest registers.
        life = wanted[register][0] or max(wanted[register])
        return not register.pinned, -(life.bit_count() >> 9).bit_length(), -register.size, (life & -life).bit_length()

    for register in wanted:
        register.file = register.file if register.pinned else None
    for register in sorted(wanted, key=hardest_first):
        masks = wanted[register]
        if not register.pinned:
            register.file, register.index = _first_fit(register, masks, taken, used, budgets, suits)
        file, index = register.place
        for offset, mask in enumerate(masks):
            taken[file][index + offset] |= mask
        used[file] = max(used[file], index + register.size)

    physical = {
        unit: register.place[0].first_unit + register.index + offset
        for register in wanted
        for offset, unit in enumerate(register.units)
    }
    for block in program.blocks:
        for instruction in block:
            instruction.reads = [physical[unit] for unit in instruction.reads if unit in physical]
            instruction.writes = [physical[unit] for unit in instruction.writes if unit in physical]
    return used


def _first_fit(
    register: Register,
    masks: list[int],
    taken: Mapping[File, list[int]],
    used: Mapping[File, int],
    budgets: Sequence[Budget],
    suits: Callable[[Register, int], bool] | None,
) -> tuple[File, int]:
    first = masks[0]
    for file in register.files:
        room = min((budget.room(file, used) for budget in budgets), default=file.count)
        slots = taken[file]
        for index in range(0, room - register.size + 1, register.alignment):
            if slots[index] & first or any(slots[index + i] & mask for i, mask in enumerate(masks)):
                continue
            if suits is None or suits(register, index):
                return file, index
    names = " or ".join(file.name for file in register.files)
    raise Refusal(f"it runs out of {names} registers; a smaller tile or less prefetch needs fewer")
