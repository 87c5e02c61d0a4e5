"""Selects the products of atoms that apply f32 scales: each burst sums from zero, and FMAs add that to the total.

So there is no second accumulator, only a few passing sums, and the FMAs of one atom issue in the shadows of the next.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import attrs

from gemmforge.machine.program import Instruction, Pipe, Register
from gemmforge_amd_common.code import Source
from gemmforge_amd_common.context import Context
from gemmforge_amd_common.isa import DUAL_FMA
from gemmforge_amd_common.products import Step

_ONE = 0x3F800000
_LAG = 2  # atoms between a sum's last product and its FMAs, which covers the wait for its result


class Term(NamedTuple):
    """One atom's burst: its factors in the instruction's order, and the scales that they have."""

    total: Register
    factors: tuple[Register, Register]
    scales: tuple[Register, ...]


def add_scaled(context: Context, terms: Iterable[Term], burst: Sequence[Step], pipe: Pipe) -> None:
    code, scales = context.code, dict[tuple[Register, ...], Source]()
    waiting: deque[tuple[Register, Register, Source]] = deque()
    size, pipe = len(burst[0].total), attrs.evolve(pipe, early_write=True)  # a new sum may not lie on a spent factor
    width = 1 + bool(code.dialect.two_fmas)
    passing = context.remembered("passing sums", lambda: deque(code.vgpr(size) for _ in range(_LAG + 2)))

    def add(total: Register, partial: Register, scale: Source) -> None:
        for words in (slice(first, first + width) for first in range(0, size, width)):
            sums, terms = total[words], partial[words]
            if code.dialect.two_fmas == DUAL_FMA:  # the halves of aligned pairs lie in different banks, as it needs
                assert isinstance(scale, Register)
                code.emit(
                    DUAL_FMA, *chain(*zip(sums, terms, scale, strict=True)), reads=sums.units, writes=sums[1].units
                )
            else:
                code.emit(code.dialect.two_fmas or "v_fma_f32", sums, terms, scale, sums)

    for total, factors, own in terms:
        passing.rotate()
        for step in burst:
            x, y = (each[at.words[0] : at.words[-1] + 1] for each, at in zip(factors, step[1:3], strict=True))
            addend = 0 if step is burst[0] else passing[0]
            reads = x.units + y.units + passing[0].units * (step is not burst[0])
            operands = (passing[0], x, y, addend)
            code.sink().append(
                Instruction(context.product.mnemonic, pipe, operands, reads, passing[0].units, step.modifiers)
            )
        if own not in scales:
            scale = code.vector("v_mul_f32", *own) if len(own) == 2 else own[0] if own else _ONE
            scales[own] = code.copy(code.vgpr(width), [scale] * width) if width > 1 else scale
        waiting.append((total, passing[0], scales[own]))
        if len(waiting) > _LAG:
            add(*waiting.popleft())
    for each in waiting:
        add(*each)
