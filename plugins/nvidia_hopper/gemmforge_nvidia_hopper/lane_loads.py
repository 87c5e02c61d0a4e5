"""Edge strategies for tiles at any address: the producer's lanes move them, not the copy engine."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gemmforge.core import ir
from gemmforge.core.edges import Access, Overhead
from gemmforge.core.expr import Expr, maximum, minimum, select, wrap
from gemmforge.core.problem import VECTOR
from gemmforge.core.strategy import Route
from gemmforge_nvidia_hopper import scales, tma
from gemmforge_nvidia_hopper.loads import Tma
from gemmforge_nvidia_hopper.ptx import ACCESSES, Register, Writer
from gemmforge_nvidia_hopper.target import WARPGROUP

if TYPE_CHECKING:
    from gemmforge_nvidia_hopper.selector import Selector

MAX_WORDS = 16  # of a tile in one lane
# Cycles, from timings: from one step's loads to the next one's, and that each load of a lane adds to a step
LATENCY, LOAD = 1250, 6
COPY = 25  # and, as estimated, that the producer takes for each `cp.async` of a lane
PIECE = 16  # rows that are left out together, past the end of m or n


def _loads(access: Access) -> int:
    """Of one lane."""
    return -(-access.dtype.bytes(access.shape[0] * access.shape[1]) // (access.alignment * WARPGROUP))


class LaneLoads(Tma):
    """A step waits for its loads, so this pays only where several workgroups share an SM."""

    name = "lanes"
    halves = False

    def refusal(self, access: Access) -> str | None:
        width = access.dtype.bytes(access.shape[1])
        if access.name == "d" or access.strategy.edges["ab".index(access.name)] != self.name:
            return "it serves only operands for which it is named"
        if access.dtype.bits < 8 or access.strategy.cluster != (1, 1):
            return "it serves operands of whole bytes, in workgroups that share no tile"
        if access.shifted or access.grain or access.step > 1:
            return "it serves consecutive rows of tiles that stay in place"
        if width < 32 or WARPGROUP * access.alignment % width:
            return "a tile's rows must be a power of two, from 32 bytes to one load by each lane"
        return self.limit(access) or (self.unsuited(access) if access.route == Route.SHARED else None)

    def limit(self, access: Access) -> str | None:
        fits = _loads(access) * -(-access.alignment // 4) <= MAX_WORDS
        return None if fits else f"a lane holds at most {MAX_WORDS} words of a tile"

    def overhead(self, access: Access) -> Overhead:
        waiting = LATENCY - access.target.costs.latency
        return Overhead(step=LOAD * _loads(access), latency=waiting / access.strategy.edges.count(self.name))

    def select(self, selector: Selector, op: Any) -> None:
        """The stores wait for the Commit, so that both operands' loads are in flight together."""
        writer, window, matrix = selector.writer, op.source, op.source.matrix
        (rows, width), unit = tma.in_memory_order(matrix, window.shape), matrix.alignment
        across = matrix.dtype.bytes(width) // unit
        column, valid = selector.lane % across * matrix.dtype.elements(unit), window.valid[1]
        corner = selector.pin(matrix.address + matrix.locate(*window.origin))

        def store(place: tuple[Expr, Expr], present: Expr, words: list[Register]) -> None:
            if matrix.contiguous and valid is not None and unit > matrix.dtype.size:
                words = _cut(writer, words, matrix.dtype.bytes(maximum(minimum(valid - column, width), 0)))
            address = writer.address(selector.element_address(op.destination, *place))
            writer.emit(f"st.shared.{ACCESSES[unit]}", address, words, guard=writer.guard(present))

        def load(top: int) -> Callable[[], None]:
            row, words = selector.lane // across + top, [writer.make("mov.b32", 0) for _ in range(-(-unit // 4))]
            place = tma.in_memory_order(matrix, (row, column))
            address, guard = corner + matrix.locate(*place), writer.guard(window.inside(*place) & (row < rows))
            writer.emit(f"ld.global.{ACCESSES[unit]}", words, writer.address(address, 64), guard=guard)
            return functools.partial(store, place, row < rows, words)

        stride, ending = WARPGROUP // across, window.valid[0] if matrix.contiguous else None
        with writer.sealed():
            for first in range(0, rows, piece := max(PIECE, stride)):
                with selector.when(wanted := wrap(1) if ending is None or not first else ending > first):
                    selector.landing.append((wanted, [*map(load, range(rows)[first : first + piece : stride])]))
        scales.copy(selector, op)


class LaneCopies(LaneLoads):
    """The same by `cp.async`, which takes no registers and leaves the producer free to run ahead."""

    name = "copies"

    def limit(self, access: Access) -> str | None:
        return (
            None if access.alignment >= 4 and access.dtype.bits == 16 else "it serves 16-bit rows that start on words"
        )

    def overhead(self, access: Access) -> Overhead:
        return Overhead(latency=COPY * _loads(access))

    def select(self, selector: Selector, op: Any) -> None:
        writer, window, matrix = selector.writer, op.source, op.source.matrix
        (rows, width), unit = tma.in_memory_order(matrix, window.shape), matrix.alignment
        across, valid = matrix.dtype.bytes(width) // unit, tma.in_memory_order(matrix, window.valid)[1]
        column = selector.lane % across * matrix.dtype.elements(unit)
        corner = selector.pin(matrix.address + matrix.locate(*window.origin))
        count = width if valid is None else maximum(minimum(valid - column, width), 0)
        with writer.sealed():
            for top in range(0, rows, WARPGROUP // across):
                place = tma.in_memory_order(matrix, (row := selector.lane // across + top, column))
                writer.emit(
                    f"cp.async.{'cg' if unit == VECTOR else 'ca'}.shared.global",
                    writer.address(selector.element_address(op.destination, *place)),
                    writer.address(corner + matrix.locate(*place), 64),
                    unit,
                    writer.register(select(window.inside(*place), minimum(matrix.dtype.bytes(count), unit), 0)),
                    guard=writer.guard(row < rows),
                )
        barrier = writer.address(selector.full_barrier(op.destination.slot))
        writer.emit("cp.async.mbarrier.arrive.noinc.shared::cta.b64", barrier)
        scales.copy(selector, op)


def _cut(writer: Writer, words: list[Register], size: Expr) -> list[Register]:
    """With zeros after the first `size` bytes. A shift by 32 bits or more leaves none."""
    shifts = (writer.integer(maximum(32 * (index + 1) - 8 * size, 0)) for index in range(len(words)))
    return [
        writer.make("and.b32", word, writer.make("shr.u32", -1, each)) for word, each in zip(words, shifts, strict=True)
    ]


def land(selector: Selector, slot: ir.Slot) -> None:
    """Stores what the lanes have loaded, and has each warp arrive at the slot's barrier."""
    writer = selector.writer
    with writer.sealed():
        while selector.landing:
            wanted, stores = selector.landing.pop(0)
            with selector.when(wanted):
                for store in stores:
                    store()
    writer.emit("fence.proxy.async.shared::cta")
    writer.emit("bar.warp.sync", "0xffffffff")
    writer.emit(
        "mbarrier.arrive.shared::cta.b64", "_", writer.address(selector.full_barrier(slot)), guard=writer.elect()
    )
