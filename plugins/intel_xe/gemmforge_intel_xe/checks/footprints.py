"""The bytes of a thread's registers that an instruction reads and writes, as the bits of an integer."""

from functools import lru_cache

from gemmforge_intel_xe.reader.chips import Chip
from gemmforge_intel_xe.reader.instruction import FILES, Instruction, Operand

ARCHITECTURE = (1 << FILES["r"]) - 1


def _span(operand: Operand, size: int) -> int:
    return (1 << size) - 1 << operand.start if operand.stored else 0


@lru_cache(maxsize=1 << 13)
def _region(operand: Operand) -> int:
    if not operand.stored:
        return 0
    return sum((1 << operand.size) - 1 << offset - operand.start for offset in set(operand.offsets)) << operand.start


@lru_cache(maxsize=1 << 13)
def footprint(instruction: Instruction, chip: Chip) -> tuple[int, int]:
    """What it reads and what it writes, of the operands that it names."""
    if not instruction.destination:
        return 0, 0
    if instruction.message:
        masks = list(map(_span, instruction.operands, (chip.grf * length for length in instruction.message.lengths)))
    elif instruction.is_dpas:
        masks = list(map(_span, instruction.operands, instruction.spans(chip.grf)))
    else:
        masks = list(map(_region, instruction.operands))
    reads = 0
    for mask in masks[1:]:
        reads |= mask
    return reads, masks[0]


def registers(instruction: Instruction, chip: Chip) -> int:
    """The whole registers that an arithmetic instruction fetches."""
    starts = {at - at % chip.grf for each in instruction.sources if each.file == "r" for at in each.offsets}
    return sum((1 << chip.grf) - 1 << start for start in starts)


def name(mask: int, chip: Chip) -> str:
    """The first register that a mask touches."""
    offset = (mask & -mask).bit_length() - 1
    file = max((file for file in FILES if FILES[file] <= offset), key=FILES.__getitem__)
    return f"{file}{(offset - FILES[file]) // (4 if file == 'f' else chip.grf)}"
