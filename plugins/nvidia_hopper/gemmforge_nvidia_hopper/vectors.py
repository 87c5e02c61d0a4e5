"""Aligned 16-byte accesses that serve unaligned rows: shifting two vectors into one, and the realigning pass."""

from collections.abc import Sequence

from gemmforge.core import ir
from gemmforge.core.expr import Expr
from gemmforge.core.problem import VECTOR
from gemmforge_nvidia_hopper.ptx import Register, Writer

TRANSFER_THREADS = 256


def load(writer: Writer, space: str, address: Expr, condition: Expr) -> list[Register]:
    """Zeros where the condition fails."""
    guard = writer.guard(condition)
    words = [writer.make("mov.b32", 0) if guard else writer.new() for _ in range(VECTOR // 4)]
    writer.emit(f"ld.{space}.v4.b32", words, writer.address(address, 32 if space == "shared" else 64), guard=guard)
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


def transfer(writer: Writer, op: ir.Transfer, thread: Expr) -> None:
    """All loads come first, so that they are in flight together."""
    source, size = op.source, op.source.matrix.dtype.size
    across = source.shape[1] * size // VECTOR
    column, remaining, pieces = thread % across * (VECTOR // size), source.valid[1], []
    assert remaining is not None
    for first in range(0, source.shape[0], TRANSFER_THREADS // across):
        row = thread // across + first
        address, inside = (
            source.matrix.address + source.matrix.locate(*source.position(row, column)),
            source.inside(row, column),
        )
        distance = address % VECTOR
        straddles = inside & (distance > 0) & (column + (VECTOR - distance) // size < remaining)
        words = load(writer, "global", address - distance, inside)
        pieces.append((row, inside, distance, words + load(writer, "global", address - distance + VECTOR, straddles)))
    matrix = op.destination.matrix
    for row, inside, distance, words in pieces:
        address = matrix.address + matrix.locate(*op.destination.position(row, column))
        writer.emit(
            "st.global.v4.b32", writer.address(address, 64), shift(writer, words, distance), guard=writer.guard(inside)
        )
