"""gfx1250's tensor data mover (CDNA5 ISA, 10.11), which copies a tile into LDS by itself, and its prefetch (10.5)."""

from typing import ClassVar

from gemmforge.core import ir
from gemmforge.core.edges import Access, EdgeStrategy, Overhead
from gemmforge.core.expr import Expr, argument, is_power_of_two, maximum, minimum, opaque, wrap
from gemmforge.core.layout import Layout
from gemmforge.core.problem import VECTOR
from gemmforge.core.strategy import Route
from gemmforge.core.types import DType
from gemmforge.errors import Refusal
from gemmforge.machine.program import Register
from gemmforge_amd_common.context import COPIES, Context, transposing_read
from gemmforge_amd_common.reach import Guards
from gemmforge_amd_common.tiling import Banks, fewest_conflicts

_LINE = 128  # bytes of a cache line
_LONGEST_ROW = 1024  # bytes after which it can pad
_IMAGE = 2 << 62  # the descriptor's type, above the address


class Tensor(EdgeStrategy):
    """Each wave has the mover copy its share of a tile's rows, from any address; zeros arrive from past the edges."""

    name = "tensor"
    zero_fills: ClassVar[bool] = True

    def refusal(self, access: Access) -> str | None:
        if access.route != Route.DIRECT:
            return "it loads operands on the direct route"
        if access.shifted or access.step > 1:
            return "it does not serve interleaved rows"
        if not access.k_major and not transposing_read(access.target, access.atom):
            return "no read transposes these elements"
        rows, width = access.shape
        if not is_power_of_two(width) or not 2 * VECTOR <= width * access.dtype.bits // 8 <= _LONGEST_ROW:
            return f"it pads only rows of {2 * VECTOR} to {_LONGEST_ROW} bytes, by powers of two"
        if rows % (access.strategy.waves[0] * access.strategy.waves[1]):
            return f"the waves cannot share {rows} rows"
        return None

    def overhead(self, access: Access) -> Overhead:
        """An unaligned row of a tile touches one more cache line."""
        return Overhead(traffic=1 + (access.alignment < VECTOR) * _LINE * 8 / (access.shape[1] * access.dtype.bits))

    def arrange(self, reads: Layout, inner: int, dtype: DType, banks: Banks) -> Layout:
        """It cannot swizzle, but it can leave a gap after each row."""
        padded = (
            Layout.of(
                offset=[(reads.shape[inner] + dtype.elements(gap), inner, 1), (reads.shape[1 - inner], 1 - inner, 1)]
            )
            for gap in (VECTOR, 2 * VECTOR, 4 * VECTOR)
        )
        return fewest_conflicts(padded, reads, inner, dtype, banks)

    def select(self, selector: Context, op: ir.Copy) -> None:
        assert isinstance(op.destination, ir.View)
        code, integers, window, storage = selector.code, selector.integers, op.source, selector.storage[op.operand.name]
        matrix, guards, size = window.matrix, Guards(window), window.matrix.dtype.size
        width, rows = window.shape[guards.inner], window.shape[guards.outer] * selector.lanes // selector.threads
        first, lds_pitch = selector.wave * rows, storage.layout.shape[guards.inner] * size

        valid_width = guards.valid.get(guards.inner, wrap(width))
        valid_rows = wrap(rows)
        if guards.outer in guards.valid:
            valid_rows = maximum(minimum(guards.valid[guards.outer] - first, rows), 0)
        # The gap and the bytes between gaps, as the fields count them: dwords less one, and a power of two from 8.
        padding = ((lds_pitch - width * size) // 4 - 1) << 25 | ((width * size).bit_length() - 4) << 22 | 1 << 20
        shape = tuple(
            wrap(word)
            for word in (
                padding | (size.bit_length() - 1) << 16,
                valid_width * (1 << 16),
                valid_rows * (1 << 16),
                width << 16,
                rows,
                matrix.pitch,
                matrix.pitch // (1 << 32),
                0,
            )
        )
        second_group = integers.shared(
            (shape, "tensor"),
            frozenset[str]().union(*(word.variables for word in shape)),
            lambda: code.copy(code.sgpr(len(shape)), [integers.word(word) for word in shape]),
        )

        moving, constant = _along_k(matrix, window.origin[1])
        fixed = matrix.address + matrix.locate(window.origin[0], 0) + matrix.pitch * size * first + _IMAGE
        place = op.destination.slot.index * selector.slot_bytes + opaque(first * lds_pitch) + storage.start

        def counted() -> Register:
            group = code.sgpr(4)
            integers.choose(group[0], guards.enabled, 1, 0)  # how many tiles to copy
            return group

        first_group = integers.shared((matrix.name, guards.enabled), (fixed + guards.enabled).variables, counted)
        code.copy(
            first_group[1:], [integers.word(place), *integers.words(opaque(moving + constant) + opaque(fixed), 2)]
        )
        code.emit("tensor_load_to_lds", first_group, second_group, reads=[selector.free]).joins = COPIES


def _along_k(matrix: ir.Matrix, depth: Expr) -> tuple[Expr, int]:
    """Bytes to a column, as a moving part and a constant. Multiples of a pitch are too many to keep in SGPRs."""
    return matrix.locate(0, depth if matrix.contiguous else opaque(depth)).split()


def prefetch(context: Context, op: ir.Prefetch) -> None:
    """A lane for each cache line of the window, moved back to where the matrix is. No prefetch can fault."""
    window, matrix = op.source, op.source.matrix
    if not context.program.facts.ordinary:
        raise Refusal("a prefetch's offsets have 32 bits")
    inner, line = matrix.contiguous, _LINE * 8 // matrix.dtype.bits
    across = -(-window.shape[inner] // line)
    depth = window.origin[1]
    if window.valid[1] is not None:
        depth = minimum(depth, argument(maximum(matrix.extents[1] - window.shape[1], 0)))
    moving, constant = _along_k(matrix, depth)  # the instruction's offset has room for any lookahead
    start = moving + opaque(matrix.address + matrix.locate(window.origin[0], 0))
    code, integers = context.code, context.integers
    base = integers.shared((start, "pair"), start.variables, lambda: code.copy(code.sgpr(2), integers.words(start, 2)))
    modifiers = f"offset:{constant}" + " scope:SCOPE_SE" * (not op.nearest)
    last: Expr = wrap(window.shape[0] - 1)
    if window.valid[0] is not None:
        last = maximum(minimum(window.valid[0] - 1, last), 0)
    lines = across * window.shape[1 - inner]
    for first in range(0, lines, context.threads):
        index = minimum(context.thread + first, lines - 1)
        row, column = (index // across, index % across * line)[:: 1 if inner else -1]
        offset = integers.vector(matrix.locate(minimum(row, last), column))
        code.emit("global_prefetch_b8", offset, base, modifiers=modifiers)
