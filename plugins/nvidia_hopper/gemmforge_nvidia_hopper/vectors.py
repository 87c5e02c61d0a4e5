"""Aligned 16-byte accesses that serve unaligned rows: shifting two vectors into one, and the realigning pass."""

from collections.abc import Sequence

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, ceil_div
from gemmforge.core.problem import VECTOR
from gemmforge.core.types import U8
from gemmforge_nvidia_hopper.ptx import HALVES, KINDS, Register, Writer, access_type

TRANSFER_THREADS = 256


def load(writer: Writer, space: str, address: Expr, condition: Expr, bits: int = 32) -> list[Register]:
    """Zeros where the condition fails."""
    guard, kind = writer.guard(condition), KINDS[bits]
    words = [writer.make(f"mov.{kind}", 0, kind=kind) if guard else writer.new(kind) for _ in range(8 * VECTOR // bits)]
    writer.emit(
        f"ld.{space}.{access_type(words)}", words, writer.address(address, 32 if space == "shared" else 64), guard=guard
    )
    return words


def shift(writer: Writer, words: Sequence[Register], distance: Expr) -> list[Register]:
    """The vector that starts `distance` bytes, less than 16, into two neighbouring ones."""
    for skip in (2, 1):
        if (bit := distance // (4 * skip) % 2).hi:
            taken = writer.predicate(bit)
            words = [writer.make("selp.b32", far, near, taken) for near, far in zip(words, words[skip:], strict=False)]
    if (distance % 4).hi:
        bits = writer.integer(distance % 4 * 8)
        words = [writer.make("shf.r.wrap.b32", words[i], words[i + 1], bits) for i in range(VECTOR // 4)]
    return list(words[: VECTOR // 4])


def in_bytes(window: ir.Window) -> ir.Window:
    """A window of 4-bit codes as one of the bytes that hold them; any other as it is."""
    matrix, (row, column), (rows, columns) = window.matrix, window.origin, window.valid
    if matrix.dtype.bits != 4:
        return window
    extents = (matrix.extents[0], ceil_div(matrix.extents[1], 2))
    matrix = attrs.evolve(matrix, dtype=U8, extents=extents, pitch=matrix.pitch // 2)
    shape, valid = (window.shape[0], window.shape[1] // 2), (rows, None if columns is None else ceil_div(columns, 2))
    return ir.Window(matrix, (row, column // 2), shape, valid, window.step)


def _transposed_bytes(writer: Writer, words: Sequence[Register]) -> list[Register]:
    pairs = [[writer.make("prmt.b32", *words[i : i + 2], each) for i in (0, 2)] for each in ("0x5140", "0x7362")]
    return [writer.make("prmt.b32", *two, half) for two in pairs for half in HALVES]


def transfer(writer: Writer, op: ir.Transfer, thread: Expr) -> None:
    """All loads come first, so that they are in flight together. To transpose, a lane takes a square of words."""
    op = ir.Transfer(in_bytes(op.source), in_bytes(op.destination))
    source, size = op.source, op.source.matrix.dtype.size
    if size == 1 and not op.destination.matrix.contiguous:  # a warp takes 32 rows, so that its stores fill sectors
        thread = thread % 4 + thread // 128 * 4 + thread // 4 % 32 * 8
    across = source.shape[1] * size // VECTOR
    column, remaining, pieces = thread % across * (VECTOR // size), source.valid[1], []
    assert remaining is not None
    matrix, passes = op.destination.matrix, source.shape[0] * across // TRANSFER_THREADS
    for each in range(passes):
        row = thread // across + each * TRANSFER_THREADS // across
        row = row if matrix.contiguous else thread // across * passes + each
        address, inside = (
            source.matrix.address + source.matrix.locate(*source.position(row, column)),
            source.inside(row, column),
        )
        distance = address % VECTOR
        straddles = inside & (distance > 0) & (column + (VECTOR - distance) // size < remaining)
        words = load(writer, "global", address - distance, inside)
        pieces.append((row, distance, words + load(writer, "global", address - distance + VECTOR, straddles)))
    results = [((row, column), shift(writer, words, distance)) for row, distance, words in pieces]
    if not matrix.contiguous:
        columns = [[words[each] for _, words in results] for each in range(passes)]
        if size == 1:
            columns = [[word] for square in columns for word in _transposed_bytes(writer, square)]
        results = [((pieces[0][0], column + each), words) for each, words in enumerate(columns)]
    for position, words in results:
        target = writer.address(matrix.address + matrix.locate(*op.destination.position(*position)), 64)
        writer.emit(f"st.global.{access_type(words)}", target, words, guard=writer.guard(source.inside(*position)))
