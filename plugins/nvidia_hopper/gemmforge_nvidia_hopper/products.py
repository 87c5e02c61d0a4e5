"""A step's product as `wgmma` instructions, with the promotion of sums that are imprecise or have scales."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Integer, wrap
from gemmforge.core.layout import ROW
from gemmforge.core.scaling import promotion
from gemmforge.core.strategy import Route
from gemmforge.core.types import F32
from gemmforge_nvidia_hopper import loads, tma
from gemmforge_nvidia_hopper.budget import SHARED, burst, partial_sums
from gemmforge_nvidia_hopper.expansion import Reader
from gemmforge_nvidia_hopper.ptx import Register, Scalar
from gemmforge_nvidia_hopper.scales import Entries
from gemmforge_nvidia_hopper.target import ATOM_ROWS

if TYPE_CHECKING:
    from gemmforge_nvidia_hopper.selector import Selector

Source = Callable[[int, int], Scalar | list[Register]]  # of the first operand, by an atom's row and k


class Products:
    def __init__(self, selector: Selector) -> None:
        self.selector, self.writer, self.atom = selector, selector.writer, selector.atom
        self.band = ATOM_ROWS * selector.waves
        self._views: dict[ir.Fragment, ir.View] = {}  # that were read into each
        self.owed: list[Callable[[], None]] = []  # by the step before, once its last burst is over

    def run_on(self, step: ir.Block) -> bool:
        """Whether a step's last burst may run beside the next one's first, whose codes go to other registers."""
        selector, products = self.selector, [op for op in ir.walk(step) if isinstance(op, ir.Mma)]
        operand, strategy = selector.program.operands[selector.first], selector.strategy
        if operand.route != Route.DIRECT or operand.matrix.dtype.bits > 8 or strategy.stages < 2:
            return False
        if promotion(selector.program.problem, self.atom.promote) or len(products) != 1 or products[0] not in step:
            return False
        height, depth = (products[0].a, products[0].b)[selector.first].shape
        skips = products[0].wanted is not None and not selector.first
        return not skips and height // self.band * depth > burst(strategy) * self.atom.shape[2]

    def read(self, op: ir.Read) -> None:
        """Narrow codes wait for the Mma, which reads them while its earlier instructions run."""
        self._views[op.destination] = op.source
        if op.source.operand.matrix.dtype.bits > 8:
            loads.read(self.selector, op)

    def multiply(self, op: ir.Mma) -> None:
        selector, atom = self.selector, self.atom
        first, second = (op.a, op.b)[:: -1 if selector.first else 1]
        assert isinstance(second, ir.View)
        view = self._views.get(first) if isinstance(first, ir.Fragment) else None
        reader = Reader(selector, view) if view and view.operand.matrix.dtype.bits <= 8 else None
        source, (height, depth) = reader.words if reader else self._source(first), first.shape
        size, origin = atom.accumulator.size("register"), op.origin[selector.first]
        sums = {
            row: selector.registers(op.accumulator)[(origin + row) // self.band * size :][:size]
            for row in range(0, height, self.band)
        }

        def issue(rows: dict[int, list[Register]], ks: range, keep: Expr) -> None:
            """`keep` says whether the sums start from what the registers hold."""
            views = [each for each in (first, second) if isinstance(each, ir.View) and atom.types[0].bits == 16]
            options = [] if atom.types[2].integer else [1, 1, *(int(not each.operand.k_major) for each in views)]
            instructions = []
            for k, row in itertools.product(ks[:: atom.shape[2]], rows):
                operand, adds = source(row, k), self.writer.predicate(keep | int(k > ks[0]))
                instructions.append((rows[row], operand, self._descriptor(second, 0, k), adds, *options))
            self._issue(instructions)

        if block := promotion(selector.program.problem, atom.promote):
            own = view or first
            assert isinstance(own, ir.View)
            self._promote(issue, sums, (own, second), math.gcd(block, depth))
        elif reader:
            span = burst(selector.strategy) * atom.shape[2]
            bursts = [(row, range(depth)[k : k + span]) for k in range(0, depth, span) for row in sums]
            for (row, ks), following in itertools.zip_longest(bursts, bursts[1:]):
                issue({row: sums[row]}, ks, op.accumulate | int(ks[0] > 0))
                if following:
                    reader.prefetch(*following)
                self._wait(1)  # the words of the burst before are free again
                if self.owed:
                    self.owed.pop()()
        else:
            issue(sums, range(depth), op.accumulate)

    def _source(self, first: ir.Fragment | ir.View) -> Source:
        selector, depth = self.selector, self.atom.shape[2]
        if isinstance(first, ir.View):
            return lambda row, k: self._descriptor(first, selector.wave * ATOM_ROWS + row, k)
        return lambda row, k: selector.registers(first)[(row // self.band * first.shape[1] + k) // depth * 4 :][:4]

    def _issue(self, instructions: Sequence[Sequence[Any]]) -> None:
        self.writer.emit("wgmma.fence.sync.aligned")
        for operands in instructions:
            self.writer.emit(self.atom.details, *operands)
        self.writer.emit("wgmma.commit_group.sync.aligned")

    def _wait(self, pending: int) -> None:
        self.writer.emit("wgmma.wait_group.sync.aligned", pending)

    def _promote(
        self, issue: Callable[..., None], sums: dict[int, list[Register]], views: Sequence[ir.View], block: int
    ) -> None:
        """Each block of k of each band is summed apart, then scaled and added. Another wave multiplies meanwhile."""
        selector, writer = self.selector, self.writer
        layout, scaling = selector.dealt(self.atom.accumulator, ROW), selector.program.problem.scaling
        scales = {
            side: Entries(selector, view, "scale", F32)
            for side, view in enumerate(views)
            if (own := scaling[view.operand.axis]) and own.applied == "promotion"
        }
        places = [layout.coordinates(lane=selector.lane, register=each) for each in range(layout.size("register"))]
        product = functools.cache(functools.partial(writer.make, "mul.rn.f32"))
        spaces = itertools.cycle([[writer.new() for _ in places] for _ in range(partial_sums(self.atom))])
        running: list[tuple[list[Register], list[Register], list[list[Register]]]] = []

        def add(pending: int) -> None:
            while len(running) > pending:
                self._wait(len(running) - 1)
                for total, part, factors in zip(*running.pop(0), strict=True):
                    if factors:
                        writer.emit("fma.rn.f32", total, part, functools.reduce(product, factors), total)
                    else:
                        writer.emit("add.rn.f32", total, total, part)

        for k, row in itertools.product(range(0, views[0].shape[1], block), sums):
            parts, origin = next(spaces), (selector.wave * ATOM_ROWS + row, 0)
            factors = [[scale(origin[side] + place[side], k) for side, scale in scales.items()] for place in places]
            issue({row: parts}, range(k, k + block), wrap(0))
            running.append((sums[row], parts, factors))
            add(partial_sums(self.atom) - 1)
        add(0)

    def _descriptor(self, view: ir.View, row: Integer, k: int) -> Scalar:
        """PTX ISA, matrix descriptor: start, stride between panels, stride between groups of 8 rows, swizzle."""
        selector, writer = self.selector, self.writer
        panels = selector.arrangements[view.operand]
        assert isinstance(panels, tma.Panels)
        start = (selector.element_address(view, row, k) - SHARED + SHARED % (1 << 18)) // 16
        low = start + (panels.shape[0] * panels.swizzle // 16 << 16)
        high = 8 * panels.swizzle // 16 + ({128: 1, 64: 2, 32: 3}[panels.swizzle] << 30)
        low, offset = low.split()
        base = writer.values.share(
            (low, high),
            low.variables,
            lambda: writer.make("mov.b64", [writer.register(low), writer.register(high)], kind="b64"),
        )
        return writer.make("add.s64", base, offset, kind="b64")  # one instruction, where each half would take its own
