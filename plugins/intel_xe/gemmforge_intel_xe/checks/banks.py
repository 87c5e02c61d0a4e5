"""Counts bank conflicts on DPAS, which cost time and never a wrong result."""

from gemmforge_intel_xe.checks.scoreboard import is_dummy
from gemmforge_intel_xe.reader.chips import Chip
from gemmforge_intel_xe.reader.instruction import Instruction


def conflicts(instruction: Instruction, chip: Chip) -> int:
    """Pairs of a DPAS's sources that start in one bank of one bundle; for src0 and src1, in either bank of it."""
    if not instruction.is_dpas or is_dummy(instruction):
        return 0
    addend, right, left = (
        (each.register(chip.grf) >> chip.bank_bit) % (2 * chip.bundles) for each in instruction.sources
    )
    return (right == left) + instruction.sources[0].stored * ((addend == left) + (addend >> 1 == right >> 1))
