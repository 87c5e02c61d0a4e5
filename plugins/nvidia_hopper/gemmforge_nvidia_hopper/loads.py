"""The edge strategies of Hopper's operands, and the way from shared memory to registers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import attrs

from gemmforge.core import ir
from gemmforge.core.edges import Access, EdgeStrategy, Overhead
from gemmforge.core.expr import Expr, Integer, bounded, maximum
from gemmforge.core.layout import COLUMN, ROW
from gemmforge.core.problem import LINE, NARROW_PITCH, SECTOR, VECTOR
from gemmforge.core.scaling import promotion
from gemmforge.core.strategy import Route
from gemmforge.core.tiling import fragment_layout, granules
from gemmforge.core.types import E8M0
from gemmforge.errors import Refusal
from gemmforge_nvidia_hopper import expansion, scales, stores, tma, vectors
from gemmforge_nvidia_hopper.ptx import HALVES, KINDS, Register
from gemmforge_nvidia_hopper.target import (
    ATOM_ROWS,
    FITTED,
    FMA_READS,
    NARROW,
    WARPS_ACROSS,
)

if TYPE_CHECKING:
    from gemmforge_nvidia_hopper.selector import Selector


def fma_factors(access: Access) -> int:
    """The operand's elements that the lanes sharing one `fma` unit read in a step; 0 for other atoms."""
    strategy, atom, axis = access.strategy, access.target.atom(access.strategy.atom), "ab".index(access.name)
    rows = strategy.tile[axis] // granules(atom, strategy)[axis]
    return rows * strategy.tile[2] * strategy.waves[strategy.swap] * atom.vector


def promoting(access: Access) -> Overhead:
    """For the first operand: what it costs a step that each wave multiplies, waits and promotes by turns."""
    atom, strategy = access.atom, access.strategy
    block, waves = promotion(access.problem, atom.promote), strategy.waves[strategy.swap]
    if not block or access.name != "ab"[strategy.swap]:
        return Overhead()
    block, factors = math.gcd(block, strategy.tile[2]), scales.promoted(access.problem, strategy)
    issued = atom.shape[1] / 2 + sum(count * (4 if dtype == E8M0 else 1) for count, dtype in factors)
    issued += math.prod(count for count, _ in factors) * (len(factors) > 1)
    issued *= NARROW["add"]
    alone = 0 if access.expanding else block // atom.shape[2] * atom.cycles + NARROW["wait"] + issued
    turns = strategy.tile[strategy.swap] // (ATOM_ROWS * waves) * strategy.tile[2] // block
    return Overhead(
        step=(turns - 1) * NARROW["turn"] * (not access.expanding), latency=turns * max(alone, waves * issued)
    )


class BoxLoads(EdgeStrategy):
    """Loads by the copy engine, which fills in zeros past the matrix's end."""

    zero_fills = True
    grain = VECTOR

    def arrange(self, shape: tuple[int, int], size: int, alignment: int, k_major: bool, share: int) -> tma.Arrangement:
        raise NotImplementedError

    def hands(self, operand: ir.Operand) -> int:
        """How far apart to put the rows of neighbouring lanes, so that reads of the tile meet in no bank."""
        return 1 if operand.k_major or operand.route == Route.SHARED else 2

    def select(self, selector: Selector, op: Any) -> None:
        # The spare half of a row's last byte of 4-bit codes meets a zero of the other operand.
        in_bytes = attrs.evolve(op, source=vectors.in_bytes(op.source))
        if isinstance(op, ir.Prefetch):
            tma.prefetch(selector, in_bytes, self.grain)
            scales.prefetch(selector, op)
        else:
            tma.load(selector, in_bytes, self.grain)
            scales.copy(selector, op)


class Tma(BoxLoads):
    """Aligned tiles go straight between global and swizzled shared memory, within the hardware's bounds."""

    name = "tma"
    halves = True

    def refusal(self, access: Access) -> str | None:
        if reason := self.unsuited(access) or tma.objection(access):
            return reason
        if access.name == "d" and access.strategy.split != 1:
            return "it does not store parts of K"
        if access.alignment < VECTOR:
            return "rows must start on 16 bytes" + ", and end there too" * (access.name == "d")
        if access.shifted:
            return "tiles must start on 16 bytes"
        if access.name != "d" and access.dtype.bytes(access.shape[1]) % 32:
            return "a tile's rows must be multiples of 32 bytes"
        return None

    def requirement(self, matrix: ir.Matrix) -> Integer:
        """Rows may be far apart, but the driver documents no map whose rows overlap."""
        if matrix.name not in ("a", "b", "d") or matrix.dtype.bytes(matrix.pitch).hi < NARROW_PITCH:
            return 1
        return matrix.pitch >= maximum(matrix.extents[matrix.contiguous], 1)

    def unsuited(self, access: Access) -> str | None:
        """Why it does not go with the atom."""
        atom = access.target.atom(access.strategy.atom)
        if atom.vector or (access.name == "d" and not atom.asynchronous):
            return f"it does not serve {atom.name}"
        if access.route == Route.SHARED and access.dtype.bits != 16 and not access.k_major:
            return f"wgmma reads {access.dtype} only if it is contiguous along k"
        return None

    def overhead(self, access: Access) -> Overhead:
        size = access.dtype.size
        halved = access.problem.epilogue.gated and access.problem.dimensions(access.name)[1] == "n"
        width = max(access.shape[1] // access.dtype.packing // (1 + halved), 1)
        narrow = LINE // (tma.panel_width(width, size) * size) - 1
        if access.name == "d":
            return Overhead(traffic=1 + narrow * FITTED["narrow_store"] + bool(access.grain) * FITTED["moved_store"])
        traffic, off_line, off_sector = 1 + narrow * FITTED["narrow"], FITTED["off_line"], FITTED["off_sector"]
        own = promoting(access)._replace(traffic=traffic, reads=1 if access.atom.asynchronous else WARPS_ACROSS)
        if access.grain:
            return own._replace(traffic=traffic + off_line + off_sector * (access.grain < SECTOR))
        return own if access.scratch else own._replace(off_line=off_line, off_sector=off_sector)

    def arrange(self, shape: tuple[int, int], size: int, alignment: int, k_major: bool, share: int) -> tma.Arrangement:
        return tma.Panels(shape, size, tma.panel_width(shape[1], size), share)

    def select(self, selector: Selector, op: Any) -> None:
        if isinstance(op, ir.Store):
            stores.store(selector, op, stores.drain_boxes)
        else:
            super().select(selector, op)


class Expand(Tma):
    """`tma` for codes of 4 and 8 bits, which lanes expand to 16 on their way to the atom, and scale."""

    name = "expand"
    expands = True

    def unsuited(self, access: Access) -> str | None:
        return expansion.objection(access)

    def overhead(self, access: Access) -> Overhead:
        own = super().overhead(access)
        return own._replace(latency=own.latency + expansion.cycles(access), reads=2 if access.k_major else 1)


class Shift(BoxLoads):
    """Rows arrive misaligned and are shifted on their way through registers; results leave the same way."""

    expands = True

    def __init__(self, grain: int = VECTOR) -> None:
        self.grain, self.name = grain, "shift" if grain == VECTOR else f"shift{grain}"

    def refusal(self, access: Access) -> str | None:
        if access.name == "d" and not access.target.atom(access.strategy.atom).asynchronous:
            return "it stages the results of wgmma only"
        if access.name == "d":
            return None if self.grain == VECTOR else "results have only the plain shift"
        if reason := tma.objection(access, classes=True) or (expansion.objection(access) if access.expanding else None):
            return reason
        if access.route != Route.DIRECT:
            return "the operand must pass through registers"
        if not access.ordinary or access.step > 1:
            return "it serves consecutive rows with ordinary strides"
        if access.dtype.bits == 8 and not access.k_major:
            return "it serves 8-bit operands that are contiguous along k"
        shape = (access.shape[0], access.shape[1] // access.dtype.packing)
        if shape[1] + SECTOR // access.dtype.size > tma.MAX_BOX:
            return "a row and its slack are wider than the copy engine's box"
        share = access.strategy.cluster[access.name == "a"]
        try:
            _ = self.arrange(shape, access.dtype.size, access.alignment, access.k_major, share).box
        except Refusal as refusal:
            return str(refusal)
        return None

    def overhead(self, access: Access) -> Overhead:
        if access.name == "d":
            transposed = (access.problem.layout[2] == "r") == access.strategy.swap
            return Overhead(traffic=FITTED["shifted_store"] + transposed * FITTED["transposed_store"])
        traffic = FITTED["shift_k" if access.k_major else "shift_mn"] + FITTED["shift_16"] * (self.grain < SECTOR)
        step = FITTED["shift_step"] + FMA_READS["shifted"] * fma_factors(access)
        reads = FITTED["shift_reads"] if access.target.atom(access.strategy.atom).asynchronous else 1.5 * WARPS_ACROSS
        step, latency = step + promoting(access).step, FITTED["shift_latency"] + promoting(access).latency
        if access.expanding:  # a warp's read brings 32 bytes
            latency, reads = latency + expansion.cycles(access, singly=True), 4
        return Overhead(step=step, latency=latency, traffic=traffic, reads=reads)

    def arrange(self, shape: tuple[int, int], size: int, alignment: int, k_major: bool, share: int) -> tma.Arrangement:
        # Along m or n, the lanes of one read take 32 bytes from each of four rows, which the padding keeps apart.
        padding = self.grain if k_major or alignment < 8 else SECTOR
        return tma.Classes(shape, size, self.grain // alignment, self.grain, padding, share)

    def requirement(self, matrix: ir.Matrix) -> Integer:
        return tma.piled(matrix)[2] if matrix.name in ("a", "b") and matrix.stack else 1

    def hands(self, operand: ir.Operand) -> int:
        alignment = operand.matrix.alignment
        return min(VECTOR // alignment, 8) if operand.k_major or alignment < 8 else 2

    def select(self, selector: Selector, op: Any) -> None:
        if isinstance(op, ir.Store):
            stores.store(selector, op, stores.drain_vectors)
        else:
            super().select(selector, op)


def read(selector: Selector, op: ir.Read) -> None:
    """Fills a fragment two neighbouring elements at a time.

    Shared memory is as busy as the matrix unit, so a second load is made only where the pair straddles two words.
    """
    writer, view, operand = selector.writer, op.source, op.source.operand
    layout = selector.dealt(fragment_layout(selector.atom, selector.strategy, operand.axis, view.shape), ROW)
    own = layout.coordinates(wave=selector.wave, lane=selector.lane)

    def address(register: int) -> Expr:
        more = layout.coordinates(register=register)
        return selector.element_address(view, own[ROW] + more[ROW], own[COLUMN] + more[COLUMN])

    def pair(register: int) -> Register:
        start = address(register)
        word = writer.make("ld.shared.b32", writer.address(start - start % 4))
        if (start % 4).hi:
            straddles, after = writer.predicate(start % 4 > 0), writer.new()
            writer.emit("ld.shared.b32", after, writer.address(start - start % 4 + 4), guard=straddles)
            writer.emit("prmt.b32", word, word, after, "0x5432", guard=straddles)
        return word

    words = selector.registers(op.destination)
    for index in range(0, len(words), 2):  # the same two k of a lane's two rows
        if operand.k_major:
            for each in (index, index + 1):
                writer.emit("mov.b32", words[each], pair(2 * each))
        else:
            by_k = pair(2 * index), pair(2 * index + 1)
            for each, selection in enumerate(HALVES, index):
                writer.emit("prmt.b32", words[each], *by_k, selection)


def clear(selector: Selector, op: ir.Clear) -> None:
    writer, threads = selector.writer, selector.consumer_threads
    thread = selector.wave * selector.atom.lanes + selector.lane
    if selector.strategy.teams > 1:
        thread = bounded(selector.thread, 0, threads - 1)
    for view in op.views:
        across = 1 << op.columns.hi.bit_length()
        bits = view.operand.matrix.dtype.bits
        kind = KINDS[max(bits, 16)]
        zero, column = writer.make(f"mov.{kind}", 0, kind=kind), thread % across
        for first in range(0, view.shape[0], threads // across):
            row = thread // across + first
            guard = writer.guard((column < op.columns) & (row < view.shape[0]))
            address = writer.address(selector.element_address(view, row, column))
            writer.emit(f"st.shared.b{bits}", address, zero, guard=guard)
    writer.emit("fence.proxy.async.shared::cta")
    selector.meet()
