"""Writes instructions into a program, staging the operands that their encodings cannot hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gemmforge.machine.program import Block, Instruction, Operand, Register
from gemmforge.machine.writing import Item, Writer
from gemmforge_amd_common.isa import EXEC, M0, OPCODES, SCC, SGPR, SPECIAL, VGPR, Dialect, Kind, is_inline

Source = Register | int  # an integer is 32 bits, whatever type they stand for


def is_vector(source: Operand) -> bool:
    return isinstance(source, Register) and source.files[0].first_unit >= VGPR.first_unit


class Code(Writer):
    label_prefix = ".L"

    def __init__(self, name: str, dialect: Dialect, sink: Callable[[], list[Item]]) -> None:
        super().__init__(name, sink)
        self.dialect = dialect
        self.special = [self.program.pinned(SPECIAL, place) for place in (SCC, M0, EXEC)]

    def vgpr(self, size: int = 1) -> Register:
        return self.program.register((VGPR,), size, size)

    def sgpr(self, size: int = 1) -> Register:
        return self.program.register((SGPR,), size, size)

    def mask(self) -> Register:
        return self.sgpr(self.dialect.mask_size)

    def branch(self, instruction: Instruction) -> tuple[Block, bool] | None:
        target = self.labels.get(instruction.operands[0]) if instruction.operands else None
        return (target, instruction.name != "s_branch") if target else None

    def emit(
        self,
        name: str,
        *operands: Operand,
        modifiers: str = "",
        reads: Sequence[int] = (),
        writes: Sequence[int] = (),
    ) -> Instruction:
        """Appends an instruction of the table; `reads` and `writes` add units that its operands do not name."""
        opcode = OPCODES[name]
        results, sources = operands[: opcode.results], list(operands[opcode.results :])
        if opcode.kind is Kind.SCALAR:
            self._one_literal(sources)
        elif opcode.kind in (Kind.VECTOR, Kind.TRANSCENDENTAL):
            if opcode.swapped and not is_vector(sources[1]) and is_vector(sources[0]):
                name, sources = opcode.swapped, sources[::-1]
            self._fit_scalars(sources, opcode.short and all(map(is_vector, sources[1:])))
        instruction = Instruction(
            name,
            self.dialect.pipes[opcode.kind],
            (*results, *sources),
            [*_units(sources), *reads, *(self.special[place].units[0] for place in opcode.reads)],
            [*_units(results), *writes, *(self.special[place].units[0] for place in opcode.writes)],
            modifiers,
            effect=not opcode.results and not opcode.writes,
        )
        self.sink().append(instruction)
        return instruction

    def vector(self, name: str, *sources: Source) -> Register:
        """The result of an instruction, in a new VGPR."""
        result = self.vgpr()
        self.emit(name, result, *sources)
        return result

    def scalar(self, name: str, *sources: Source) -> Register:
        """The result of an instruction, in a new SGPR."""
        result = self.sgpr()
        self.emit(name, result, *sources)
        return result

    def compare(self, test: str, left: Source, right: Source) -> Register:
        """The mask of the lanes that pass `v_cmp_<test>`."""
        result = self.mask()
        self.emit(f"v_cmp_{test}", result, left, right)
        return result

    def in_vgpr(self, source: Source) -> Register:
        return source if isinstance(source, Register) and is_vector(source) else self.vector("v_mov_b32", source)

    def copy(self, target: Register, words: Sequence[Source]) -> Register:
        """Fills a tuple of either kind, word by word."""
        for part, word in zip(target, words, strict=True):
            self.emit("v_mov_b32" if is_vector(target) else "s_mov_b32", part, word)
        return target

    def _one_literal(self, sources: list[Operand]) -> None:
        literals = [i for i, source in enumerate(sources) if isinstance(source, int) and not is_inline(source)]
        for i in literals[1:]:
            sources[i] = self._staged("s_mov_b32", self.sgpr(), sources[i])

    def _fit_scalars(self, sources: list[Operand], short: bool) -> None:
        """Keeps within the scalar values that one vector instruction can read (CDNA 4 ISA, 6.2.1)."""
        room, takes_literal = self.dialect.scalar_sources, short or self.dialect.long_literals
        for i, source in reversed(list(enumerate(sources))):  # a lane mask comes last, and cannot move to a VGPR
            if is_vector(source) or (isinstance(source, int) and is_inline(source)):
                continue
            if not room:
                sources[i] = self._staged("v_mov_b32", self.vgpr(), source)
                continue
            room -= 1
            if isinstance(source, int):
                sources[i] = source if takes_literal else self._staged("s_mov_b32", self.sgpr(), source)
                takes_literal = False

    def _staged(self, move: str, register: Register, source: Operand) -> Register:
        self.emit(move, register, source)
        return register


def _units(operands: Sequence[Operand]) -> list[int]:
    return [unit for operand in operands if isinstance(operand, Register) for unit in operand.units]
