"""The launch that adds up the parts of a split K and applies the epilogue: one vector of sums for each lane."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Level, argument, bounded, variable, wrap
from gemmforge.core.formula import Formula
from gemmforge.core.problem import VECTOR
from gemmforge_nvidia_hopper import formulas, tma, vectors
from gemmforge_nvidia_hopper.ptx import KINDS, Register

if TYPE_CHECKING:
    from gemmforge_nvidia_hopper.control import Control

IN_FLIGHT = 12  # loads of one lane


def reduce(selector: Control, op: ir.Reduce) -> None:
    writer, partials, result = selector.writer, op.partials, op.result
    assert op.vectors == vectors.TRANSFER_THREADS
    dtype, kind = partials.dtype, KINDS[partials.dtype.bits]
    index, width = bounded(op.start + selector.thread, 0, op.start.hi), dtype.elements(VECTOR)
    across = argument(partials.pitch // width)
    inside = index < argument(op.size // VECTOR)
    sums = [writer.make(f"mov.{kind}", 0, kind=kind) for _ in range(width)]
    part = variable("part", hi=op.count.hi, level=Level.WAVE)
    with selector.loop(ir.Loop(part, wrap(0), op.count, wrap(IN_FLIGHT), ())):
        address = partials.address + index * VECTOR + op.size * part
        loads = [
            vectors.load(writer, "global", address + op.size * i, inside & (part + i < op.count), dtype.bits)
            for i in range(IN_FLIGHT)
        ]
        for words in loads:
            for total, word in zip(sums, words, strict=True):
                writer.emit("add.s32" if dtype.integer else f"add.rn.{dtype}", total, total, word)

    def leaf(total: Register, position: tuple[Expr, Expr], wanted: Expr, node: Formula) -> Register:
        if node.op == "load":
            address = node.detail.address + node.detail.locate(*position)
            return formulas.load(writer, node.detail, address, wanted, 1, node.dtype)[0]
        if node.op == "position":
            return writer.register(position[node.detail])
        return formulas.convert(writer, total, dtype, node.dtype)

    stores = []  # after all the loads, as C may be D
    for place, total in enumerate(sums):
        column = index % across * width + place
        position = tma.in_memory_order(result, (index // across, column))
        wanted = inside & (column < result.extents[result.contiguous])
        value = formulas.evaluate(writer, op.formula, functools.partial(leaf, total, position, wanted))
        if result.dtype.bits > 8:
            value = formulas.convert(writer, value, op.formula.dtype, result.dtype)
        stores.append((writer.address(result.address + result.locate(*position), 64), value, writer.guard(wanted)))
    for destination, value, guard in stores:
        writer.emit(f"st.global.b{result.dtype.bits}", destination, value, guard=guard)
