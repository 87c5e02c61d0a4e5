"""Selects the moves of an operand's tile from global memory to its slot, directly or through registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import attrs

from gemmforge.core import ir
from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import VECTOR
from gemmforge.core.target import CopyAtom
from gemmforge.core.types import U8
from gemmforge.errors import Refusal
from gemmforge.machine.program import Register
from gemmforge_amd_common.context import COPIES, Context, direct_load
from gemmforge_amd_common.isa import BUFFER_OFFSETS, HALVES, M0
from gemmforge_amd_common.reach import Offsets, Place, Pointers, overhang, shift_down
from gemmforge_amd_common.scales import WORD, Words

_ZIPS = {1: (0x05010400, 0x07030602), 2: HALVES}  # v_perm_b32 selectors that interleave two words, by element size


def in_bytes(window: ir.Window) -> ir.Window:
    """A window of elements that share their bytes, as one of those bytes; any other as it is."""
    matrix, dtype = window.matrix, window.matrix.dtype
    if dtype.packing == 1:
        return window
    (row, column), (rows, columns), (valid_rows, valid) = window.origin, window.shape, window.valid
    return attrs.evolve(
        window,
        matrix=attrs.evolve(matrix, dtype=U8, pitch=dtype.bytes(matrix.pitch)),
        origin=(row, dtype.bytes(column)),
        shape=(rows, dtype.bytes(columns)),
        valid=(valid_rows, None if valid is None else dtype.bytes(valid + dtype.packing - 1)),
    )


def _patches(context: Context, operand: ir.Operand) -> tuple[Words, ...]:
    return cast("tuple[Words, ...]", context.storage[operand.name].patches)


def _places(context: Context, patch: Words, window: ir.Window) -> list[Place]:
    return [Place(lane, (0, 0)) for lane in patch.places(context.thread, window)]


def _share(context: Context, shape: tuple[int, int], elements: int) -> int:
    """How many accesses of so many elements each thread makes."""
    count, left = divmod(math.prod(shape), elements * context.threads)
    if left:
        raise Refusal(f"{context.threads} threads cannot share a {shape[0]}×{shape[1]} tile in loads of {elements}")
    return count


def load_direct(context: Context, op: ir.Copy, view: ir.View) -> None:
    """Each wave fills one stretch of the slot. Lanes land in order, so the swizzle is applied to their sources."""
    window, storage, target = in_bytes(op.source), context.storage[op.operand.name], context.program.target
    load, dtype = direct_load(target, window.matrix.alignment), storage.dtype
    assert load
    width = load.width
    count, stride = _share(context, window.shape, dtype.elements(width)), width * context.lanes

    def source(thread: Any, index: int) -> Any:
        byte = (thread // context.lanes * count + index) * stride + thread % context.lanes * width
        return storage.layout.coordinates(offset=byte // dtype.size)

    def fill(window: ir.Window, load: CopyAtom, places: list[Place], start: int) -> None:
        reach, stride = Offsets(context, window), load.width * context.lanes
        stretch = context.integers.word(view.slot.index * context.slot_bytes + context.wave * len(places) * stride)
        for index, place in enumerate(places):
            field = index * stride % BUFFER_OFFSETS
            if not field:
                context.code.emit("s_add_u32", context.code.special[M0], stretch, start + index * stride)
            reach.load_to_lds(load.name, place, field).joins = COPIES

    start = storage.start + dtype.bytes(view.origin[0] * window.shape[1])
    fill(window, load, [Place(*place) for place in context.families(source, range(count))], start)
    for patch in _patches(context, op.operand):
        window, load = patch.window(op.source), direct_load(target, WORD)
        assert load
        fill(window, load, _places(context, patch, window), patch.start_at(view.origin[0]))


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
        storage, inner = context.storage[operand.name], operand.matrix.contiguous
        layout = storage.layout
        elements = storage.dtype.elements(operand.edge.width(operand.matrix))  # type: ignore[attr-defined]
        loads = _share(context, shape := (context.copied(operand)[0], layout.shape[COLUMN]), elements)
        if elements == 1 or layout.run("offset", inner) > 1:
            return cls(layout, elements, loads)
        together, (rows, depth) = math.gcd(loads, elements), shape
        # Two neighbouring lanes share a cache line. More would cost more in LDS's banks than the cache gains.
        pair = math.gcd(rows // elements, 2)
        digits = [
            (elements, ROW, 1),
            (together, COLUMN, 1),
            (pair, ROW, elements),
            (depth // together, COLUMN, together),
        ]
        source = Layout.of(offset=[*digits, (rows // elements // pair, ROW, elements * pair)])
        return cls(source, elements, loads, together, True)

    def position(self, context: Context, thread: Any, load: int) -> Any:
        block = load // self.together * context.threads + thread
        return self.source.coordinates(offset=(block * self.together + load % self.together) * self.elements)

    def places(self, context: Context) -> Iterator[Place]:
        places = context.families(lambda thread, load: self.position(context, thread, load), range(self.loads))
        return (Place(*place) for place in places)

    def registers(self, context: Context, fragment: ir.Fragment) -> list[Register]:
        """One for each load: the codes', and then those of the scales and zero points."""
        assert fragment.operand
        sizes = [-(-fragment.dtype.size * self.elements // 4)] * self.loads
        sizes += [1] * sum(patch.loads for patch in _patches(context, fragment.operand))
        return context.remembered(fragment, lambda: [context.code.vgpr(size) for size in sizes])


def load_staged(context: Context, op: ir.Copy, fragment: ir.Fragment, reach_of: type[Offsets | Pointers]) -> None:
    staging, window = Staging.of(context, op.operand), in_bytes(op.source)
    reach, results, size = reach_of(context, window), iter(staging.registers(context, fragment)), fragment.dtype.size
    for place in staging.places(context):
        if isinstance(reach, Offsets):
            pulled = window.pulled(place.along(reach.guards.inner)) * size
            reach.load(next(results), place, VECTOR, overhang(window, place) + pulled)
        else:
            reach.load(next(results), place, size)
    for patch in _patches(context, op.operand):
        window = patch.window(op.source)
        reach = reach_of(context, window)
        for place in _places(context, patch, window):
            reach.load(next(results), place, WORD)


def write_staged(context: Context, op: ir.Write) -> None:
    view, code = op.destination, context.code
    staging, layout = Staging.of(context, view.operand), context.storage[view.operand.name].layout
    assert view.source
    dtype, together, window = context.storage[view.operand.name].dtype, staging.together, in_bytes(view.source)
    registers = iter(staging.registers(context, op.source))
    loads = [(next(registers), place) for place in staging.places(context)]

    def write(data: Register, width: int, address: Register, modifiers: str, last: bool = False) -> None:
        tokens: Any = {"reads": [context.free], "writes": [context.written] * last}
        code.emit(f"ds_write_b{8 * width}", address, data, modifiers=modifiers, **tokens).joins = COPIES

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
            place = context.lds_address(view, offset, more + view.origin[0] * layout.shape[COLUMN])
            write(data, width, *place, last=row == rows[-1] and (staging.transposes or load + 1 == staging.loads))
    for patch in _patches(context, view.operand):
        for load in range(patch.loads):
            start = patch.start_at(view.origin[0]) + patch.word(context.thread, load) * WORD
            write(next(registers), WORD, *context.slot_address(view.slot, start))


def _interleaved(context: Context, lines: Sequence[Register], size: int) -> Callable[[int], Register]:
    """Gives each word of the lines' elements taken in turn, which is their transpose; it is made when first wanted."""
    if len(lines) == 1:
        return lines[0].__getitem__
    middle = len(lines) // 2
    halves, unit = [_interleaved(context, half, size) for half in (lines[:middle], lines[middle:])], size * middle

    def word(index: int) -> Register:
        if unit < 4:
            low, high = (half(index // 2) for half in halves)
            result, selector = context.code.vgpr(), context.integers.constant(_ZIPS[unit][index % 2])
            context.code.emit("v_perm_b32", result, high, low, selector, reads=[context.written])
            return result
        turn, within = divmod(index, unit // 4)
        return halves[turn % 2](turn // 2 * unit // 4 + within)

    return functools.cache(word)


def transfer(context: Context, op: ir.Transfer) -> None:
    """Loads all of a window, then stores it: by vectors if its strides are ordinary, and by elements otherwise."""
    op = ir.Transfer(in_bytes(op.source), in_bytes(op.destination))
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
