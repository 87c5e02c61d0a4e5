"""Scales and zero points travel with their tile: the producer's lanes copy them into the slot, word by word.

`cp.async` takes any layout and stride, which TMA does not, and keeps the consumers from ever waiting for memory.

Where each row of weights has its own run of scales, a step needs only a few bytes from each of hundreds of lines. Those
are copied for a *span* of several steps at once, into a second ring of two places.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import (
    Expr,
    Integer,
    Level,
    bounded,
    ceil_div,
    equal,
    maximum,
    minimum,
    next_power_of_two,
    select,
    variable,
    wrap,
)
from gemmforge.core.matrices import HALF
from gemmforge.core.problem import LINE, SECTOR, VECTOR, Problem
from gemmforge.core.scaling import carried
from gemmforge.core.strategy import Strategy
from gemmforge.core.types import E8M0, F32, DType
from gemmforge.errors import Refusal
from gemmforge_nvidia_hopper.ptx import Register, Writer
from gemmforge_nvidia_hopper.target import WARPGROUP

if TYPE_CHECKING:
    from gemmforge_nvidia_hopper.selector import Selector

WORD = 4
SPANS = variable("spans", hi=3, level=Level.WAVE)  # so far, modulo 4: the place in their ring, and its lap
_UNROLLED = 8  # copies of a lane; ptxas keeps the address of each in the producer's few registers


@attrs.frozen
class Table:
    """One tile's scales or zero points: an entry for each `grain` of its rows and k.

    Entries that are neighbours in memory form a run, which lands as far into a `unit` as it was.
    """

    dtype: DType
    grain: tuple[int, int]
    entries: tuple[int, int]
    along: int  # the axis of the runs
    length: int  # of each, in entries
    offset: int  # in the slot, or in the span's place
    pieces: int  # tables like this, one after the other: a gated product has one for each half of B's tile
    span: int = 0  # of k, if that is more than a step

    @property
    def unit(self) -> int:
        """Bytes that a lane copies at a time."""
        return VECTOR if self.span else WORD

    @property
    def runs(self) -> int:
        return math.prod(self.entries) // self.length

    @property
    def words(self) -> int:
        """The units of a run."""
        return -(-((self.length - 1) * self.dtype.size + self.unit) // self.unit)

    @property
    def bytes(self) -> int:
        return self.runs * self.words * self.unit

    def suits(self, matrix: ir.Matrix) -> bool:
        consecutive = (matrix.contiguous, matrix.block[self.along], matrix.spacing.constant)
        whole = not any(side % grain for side, grain in zip(matrix.block, self.grain, strict=True))
        return whole and (self.length == 1 or consecutive == (self.along, self.grain[self.along], 1))

    def covered(self, window: ir.Window) -> tuple[ir.Window, Integer]:
        """The window that it serves, and how far into that a step's own starts."""
        if not self.span:
            return window, 0
        k = bounded(window.origin[1], 0, window.origin[1].hi)
        origin, shape = (window.origin[0], k // self.span * self.span), (window.shape[0], self.span)
        valid = (window.valid[0], window.matrix.extents[1] - origin[1])
        return attrs.evolve(window, origin=origin, shape=shape, valid=valid), k % self.span

    def first(self, run: Integer) -> tuple[Any, Any]:
        """Where in the tile a run starts."""
        across = self.entries[self.along] // self.length
        place = (wrap(run) // across, wrap(run) % across)[:: 1 if self.along else -1]
        return place[0] * self.grain[0], place[1] * self.grain[1]

    def locate(self, row: Integer, k: Integer) -> tuple[Expr, Expr]:
        """The run that holds an element's entry, and its place in that."""
        outer, inner = (wrap(row) // self.grain[0], wrap(k) // self.grain[1])[:: 1 if self.along else -1]
        return outer * (self.entries[self.along] // self.length) + inner // self.length, inner % self.length


def _span(problem: Problem, strategy: Strategy) -> int:
    """The whole steps in which a row's scales fill a sector, if they are all the weights' and lie along k."""
    inside = [each if each and each.applied != "epilogue" else None for each in problem.scaling]
    scaling, other = inside[strategy.swap], inside[not strategy.swap]
    if other or not scaling or not scaling.parts or problem.a.bits == problem.b.bits or strategy.turns > 1:
        return 0
    if scaling.layout != "r" or scaling.block[0] != 1 or not scaling.block[1]:
        return 0
    sector = scaling.block[1] * SECTOR // max(each.size for each in scaling.parts.values())
    span = math.lcm(sector, strategy.tile[2])
    return span if strategy.tile[2] < span <= 3 * sector else 0


def tables(problem: Problem, strategy: Strategy, halved: bool) -> dict[tuple[int, str], Table]:
    """By operand and part, one after the other."""
    found, offset, tile, span = {}, 0, strategy.tile, _span(problem, strategy)
    for axis, (scaling, applied) in enumerate(zip(problem.scaling, carried(problem), strict=True)):
        if scaling and (travelling := scaling if scaling.applied == "promotion" else applied):
            if axis == 0 and problem.batching.gather and (scaling.block[0] or scaling.zero):  # a copy, row by row
                scaling = attrs.evolve(scaling, block=(1, scaling.block[1]), layout="r")
            pieces = 1 + (halved and axis)
            shape, along = (tile[axis] // pieces, span or tile[2]), int(scaling.layout == "r")
            rows, depth = map(math.gcd, shape, scaling.block)
            entries = (shape[0] // rows, shape[1] // depth)
            length = entries[along] if (rows, depth)[along] == scaling.block[along] else 1
            for part, dtype in travelling.parts.items():
                found[axis, part] = Table(dtype, (rows, depth), entries, along, length, offset, pieces, span)
                offset += found[axis, part].bytes * pieces
    return found


def promoted(problem: Problem, strategy: Strategy) -> list[tuple[int, DType]]:
    """For each of the atom's operands whose scales multiply partial sums: how many a lane needs, and their type."""
    spans = (
        (strategy.swap, 16, 8),
        (not strategy.swap, strategy.tile[not strategy.swap], 4),
    )  # a warp's, and its lanes
    return [
        (size // max(math.gcd(size, scaling.block[0]), lanes), scaling.scale)
        for axis, size, lanes in spans
        if (scaling := problem.scaling[axis]) and scaling.scale and scaling.applied == "promotion"
    ]


def _start(window: ir.Window, part: str, position: tuple[Any, Any], further: Integer = 0) -> Expr:
    """In global memory: of the window's own matrix, or of the one that is `further` halves on."""
    matrix: ir.Matrix = getattr(window.matrix.scales, part)
    gap = sum(layer.stride for layer in matrix.stack if layer.name == HALF)
    return matrix.address + wrap(further) * gap + matrix.locate(*window.position(*position))


def _in_slot(selector: Selector, view: ir.View, table: Table, piece: Integer) -> Expr:
    return selector.table_address(view.slot) + table.offset + piece * table.bytes


def span_ends(loop: ir.Loop, span: int) -> tuple[Expr, Expr]:
    """Whether the loop's step is the first of a span or of its item, and whether it is the last."""
    ops = ir.walk(loop.body)
    window = next(x for op in ops if isinstance(op, ir.Copy | ir.Read) and (x := _window(op.source)))
    k = bounded(window.origin[1], 0, window.origin[1].hi) % span
    return equal(loop.variable, 0) | equal(k, 0), (loop.variable + 1 >= loop.stop) | equal(k, span - window.shape[1])


def _window(source: ir.Window | ir.View) -> ir.Window | None:
    return source.source if isinstance(source, ir.View) else source


def prefetch(selector: Selector, op: ir.Prefetch) -> None:
    """A lane asks for each line of a run."""
    for table, part in (
        (table, part) for (axis, part), table in selector.memory.tables.items() if axis == op.operand.axis
    ):
        lines = -(-table.length * table.dtype.size // LINE)
        for first in range(0, min(table.runs * lines, _UNROLLED * WARPGROUP), WARPGROUP):
            run, line = (selector.lane + first) // lines, (selector.lane + first) % lines
            position, window = list(table.first(run)), table.covered(op.source)[0]
            position[table.along] += line * table.dtype.elements(LINE) * table.grain[table.along]
            with selector.writer.sealed():
                guard = selector.writer.guard((run < table.runs) & window.inside(*position))
                start = _start(window, part, (position[0], position[1]))
                selector.writer.emit("prefetch.global.L2", selector.writer.address(start, 64), guard=guard)


def copy(selector: Selector, op: ir.Copy) -> None:
    view, axis, own = op.destination, op.operand.axis, selector.memory.tables
    assert isinstance(view, ir.View)
    if parts := [part for each, part in own if each == axis]:
        with selector.filling_tables():
            for part in parts:
                _copy_table(selector, view, part)
    if own and axis == max(own)[0] and view.origin[0] + view.shape[0] == op.operand.shape[0]:
        barrier = selector.writer.address(selector.full_barrier(view.slot))
        selector.writer.emit("cp.async.mbarrier.arrive.noinc.shared::cta.b64", barrier)


def _copy_table(selector: Selector, view: ir.View, part: str) -> None:
    """Entries outside the matrix become zeros, as whatever lies there may be NaN."""
    writer, table = selector.writer, selector.memory.tables[view.operand.axis, part]
    assert view.source is not None
    window, unit = table.covered(view.source)[0], table.unit
    if max(window.step) > 1 or any(x.divisor % grain for x, grain in zip(window.origin, table.grain, strict=True)):
        raise Refusal("tiles that are moved or interleaved would straddle the blocks of scales")
    if not table.suits(getattr(window.matrix.scales, part)):
        raise Refusal(f"the {part}s do not lie as their slot expects")
    valid, target = window.valid[table.along], _in_slot(selector, view, table, view.origin[0] // view.shape[0])
    count = table.length if valid is None else minimum(ceil_div(valid, table.grain[table.along]), table.length)
    across = min(next_power_of_two(table.words), WARPGROUP)  # lanes to a run
    sweeps = -(-table.words // across)
    turns = -(-table.runs * across // WARPGROUP) * sweeps

    def take(turn: Integer) -> None:
        run = selector.lane // across + turn // sweeps * (WARPGROUP // across)
        word, position = selector.lane % across + turn % sweeps * across, table.first(run)
        start = _start(window, part, position)
        left = start % unit + count * table.dtype.size - word * unit
        writer.emit(
            f"cp.async.{'cg' if unit == VECTOR else 'ca'}.shared.global",
            writer.address(target + (run * table.words + word) * unit),
            writer.address(start - start % unit + word * unit, 64),
            unit,
            writer.register(select(window.inside(*position), maximum(minimum(left, unit), 0), 0)),
            guard=writer.guard((run < table.runs) & (word < table.words)),
        )

    if turns > _UNROLLED:
        counter = variable("turn", hi=turns - 1, level=Level.WAVE)
        with selector.loop(ir.Loop(counter, wrap(0), wrap(turns), wrap(1), ())):
            take(counter)
    else:
        for turn in range(turns):
            take(turn)


class Entries:
    """Reads one table of a slot that has landed, each entry once."""

    def __init__(self, selector: Selector, view: ir.View, part: str, dtype: DType) -> None:
        """They come as f32, or as pairs of a 16-bit `dtype`."""
        self.selector, self.view, self.part, self.dtype = selector, view, part, dtype
        self.table = selector.memory.tables[view.operand.axis, part]
        self._loaded: dict[Expr, Register] = {}

    def __call__(self, row: Integer, k: Integer) -> Register:
        view, table, writer = self.view, self.table, self.selector.writer
        assert view.source is not None
        rows, row = view.source.shape[0], wrap(row) + view.origin[0]
        window, before = table.covered(view.source)
        shared = math.gcd(table.grain[1], view.source.shape[1])  # of k: so that an entry's address has one spelling
        run, place = table.locate(row % rows, before + (view.origin[1] + view.skip + k) // shared * shared)
        slack = _start(window, self.part, table.first(run), row // rows - view.origin[0] // rows) % table.unit
        address = _in_slot(self.selector, view, table, row // rows) + run * table.words * table.unit
        address += slack + place * table.dtype.size
        if address not in self._loaded:
            self._loaded[address] = _load(writer, address, table.dtype, self.dtype)
        return self._loaded[address]


def _load(writer: Writer, address: Expr, source: DType, dtype: DType) -> Register:
    spelling = {"i8": "s8", "u8": "u8", "e8m0": "u8"}.get(source.name, f"b{source.bits}")
    raw = writer.make(f"ld.shared.{spelling}", writer.address(address), kind="b16" if source.bits == 16 else "b32")
    if source == dtype:
        return raw if dtype == F32 else writer.make("mov.b32", [raw, raw])
    if source == E8M0:  # the exponent of an f32 or a bf16; but 0 is half the least normal number, and 255 is NaN
        unit, kind = (1 << 23, "f32") if dtype == F32 else (0x0080_0080, "bf16x2")
        power = writer.make("max.u32", writer.make("mul.lo.s32", raw, unit), unit // 2)
        return writer.make(f"fma.rn.{kind}", power, writer.register(0), power)
    number = writer.make("cvt.rn.f32.s32" if source.integer else f"cvt.f32.{source}", raw)
    return number if dtype == F32 else writer.make(f"cvt.rn.{dtype}x2.f32", number, number)
