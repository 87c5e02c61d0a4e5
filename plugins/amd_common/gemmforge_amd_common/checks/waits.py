"""Checks, over the control-flow graph, that a wait covers each use of a register that a load has yet to write.

For each counter, the state lists the registers in flight by age: entry n belongs to an operation with n younger ones.
A wait for n keeps the first n entries. Where paths meet, each register takes its youngest age.
What a load into LDS must wait for depends on addresses, so the emulator checks that.
"""

from collections.abc import Iterator
from itertools import zip_longest

from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.instruction import Instruction, Unit
from gemmforge_amd_common.listing.operands import EXEC, name_first
from gemmforge_amd_common.listing.program import Descriptor, Program

Ages = dict[str, tuple[int, ...]]

# gfx1250 may replay an access until xcnt has counted it, so the "replay" counter holds sources, and these marks.
_SCALAR, _STORE = 1 << 2048, 1 << 2049


def check(program: Program, descriptor: Descriptor) -> Iterator[tuple[int, str]]:
    findings: dict[int, str] = {}  # states only grow, so what is found on the way to the fixed point stands
    initial: Ages = {}
    program.flow(descriptor.name, initial, lambda span, ages: _transfer(program, span, ages, findings), _join)
    yield from findings.items()


def _join(one: Ages, other: Ages) -> Ages:
    joined = {}
    for counter in one.keys() | other.keys():
        younger, entries = 0, []
        for a, b in zip_longest(one.get(counter, ()), other.get(counter, ()), fillvalue=0):
            entries.append((a | b) & ~younger)
            younger |= a | b
        while entries and not entries[-1]:
            entries.pop()
        if entries:
            joined[counter] = tuple(entries)
    return joined


def _union(entries: tuple[int, ...]) -> int:
    bits = 0
    for each in entries:
        bits |= each
    return bits


def _transfer(program: Program, span: range, before: Ages, findings: dict[int, str]) -> Ages:
    chip, code, ages = program.chip, program.code, dict(before)
    replays = chip.family == "cdna5"
    busy = _union(sum(ages.values(), ()))
    for at in span:
        instruction = code[at]
        if instruction.waits:
            _wait(ages, instruction, chip)
            busy = _union(sum(ages.values(), ()))
            continue
        if replays and instruction.counter in ("load", "store", "scalar"):
            _note_sources(ages, instruction)
        elif replays and instruction.name == "s_set_vgpr_msb":  # it drains xcnt, which LLVM's code relies on
            ages.pop("replay", None)
        if (instruction.reads | instruction.writes) & busy and (finding := _conflict(ages, instruction, chip)):
            findings[at] = finding
        if counter := instruction.counter:
            if instruction.writes or counter in ages:
                ages[counter] = (instruction.writes, *ages.get(counter, ()))
            busy |= instruction.writes | ages.get("replay", (0,))[0]
    return ages


def _note_sources(ages: Ages, instruction: Instruction) -> None:
    """As LLVM has it: the hardware drains xcnt between a scalar and a vector access, in either order."""
    scalar, older = instruction.unit is Unit.SMEM, ages.get("replay", ())
    if bool(_union(older) & _SCALAR) != scalar:
        older = ()
    marks = _SCALAR if scalar else 1 << EXEC | _STORE * (instruction.counter != "load")
    ages["replay"] = (instruction.reads | marks, *older)


def _wait(ages: Ages, instruction: Instruction, chip: Chip) -> None:
    def keep(counter: str, count: int) -> None:
        if any(kept := ages.pop(counter, ())[:count]):
            ages[counter] = kept

    for counter, count in instruction.waits:
        marks = _union(ages.get("replay", ()))
        shares_scalar = counter == "scalar" or (counter == "lds" and chip.generation < 12)
        if count and ((shares_scalar and "scalar" in ages) or (counter == "replay" and marks & _SCALAR)):
            continue  # scalar loads return in any order
        keep(counter, count)
        if (counter == "scalar" and marks & _SCALAR) or (counter == "load" and not marks & (_SCALAR | _STORE)):
            keep("replay", count)


def _conflict(ages: Ages, instruction: Instruction, chip: Chip) -> str | None:
    for counter, entries in ages.items():
        if counter == "replay":
            if instruction.unit not in (Unit.VMEM, Unit.SMEM) and (early := _union(entries) & instruction.writes):
                return f"{name_first(early, False)} is overwritten while an access that reads it may be replayed (xcnt)"
            continue
        ordered = counter == instruction.counter and counter in chip.ordered_writers
        if early := _union(entries) & (instruction.reads if ordered else instruction.reads | instruction.writes):
            return f"{name_first(early, chip.cdna)} may still be in flight: no wait on the {counter} counter covers it"
    return None
