"""How an operand's scales and zero points travel: with its codes, through the same slot of the ring, to the lanes.

They are read where the caller keeps them, at any alignment and pitch, contiguous along the rows or along k.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, argument, bounded, ceil_div, minimum, opaque, select, wrap
from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.matrices import HALF, placed
from gemmforge.core.types import I8, I32, U8, DType
from gemmforge.machine.program import Register
from gemmforge_amd_common.tiling import Spread

if TYPE_CHECKING:
    from gemmforge_amd_common.context import Context

WORD = 4
MAX_REGROUPED = (1 << 31) - 1  # bytes, of scales that `regroup` has laid out


def parts(matrix: ir.Matrix) -> dict[str, ir.Matrix]:
    """The matrix's `scale` and `zero`, as far as it has them."""
    found = attrs.asdict(matrix.scales, recurse=False) if matrix.scales else {}
    return {name: each for name, each in found.items() if each}


def word_loads(lines: int, length: int, dtype: DType, alignment: int, threads: int) -> tuple[int, int]:
    """The aligned words that a line can touch, and the loads with which each thread helps to fetch all lines."""
    words = -(-(dtype.bytes(length) + WORD - min(alignment, WORD)) // WORD)
    return words, -(-lines * words // threads)


@attrs.frozen
class Patch:
    """The scales, or the zero points, of the rows that one Copy brings. Its axes count their blocks.

    A tile that is copied by halves has two in a row.
    """

    part: str
    matrix: ir.Matrix  # for its type, block and contiguous axis
    spread: Spread  # of those rows
    tile: tuple[int, int]  # of the codes
    threads: int
    start: int  # bytes into the slot

    @property
    def size(self) -> int:
        """Bytes of the slot."""
        raise NotImplementedError

    def start_at(self, row: int) -> int:
        """Of the patch that holds a row of the tile."""
        return self.start + row // self.spread.rows * self.size

    @property
    def end(self) -> int:
        return self.start_at(self.tile[0])

    @property
    def lanes(self) -> int:
        return self.spread.atom.lanes

    def offset(self, row: Any, block: Any) -> Any:
        """Bytes from its start to an element, but for `shift`."""
        raise NotImplementedError

    def shift(self, window: ir.Window, line: Expr) -> Expr:
        """What the elements of one line of the window lie further on. Only `line` modulo 4 matters."""
        return wrap(0)

    @property
    def shape(self) -> tuple[int, int]:
        return max(self.spread.rows // self.matrix.block[0], 1), max(self.tile[1] // self.matrix.block[1], 1)

    @property
    def regrouped(self) -> bool:
        """Whether the matrix is column-major in whole words, as `regroup` leaves it: `spacing` of them to a column."""
        return self.matrix.spacing.constant != 1

    @property
    def atoms_in_block(self) -> int:
        """So many of a wave's atoms in a row share their scales."""
        grains, left = divmod(self.spread.rows // self.shape[ROW], self.spread.grain)
        return 1 if left else grains * self.spread.together

    def window(self, codes: ir.Window, half: int | None = None) -> ir.Window:
        """The bytes that go with a window of the codes, or with the same one of a gated operand's other half."""
        matrix, shape = parts(codes.matrix)[self.part], self.shape
        if half is not None and self.spread.rows < self.tile[0]:
            matrix = placed(matrix, {layer.name: layer.at for layer in matrix.stack} | {HALF: wrap(half)})
        if self.regrouped:
            count = matrix.dtype.elements(WORD)
            block, shape = (1, matrix.block[1] * count), (shape[0], shape[1] // count)
            matrix = attrs.evolve(matrix, dtype=I32, contiguous=ROW, pitch=matrix.spacing, block=block)
        size, (rows, depth) = matrix.dtype.size, codes.valid
        down, across = (size if axis == matrix.contiguous else 1 for axis in (ROW, COLUMN))
        return ir.Window(
            ir.Matrix(matrix.name, U8, matrix.address, codes.matrix.extents, matrix.contiguous, matrix.pitch * size, 1),
            (codes.origin[0] // matrix.block[0] * down, codes.origin[1] // matrix.block[1] * across),
            (shape[0] * down, shape[1] * across),
            (
                None if rows is None else ceil_div(rows, self.spread.rows // shape[0]) * down,
                None if depth is None else ceil_div(depth, self.tile[1] // shape[1]) * across,
            ),
        )

    def read(self, context: Context, view: ir.View, atom: int, result: Register) -> None:
        """Packs the elements that each lane needs for one atom of the view's fragment."""
        assert view.source
        dtype, outer = self.matrix.dtype, 1 - self.matrix.contiguous
        layout, column = self.spread.scales(), view.origin[1]
        (half, atom), count = divmod(atom, layout.size("atom")), layout.size("register")
        start, window = self.start + half * self.size, self.window(view.source, half)
        together = count if outer == ROW else 1

        def source(thread: Any, index: tuple[int, int]) -> Any:
            lane, wave = thread % context.lanes, context.wave_along(thread, view.operand.axis)
            row, block = layout.coordinates(lane=lane, wave=wave, atom=index[0], register=index[1])
            position = (
                row // self.matrix.block[0],
                block + (column + context.skipped(view, thread)) // self.matrix.block[1],
            )
            return self.offset(*position), position[outer] % WORD

        indices = [(each, first) for each in range(layout.size("atom")) for first in range(0, count, together)]
        sources = context.remembered(
            (self, column, view.skip), lambda: dict(zip(indices, context.families(source, indices), strict=True))
        )
        bits, code = together * dtype.bits, context.code
        name = f"ds_read_{'b' if bits == 32 else 'i' if dtype == I8 else 'u'}{bits}"
        for first in range(0, count, together):
            (offset, line), (more, lines) = sources[atom, first]
            address = offset + self.shift(window, line + lines) + start + more
            loaded = code.vgpr() if first else result
            context.read_slot(name, loaded, *context.slot_address(view.slot, address))
            if first:
                code.emit("v_lshl_or_b32", result, loaded, first * dtype.bits, result)


@attrs.frozen
class Words(Patch):
    """Threads load the aligned words that hold each line, so a line lies as far into its first word as in memory."""

    @property
    def line_bytes(self) -> int:
        return self.shape[self.matrix.contiguous] * self.matrix.dtype.size

    @property
    def _counts(self) -> tuple[int, int]:
        inner = self.matrix.contiguous
        return word_loads(
            self.shape[1 - inner], self.shape[inner], self.matrix.dtype, self.matrix.alignment, self.threads
        )

    @property
    def words(self) -> int:
        """Of one line."""
        return self._counts[0]

    @property
    def lines(self) -> Layout:
        """Their order in LDS. The rows that one read touches are neighbours, which spreads them over the banks."""
        if not self.matrix.contiguous:
            return Layout.of(offset=[(self.shape[COLUMN], COLUMN, 1)])
        if self.matrix.block[0] > 1:
            return Layout.of(offset=[(self.shape[ROW], ROW, 1)])
        inputs = sorted(self.spread.lane_rows().inputs, key=lambda each: each[0] != "lane")
        return Layout.of(offset=[digit for _, digits in inputs for digit in digits if digit.axis == ROW])

    @property
    def loads(self) -> int:
        """Of each thread. Threads that are left over load the first lines again."""
        return self._counts[1]

    @property
    def size(self) -> int:
        return self.loads * self.threads * WORD

    def offset(self, row: Any, block: Any) -> Any:
        within = (row, block)[self.matrix.contiguous] * self.matrix.dtype.size
        return self.lines.offset(row, block) * self.words * WORD + within

    def window(self, codes: ir.Window, half: int | None = None) -> ir.Window:
        """Regrouped scales are within 32 bits of their start, which saves the loop a wide multiplication."""
        window = super().window(codes, half)
        if not self.regrouped:
            return window
        steps = opaque(codes.origin[1] // self.tile[1])  # so that no multiple of the pitch waits in an SGPR
        skipped = bounded(steps * argument(window.matrix.pitch * window.shape[COLUMN]), 0, MAX_REGROUPED)
        return attrs.evolve(window, origin=(window.origin[ROW] + skipped, wrap(0)))

    def shift(self, window: ir.Window, line: Expr) -> Expr:
        matrix, (outer, inner) = window.matrix, window.origin[:: 1 if window.matrix.contiguous else -1]
        start = (matrix.address % WORD + matrix.pitch % WORD * (outer % WORD) + inner % WORD) % WORD
        return (start + matrix.pitch % WORD * (line % WORD)) % WORD

    def word(self, thread: Expr, load: int) -> Expr:
        """Where a thread's load lands. A wave's loads fill one stretch of the slot."""
        return (thread // self.lanes * self.loads + load) * self.lanes + thread % self.lanes

    def places(self, thread: Expr, window: ir.Window) -> Iterator[tuple[Expr, Expr]]:
        """The row and column of the window at which each load starts."""
        inner = self.matrix.contiguous
        valid = window.valid[inner]
        for load in range(self.loads):
            index = self.word(thread, load)
            line = wrap(self.lines.coordinates(offset=index // self.words)[1 - inner])
            if self.regrouped:
                yield line * WORD, index % self.words
                continue
            shift = self.shift(window, line)
            byte = minimum(index % self.words * WORD, (shift + self.line_bytes - 1) // WORD * WORD) - shift
            if valid is not None and valid.divisor % self.line_bytes:  # a start before the line would pass for valid
                byte = select(valid > 0, byte, 0)
            yield (line, byte) if inner else (byte, line)
