"""Selects the reads of fragments from LDS, their masks, and the matrix instructions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, ceil_div, opaque, select, wrap
from gemmforge.core.layout import COLUMN, Layout
from gemmforge.core.scaling import carried
from gemmforge.core.types import DType
from gemmforge.machine.program import File, Instruction, Pipe, Register
from gemmforge_amd_common.context import Context
from gemmforge_amd_common.expansion import Expansion, cost
from gemmforge_amd_common.isa import VGPR, Kind
from gemmforge_amd_common.products import Factor
from gemmforge_amd_common.promoting import Term, add_scaled

_UNSCALED = 0x7F7F7F7F


class Fragments:
    """Each atom's read and mask is put off until its first use, which keeps the fewest registers live.

    The scheduler then moves them up as far as there is room.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.files: tuple[File, ...] = (VGPR,)  # where they may live
        self._atoms: dict[ir.Fragment, list[Register]] = {}
        self._scales: dict[Register, Register] = {}  # of each atom's codes, for an atom that applies them
        self._expansions: dict[Any, Expansion] = {}
        self._read: set[tuple[ir.View, Register]] = set()  # scales, lately
        self._carried: set[ir.Fragment] = set()
        self._postponed: dict[Register, list[Callable[[], None]]] = {}

    def define(self, fragment: ir.Fragment, carried: bool = False) -> list[Register]:
        """Registers for a new value of each atom, and then those of their scales if the atom applies any.

        New ones leave the allocator free; a fragment that starts as zeros is `carried` round a loop, and keeps its own.
        """
        assert fragment.operand
        context, storage = self.context, self.context.storage[fragment.operand.name]
        if fragment not in self._carried:
            size = storage.fragments.size("register") * self._fed(fragment.operand).bits // 32
            atoms = storage.spread.atoms(0, fragment.shape[0])
            self._atoms[fragment] = [self.register(fragment.operand, size) for _ in atoms]
            if storage.patches and context.program.atom.scale_block:
                scales = [context.code.vgpr() for _ in atoms]
                together = math.gcd(storage.patches[0].atoms_in_block, len(scales))
                self._scales |= {each: scales[i // together] for i, each in enumerate(self._atoms[fragment])}
        if carried:
            self._carried.add(fragment)
        registers = self._atoms[fragment]
        return [*registers, *dict.fromkeys(self._scales[each] for each in registers if each in self._scales)]

    def register(self, operand: ir.Operand, size: int) -> Register:
        """For one atom's part of a fragment."""
        return self.context.code.program.register(self.files, size, size & -size)

    def _fed(self, operand: ir.Operand) -> DType:
        return self.context.program.atom.types[operand.axis ^ self.context.first]

    def flush(self, *registers: Register) -> None:
        """Emits what was put off for these registers, or for all."""
        for register in registers or list(self._postponed):
            for emit in self._postponed.pop(register, ()):
                emit()
        if not registers:
            self._expansions.clear()
            self._read.clear()

    def read(self, op: ir.Read) -> None:
        view, storage = self._in_one_piece(op.source), self.context.storage[op.source.operand.name]
        self.define(op.destination)
        atoms = storage.spread.atoms(view.origin[0], view.shape[0])
        for atom, register in zip(atoms, self._atoms[op.destination], strict=True):
            self._postponed[register] = [functools.partial(self._read_values, view, atom, register)]

    def _in_one_piece(self, view: ir.View) -> ir.View:
        """Teams take turns along k. In a whole step each takes one stretch instead, so it needs fewer of the scales."""
        strategy = self.context.program.strategy
        stretch, (row, column) = strategy.tile[2] // strategy.teams, view.origin
        blocks = [patch.matrix.block[1] for each in self.context.storage.values() for patch in each.patches]
        whole = view.source and view.source.valid[1] is None
        if not (whole and blocks) or any(max(block, stretch) % min(block, stretch) for block in blocks):
            return view
        return attrs.evolve(view, origin=(row, column // strategy.teams), skip=ir.team(strategy) * stretch)

    def _read_values(self, view: ir.View, atom: int, result: Register) -> None:
        context, storage, dtype = self.context, self.context.storage[view.operand.name], view.operand.matrix.dtype
        if self._fed(view.operand) != dtype:
            expansion = self._expansion(view, atom)
            words = context.code.vgpr(dtype.bytes(storage.fragments.size("register")) // 4)
            self._read_codes(view, atom, words)
            expansion.expand(result, words)
            return
        for patch in storage.patches:
            if (view, self._scales[result]) not in self._read:
                self._read.add((view, self._scales[result]))
                patch.read(context, view, atom, self._scales[result])
        self._read_codes(view, atom, result)

    def _read_codes(self, view: ir.View, atom: int, result: Register) -> None:
        context, storage = self.context, self.context.storage[view.operand.name]
        name = storage.transposing.name if storage.transposing else f"ds_read_b{8 * storage.width}"
        steps, words = storage.reads.size("step"), storage.width // 4

        def source(thread: Any, index: tuple[int, int, int]) -> Any:
            step, atom, word = index
            lane, wave = thread % context.lanes, context.wave_along(thread, view.operand.axis)
            step += context.skipped(view, thread) * steps // view.operand.shape[1]
            register = storage.dtype.elements(4 * word)
            position = storage.reads.coordinates(lane=lane, wave=wave, step=step, atom=atom, register=register)
            return [storage.layout.offset(*position)]

        def everything() -> dict[tuple[int, int, int], Any]:
            atoms, parts = storage.spread.atoms(0, storage.spread.rows), range(0, result.size, words)
            indices = list(itertools.product(range(steps), atoms, parts))
            return dict(zip(indices, context.families(source, indices), strict=True))

        sources = context.remembered((view.operand.name, view.skip), everything)
        for word in range(0, result.size, words):
            (offset,), (more,) = sources[view.origin[1] * steps // view.operand.shape[1], atom, word]
            context.read_slot(name, result[word : word + words], *context.lds_address(view, offset, more))

    def _expansion(self, view: ir.View, atom: int) -> Expansion:
        """A block's scale and zero point are read once for all its fragments."""
        context, operand, storage = self.context, view.operand, self.context.storage[view.operand.name]
        block = min([operand.shape[1], *(patch.matrix.block[1] for patch in storage.patches)])
        key = (operand.name, view.slot, view.source, atom, view.origin[1] // block)
        if key not in self._expansions:
            given = {patch.part: (context.code.vgpr(), patch.matrix.dtype) for patch in storage.patches}
            for patch in storage.patches:
                patch.read(context, view, atom, given[patch.part][0])
            self._expansions[key] = Expansion(context, operand.matrix.dtype, self._fed(operand), given)
        return self._expansions[key]

    def mask(self, op: ir.Mask) -> None:
        """The masks depend on the lane alone, so all atoms share them. Scales past the end, perhaps NaN, go too."""
        assert op.fragment.operand
        context, storage = self.context, self.context.storage[op.fragment.operand.name]
        registers, atom = self._atoms[op.fragment], context.program.atom
        block = 0 if atom.float_scales else atom.scale_block
        codes = self._masks(storage.fragments, self._fed(op.fragment.operand).bits, op.valid)
        scales = self._masks(storage.spread.scales(), 8, ceil_div(op.valid, block)) if block else []

        def emit(register: Register) -> None:
            pairs = [*zip(register, codes, strict=True), *zip(self._scales.get(register, ()), scales, strict=False)]
            for word, mask in pairs:
                context.code.emit("v_and_b32", word, context.integers.word(mask), word)

        for register in registers:
            self._postponed.setdefault(register, []).append(functools.partial(emit, register))

    def _masks(self, layout: Layout, bits: int, valid: Expr) -> list[Expr]:
        """For each of a lane's words, the bits of its elements that lie before column `valid`."""
        count = layout.size("register")
        left = opaque(valid - layout.coordinates(lane=self.context.thread % self.context.lanes)[COLUMN])

        def mask_of(start: int) -> Expr:
            mask = wrap(0)
            for element in range(start // bits, min(-(-(start + 32) // bits), count)):
                column, end = layout.coordinates(register=element)[COLUMN], (element + 1) * bits - start
                mask = select(left > column, (1 << end) - 1 if end < 32 else -1, mask)
            return mask

        return [mask_of(start) for start in range(0, count * bits, 32)]

    def _term(self, a: Register, b: Register, i: int, j: int) -> Term:
        self.flush(a, b)
        scales = tuple(self._scales[each] for each in (a, b) if each in self._scales)
        return Term(self.context.accumulators[i, j], (b, a) if self.context.first else (a, b), scales)

    def _scales_of(self, factor: Register) -> Register:
        """An operand that has none is scaled by one."""
        return self._scales.get(factor) or self.context.integers.vector(_UNSCALED)

    @functools.cached_property
    def _expanding(self) -> int:
        """The instructions that expand codes, for each matrix instruction."""
        context, atom, total = self.context, self.context.program.atom, 0.0
        for operand, scaling in zip(context.program.operands, carried(context.program.problem), strict=True):
            if (fed := self._fed(operand)) != operand.matrix.dtype:
                spread = context.storage[operand.name].spread
                values = len(spread.atoms(0, spread.rows)) * atom.shape[0] * atom.shape[2] / atom.lanes
                total += values * cost(context.features, atom, operand.matrix.dtype, fed, scaling)
        return round(total / len(context.accumulators))

    def multiply(self, op: ir.Mma) -> None:
        assert isinstance(op.a, ir.Fragment) and isinstance(op.b, ir.Fragment)
        context, atom, product = self.context, self.context.program.atom, self.context.product
        first, second = (name in context.program.problem.conjugate for name in "ab"[:: -1 if context.first else 1])
        steps = context.remembered(
            "steps",
            lambda: [product.steps(atom, context.sum_bits, part, (first, second)) for part in range(atom.burst)],
        )
        issue, cycles = context.code.dialect.pipes[Kind.VECTOR].issue, int(atom.cycles / len(steps[0]))
        if 4 * (expanding := issue * self._expanding) > 3 * cycles:  # reads must then be spread over that time too
            cycles += expanding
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
        if atom.float_scales:
            terms = (self._term(down[i], across[j], i, j) for i, j, _ in _order(list(down), list(across), 1, zigzag))
            add_scaled(context, terms, [step for (step,) in steps], pipe)
            return
        for i, j, part in _order(list(down), list(across), atom.burst, zigzag):
            factors = (across[j], down[i]) if context.first else (down[i], across[j])
            self.flush(down[i], across[j])
            scales = tuple(map(self._scales_of, factors)) if atom.scale_block else ()
            for step in steps[part]:
                x, y = operand(factors[0], step.first), operand(factors[1], step.second)
                total = context.accumulators[i, j][step.total.start : step.total.stop]
                operands = (total, x, y, total)[: 3 + names_addend] + scales
                reads = [unit for each in (x, y, total, *scales) for unit in each.units]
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
