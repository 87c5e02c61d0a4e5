"""Checks the register allocation: declared counts, tuple alignment, and reads of registers that nothing wrote."""

import operator
from collections.abc import Iterator

from gemmforge_amd_common.listing.instruction import Instruction, Unit
from gemmforge_amd_common.listing.operands import EXEC_BITS, SCALARS, TTMP, VCC, VCC_BITS, name_first
from gemmforge_amd_common.listing.program import Descriptor, Program


def check(program: Program, descriptor: Descriptor) -> Iterator[tuple[int, str]]:
    chip, code = program.chip, program.code
    declared = (
        descriptor.vector_registers << SCALARS | (1 << descriptor["next_free_sgpr"]) - 1 | (1 << SCALARS) - (1 << VCC)
    )
    if chip.cdna and not descriptor["reserve_vcc"]:
        declared &= ~VCC_BITS
    undeclared = ~declared
    writes = {start: _writes(code, span) for start, (span, _) in program.blocks.items()}
    # A register counts as written if any path writes it: paths whose branches contradict each other look possible here.
    entries = program.flow(
        descriptor.name, _initialised(descriptor), lambda span, old: old | writes[span.start], operator.or_
    )
    for start, written in entries.items():
        for at in program.blocks[start].span:
            instruction = code[at]
            if beyond := (instruction.reads | instruction.writes) & undeclared:
                yield at, f"{name_first(beyond, chip.cdna)} is beyond the declared registers"
            if instruction.reads & written != instruction.reads and (unwritten := _unwritten(instruction, written)):
                yield at, f"{name_first(unwritten, chip.cdna)} is read before anything writes it"
            written |= instruction.writes
            for each in instruction.outputs + instruction.inputs:
                if each.size > 1:
                    alignment = (2 if each.size == 2 else 4) if each.kind == "s" else 1 + chip.aligned_tuples
                    if each.first % alignment and "tr_b6" not in instruction.text:
                        yield at, f"the tuple at {name_first(each.bits, chip.cdna)} must be aligned to {alignment}"


def _writes(code: list[Instruction], span: range) -> int:
    written = 0
    for at in span:
        written |= code[at].writes
    return written


def _initialised(descriptor: Descriptor) -> int:
    scalars = [*range(descriptor.user_sgprs["preload"].stop), *descriptor.id_sgprs.values()]
    if descriptor.chip.generation == 12:
        scalars += range(TTMP + 6, TTMP + 10)
    return sum(1 << number for number in scalars) | EXEC_BITS | 1 << SCALARS


def _unwritten(instruction: Instruction, written: int) -> int:
    """An ALU instruction may take a pair of which it needs one half, as LLVM's code does."""
    if instruction.unit in (Unit.VALU, Unit.SALU):
        return next((each.bits for each in instruction.inputs if each.bits and not each.bits & written), 0)
    return instruction.reads & ~written
