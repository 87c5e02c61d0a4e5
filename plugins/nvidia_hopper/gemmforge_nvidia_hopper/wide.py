"""Operands of 32 and 64 bits: lanes read them in vectors, and multiply by `fma`, `mma` or, for tf32, `wgmma`."""

import functools
import itertools
import math
from collections.abc import Callable

import attrs

from gemmforge.core import ir
from gemmforge.core.kernel import Function
from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import VECTOR
from gemmforge.core.strategy import Strategy
from gemmforge.core.tiling import accumulator_layout, fragment_layout, fragment_rows, granules
from gemmforge_nvidia_hopper import selector, tma
from gemmforge_nvidia_hopper.ptx import KINDS, Register, access_type
from gemmforge_nvidia_hopper.target import SM90

Elements = Callable[[int], Register]  # of a lane's share of a fragment


def select(program: ir.Program) -> Function:
    if not program.operands or program.problem.a.size < 4:
        return selector.select(program)
    # An edge strategy may have turned an operand round.
    a, b = (orders[each.k_major] for each, orders in zip(program.operands, ("cr", "rc"), strict=True))
    problem = attrs.evolve(program.problem, layout=a + b + program.problem.layout[2])
    return WideSelector(attrs.evolve(program, problem=problem)).gemm()


def neighbours(layout: Layout, axis: int, most: int) -> list[list[int]]:
    """For each register, the aligned run of up to `most` along `axis` that it is part of in every lane."""
    strides = (digit.stride for name in ("wave", "lane") for digit in layout.digits(name) if digit.axis == axis)
    width = math.gcd(most, layout.shape[axis], *strides)

    def run(register: int) -> list[int]:
        position = list(layout.coordinates(register=register))
        starts = range(position[axis] // width * width, (position[axis] // width + 1) * width)
        places = ((position[ROW], start) if axis == COLUMN else (start, position[COLUMN]) for start in starts)
        return [layout.locate(*place)["register"] for place in places]

    return [run(register) for register in range(layout.size("register"))]


def reads_singly(layout: str, strategy: Strategy) -> bool:
    """Whether `fma` reads an operand that is contiguous along k one element at a time.

    A vector along k ties each element to one of the two register banks, and ptxas then leaves many an `fma` with two
    operands in one bank, which costs it a second cycle. A large tile loses less by the extra reads of one operand.
    """
    sizes = granules(SM90.atom(strategy.atom), strategy)
    along_k = [axis for axis in (0, 1) if layout[axis] == "rc"[axis]]
    return len(along_k) == 1 and all(strategy.tile[axis] // sizes[axis] >= 8 for axis in (0, 1))


def _spread(layout: Layout, axis: int) -> Layout:
    """Of eight rows or k of f64, four lanes take 0, 1, 4 and 5: a half warp then reads all banks of a swizzled tile."""
    return layout.dealt(axis, 2, 8, low=2)


class WideSelector(selector.Selector):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self._operands: dict[ir.Fragment, Elements] = {}

    def arrange_accumulator(self) -> Layout:
        return self._deal(self._deal(accumulator_layout(self.atom, self.strategy), ROW, 0), COLUMN, 1)

    def dealt(self, layout: Layout, axis: int) -> Layout:
        return self._deal(layout, axis, self.first)

    def _deal(self, layout: Layout, axis: int, side: int) -> Layout:
        """Orders the rows of A (side 0) or B so that a lane's are neighbours in memory, and reads meet in no bank."""
        operand, granule = self.program.operands[side], granules(self.atom, self.strategy)[side]
        atoms = fragment_rows(self.strategy)[side] // granule
        if side and self.program.problem.epilogue.gated:  # each half is dealt by itself
            atoms = max(atoms // 2, 1)
        if self.atom.asynchronous:  # the swizzle moves a read's four k within 64 bytes, so put its rows in both halves
            return layout if operand.k_major else layout.dealt(axis, 2, 16).dealt(axis, 4, 32, low=4)
        if not self.atom.vector:
            return _spread(layout, axis)
        hands = 1 if operand.k_major else math.gcd(atoms, operand.matrix.dtype.elements(VECTOR))
        return layout.dealt(axis, hands, hands * granule)

    def operation(self, op: ir.Op) -> None:
        match op:
            case ir.Read() if self.atom.asynchronous:
                elements = self._read(op.source)
                for index, word in enumerate(self.registers(op.destination)):
                    self.writer.emit("mov.b32", word, elements(index))
            case ir.Read():
                self._operands[op.destination] = self._read(op.source)
            case ir.Mma() if not self.atom.asynchronous:
                self._multiply_by_lanes(op)
            case ir.If() if any(isinstance(each, ir.Mma) for each in op.then) and not self.atom.asynchronous:
                with self.when(op.condition, ir.assigned(op.then + op.otherwise), op.otherwise, hoist=True):
                    self.block(op.then)  # taken in nearly every step, so its addresses are worth keeping
            case _:
                super().operation(op)

    def _read(self, view: ir.View) -> Elements:
        """Each vector is loaded where it is first used: whole fragments would not fit beside the accumulator."""
        writer, operand, dtype = self.writer, view.operand, view.operand.matrix.dtype
        layout = self._deal(fragment_layout(self.atom, self.strategy, operand.axis, view.shape), ROW, operand.axis)
        layout = _spread(layout, COLUMN) if dtype.bits == 64 else layout
        singly = self.atom.vector and operand.k_major and reads_singly(self.program.problem.layout, self.strategy)
        alignment = operand.matrix.alignment if isinstance(self.arrangements[operand], tma.Classes) else VECTOR
        runs = neighbours(layout, operand.matrix.contiguous, 1 if singly else alignment // dtype.size)
        own = layout.coordinates(wave=self.wave, lane=self.lane)

        @functools.cache
        def load(first: int) -> list[Register]:
            more, vector = layout.coordinates(register=first), [writer.new(KINDS[dtype.bits]) for _ in runs[first]]
            address = self.element_address(view, own[ROW] + more[ROW], own[COLUMN] + more[COLUMN])
            # Volatile, or ptxas would join single reads into vectors again.
            writer.emit(f"ld{'.volatile' * singly}.shared.{access_type(vector)}", vector, writer.address(address))
            return vector

        return lambda register: load(runs[register][0])[runs[register].index(register)]

    def _multiply_by_lanes(self, op: ir.Mma) -> None:
        assert isinstance(op.a, ir.Fragment) and isinstance(op.b, ir.Fragment)
        atom, fragments, granule = self.atom, (op.a, op.b), granules(self.atom, self.strategy)
        counts = [each.shape[0] // size for each, size in zip(fragments, granule, strict=False)]
        sums, across = atom.accumulator.size("register"), self.strategy.tile[1] // granule[1]
        # The inner loop runs over an operand whose vectors hold several rows, or else over the one with fewer: the
        # other's element then stays in the reuse cache, and is the only one that may share the sum's register bank.
        inner = min((1, 0), key=lambda side: (self.program.operands[side].k_major, counts[side]))

        def source(side: int, place: int, k: int) -> list[Register]:
            layout = (atom.first, atom.second)[side ^ self.first]
            assert layout is not None
            size = layout.size("register")
            return [self._operands[fragments[side]]((place * atom.burst + k) * size + each) for each in range(size)]

        for k, outer, turn in itertools.product(range(atom.burst), range(counts[1 - inner]), range(counts[inner])):
            place = (outer, counts[inner] - 1 - turn if outer % 2 else turn)[:: 1 if inner else -1]
            row, column = (op.origin[side] // granule[side] + place[side] for side in (0, 1))
            total = self.registers(op.accumulator)[(row * across + column) * sums :][:sums]
            first, second = (source(side, place[side], k) for side in (self.first, 1 - self.first))
            operands = (total, first, second, total)
            self.writer.emit(atom.details, *(each[0] if atom.vector else each for each in operands))
