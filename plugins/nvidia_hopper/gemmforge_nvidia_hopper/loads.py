"""The edge strategies of Hopper's operands, and the way from shared memory to registers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gemmforge.core import ir
from gemmforge.core.edges import Access, EdgeStrategy, Overhead
from gemmforge.core.expr import Expr
from gemmforge.core.layout import COLUMN, ROW
from gemmforge.core.problem import VECTOR
from gemmforge.core.strategy import Route
from gemmforge.core.tiling import fragment_layout
from gemmforge_nvidia_hopper import stores, tma
from gemmforge_nvidia_hopper.ptx import Register

if TYPE_CHECKING:
    from gemmforge_nvidia_hopper.selector import Selector


class BoxLoads(EdgeStrategy):
    """Loads by the copy engine, which fills in zeros past the matrix's end."""

    zero_fills = True

    def arrange(self, shape: tuple[int, int], size: int, alignment: int, k_major: bool, share: int) -> tma.Arrangement:
        raise NotImplementedError

    def hands(self, operand: ir.Operand) -> int:
        """How far apart to put the rows of neighbouring lanes, so that reads of the tile meet in no bank."""
        return 1

    def select(self, selector: Selector, op: Any) -> None:
        operand, writer = op.operand, selector.writer
        arrangement, slot = selector.arrangements[operand], op.destination.slot
        place, mask = selector.sharers(operand)
        opcode = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        multicast = [] if arrangement.share == 1 else [writer.make("cvt.u16.u32", writer.register(mask), kind="b16")]
        copies = [
            (
                writer.address(selector.tile_address(operand, slot) + box.offset),
                tma.source(writer, op.source, arrangement, box),
            )
            for box in arrangement.boxes(place)
        ]
        barrier, leader = writer.address(selector.full_barrier(slot)), writer.elect()
        for copy in copies:
            writer.emit(opcode + ".multicast::cluster" * len(multicast), *copy, barrier, *multicast, guard=leader)


class Tma(BoxLoads):
    """Aligned tiles go straight between global and swizzled shared memory, within the hardware's bounds."""

    name = "tma"

    def refusal(self, access: Access) -> str | None:
        if not (access.ordinary or access.scratch):
            return "it needs ordinary strides"
        if access.alignment < VECTOR:
            return "rows must start on 16 bytes" + ", and end there too" * (access.name == "d")
        if access.name != "d" and access.shifted and access.k_major:
            return "steps along k must start on 16 bytes"
        if access.name != "d" and access.shape[1] * access.dtype.size % 32:
            return "a tile's rows must be multiples of 32 bytes"
        return None

    def overhead(self, access: Access) -> Overhead:
        narrow = (
            access.name != "d" and tma.panel_width(access.shape[1], access.dtype.size) * access.dtype.size < tma.LINE
        )
        return Overhead(traffic=1.3 if narrow or access.step > 1 else 1)

    def arrange(self, shape: tuple[int, int], size: int, alignment: int, k_major: bool, share: int) -> tma.Arrangement:
        return tma.Panels(shape, size, tma.panel_width(shape[1], size), share)

    def select(self, selector: Selector, op: Any) -> None:
        if isinstance(op, ir.Store):
            stores.store(selector, op, stores.drain_boxes)
        else:
            super().select(selector, op)


class Shift(BoxLoads):
    """Rows arrive with their misalignment, and lose it on the way through registers; results gain theirs the same way."""

    name = "shift"

    def refusal(self, access: Access) -> str | None:
        if access.name == "d":
            return None
        if access.route != Route.DIRECT:
            return "the operand must pass through registers"
        if not access.ordinary or access.step > 1:
            return "it serves consecutive rows with ordinary strides"
        return None

    def overhead(self, access: Access) -> Overhead:
        if access.name == "d":
            return Overhead(traffic=1.6)
        return Overhead(step=60, traffic=1.4)

    def arrange(self, shape: tuple[int, int], size: int, alignment: int, k_major: bool, share: int) -> tma.Arrangement:
        # Lanes of one read span 16 bytes of 8 rows or, if they take whole words along m or n, 32 bytes of 4 rows.
        padding = VECTOR if k_major or alignment < 4 else 2 * VECTOR
        return tma.Classes(shape, size, VECTOR // alignment, padding // size, share)

    def hands(self, operand: ir.Operand) -> int:
        alignment = operand.matrix.alignment
        return VECTOR // alignment if operand.k_major or alignment < 4 else 2

    def select(self, selector: Selector, op: Any) -> None:
        if isinstance(op, ir.Store):
            stores.store(selector, op, stores.drain_vectors)
        else:
            super().select(selector, op)


def read(selector: Selector, op: ir.Read) -> None:
    """Fills each word of a fragment from the widest loads that the tile's alignment allows."""
    writer, view, operand = selector.writer, op.source, op.source.operand
    layout = selector.dealt(fragment_layout(selector.atom, selector.strategy, operand.axis, view.shape), ROW)
    own = layout.coordinates(wave=selector.wave, lane=selector.lane)
    loaded: dict[Expr, Register] = {}

    def element(register: int) -> tuple[Register, int]:
        """A register that holds it, and in which half."""
        more = layout.coordinates(register=register)
        address = selector.element_address(view, own[ROW] + more[ROW], own[COLUMN] + more[COLUMN])
        half = (address % 4).constant
        start = address - (half or 0)
        if start not in loaded:
            loaded[start] = writer.make(f"ld.shared.u{16 if half is None else 32}", writer.address(start))
        return loaded[start], (half or 0) // 2

    words = selector.registers(op.destination)
    pairs = [(element(2 * index), element(2 * index + 1)) for index in range(len(words))]
    for word, ((low, low_half), (high, high_half)) in zip(words, pairs, strict=True):
        if low is high and (low_half, high_half) == (0, 1):
            writer.emit("mov.b32", word, low)
        else:
            writer.emit("prmt.b32", word, low, high, hex((0x5410, 0x5432)[low_half] + 0x2200 * high_half))


def clear(selector: Selector, op: ir.Clear) -> None:
    writer, threads = selector.writer, selector.consumer_threads
    thread = selector.wave * selector.atom.lanes + selector.lane
    for view in op.views:
        across = VECTOR // view.operand.matrix.dtype.size
        zero, column = writer.make("mov.b16", 0, kind="b16"), thread % across
        for first in range(0, view.shape[0], threads // across):
            row = thread // across + first
            guard = writer.guard((column < op.columns) & (row < view.shape[0]))
            writer.emit("st.shared.b16", writer.address(selector.element_address(view, row, column)), zero, guard=guard)
    writer.emit("fence.proxy.async.shared::cta")
    writer.emit("bar.sync", 1, threads)
