"""How tiles lie in shared memory, and the tensor maps and boxes that move them.

Here a tile is rows × contiguous elements, as in memory. The copy engine wants a map's base and stride, and each box's
start, on 16 bytes. So an unaligned matrix gets one map for each class of rows that are `period` apart: those rows
share their misalignment and have a legal stride, and their map starts at the 16-byte boundary before the first.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from gemmforge.core import ir
from gemmforge.core.edges import Access
from gemmforge.core.expr import (
    Expr,
    Integer,
    Level,
    argument,
    bounded,
    ceil_div,
    equal,
    maximum,
    minimum,
    negate,
    round_up,
    select,
    wrap,
)
from gemmforge.core.launch import TensorMap
from gemmforge.core.layout import COLUMN, ROW, Layout, Swizzle
from gemmforge.core.problem import LINE, MAX_SIZE, VECTOR
from gemmforge.core.roles import streams
from gemmforge.core.splitting import pairs, reduces
from gemmforge.errors import Refusal
from gemmforge_nvidia_hopper.ptx import Address, Writer

if TYPE_CHECKING:
    from gemmforge_nvidia_hopper.selector import Selector

MAX_BOX, MAX_RANK = 256, 5
MAX_ISSUERS = 4  # warps of the producer that divide a tile's boxes among them
SWIZZLE_PERIOD = 1024
STREAMING_WIDTH = 32


def in_memory_order(matrix: ir.Matrix, pair: tuple[Any, Any]) -> tuple[Any, Any]:
    """Puts the contiguous axis last; and back again."""
    return pair if matrix.contiguous else (pair[1], pair[0])


def panel_width(width: int, size: int) -> int:
    """Elements in the widest swizzle span that divides a row."""
    return min(LINE // size, width & -width)


class Box(NamedTuple):
    row: Integer  # of its first element, in the tile
    column: int
    offset: Integer  # bytes from the start of the tile in shared memory


@attrs.frozen
class Panels:
    """Swizzled panels side by side, each at most 128 bytes wide: what `wgmma` reads and `stmatrix` writes."""

    shape: tuple[int, int]
    size: int  # of an element
    width: int
    share: int = 1  # workgroups that each copy a part of it for all
    pieces: tuple[int, int] = (1, 1)  # along each axis, that are copied one by one
    issuers = 1

    @property
    def bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.size

    @property
    def swizzle(self) -> int:
        return self.width * self.size if self.width * self.size > VECTOR else 0

    @property
    def box(self) -> tuple[int, int]:
        rows = self.shape[0] // self.pieces[0]
        fitting = [n for n in range(8, min(rows, MAX_BOX) + 1, 8) if rows % (n * self.share) == 0]
        if not fitting:
            raise Refusal(f"{rows} rows do not split into {self.share} parts of whole 8-row groups")
        return fitting[-1], self.width

    def offset(self, row: Integer, column: Integer, window: ir.Window | None = None) -> Expr:
        rows = self.shape[0]
        swizzle = Swizzle(LINE // self.size, VECTOR // self.size, self.width * self.size // VECTOR)
        panel = Layout.of(offset=[(self.width, COLUMN, 1), (rows, ROW, 1)], swizzle=swizzle)
        inside = panel.offset(wrap(row), wrap(column) % self.width)
        return wrap((inside + wrap(column) // self.width * (rows * self.width)) * self.size)

    def boxes(self, member: Integer) -> list[Box]:
        """The boxes of the first piece that this one of the sharing workgroups copies."""
        part = self.shape[0] // self.pieces[0] // self.share
        starts = [
            (member * part + row, column)
            for column in range(0, self.shape[1] // self.pieces[1], self.width)
            for row in range(0, part, self.box[0])
        ]
        return [Box(row, column, (row * self.width + column * self.shape[0]) * self.size) for row, column in starts]


@attrs.frozen
class Classes:
    """Each class of rows in a block of its own, unswizzled, every row still as far into a grain as it was."""

    shape: tuple[int, int]
    size: int
    period: int
    grain: int  # bytes: boxes start on a multiple of this
    padding: int  # bytes by which they are wider than the tile: a grain or more
    share: int = 1
    pieces = (1, 1)
    swizzle = 0

    @property
    def pitch(self) -> int:
        return self.shape[1] * self.size + self.padding

    @property
    def bytes(self) -> int:
        return self.shape[0] * self.pitch

    @property
    def box(self) -> tuple[int, int]:
        rows, width = self.shape[0] // max(self.period, self.share), self.pitch // self.size
        if max(rows, width) > MAX_BOX or rows * self.pitch % LINE:
            raise Refusal(f"the copy engine has no box of {rows}×{width} for a class of unaligned rows")
        return rows, width

    def offset(self, row: Integer, column: Integer, window: ir.Window | None = None) -> Expr:
        assert window is not None
        first_row, first_column = in_memory_order(window.matrix, window.origin)
        place = wrap(row) % self.period
        slack = (window.matrix.misalignment(first_row + place, self.grain) + first_column * self.size) % self.grain
        return wrap(
            (place * (self.shape[0] // self.period) + wrap(row) // self.period) * self.pitch
            + slack
            + column * self.size
        )

    @property
    def issuers(self) -> int:
        return min(max(self.period // self.share, 1), MAX_ISSUERS)

    def boxes(self, member: Integer) -> list[Box]:
        """`member` counts through the sharing workgroups, then through the issuing warps of each."""
        rows, boxes = self.box[0], []
        for first in range(0, max(self.period, self.share), self.share * self.issuers):
            place, part = wrap(member + first) % self.period, wrap(member + first) // self.period * rows
            boxes.append(
                Box(place + part * self.period, 0, (place * (self.shape[0] // self.period) + part) * self.pitch)
            )
        return boxes


Arrangement = Panels | Classes


def halved(arrangement: Arrangement, k_major: bool) -> Arrangement:
    """For a tile of B whose two halves along n come from two matrices."""
    if isinstance(arrangement, Classes):
        return arrangement
    if k_major:
        return attrs.evolve(arrangement, pieces=(2, 1))
    return attrs.evolve(arrangement, pieces=(1, 2), width=math.gcd(arrangement.width, arrangement.shape[1] // 2))


def objection(access: Access, classes: bool = False) -> str | None:
    """Why tensor maps cannot reach a matrix that varies by tile. With `classes`, each class of rows would have one."""
    batching, gated = access.problem.batching, access.problem.epilogue.gated and access.name == "b"
    if batching.pointers and not access.scratch:
        return "a tensor map needs an address that the host knows"
    if (access.step > 1 or access.grain) and batching.dimensions:
        return "interleaved tiles serve single matrices"
    if classes and access.problem.distances(access.name) and not access.k_major:
        return "of several matrices, it serves only those that lie end to end and are contiguous along k"
    if classes:
        return None
    if gated and not access.k_major and access.shape[1] * access.dtype.size % 64:
        return "each half of a tile's rows must be a multiple of 32 bytes"
    if gated and access.k_major and access.shape[0] % (16 * access.strategy.cluster[0]):
        return "each workgroup's share of a tile's half must be whole groups of 8 rows"
    return None


def _unstacked(matrix: ir.Matrix, layers: Iterable[ir.Layer]) -> tuple[ir.Matrix, list[ir.Layer]]:
    """The first matrix along these layers of its stack, and the layers as a tensor map has them, the innermost first.

    A layer whose stride is 0 becomes one of a single matrix, since the driver documents no map with such a stride.
    """
    address, mapped = matrix.address, []
    for layer in layers:
        address -= layer.at * layer.stride
        count = select(layer.stride > 0, maximum(layer.extent, 1), 1)
        at, stride = minimum(layer.at, argument(count - 1)), select(layer.stride > 0, layer.stride, VECTOR)
        mapped.append(layer._replace(at=at, extent=count, stride=stride))
    return attrs.evolve(matrix, address=address, stack=()), mapped[::-1]


def piled(matrix: ir.Matrix) -> tuple[Expr, Expr, Expr]:
    """A stack as one tall matrix: the row at which this one starts, all the rows, and whether they lie like that.

    Unaligned matrices differ in their misalignment, and so only then do the classes of their rows share tensor maps.
    """
    first, rows, dense = wrap(0), matrix.extents[0], wrap(1)
    for layer in _unstacked(matrix, matrix.stack)[1]:
        dense &= (layer.extent < 2) | equal(layer.stride, rows * matrix.dtype.bytes(matrix.pitch))
        first, rows = first + layer.at * argument(rows), minimum(rows * layer.extent, MAX_SIZE + 1)
    return first, rows, dense & (rows <= MAX_SIZE)


def source(
    writer: Writer, window: ir.Window, arrangement: Arrangement, box: Box, grain: int = VECTOR, trim: Trim | None = None
) -> Address:
    """The tensor map and the coordinates of one box of a window, which starts on a multiple of `grain` bytes.

    With `trim`, the matrix's last box has only the rows that are left.
    """
    short, multiple = (trim.short(box), trim.multiple) if trim else (wrap(0), 1)
    classes, size = isinstance(arrangement, Classes), window.matrix.dtype.size
    moving = (layer for layer in window.matrix.stack if classes or layer.at.level > Level.HOST)
    matrix, layers = _unstacked(window.matrix, moving)
    row, column = in_memory_order(matrix, window.position(*in_memory_order(matrix, (box.row, box.column))))
    if layers and classes:
        first, total, _ = piled(window.matrix)
        matrix = attrs.evolve(matrix, extents=(bounded(total, 1, MAX_SIZE), matrix.extents[1]))
        row, layers = bounded(row + first, 0, (1 << 31) - 1), []
    period = arrangement.period if isinstance(arrangement, Classes) else in_memory_order(matrix, window.step)[0]
    rows, width = (maximum(extent, 1) for extent in in_memory_order(matrix, matrix.extents))
    if max(matrix.address.level, rows.level, width.level) > Level.HOST or 2 + len(layers) > MAX_RANK:
        raise Refusal(f"no tensor map describes {matrix.name.upper()}: the host must know it, in {MAX_RANK} dimensions")

    def class_map(first: int, short: int) -> TensorMap[Expr]:
        start = matrix.address + minimum(first, rows - 1) * matrix.pitch * size
        own_rows, (box_rows, box_width) = maximum(ceil_div(rows - first, period), 1), arrangement.box
        height = round_up((own_rows - 1) % box_rows + 1, multiple) if short else box_rows
        height = minimum(height, own_rows) if layers and not trim else height  # a store of a small matrix
        shape = (box_width, height, *[1] * len(layers))
        extents = (width + start % grain // size, own_rows, *(layer.extent for layer in layers))
        strides = (matrix.pitch * size * period, *(layer.stride for layer in layers))
        return TensorMap(size, start - start % grain, extents, strides, tuple(map(wrap, shape)), arrangement.swizzle)

    x = (column + matrix.misalignment(row, grain) // size) // (grain // size) * (grain // size)
    y = select(row % period < rows, row // period, 1)  # a class without rows has a map of one, which is then missed
    maps = tuple(class_map(first, each) for each in range(short.hi + 1) for first in range(period))
    which = writer.tensor_map(maps, row % period + short * period)
    return Address(which, 0, tuple(map(writer.register, (x, y, *(layer.at for layer in layers)))))


def _multiple(program: ir.Program, operand: ir.Operand, arrangement: Arrangement) -> int:
    """Of rows, to which the last box is cut."""
    problem, strategy = program.problem, program.strategy
    if problem.batching.groups and operand.axis == 0:  # tiles start at any row, so the host cannot know what is left
        return arrangement.box[0]
    halved = problem.epilogue.gated and not pairs(program.target, problem, strategy, program.operands[1].edge.halves)
    if halved or strategy.stream or (strategy.split != 1 and not reduces(program.target, problem, strategy)):
        return 4  # lanes leave whole vectors of sums in the workspace, and none is to be undefined
    return 1


def _trim(selector: Selector, operand: ir.Operand, window: ir.Window) -> Trim:
    arrangement = selector.arrangements[operand]
    if window.shape[0] == operand.shape[0] and isinstance(arrangement, Panels):
        arrangement = attrs.evolve(arrangement, pieces=(1, 1))
    assert window.shape[0] * math.prod(arrangement.pieces) == operand.shape[0]
    return Trim(window, arrangement, _multiple(selector.program, operand, arrangement))


def _own_boxes(selector: Selector, operand: ir.Operand, trim: Trim) -> Iterator[Box]:
    """Those that this warp issues. What is emitted for each runs only if the box is wanted."""
    arrangement, (place, _) = trim.arrangement, selector.sharers(operand)
    for box in arrangement.boxes(place + bounded(selector.issuer, 0, arrangement.issuers - 1) * arrangement.share):
        with selector.when((selector.issuer < arrangement.issuers) & trim.wanted(box), hoist=True):
            yield box


def streaming(program: ir.Program) -> list[tuple[Expr, int | None]]:
    """The axis of the operand that is to leave L2 first, if any, in the calls for which each condition holds.

    Weights against a few rows are not to push their scales and the rows out. Each case gets a loop of its own: one load
    for all, with `evict_normal` as its other policy, took up to 1.5 times as long on an H100 where tiles are shared.
    """
    first = program.operands[program.strategy.swap]
    if first.matrix.dtype.bits < program.atom.types[0].bits and program.atom.shape[1] <= STREAMING_WIDTH:
        return [(wrap(1), first.axis)]
    if not program.strategy.lookahead[1]:
        return [(wrap(1), None)]
    return [(negate(streams(0) | streams(1)), None), (streams(0), 0), (streams(1), 1)]


def prefetch(selector: Selector, op: ir.Prefetch, grain: int) -> None:
    writer, trim = selector.writer, _trim(selector, op.operand, op.source)
    for box in _own_boxes(selector, op.operand, trim):
        tensor = source(writer, op.source, trim.arrangement, box, max(grain, op.operand.grain), trim)
        writer.emit(f"cp.async.bulk.prefetch.tensor.{len(tensor.coordinates)}d.L2.global", tensor, guard=writer.elect())


def load(selector: Selector, op: ir.Copy, grain: int) -> None:
    """Issues this warp's boxes of a Copy, and counts the bytes that the slot's barrier is to expect."""
    operand, writer, view = op.operand, selector.writer, op.destination
    assert isinstance(view, ir.View)
    trim, (_, mask) = _trim(selector, operand, op.source), selector.sharers(operand)
    arrangement = trim.arrangement
    row, column = in_memory_order(operand.matrix, view.origin)
    start = selector.tile_address(operand, view.slot) + (arrangement.offset(row, column) if row or column else 0)
    selector.expected += trim.bytes
    hint = [writer.evict_first()] if selector.streamed == operand.axis else []
    for box in _own_boxes(selector, operand, trim):
        multicast = [writer.make("cvt.u16.u32", writer.register(mask), kind="b16")] if arrangement.share > 1 else []
        destination = writer.address(start + box.offset)
        tensor = source(writer, op.source, arrangement, box, max(grain, operand.grain), trim)
        writer.emit(
            f"cp.async.bulk.tensor.{len(tensor.coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            + ".multicast::cluster" * len(multicast)
            + ".L2::cache_hint" * len(hint),
            destination,
            tensor,
            writer.address(selector.full_barrier(view.slot)),
            *multicast,
            *hint,
            guard=writer.elect(),
        )


class Trim(NamedTuple):
    """Filling in a row of zeros takes the copy engine three times as long as loading one.

    So past the end of m or n, where a tile may hold anything, boxes are left out and the last one is cut short.
    """

    window: ir.Window
    arrangement: Arrangement
    multiple: int = 1  # of its rows

    @property
    def valid(self) -> Expr | None:
        trimmed = isinstance(self.arrangement, Panels) and self.window.origin[0].lo >= 0
        return self.window.valid[0] if trimmed else None

    def wanted(self, box: Box) -> Expr:
        return (
            wrap(1) if self.valid is None else self.valid > (box.row if self.window.matrix.contiguous else box.column)
        )

    def short(self, box: Box) -> Expr:
        if self.valid is None or self.multiple == self.arrangement.box[0] or not self.window.matrix.contiguous:
            return wrap(0)
        return self.valid < self.arrangement.box[0] + box.row

    @property
    def bytes(self) -> Expr:
        """That all the boxes bring."""
        size, rows = self.arrangement.bytes // math.prod(self.arrangement.pieces), self.window.shape[0]
        if self.valid is None:
            return wrap(size)
        grain = self.multiple if self.window.matrix.contiguous else self.arrangement.box[1]
        return round_up(maximum(minimum(self.valid, rows), 0), grain) * (size // rows)
