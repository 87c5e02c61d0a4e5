"""RDNA4 5.7: once a VALU instruction has read an SGPR pair, a later write to it needs `s_wait_alu` before it is read.

As LLVM has it, a memory instruction ends all such hazards, and a SALU read ends those that the VALU opened.
"""

import operator
from collections.abc import Iterator

from gemmforge_amd_common.listing.instruction import Unit
from gemmforge_amd_common.listing.operands import NULL, VCC_BITS, name_first
from gemmforge_amd_common.listing.program import Descriptor, Program

_SGPRS = (1 << NULL) - 1
_EVEN = _SGPRS // 3

State = tuple[int, ...]  # the pairs that a VALU has read; what the SALU has written of them; what the VALU has


def check(program: Program, descriptor: Descriptor) -> Iterator[tuple[int, str]]:
    findings: dict[int, str] = {}

    def transfer(span: range, state: State) -> State:
        tracked, by_salu, by_valu = state
        for at in span:
            instruction = program.code[at]
            unit, reads = instruction.unit, instruction.reads & _SGPRS
            if unit is Unit.VMEM or unit is Unit.SMEM:
                by_salu = by_valu = 0
            elif instruction.name == "s_wait_alu":
                for field, cleared in (("va_sdst", _SGPRS ^ VCC_BITS), ("va_vcc", VCC_BITS)):
                    by_valu &= ~(cleared * (field in instruction.drained))
                by_salu *= "sa_sdst" not in instruction.drained
            elif unit is not Unit.LDS:
                vector = unit is Unit.VALU or unit is Unit.MATRIX
                if not vector and reads & tracked:
                    by_valu &= (VCC_BITS if reads & tracked & ~VCC_BITS else _SGPRS) & ~(
                        VCC_BITS * bool(reads & VCC_BITS)
                    )
                if early := reads & (by_salu | by_valu):
                    field = "sa_sdst" if early & by_salu else "va_vcc" if early & VCC_BITS else "va_sdst"
                    findings[at] = f"hazard on {name_first(early, False)}: it needs `s_wait_alu` on {field}"
                if vector:
                    tracked |= ((reads | reads >> 1) & _EVEN) * 3
                if written := instruction.writes & tracked:
                    stale = ~VCC_BITS if written & VCC_BITS else -1
                    by_salu, by_valu = by_salu & stale | written * (not vector), by_valu & stale | written * vector
        return tracked, by_salu, by_valu

    if program.chip.family == "rdna4":
        initial: State = (0, 0, 0)
        program.flow(descriptor.name, initial, transfer, lambda a, b: tuple(map(operator.or_, a, b)))
    yield from findings.items()
