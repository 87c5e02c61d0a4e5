"""The wait states that CDNA leaves to software (CDNA 4 ISA, 4.5 and 7.6, with the values that LLVM 22 inserts)."""

import attrs

from gemmforge.machine.program import Instruction, Program
from gemmforge_amd_common.isa import M0, SPECIAL, VGPR, Kind, holds, kind_of, on_matrix_unit

_VALU = (Kind.VECTOR, Kind.TRANSCENDENTAL)
_VECTOR_MEMORY = (Kind.LOAD, Kind.STORE)
_CYCLES_PER_PASS = 4
_DOUBLE_RESULT, _DOUBLE_OVERLAP = 18, 9  # the least wait states after an f64 MFMA
_DOT_RESULT = 3


@attrs.frozen
class Hazards:
    """One chip's rules. Those of a matrix instruction are its passes plus a margin."""

    result_margin: int  # its result, then any use but as the next one's accumulator
    overlap_margin: int  # its result, then an accumulator that overlaps it in part
    forwarding: bool  # gfx942 and later forward results, which adds rules between vector instructions
    window: int = 20

    def after_write(self, first: Instruction, second: Instruction, unit: int) -> int:
        producer, consumer = kind_of(first), kind_of(second)
        if on_matrix_unit(first):
            passes, double = first.pipe.interval // _CYCLES_PER_PASS, first.name.endswith("f64")
            if not on_matrix_unit(second) or any(holds(factor, unit) for factor in second.operands[1:3]):
                return max(passes + self.result_margin, _DOUBLE_RESULT * double)
            chained = first.name == second.name and first.writes == second.writes
            return 0 if chained else max(passes + self.overlap_margin, _DOUBLE_OVERLAP * double)
        if first.name.startswith("v_dot"):
            chained = first.name == second.name and not any(holds(factor, unit) for factor in second.operands[1:3])
            return 0 if chained else _DOT_RESULT
        if unit not in second.reads:
            return 0
        if producer is Kind.SCALAR:
            return int(unit == SPECIAL.first_unit + M0)
        if producer not in _VALU:
            return 0
        if unit < VGPR.first_unit:
            return 5 if consumer in _VECTOR_MEMORY else 2 * (self.forwarding and consumer in _VALU)
        if on_matrix_unit(second):
            return 2
        slow = second.name == "v_readfirstlane_b32" or (producer is Kind.TRANSCENDENTAL and consumer in _VALU)
        return int(self.forwarding and slow)

    def after_read(self, first: Instruction, second: Instruction, unit: int) -> int:
        if on_matrix_unit(first):
            overwrites_accumulator = not on_matrix_unit(second) and holds(first.operands[3], unit)
            return first.pipe.interval // _CYCLES_PER_PASS - 1 if overwrites_accumulator else 0
        wide_store = kind_of(first) is Kind.STORE and first.name.endswith("x4")
        if wide_store and unit >= VGPR.first_unit and (on_matrix_unit(second) or kind_of(second) in _VALU):
            return 1 + self.forwarding
        return 0


def break_clauses(program: Program, nop: Instruction) -> None:
    """With XNACK on, a page fault replays a run of memory instructions, so none may write the source of another."""
    for block in program.blocks:
        result: list[Instruction] = []
        sources: set[int] = set()
        for instruction in block.instructions:
            if kind_of(instruction) not in (*_VECTOR_MEMORY, Kind.SCALAR_LOAD):
                sources = set()
            elif sources.isdisjoint(instruction.writes):
                sources.update(instruction.reads)
            else:
                result.append(nop)
                sources = set(instruction.reads)
            result.append(instruction)
        block.instructions = result
