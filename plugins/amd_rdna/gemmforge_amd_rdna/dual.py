"""Dual issue: two f32 FMAs as one instruction, which their registers' banks must allow (RDNA3 ISA, 7.6).

A fragment's word k lies in bank k for the first factor, and in bank k + 2 for the second. So one half of each pair runs
a step of k ahead of the other, and their four factors come from four banks. Every sum still adds its terms in order.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gemmforge.core import ir
from gemmforge.machine.program import Instruction, Register
from gemmforge_amd_common.fragments import Fragments
from gemmforge_amd_common.isa import DUAL_FMA

FMA = "v_fmac_f32"
_BANKS = 4
_LATENCY = 4  # instructions after which a sum can be added to again without a stall
_SEAM = 10  # instructions at the end of a multiply, among which some lack a partner
_WINDOW = 48  # in which to look for a partner


class _Rows(Register):
    """A fragment whose rows are placed one by one, which packs far better. No instruction names two of them."""

    def __init__(self, rows: list[Register]) -> None:
        self.rows, self.size = rows, _BANKS * len(rows)

    def __getitem__(self, part: int | slice) -> Register:
        start, stop = (part.start, part.stop) if isinstance(part, slice) else (part, part + 1)
        row, word = divmod(start, _BANKS)
        return self.rows[row][word : word + stop - start]


class DualFragments(Fragments):
    def register(self, operand: ir.Operand, size: int) -> Register:
        """The words that are skipped stay free for other registers."""
        skipped = _BANKS // 2 * (operand.axis != self.context.first)
        make = self.context.code.program.register
        return _Rows([make(self.files, skipped + _BANKS, _BANKS)[skipped:] for _ in range(size // _BANKS)])

    def multiply(self, op: ir.Mma) -> None:
        code = self.context.integers.values.code
        start = len(code)
        super().multiply(op)
        others = [each for each in code[start:] if each.name != FMA]
        # The last multiply's end is paired again with this one's start, unless its factors are about to be replaced.
        written = {unit for each in others for unit in each.writes}
        for earlier in reversed(code[max(start - _SEAM, 0) : start]):
            if getattr(earlier, "name", "") not in (FMA, DUAL_FMA) or not written.isdisjoint(earlier.reads):
                break
            start -= 1
        fmas = [half for each in code[start:] for half in _halves(each)]
        code[start:] = [
            *others,
            *_paired(fmas, _other_ports if self.context.program.problem.a.complex else _other_banks),
        ]


def _halves(instruction: Instruction) -> Iterator[Instruction]:
    """The FMAs in an instruction."""
    if instruction.name == FMA:
        yield instruction
    elif instruction.name == DUAL_FMA:
        operands, reads, writes = instruction.operands, instruction.reads, instruction.writes
        yield Instruction(FMA, instruction.pipe, operands[:3], reads[:3], writes[:1])
        yield Instruction(FMA, instruction.pipe, operands[3:], reads[3:], writes[1:])


class _Fma(NamedTuple):
    instruction: Instruction
    parity: int  # of its sum's register
    banks: tuple[int, int]  # of its factors
    after: int | None  # the one before it that adds to the same sum


def _bank(operand: object) -> int:
    assert isinstance(operand, Register)
    operand.root.alignment = max(operand.root.alignment, _BANKS)
    return operand.offset % _BANKS


def _describe(instructions: Sequence[Instruction]) -> Iterator[_Fma]:
    last: dict[int, int] = {}
    for number, each in enumerate(instructions):
        total, first, second = map(_bank, each.operands)
        yield _Fma(each, total % 2, (first, second), last.get(each.writes[0]))
        last[each.writes[0]] = number


def _other_ports(x: _Fma, y: _Fma) -> bool:
    """All that the hardware demands, and all that the parts of complex numbers often allow."""
    return x.banks[0] != y.banks[0] and x.banks[1] != y.banks[1]


def _other_banks(x: _Fma, y: _Fma) -> bool:
    return x.banks[0] not in y.banks and x.banks[1] not in y.banks


def _paired(instructions: Sequence[Instruction], suits: Callable[[_Fma, _Fma], bool]) -> Iterator[Instruction]:
    """Takes them in order, each with the first later one that is ready and suits it."""
    waiting = dict(enumerate(_describe(instructions)))
    issued: dict[int | None, int] = {None: -_LATENCY}
    for clock in itertools.takewhile(lambda _: waiting, itertools.count()):
        x = waiting.pop(first := next(iter(waiting)))
        partners = (
            number
            for number, y in itertools.islice(waiting.items(), _WINDOW)
            if y.parity != x.parity and issued.get(y.after, clock) <= clock - _LATENCY and suits(x, y)
        )
        second = next(partners, None)
        issued[first] = clock
        if second is None:
            yield x.instruction
            continue
        issued[second] = clock
        one, other = x.instruction, waiting.pop(second).instruction
        reads, writes = (*one.reads, *other.reads), (*one.writes, *other.writes)
        yield Instruction(DUAL_FMA, one.pipe, (*one.operands, *other.operands), reads, writes)
