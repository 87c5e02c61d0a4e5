"""Checkers that derive the scoreboard and the rules of operands and messages afresh from a finished zebin."""

from functools import lru_cache

from gemmforge.errors import CheckFailed
from gemmforge_intel_xe.checks import declared, regions, scoreboard, units
from gemmforge_intel_xe.reader.zebin import Kernel, read


@lru_cache(maxsize=64)
def findings(kernel: Kernel) -> tuple[str, ...]:
    if wrong := [f"{kernel.name}: {message}" for message in declared.header(kernel)]:
        return tuple(wrong)
    try:
        instructions = kernel.instructions
    except CheckFailed as finding:
        return (str(finding),)
    found = {*declared.check(kernel), *scoreboard.check(kernel)}
    for at, instruction in instructions.items():
        rules = units if instruction.message or instruction.is_dpas else regions
        found.update((at, message) for message in rules.check(instruction, kernel.chip))
    return tuple(str(kernel.finding(at, message)) for at, message in sorted(found)[:20])


def check(binary: bytes, assembly: str = "") -> list[str]:
    """The first findings in each kernel of a zebin; none if all is well. They quote `assembly`, if there is one."""
    try:
        kernels = read(binary, assembly)
    except CheckFailed as finding:
        return [str(finding)]
    return [finding for kernel in kernels.values() for finding in findings(kernel)]
