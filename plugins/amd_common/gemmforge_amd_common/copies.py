"""Selects the moves of an operand's tile from global memory to its slot, directly or through registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gemmforge.core import ir
from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import VECTOR
from gemmforge.errors import Refusal
from gemmforge.machine.program import Register
from gemmforge_amd_common.context import COPIES, Context, direct_load
from gemmforge_amd_common.isa import BUFFER_OFFSETS, HALVES, M0
from gemmforge_amd_common.reach import Offsets, Place, Pointers, overhang, shift_down

_ZIPS = {1: (0x05010400, 0x07030602), 2: HALVES}  # v_perm_b32 selectors that interleave two words, by element size


def _share(context: Context, shape: tuple[int, int], elements: int) -> int:
    """How many accesses of so many elements each thread makes."""
    count, left = divmod(math.prod(shape), elements * context.threads)
    if left:
        raise Refusal(f"{context.threads} threads cannot share a {shape[0]}×{shape[1]} tile in loads of {elements}")
    return count


def load_direct(context: Context, op: ir.Copy, view: ir.View) -> None:
    """Each wave fills one stretch of the slot. Lanes land in order, so the swizzle is applied to their sources."""
    operand, storage = op.operand, context.storage[op.operand.name]
    load, dtype = direct_load(context.program.target, operand.matrix.alignment), operand.matrix.dtype
    assert load
    count, stride = _share(context, operand.shape, dtype.elements(load.width)), load.width * context.lanes

    def source(thread: Any, index: int) -> Any:
        byte = (thread // context.lanes * count + index) * stride + thread % context.lanes * load.width
        return storage.layout.coordinates(offset=byte * dtype.packing // dtype.size)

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
        elements = operand.matrix.dtype.elements(operand.edge.width(operand.matrix))  # type: ignore[attr-defined]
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
        size = -(-fragment.dtype.bytes(self.elements) // 4)
        return context.remembered(fragment, lambda: [context.code.vgpr(size) for _ in range(self.loads)])


def load_staged(context: Context, op: ir.Copy, fragment: ir.Fragment, reach: Offsets | Pointers) -> None:
    staging = Staging.of(context, op.operand)
    for result, place in zip(staging.registers(context, fragment), staging.places(context), strict=True):
        if isinstance(reach, Offsets):
            pulled = fragment.dtype.bytes(op.source.pulled(place.along(reach.guards.inner)))
            reach.load(result, place, VECTOR, overhang(op.source, place) + pulled)
        else:
            reach.load(result, place, fragment.dtype.size)


def write_staged(context: Context, op: ir.Write) -> None:
    view, code = op.destination, context.code
    staging, layout = Staging.of(context, view.operand), context.storage[view.operand.name].layout
    dtype, together, window = op.source.dtype, staging.together, view.source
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
            shift_down(context, loaded, overhang(window, place)) if loaded.size > 1 else loaded
            for loaded, place in loads[load : load + together]
        ]
        word = _interleaved(context, lines, dtype.size)
        for row in rows:
            data, width = lines[0], dtype.bytes(together if staging.transposes else staging.elements)
            if staging.transposes and width < 4:
                first, byte = divmod(row * width, 4)
                data = code.vector("v_lshrrev_b32", 8 * byte, word(first)) if byte else word(first)
            elif staging.transposes:
                data = code.copy(
                    code.vgpr(width // 4), [word((row * width + byte) // 4) for byte in range(0, width, 4)]
                )
            (offset,), (more,) = next(targets)
            address, modifiers = context.lds_address(view, offset, more)
            write = code.emit(f"ds_write_b{8 * width}", address, data, modifiers=modifiers, reads=[context.free])
            write.joins = COPIES


def _interleaved(context: Context, lines: Sequence[Register], size: int) -> Callable[[int], Register]:
    """Gives each word of the lines' elements taken in turn, which is their transpose; it is made when first wanted."""
    if len(lines) == 1:
        return lines[0].__getitem__
    middle = len(lines) // 2
    halves, unit = [_interleaved(context, half, size) for half in (lines[:middle], lines[middle:])], size * middle

    def word(index: int) -> Register:
        if unit < 4:
            low, high = (half(index // 2) for half in halves)
            return context.code.vector("v_perm_b32", high, low, context.integers.constant(_ZIPS[unit][index % 2]))
        turn, within = divmod(index, unit // 4)
        return halves[turn % 2](turn // 2 * unit // 4 + within)

    return functools.cache(word)


def transfer(context: Context, op: ir.Transfer) -> None:
    """Loads all of a window, then stores it: by vectors if its strides are ordinary, and by elements otherwise."""
    (rows, columns), dtype, ordinary = op.source.shape, op.source.matrix.dtype, context.program.facts.ordinary
    width = VECTOR if ordinary else dtype.size
    layout, elements = Layout.of(offset=[(columns, COLUMN, 1), (rows, ROW, 1)]), dtype.elements(width)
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
