"""Counts bank conflicts on DPAS, which cost time and never a wrong result."""

from gemmforge_intel_xe.checks.scoreboard import is_dummy
from gemmforge_intel_xe.reader.chips import Chip
from gemmforge_intel_xe.reader.instruction import Instruction


def conflicts(instruction: Instruction, chip: Chip) -> int:
    """Pairs of a DPAS's sources that start in the same bank of the same bundle."""
    if not instruction.is_dpas or is_dummy(instruction):
        return 0
    places = [
        (each.register(chip.grf) >> chip.bank_bit) % (2 * chip.bundles) for each in instruction.sources if each.stored
    ]
    return sum(place == other for n, place in enumerate(places) for other in places[:n])
