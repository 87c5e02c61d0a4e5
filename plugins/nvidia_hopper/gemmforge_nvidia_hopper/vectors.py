"""Aligned 16-byte accesses that serve unaligned rows: shifting two vectors into one, and the realigning pass."""

from collections.abc import Sequence

from gemmforge.core import ir
from gemmforge.core.expr import Expr
from gemmforge.core.problem import VECTOR
from gemmforge_nvidia_hopper.ptx import KINDS, Register, Writer, access_type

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


def transfer(writer: Writer, op: ir.Transfer, thread: Expr) -> None:
    """All loads come first, so that they are in flight together. To transpose, a lane takes a square of words."""
    source, size = op.source, op.source.matrix.dtype.size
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
        results = [((pieces[0][0], column + each), [words[each] for _, words in results]) for each in range(passes)]
    for position, words in results:
        target = writer.address(matrix.address + matrix.locate(*op.destination.position(*position)), 64)
        writer.emit("st.global.v4.b32", target, words, guard=writer.guard(source.inside(*position)))
