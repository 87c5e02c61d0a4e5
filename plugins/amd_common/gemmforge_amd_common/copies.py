"""Selects the moves of an operand's tile from global memory to its slot, directly or through registers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gemmforge.core import ir
from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import VECTOR
from gemmforge.errors import Refusal
from gemmforge.machine.program import Register
from gemmforge_amd_common.context import COPIES, Context, direct_load
from gemmforge_amd_common.isa import BUFFER_OFFSETS, M0
from gemmforge_amd_common.reach import Offsets, Place, Pointers, overhang, shift_down

HALVES = (0x05040100, 0x07060302)  # v_perm_b32 selectors: the low halves of two words, and the high ones


def _share(context: Context, shape: tuple[int, int], elements: int) -> int:
    """How many accesses of so many elements each thread makes."""
    count, left = divmod(math.prod(shape), elements * context.threads)
    if left:
        raise Refusal(f"{context.threads} threads cannot share a {shape[0]}×{shape[1]} tile in loads of {elements}")
    return count


def load_direct(context: Context, op: ir.Copy, view: ir.View) -> None:
    """Each wave fills one stretch of the slot. Lanes land in order, so the swizzle is applied to their sources."""
    operand, storage = op.operand, context.storage[op.operand.name]
    load, size = direct_load(context.program.target, operand.matrix.alignment), operand.matrix.dtype.size
    assert load
    count, stride = _share(context, operand.shape, load.width // size), load.width * context.lanes

    def source(thread: Any, index: int) -> Any:
        byte = (thread // context.lanes * count + index) * stride + thread % context.lanes * load.width
        return storage.layout.coordinates(offset=byte // size)

    reach = Offsets(context, op.source)
    stretch = context.integers.word(view.slot.index * context.slot_bytes + context.wave * count * stride)
    for index, place in enumerate(context.families(source, range(count))):
        field = index * stride % BUFFER_OFFSETS
        if not field:
            context.code.emit("s_add_u32", context.code.special[M0], stretch, storage.start + index * stride)
        reach.load_to_lds(load.name, Place(*place), field).joins = COPIES


class Staging(NamedTuple):
    """Which elements each thread holds on their way to LDS.

    `source` maps `offset`, counted in loads and threads, to the first element of a load. Where LDS runs across the
    loads, `together` of them on neighbouring lines are transposed in registers and written as one.
    """

    source: Layout
    elements: int  # of one load
    loads: int
    together: int = 1
    transposes: bool = False

    @classmethod
    def of(cls, context: Context, operand: ir.Operand) -> Staging:
        layout, inner = context.storage[operand.name].layout, operand.matrix.contiguous
        elements = operand.edge.width(operand.matrix) // operand.matrix.dtype.size  # type: ignore[attr-defined]
        loads = _share(context, operand.shape, elements)
        if elements == 1 or layout.run("offset", inner) > 1:
            return cls(layout, elements, loads)
        together, (rows, depth) = math.gcd(loads, elements), operand.shape
        digits = [(elements, ROW, 1), (together, COLUMN, 1), (depth // together, COLUMN, together)]
        return cls(Layout.of(offset=[*digits, (rows // elements, ROW, elements)]), elements, loads, together, True)

    def position(self, context: Context, thread: Any, load: int) -> Any:
        block = load // self.together * context.threads + thread
        return self.source.coordinates(offset=(block * self.together + load % self.together) * self.elements)

    def places(self, context: Context) -> Iterator[Place]:
        places = context.families(lambda thread, load: self.position(context, thread, load), range(self.loads))
        return (Place(*place) for place in places)

    def registers(self, context: Context, fragment: ir.Fragment) -> list[Register]:
        size = -(-self.elements * fragment.dtype.size // 4)
        return context.remembered(fragment, lambda: [context.code.vgpr(size) for _ in range(self.loads)])


def load_staged(context: Context, op: ir.Copy, fragment: ir.Fragment, reach: Offsets | Pointers) -> None:
    staging = Staging.of(context, op.operand)
    for result, place in zip(staging.registers(context, fragment), staging.places(context), strict=True):
        if isinstance(reach, Offsets):
            reach.load(result, place, VECTOR, overhang(op.source, place))
        else:
            reach.load(result, place, fragment.dtype.size)


def write_staged(context: Context, op: ir.Write) -> None:
    view, code = op.destination, context.code
    staging, layout = Staging.of(context, view.operand), context.storage[view.operand.name].layout
    size, together, window = op.source.dtype.size, staging.together, view.source
    assert window
    loads = list(zip(staging.registers(context, op.source), staging.places(context), strict=True))
    rows = range(staging.elements if staging.transposes else 1)

    def target(thread: Any, index: tuple[int, int]) -> Any:
        load, row = index
        if not staging.transposes:
            return [(load * context.threads + thread) * staging.elements]
        first, column = staging.position(context, thread, load)
        return [layout.offset(first + row, column)]

    targets = context.families(target, [(load, row) for load in range(0, staging.loads, together) for row in rows])
    for load in range(0, staging.loads, together):
        lines = [
            shift_down(context, loaded, overhang(window, place)) if staging.elements > 1 else loaded
            for loaded, place in loads[load : load + together]
        ]
        for row in rows:
            data, width = lines[0], staging.elements * size
            if staging.transposes:
                data, width = code.vgpr(-(-together // 2)), together * size
                selector = context.integers.constant(HALVES[row % 2])
                for part, low, high in zip(data, lines[::2], lines[1::2] or lines, strict=True):
                    code.emit("v_perm_b32", part, high[row // 2], low[row // 2], selector)
            (offset,), (more,) = next(targets)
            address, modifiers = context.lds_address(view, offset, more)
            write = code.emit(f"ds_write_b{8 * width}", address, data, modifiers=modifiers, reads=[context.free])
            write.joins = COPIES


def transfer(context: Context, op: ir.Transfer) -> None:
    """Loads all of a window, then stores it: by vectors if its strides are ordinary, and by elements otherwise."""
    (rows, columns), size, ordinary = op.source.shape, op.source.matrix.dtype.size, context.program.facts.ordinary
    width = VECTOR if ordinary else size
    layout, elements = Layout.of(offset=[(columns, COLUMN, 1), (rows, ROW, 1)]), width // size
    found = context.families(
        lambda thread, index: layout.coordinates(offset=(index * context.threads + thread) * elements),
        range(_share(context, op.source.shape, elements)),
    )
    pieces = [(context.code.vgpr(-(-width // 4)), Place(*place)) for place in found]
    if ordinary:
        source = Offsets(context, op.source)
        for data, place in pieces:
            source.load(data, place, width, overhang(op.source, place))
        pieces = [(shift_down(context, data, overhang(op.source, place)), place) for data, place in pieces]
    else:
        for data, place in pieces:
            Pointers(context, op.source).load(data, place, width)
    destination = (Offsets if ordinary else Pointers)(context, op.destination)
    for data, place in pieces:
        destination.store(data, place, width)
