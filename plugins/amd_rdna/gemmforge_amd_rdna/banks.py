"""gfx1250's 1,024 VGPRs: four banks of 256, of which a mode picks one for each operand (CDNA5 ISA, 3.3.2.3)."""

import operator

from gemmforge.machine.program import File, Instruction, Program, Register
from gemmforge_amd_common.context import READS
from gemmforge_amd_common.isa import OPCODES, VGPR
from gemmforge_amd_rdna.dialects import CONTROL

BANKS = (VGPR, *(File(VGPR.name, VGPR.count, VGPR.first_unit + bank * VGPR.count) for bank in (1, 2, 3)))
FIRST_BANK_SUMS = VGPR.count // 2  # accumulators up to this many share the first bank, which saves all switches
_BURST = 32  # registers, whose reads fit LDS's queue
_NOTICE = 20  # instructions before its first use by which a read must have left
_SIDES = (operator.attrgetter("reads"), operator.attrgetter("writes"))
_RESULT = 3  # its field in the mode; those of the sources are 0 to 2


def _needs(instruction: Instruction) -> tuple[int, int]:
    """The bits of the mode that matter to an instruction, and their values."""
    opcode = OPCODES.get(instruction.name)
    results = opcode.results if opcode and not instruction.name.startswith("buffer_store") else 1
    mask = mode = 0
    for position, operand in enumerate(instruction.operands[:4]):  # a WMMA's scales ignore the mode (7.12.6)
        if isinstance(operand, Register) and operand.place[0] in BANKS:
            shift = 2 * (_RESULT if position < results else position - results)
            mask, mode = mask | 3 << shift, mode | BANKS.index(operand.place[0]) << shift
    return mask, mode


def gather_reads(program: Program) -> None:
    """Holds LDS reads and prefetches back until there is a burst of them, since each burst takes two switches."""
    for block in program.blocks:
        result: list[Instruction] = []
        held: list[Instruction] = []
        for index, instruction in enumerate(block.instructions):
            if instruction.joins == READS or instruction.name == "global_prefetch_b8":
                held.append(instruction)
                continue
            if held:
                reads, writes = ({unit for each in held for unit in side(each)} for side in _SIDES)
                needed = any(not writes.isdisjoint(each.reads) for each in block.instructions[index : index + _NOTICE])
                blocked = instruction.awaits or not (reads | writes).isdisjoint(instruction.writes)
                if needed or blocked or len(writes) >= _BURST:
                    result += _by_bank(held)
                    held = []
            result.append(instruction)
        block.instructions = result + _by_bank(held)


def _by_bank(burst: list[Instruction]) -> list[Instruction]:
    """Those that need one mode side by side, unless one overwrites what another uses."""
    written = [unit for each in burst for unit in each.writes]
    apart = len({*written}) == len(written) and all({*written}.isdisjoint(each.reads) for each in burst)
    return sorted(burst, key=lambda each: _needs(each)[1]) if apart else burst


def switch_banks(program: Program) -> None:
    """Each switch serves as many of the following instructions as it can. Where paths part or meet, the mode is 0."""
    targets, mode = {block.target for block in program.blocks}, 0
    for block, following in zip(program.blocks, (*program.blocks[1:], None), strict=True):
        needs = [_needs(instruction) for instruction in block.instructions]
        needs.append((0xFF * (block.branch is not None or following in targets), 0))
        result = []
        for index, (mask, wanted) in enumerate(needs):
            if mode & mask != wanted:
                for later in range(index + 1, len(needs)):
                    if (needs[later][1] ^ wanted) & needs[later][0] & mask:
                        break
                    mask, wanted = mask | needs[later][0], wanted | needs[later][1]
                # The upper byte tells the trap handler which mode this one replaces.
                result.append(Instruction("s_set_vgpr_msb", CONTROL, [mode << 8 | wanted]))
                mode = wanted
            result += block.instructions[index : index + 1]
        block.instructions = result
