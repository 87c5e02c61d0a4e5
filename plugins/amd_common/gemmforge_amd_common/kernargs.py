"""A function's arguments, as its code asks for them: the first stay in SGPRs, and the rest are loaded at each use."""

from __future__ import annotations

from gemmforge.core.expr import Expr
from gemmforge.core.launch import Argument, argument_places
from gemmforge.core.types import DType
from gemmforge.machine.program import Instruction, Program, Register
from gemmforge_amd_common.code import Code
from gemmforge_amd_common.isa import SGPR

_POINTER = 0  # its first SGPR, as the kernel descriptor enables it
FIRST, _KEPT = 4, 36  # the first SGPR that holds arguments, and how many do
_TOGETHER = 8  # words of the others that are in flight at once


class Kernargs:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.arguments: list[Argument] = []
        self.kept = _KEPT  # a function that is short of SGPRs may keep fewer: an even number
        self._pointer = code.program.pinned(SGPR, _POINTER, 2)
        self._registers = code.program.pinned(SGPR, FIRST, _KEPT)
        self._places: dict[Expr | str, range] = {}  # words
        self.passing: set[str] = set()  # the variables of those that are not kept

    def integer(self, value: Expr) -> Register:
        """One that the host computes."""
        register = self._read(value, Argument.integer(value, len(self.arguments)))
        if not register.root.pinned:
            self.passing |= value.variables
        return register

    def scale(self, name: str, dtype: DType) -> Register:
        return self._read(name, Argument(name, dtype.name, name))  # type: ignore[arg-type]

    def _read(self, key: Expr | str, argument: Argument) -> Register:
        if key not in self._places:
            self.arguments.append(argument)
            *_, (offset, size) = argument_places(self.arguments)
            self._places[key] = range(offset // 4, (offset + size) // 4)
        words = self._places[key]
        if words.stop <= self.kept:
            return self._registers[words.start : words.stop]
        return self._load(self.code.sgpr(len(words)), words.start)

    def load_kept(self) -> None:
        done, end = 0, min(max((words.stop for words in self._places.values()), default=0), self.kept)
        while done < end:
            count = min(16, 1 << (end - done).bit_length() - 1)
            self._load(self._registers[done : done + count], done)
            done += count

    def gathered(self, program: Program) -> Program:
        """With each block's loads of those that are not kept in groups, each of which is waited for once."""
        for block in program.blocks:
            result: list[Instruction] = []
            place, words = 0, 0
            for instruction in block.instructions:
                if self._pointer not in instruction.operands or program.owners[instruction.writes[0]].pinned:
                    result.append(instruction)
                    continue
                if words >= _TOGETHER:
                    place, words = len(result), 0
                result.insert(place, instruction)
                place, words = place + 1, words + len(instruction.writes)
            block.instructions = result
        return program

    def _load(self, result: Register, word: int) -> Register:
        self.code.emit("s_load_dword" + f"x{result.size}" * (result.size > 1), result, self._pointer, 4 * word)
        return result
