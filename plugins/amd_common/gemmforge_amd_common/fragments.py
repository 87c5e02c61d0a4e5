"""Selects the reads of fragments from LDS, their masks, and the matrix instructions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Integer, select, wrap
from gemmforge.core.layout import COLUMN
from gemmforge.core.problem import VECTOR
from gemmforge.machine.program import File, Instruction, Pipe, Register
from gemmforge_amd_common.context import READS, Context
from gemmforge_amd_common.isa import VGPR, Kind
from gemmforge_amd_common.products import Factor


class Fragments:
    """Each atom's read and mask is put off until its first use, which keeps the fewest registers live.

    The scheduler then moves them up as far as there is room.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.files: tuple[File, ...] = (VGPR,)  # where they may live
        self._atoms: dict[ir.Fragment, list[Register]] = {}
        self._carried: set[ir.Fragment] = set()
        self._postponed: dict[Register, list[Callable[[], None]]] = {}

    def define(self, fragment: ir.Fragment, carried: bool = False) -> list[Register]:
        """Registers for a new value of each atom.

        New ones leave the allocator free; a fragment that starts as zeros is `carried` round a loop, and keeps its own.
        """
        assert fragment.operand
        if fragment not in self._carried:
            atoms = self.context.storage[fragment.operand.name].spread.atoms(0, fragment.shape[0])
            self._atoms[fragment] = [self.register(fragment.operand, self._words(fragment)) for _ in atoms]
        if carried:
            self._carried.add(fragment)
        return self._atoms[fragment]

    def register(self, operand: ir.Operand, size: int) -> Register:
        """For one atom's part of a fragment."""
        return self.context.code.program.register(self.files, size, size)

    def _words(self, fragment: ir.Fragment) -> int:
        """What a lane holds for one atom's burst."""
        assert fragment.operand
        return self.context.storage[fragment.operand.name].fragments.size("register") * fragment.dtype.bits // 32

    def flush(self, *registers: Register) -> None:
        """Emits what was put off for these registers, or for all."""
        for register in registers or list(self._postponed):
            for emit in self._postponed.pop(register, ()):
                emit()

    def read(self, op: ir.Read) -> None:
        context, view, dtype = self.context, op.source, op.destination.dtype
        storage = context.storage[view.operand.name]
        held = 4 * self._words(op.destination)
        width = storage.transposing.width if storage.transposing else min(held, VECTOR)
        name = storage.transposing.name if storage.transposing else f"ds_read_b{8 * width}"
        steps = storage.reads.size("step")
        parts = range(0, dtype.elements(held), dtype.elements(width))

        def source(thread: Any, index: tuple[int, int, int]) -> Any:
            step, atom, register = index
            lane, wave = thread % context.lanes, context.wave_along(thread, view.operand.axis)
            position = storage.reads.coordinates(lane=lane, wave=wave, step=step, atom=atom, register=register)
            return [storage.layout.offset(*position)]

        everything = storage.spread.atoms(0, storage.spread.rows)
        indices = [(step, atom, part) for step in range(steps) for atom in everything for part in parts]
        sources = context.remembered(
            view.operand.name, lambda: dict(zip(indices, context.families(source, indices), strict=True))
        )

        def emit(result: Register, index: tuple[int, int, int]) -> None:
            (offset,), (more,) = sources[index]
            address, modifiers = context.lds_address(view, offset, more)
            context.code.emit(name, result, address, modifiers=modifiers, reads=[context.landed]).joins = READS

        step = view.origin[1] * steps // view.operand.shape[1]
        atoms = storage.spread.atoms(view.origin[0], view.shape[0])
        for atom, register in zip(atoms, self.define(op.destination), strict=True):
            self._postponed[register] = [
                functools.partial(emit, register[word : word + width // 4], (step, atom, part))
                for word, part in zip(range(0, held // 4, width // 4), parts, strict=True)
            ]

    def mask(self, op: ir.Mask) -> None:
        """The masks depend on the lane alone, so all atoms of both operands share them."""
        assert op.fragment.operand
        context, layout = self.context, self.context.storage[op.fragment.operand.name].fragments
        lane, bits = context.thread % context.lanes, op.fragment.dtype.bits

        def mask_of(word: int) -> Expr:
            column: Integer = layout.coordinates(lane=lane, register=word * 32 // bits)[COLUMN]
            mask = wrap(0)
            for i, end in enumerate(range(min(bits, 32), 33, bits)):
                mask = select(op.valid > column + i, (1 << end) - 1 if end < 32 else -1, mask)
            return mask

        masks = [mask_of(word) for word in range(self._words(op.fragment))]

        def emit(register: Register) -> None:
            for word, mask in zip(register, masks, strict=True):
                context.code.emit("v_and_b32", word, context.integers.word(mask), word)

        for register in self._atoms[op.fragment]:
            self._postponed.setdefault(register, []).append(functools.partial(emit, register))

    def multiply(self, op: ir.Mma) -> None:
        assert isinstance(op.a, ir.Fragment) and isinstance(op.b, ir.Fragment)
        context, atom, product = self.context, self.context.program.atom, self.context.product
        first, second = (name in context.program.problem.conjugate for name in "ab"[:: -1 if context.first else 1])
        steps = context.remembered(
            "steps",
            lambda: [product.steps(atom, context.sum_bits, part, (first, second)) for part in range(atom.burst)],
        )
        issue, cycles = context.code.dialect.pipes[Kind.VECTOR].issue, int(atom.cycles / len(steps[0]))
        # A vector instruction has no shadow of its own, but another wave's turns at the unit give it one.
        pipe = _matrix_pipe(2 * max(cycles, issue) if atom.vector else cycles, issue)
        names_addend, zigzag = "fmac" not in product.mnemonic, context.code.dialect.zigzag and not atom.vector

        @functools.cache
        def operand(fragment: Register, factor: Factor) -> Register:
            if factor.make is None:
                return fragment[factor.words[0] : factor.words[-1] + 1]
            return factor.make(context.integers, [fragment[word] for word in factor.words], factor.option)

        down, across = (
            dict(zip(storage.spread.atoms(start, fragment.shape[0]), self._atoms[fragment], strict=True))
            for storage, start, fragment in zip(context.storage.values(), op.origin, (op.a, op.b), strict=True)
        )
        for i, j, part in _order(list(down), list(across), atom.burst, zigzag):
            factors = (across[j], down[i]) if context.first else (down[i], across[j])
            self.flush(down[i], across[j])
            for step in steps[part]:
                x, y = operand(factors[0], step.first), operand(factors[1], step.second)
                total = context.accumulators[i, j][step.total.start : step.total.stop]
                operands, reads = (total, x, y, total)[: 3 + names_addend], x.units + y.units + total.units
                context.code.sink().append(
                    Instruction(product.mnemonic, pipe, operands, reads, total.units, step.modifiers)
                )


def _order(down: list[int], across: list[int], burst: int, zigzag: bool) -> list[tuple[int, int, int]]:
    """Each atom along m, along n and within the burst. A zigzag turns round at each row's end, keeping that factor."""
    if not zigzag:
        return [(i, j, part) for i in down for part in range(burst) for j in across]
    return [(i, j, part) for part in range(burst) for i in down for j in across[:: -1 if i % 2 else 1]]


@functools.cache
def _matrix_pipe(cycles: int, issue: int) -> Pipe:
    return Pipe("matrix", issue, latency=2 * cycles, interval=cycles, matrix=True)
