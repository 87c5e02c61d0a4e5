"""Results on their way out: each warpgroup stages a piece of its rows in shared memory, then drains it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Integer, Level, bounded, maximum, minimum, round_up, select, wrap
from gemmforge.core.layout import ROW
from gemmforge.core.problem import VECTOR, M
from gemmforge.core.strategy import Strategy
from gemmforge.errors import Refusal
from gemmforge_nvidia_hopper import tma, vectors
from gemmforge_nvidia_hopper.epilogue import Epilogue, Place
from gemmforge_nvidia_hopper.ptx import HALVES, Register
from gemmforge_nvidia_hopper.target import ATOM_ROWS, SM90, WARP, WARPGROUP

if TYPE_CHECKING:
    from gemmforge_nvidia_hopper.selector import Selector

Drain = Callable[["Selector", ir.Window, tma.Panels], None]


def chunk_width(strategy: Strategy) -> int:
    width = strategy.tile[not strategy.swap]
    return min(strategy.chunk or width, width)


def staging_bytes(strategy: Strategy, size: int) -> int:
    """Of one warpgroup. With `predicate`, the lanes store their results themselves."""
    staged = SM90.atom(strategy.atom).asynchronous and strategy.edges[2] != "predicate"
    return ATOM_ROWS * chunk_width(strategy) * size * staged


def store(selector: Selector, op: ir.Store, drain: Drain) -> None:
    writer, strategy, matrix = selector.writer, selector.strategy, op.window.matrix
    order = -1 if strategy.swap else 1  # from (m, n) to the atom's (first, second), and back
    (top, left), (height, width) = op.origin[::order], op.window.shape[::order]
    whole = op.window.part(
        (-op.origin[0], -op.origin[1]), (op.origin[0] + op.window.shape[0], op.origin[1] + op.window.shape[1])
    )
    chunk = min(chunk_width(strategy), selector.staging_bytes // (ATOM_ROWS * matrix.dtype.size) // 8 * 8)
    grain = 8 if matrix.contiguous == strategy.swap else max(matrix.dtype.elements(VECTOR), 8)
    if not chunk or chunk % grain or width % grain:
        raise Refusal(f"results of {matrix.dtype} are staged in multiples of {grain} columns, not {width} by {chunk}")

    def places(firsts: range, seconds: range) -> list[Place]:
        everywhere = selector.places(op.source)
        return [each for each in everywhere if each[selector.first] in firsts and each[1 - selector.first] in seconds]

    band, epilogue = ATOM_ROWS * selector.waves, Epilogue(selector, op.formula, op.source, whole, matrix.dtype)
    with writer.sealed():
        epilogue.start(places(range(top, top + height), range(left, left + width)))
    for first, second in itertools.product(range(top, top + height, band), range(left, left + width, chunk)):
        columns = min(chunk, left + width - second)
        origin, extent = (selector.wave * ATOM_ROWS + first, second)[::order], (ATOM_ROWS, columns)[::order]
        piece = whole.part((origin[0], origin[1]), (extent[0], extent[1]))
        shape = tma.in_memory_order(matrix, piece.shape)
        staging = tma.Panels(shape, matrix.dtype.size, tma.panel_width(shape[1], matrix.dtype.size))
        with writer.sealed():
            epilogue.forget()
            words = epilogue.words(places(range(first, first + band), range(second, second + columns)))
            writer.emit("cp.async.bulk.wait_group.read", 0)
            selector.meet_wave()
            _stage(selector, words, matrix, staging)
            drain(selector, piece, staging)


def _stage(selector: Selector, words: Sequence[Register], matrix: ir.Matrix, staging: tma.Panels) -> None:
    writer, lane, size = selector.writer, selector.lane, matrix.dtype.size
    layout = selector.dealt(selector.atom.accumulator, ROW)
    transposed = matrix.contiguous == int(selector.strategy.swap)  # memory runs along the atom's first axis

    def address(lane: Expr, register: Integer, offset: int = 0) -> Expr:
        own, more = layout.coordinates(lane=lane, register=register), layout.coordinates(register=offset)
        first, second = own[0] + more[0], own[1] + more[1]
        return selector.staging + (staging.offset(second, first) if transposed else staging.offset(first, second))

    if size == 2 and not (transposed and layout != selector.atom.accumulator):
        # stmatrix: each word is one 8×8 matrix, and lane l gives the address of row l % 8 of matrix l // 8.
        warp, row = lane // WARP * WARP, lane % 8
        for start in range(0, len(words), 4):
            group = words[start : start + 4]
            own = lane // 8 % len(group)
            holder, element = (warp + row // 2, 2 * own + row % 2) if transposed else (warp + row * 4, 2 * own)
            opcode = f"stmatrix.sync.aligned.m8n8.x{len(group)}{'.trans' * transposed}.shared.b16"
            writer.emit(opcode, writer.address(address(holder, element, 2 * start)), group)
    elif size == 2:  # dealt rows: a lane's two rows are neighbours in memory
        for index in range(0, len(words), 2):
            for half, selection in enumerate(HALVES):
                pair = writer.make("prmt.b32", words[index], words[index + 1], selection)
                writer.emit("st.shared.b32", writer.address(address(lane, 0, 2 * index + half)), pair)
    elif size == 1:
        count = 1 if transposed else 2
        for byte in range(0, 4 * len(words), count):
            word, bit = words[byte // 4], byte % 4 * 8
            data = writer.make("shr.u32", word, bit) if bit else word
            writer.emit(f"st.shared.b{8 * count}", writer.address(address(lane, 0, byte)), data)
    else:
        count = 1 if transposed else 2
        for index in range(0, len(words), count):
            piece = words[index] if transposed else words[index : index + count]
            writer.emit(f"st.shared{'.v2' * (count > 1)}.b32", writer.address(address(lane, 0, index)), piece)


def drain_boxes(selector: Selector, piece: ir.Window, staging: tma.Panels) -> None:
    """The copy engine knows where the matrix ends, but not where a group does: those last rows are for the lanes."""
    matrix, valid = piece.matrix, piece.valid[0]
    grouped = matrix.extents[0].level > Level.HOST
    if grouped:
        piece = attrs.evolve(piece, matrix=attrs.evolve(matrix, extents=(M, matrix.extents[1])))
    with selector.when(valid >= piece.shape[0] if grouped and valid is not None else wrap(1)):
        _copy_boxes(selector, piece, staging)
    if grouped and valid is not None:
        with selector.when((valid > 0) & (valid < piece.shape[0])):
            drain_vectors(selector, piece, staging)


def _copy_boxes(selector: Selector, piece: ir.Window, staging: tma.Panels) -> None:
    writer = selector.writer
    writer.emit("fence.proxy.async.shared::cta")
    selector.meet_wave()
    with selector.when(selector.warp < 1):
        copies = [
            (tma.source(writer, piece, staging, box), writer.address(selector.staging + box.offset))
            for box in staging.boxes(0)
        ]
        leader = writer.elect()
        for tensor, staged in copies:
            opcode = f"cp.async.bulk.tensor.{len(tensor.coordinates)}d.global.shared::cta.bulk_group"
            writer.emit(opcode, tensor, staged, guard=leader)
        writer.emit("cp.async.bulk.commit_group")
    selector.stores_in_flight = True


def drain_vectors(selector: Selector, piece: ir.Window, staging: tma.Panels) -> None:
    """Each row leaves as aligned vectors, with single elements before the first and after the last."""
    writer, lane, matrix, size = selector.writer, selector.lane, piece.matrix, staging.size
    (rows, columns), vector = staging.shape, VECTOR // size
    valid_rows, valid_columns = tma.in_memory_order(matrix, piece.valid)
    height = wrap(rows) if valid_rows is None else minimum(valid_rows, rows)
    limit = wrap(columns) if valid_columns is None else maximum(minimum(valid_columns, columns), 0)
    before = tma.in_memory_order(matrix, piece.origin)[1]
    low = wrap(0) if valid_columns is None else maximum(-before, 0)  # columns that precede the matrix
    step = tma.in_memory_order(matrix, piece.step)[0]
    corner = selector.pin(matrix.address + matrix.locate(*piece.origin))

    def row_start(row: Expr) -> tuple[Expr, Expr]:
        """Its address, and the elements before its first whole vector."""
        head = -(corner % VECTOR + matrix.pitch * size * step % VECTOR * (row % vector)) % VECTOR // size
        return corner + matrix.pitch * size * step * row, head

    selector.meet_wave()
    across = min(1 << math.ceil(math.log2(columns // vector)), WARPGROUP // 8)
    for left in range(0, columns, across * vector):
        column = lane % across * vector + left
        for top in range(0, rows, WARPGROUP // across):
            row = lane // across + top
            start, head = row_start(row)
            sources = (
                bounded(minimum(column + more, columns - vector) // vector, 0, columns) * vector for more in (0, vector)
            )
            addresses = [selector.staging + staging.offset(minimum(row, rows - 1), each) for each in sources]
            words = [
                word
                for each in addresses[: 1 + (head.hi > 0)]
                for word in vectors.load(writer, "shared", each, wrap(1))
            ]
            guard = writer.guard((row < height) & (column + head >= low) & (column + head + vector <= limit))
            destination = writer.address(start + (column + head) * size, 64)
            writer.emit("st.global.v4.b32", destination, vectors.shift(writer, words, head * size), guard=guard)

    place = lane % vector
    for top in range(0, rows, WARPGROUP // vector):
        row = lane // vector + top
        start, head = row_start(row)
        if valid_columns is None:  # the two ends of a whole row make one vector together
            ends = [(select(place < head, place, place + columns - vector), head > 0)]
        else:
            first = head + round_up(maximum(low - head, 0), vector)
            tail = first + maximum(limit - first, 0) // vector * vector + place
            ends = [(low + place, low + place < minimum(first, limit)), (tail, tail < limit)]
        for column, wanted in ends:
            if wanted.hi:
                guard, value = writer.guard(wanted & (row < height)), writer.new("b16" if size == 2 else "b32")
                staged = staging.offset(minimum(row, rows - 1), minimum(column, columns - 1))
                writer.emit(f"ld.shared.b{8 * size}", value, writer.address(selector.staging + staged))
                writer.emit(f"st.global.b{8 * size}", writer.address(start + column * size, 64), value, guard=guard)
