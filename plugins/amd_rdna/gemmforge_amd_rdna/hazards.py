"""What the wave32 chips leave to software, beyond counted waits: WMMA spacing, and waits that drain a whole unit."""

import re
from collections.abc import Callable, Iterable, Iterator

import attrs

from gemmforge.machine.hazards import pad_hazards
from gemmforge.machine.program import Block, Instruction, Program
from gemmforge_amd_common.isa import EXEC, SPECIAL, Kind, holds, kind_of, on_matrix_unit
from gemmforge_amd_rdna.dialects import CONTROL

_VECTOR_MEMORY = (Kind.LOAD, Kind.STORE, Kind.PREFETCH)
_MEMORY = (*_VECTOR_MEMORY, Kind.SCALAR_LOAD)


def is_valu(instruction: Instruction) -> bool:
    return instruction.name.startswith("v_") or kind_of(instruction) is Kind.VECTOR


@attrs.frozen
class Drain:
    """A wait that must lie between an instruction that `exposes` a unit and a later one that `touches` it."""

    wait: str
    exposes: Callable[[Instruction], Iterable[int]]
    touches: Callable[[Instruction], Iterable[int]]
    ends: Callable[[Instruction], bool] = lambda instruction: False  # as the wait would

    def insert(self, program: Program) -> None:
        name, _, operand = self.wait.partition(" ")
        wait, successors = Instruction(name, CONTROL, [operand]), program.successors()
        entering: dict[Block, set[int]] = {block: set() for block in program.blocks}
        waited: dict[Block, list[Instruction]] = {}
        stale = dict.fromkeys(reversed(program.blocks))
        while stale:
            block, _ = stale.popitem()
            exposed, waited[block] = set(entering[block]), []
            for instruction in block:
                if exposed and self.ends(instruction):
                    exposed.clear()
                if exposed and not exposed.isdisjoint(self.touches(instruction)):
                    waited[block].append(wait)
                    exposed.clear()
                exposed.update(self.exposes(instruction))
                waited[block] += [instruction] * (instruction is not block.branch)
            for successor in successors[block]:
                if not exposed <= entering[successor]:
                    entering[successor] |= exposed
                    stale[successor] = None
        for block, instructions in waited.items():
            block.instructions = instructions


def _transcendental_results(program: Program) -> Iterator[Drain]:
    """An erratum of gfx1100 to gfx1103, which LLVM covers the same way."""
    yield Drain(
        "s_waitcnt_depctr 0xfff",
        lambda each: each.writes if kind_of(each) is Kind.TRANSCENDENTAL else (),
        lambda each: each.reads if is_valu(each) else (),
    )


def _scalar_forwarding(program: Program) -> Iterator[Drain]:
    """RDNA4 ISA, 5.7: a write to an SGPR pair that the VALU has ever read is not forwarded."""
    reads = (each.reads for block in program.blocks for each in block if is_valu(each))
    pairs = {unit // 2 for units in reads for unit in units if unit < SPECIAL.first_unit}

    def drain(wait: str, by_valu: bool) -> Drain:
        return Drain(
            wait,
            lambda each: [
                unit
                for unit in each.writes
                if unit // 2 in pairs and is_valu(each) == by_valu and kind_of(each) not in _MEMORY
            ],
            lambda each: each.reads,
            lambda each: kind_of(each) in (Kind.LOAD, Kind.STORE, Kind.SCALAR_LOAD),
        )

    yield drain("s_wait_alu 0xfffe", by_valu=False)
    yield drain("s_wait_alu 0xf1ff", by_valu=True)


def _replayed_sources(program: Program) -> Iterator[Drain]:
    """CDNA5 ISA, 5.7: an access may be replayed until xcnt has counted it, so its sources and EXEC must last.

    The hardware orders other accesses behind it, and the tensor data mover retries by itself (10.11.6).
    """
    yield Drain(
        "s_wait_xcnt 0",
        lambda each: (*each.reads, SPECIAL.first_unit + EXEC) if kind_of(each) in _MEMORY else (),
        lambda each: () if kind_of(each) in _MEMORY else each.writes,
    )


@attrs.frozen
class Hazards:
    """One chip's rules (RDNA3 ISA, 7.9, with LLVM 22's values for gfx1250). Only VALU instructions are wait states."""

    drains: tuple[Callable[[Program], Iterable[Drain]], ...] = ()
    overlap: int = 0  # VALU instructions that can issue while a WMMA still uses its registers
    splits_waits: bool = False
    opening: tuple[str, ...] = ()  # what every function starts with
    opening_sgprs: int = 0

    @property
    def window(self) -> int:
        return 2 * self.overlap + 1

    def cover(self, program: Program) -> None:
        """Runs after the counted waits are in."""
        pad_hazards(program, self, lambda count: [Instruction("v_nop", CONTROL)] * count, is_valu)
        for drain in [drain for rule in self.drains for drain in rule(program)]:
            drain.insert(program)
        if self.splits_waits:
            split_waits(program)
        program.blocks[0].instructions[:0] = [Instruction(text, CONTROL) for text in self.opening]

    def after_write(self, first: Instruction, second: Instruction, unit: int) -> int:
        if not on_matrix_unit(first):
            return int(self.overlap > 0 and kind_of(first) is Kind.TRANSCENDENTAL)
        if not on_matrix_unit(second):
            return self._overlap(first)
        return (self._overlap(first) + 1) * _is_factor(second, unit)

    def after_read(self, first: Instruction, second: Instruction, unit: int) -> int:
        if not on_matrix_unit(first):
            return int(self.overlap > 0 and kind_of(first) is Kind.TRANSCENDENTAL)
        return self._overlap(first) * (not on_matrix_unit(second) and _is_factor(first, unit))

    def _overlap(self, wmma: Instruction) -> int:
        slow = wmma.name.endswith("iu8") or re.search("FMT_[FB][PF]8", wmma.modifiers)
        return self.overlap * (2 if slow else 1)


def _is_factor(wmma: Instruction, unit: int) -> bool:
    return any(holds(factor, unit) for factor in (*wmma.operands[1:3], *wmma.operands[4:]))


def split_waits(program: Program) -> None:
    """gfx12 waits for each counter with an instruction of its own, and takes two to pass a barrier.

    Between those a wave goes on with its arithmetic, which no other wave can see.
    """

    def split(instruction: Instruction) -> list[Instruction]:
        if instruction.name == "s_barrier":
            return [Instruction(f"s_barrier_{half}", CONTROL, [-1]) for half in ("signal", "wait")]
        if instruction.name == "s_waitcnt":
            counts = re.findall(r"(\w+)\((\d+)\)", instruction.modifiers)
            return [Instruction(f"s_wait_{counter}", CONTROL, [int(count)]) for counter, count in counts]
        return [instruction]

    for block in program.blocks:
        parts = block.instructions = [part for instruction in block.instructions for part in split(instruction)]
        for at in range(len(parts) - 1):
            if parts[at].name == "s_barrier_wait" and (is_valu(parts[at + 1]) or kind_of(parts[at + 1]) is Kind.SCALAR):
                parts[at : at + 2] = parts[at + 1], parts[at]


RDNA35 = Hazards()
RDNA3 = Hazards((_transcendental_results,))
RDNA4 = Hazards((_scalar_forwarding,), splits_waits=True)
REPLAYING = Hazards(
    (_replayed_sources,),
    overlap=4,
    splits_waits=True,
    # As LLVM starts a kernel: several accesses may be in replay, and an erratum wants exactly the rest.
    opening=(
        "s_setreg_imm32_b32 hwreg(HW_REG_WAVE_MODE, 25, 1), 1",
        "s_mov_b64 s[64:65], 0",
        "v_nop",
        "global_prefetch_b8 v0, s[64:65] scope:SCOPE_SE",
    ),
    opening_sgprs=66,
)
