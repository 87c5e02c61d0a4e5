"""A step's product as `wgmma` instructions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemmforge.core import ir
from gemmforge.core.expr import Integer
from gemmforge_nvidia_hopper import loads, tma
from gemmforge_nvidia_hopper.budget import SHARED
from gemmforge_nvidia_hopper.ptx import Register, Scalar
from gemmforge_nvidia_hopper.target import ATOM_ROWS

if TYPE_CHECKING:
    from gemmforge_nvidia_hopper.selector import Selector


class Products:
    def __init__(self, selector: Selector) -> None:
        self.selector = selector

    def read(self, op: ir.Read) -> None:
        loads.read(self.selector, op)

    def multiply(self, op: ir.Mma) -> None:
        selector = self.selector
        writer, atom = selector.writer, selector.atom
        first, second = (op.a, op.b)[:: -1 if selector.first else 1]
        assert isinstance(second, ir.View)
        band, sums, depth = ATOM_ROWS * selector.waves, atom.accumulator.size("register"), first.shape[1]
        opcode = f"wgmma.mma_async.sync.aligned.m64n{atom.shape[1]}k{atom.shape[2]}.f32" + f".{atom.types[0]}" * 2
        transposable = [view for view in (first, second) if isinstance(view, ir.View) and atom.types[0].bits == 16]
        instructions = []
        for k in range(0, depth, atom.shape[2]):
            for row in range(0, first.shape[0], band):
                start = (op.origin[selector.first] + row) // band * sums
                if isinstance(first, ir.View):
                    source: Scalar | list[Register] = self._descriptor(first, selector.wave * ATOM_ROWS + row, k)
                else:
                    source = selector.registers(first)[(row // band * depth + k) // atom.shape[2] * 4 :][:4]
                majors = [int(not view.operand.k_major) for view in transposable]
                keep = writer.predicate(op.accumulate | int(k > 0))
                accumulator = selector.registers(op.accumulator)[start : start + sums]
                instructions.append((accumulator, source, self._descriptor(second, 0, k), keep, 1, 1, *majors))
        writer.emit("wgmma.fence.sync.aligned")
        for operands in instructions:
            writer.emit(opcode, *operands)
        writer.emit("wgmma.commit_group.sync.aligned")

    def _descriptor(self, view: ir.View, row: Integer, k: int) -> Scalar:
        """PTX ISA, matrix descriptor: start, stride between panels, stride between groups of 8 rows, swizzle."""
        selector = self.selector
        panels = selector.arrangements[view.operand]
        assert isinstance(panels, tma.Panels)
        start = (selector.element_address(view, row, k) - SHARED + SHARED % (1 << 18)) // 16
        low = start + (panels.shape[0] * panels.swizzle // 16 << 16)
        high = 8 * panels.swizzle // 16 + ({128: 1, 64: 2, 32: 3}[panels.swizzle] << 30)
        writer = selector.writer
        return writer.values.share(
            (low, high),
            low.variables,
            lambda: writer.make("mov.b64", [writer.register(low), writer.register(high)], kind="b64"),
        )
