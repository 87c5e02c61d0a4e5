"""gfx1250's tensor data mover (CDNA5 ISA, 10.11), which copies a tile into LDS by itself, and its prefetch (10.5)."""

import math
from typing import Any, ClassVar

import attrs

from gemmforge.core import ir
from gemmforge.core.edges import Access, EdgeStrategy, Overhead
from gemmforge.core.expr import (
    Expr,
    Level,
    argument,
    is_power_of_two,
    maximum,
    minimum,
    next_power_of_two,
    opaque,
    round_up,
    wrap,
)
from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import VECTOR
from gemmforge.core.strategy import Route
from gemmforge.core.types import DType
from gemmforge.errors import Refusal
from gemmforge.machine.program import Register
from gemmforge_amd_common.context import COPIES, Context, transposing_read
from gemmforge_amd_common.copies import in_bytes
from gemmforge_amd_common.edges import expansion_refusal, load_latency, with_expansion
from gemmforge_amd_common.reach import Guards
from gemmforge_amd_common.scales import WORD, Patch
from gemmforge_amd_common.tiling import Banks, fewest_conflicts

_LINE = 128  # bytes of a cache line
_LONGEST_ROW, _LONGEST_GAP = 1024, 512  # bytes after which it can pad, and by which
_IMAGE = 2 << 62  # the descriptor's type, above the address


class Tensor(EdgeStrategy):
    """Each wave has the mover copy its share of a tile's rows, from any address; zeros arrive from past the edges."""

    name = "tensor"
    zero_fills: ClassVar[bool] = True
    halves: ClassVar[bool] = True
    stacks_halves: ClassVar[bool] = False

    def refusal(self, access: Access) -> str | None:
        if access.route != Route.DIRECT:
            return "it loads operands on the direct route"
        if access.shifted or access.step > 1:
            return "it does not serve interleaved rows"
        if not access.k_major and not transposing_read(access.target, access.atom, access.dtype):
            return "no read transposes these elements"
        rows, width = access.shape
        if access.dtype.packing > 1 and self.zero_fills:
            return "its zeros come in whole bytes"
        if not is_power_of_two(width) or not 2 * VECTOR <= width * access.dtype.bits // 8 <= _LONGEST_ROW:
            return f"it pads only rows of {2 * VECTOR} to {_LONGEST_ROW} bytes, by powers of two"
        if rows % (math.prod(access.strategy.waves) * access.strategy.teams):
            return f"the waves cannot share {rows} rows"
        return None

    def overhead(self, access: Access) -> Overhead:
        """An unaligned row of a tile touches one more cache line."""
        traffic = 1 + (access.alignment < VECTOR) * _LINE * 8 / (access.shape[1] * access.dtype.bits)
        return Overhead(traffic=traffic, latency=load_latency(access))

    def arrange(self, reads: Layout, inner: int, dtype: DType, banks: Banks) -> Layout:
        """It cannot swizzle, but it can leave a gap after each row, whose length it fills up to a power of two."""
        length, rows = next_power_of_two(reads.shape[inner]), (reads.shape[1 - inner], 1 - inner, 1)
        gaps = (VECTOR, 2 * VECTOR, 4 * VECTOR)
        padded = (Layout.of(offset=[(length + dtype.elements(gap), inner, 1), rows]) for gap in gaps)
        return fewest_conflicts(padded, reads, inner, dtype, banks)

    def select(self, selector: Context, op: ir.Copy) -> None:
        assert isinstance(op.destination, ir.View)
        window, storage, slot = in_bytes(op.source), selector.storage[op.operand.name], op.destination.slot
        inner, row = window.matrix.contiguous, op.destination.origin[0]
        start = storage.start + storage.dtype.bytes(storage.layout.offset(row, 0))
        _load(selector, window, 1 - inner, slot, start, storage.dtype.bytes(storage.layout.shape[inner]))
        for patch in storage.patches:
            assert isinstance(patch, Shares)
            _load(selector, patch.window(op.source), patch.shared, slot, patch.start_at(row))


@attrs.frozen
class Shares(Patch):
    """Each wave's share of the rows, as the mover leaves it: dense, and contiguous as it is in memory."""

    @property
    def shared(self) -> int | None:
        """The axis that the waves share out. Each copies all of a few blocks of rows, and all read the first copy."""
        return ROW if self.matrix.block[0] == 1 else None

    @property
    def size(self) -> int:
        copies = 1 if self.shared == ROW else self.threads // self.lanes
        return round_up(self.matrix.dtype.bytes(math.prod(self.shape)) * copies, VECTOR).lo

    def offset(self, row: Any, block: Any) -> Any:
        (rows, blocks), waves = self.shape, self.threads // self.lanes if self.shared == ROW else 1
        along = [(blocks, COLUMN, 1), (rows // waves, ROW, 1)][:: 1 if self.matrix.contiguous else -1]
        if self.regrouped:
            count = self.matrix.dtype.elements(WORD)
            along = [(count, COLUMN, 1), along[1], (blocks // count, COLUMN, count)]
        return self.matrix.dtype.bytes(Layout.of(offset=[*along, (waves, ROW, rows // waves)]).offset(row, block))


class TensorOfCodes(Tensor):
    """The same for codes, with their scales. K's tail is masked: its last byte may be shared, and 0 may not mean 0."""

    name = "tensor-codes"
    zero_fills: ClassVar[bool] = False
    expands: ClassVar[bool] = True
    patch = Shares

    def refusal(self, access: Access) -> str | None:
        if not access.expanding and access.dtype.packing == 1:
            return "it serves scaled, expanded or packed operands"
        return super().refusal(access) or expansion_refusal(access)

    def overhead(self, access: Access) -> Overhead:
        return with_expansion(access, super().overhead(access))


def _load(
    context: Context, window: ir.Window, shared: int | None, slot: ir.Slot, start: int, lds_pitch: int = 0
) -> None:
    """Each wave copies its share of one axis to a stretch of its own, whose lines are dense or `lds_pitch` apart."""
    code, integers, matrix, guards = context.code, context.integers, window.matrix, Guards(window)
    size, shape, brief = matrix.dtype.size, list(window.shape), not lds_pitch
    shared, waves = (ROW, 1) if shared is None else (shared, context.threads // context.lanes)
    shape[shared], left = divmod(shape[shared], waves)
    if left or math.prod(shape) * size % WORD or lds_pitch - shape[guards.inner] * size > _LONGEST_GAP:
        raise Refusal(f"the waves' tensor loads cannot share {window.shape[0]} of a tile's rows in whole words")
    first, valid = (
        context.wave % waves * shape[shared],
        [guards.valid.get(axis, wrap(shape[axis])) for axis in (ROW, COLUMN)],
    )
    if shared in guards.valid:
        valid[shared] = maximum(minimum(valid[shared] - first, shape[shared]), 0)
    width, rows = shape[guards.inner], shape[guards.outer]
    valid_width, valid_rows = valid[guards.inner], valid[guards.outer]
    if matrix.pitch.constant == width and brief:  # lines that lie end to end go faster as one
        width, rows, valid_width, valid_rows = width * rows, 1, valid_width * valid_rows, wrap(1)
    width = width if brief else next_power_of_two(width)  # with zeros
    lds_pitch = lds_pitch or width * size
    # The gap and the bytes between gaps, as the fields count them: dwords less one, and a power of two from 8.
    gap = lds_pitch - width * size
    padding = (gap // 4 - 1) << 25 | ((width * size).bit_length() - 4) << 22 | 1 << 20 if gap else 0
    words = tuple(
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
    moving, constant = _along_k(matrix, window.origin[1])
    share = matrix.locate(0, first) if shared else matrix.locate(first, 0)
    fixed = matrix.address + matrix.locate(window.origin[0], 0) + share + _IMAGE

    def counted() -> Register:
        group = code.sgpr(4)
        integers.choose(group[0], guards.enabled, 1, 0)  # how many tiles to copy
        return group

    # The descriptors of codes stay in SGPRs. There is no room for more, so all scales take turns in the same ones.
    kept = {i: word for i, word in enumerate(words) if not brief or word.op == "const"}

    def filled(group: Register, chosen: dict[int, Expr]) -> Register:
        for i, word in chosen.items():
            code.copy(group[i], [integers.word(word)])
        return group

    variables = frozenset[str]().union(*(word.variables for word in kept.values()))
    second_group = integers.shared((*kept.items(), "tensor"), variables, lambda: filled(code.sgpr(len(words)), kept))
    filled(second_group, {i: word for i, word in enumerate(words) if i not in kept})
    owner, variables = (
        ("scales", guards.enabled.variables) if brief else (matrix.name, (fixed + guards.enabled).variables)
    )
    first_group = integers.shared((owner, guards.enabled), variables, counted)
    place, more = (slot.index * context.slot_bytes + opaque(context.wave * rows * lds_pitch) + start).split()
    code.emit("s_add_u32", first_group[1], integers.word(place), more)
    code.copy(first_group[2:], integers.words(opaque(moving + constant) + opaque(fixed), 2))
    code.emit("tensor_load_to_lds", first_group, second_group, reads=[context.free]).joins = COPIES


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
        latest = maximum(matrix.extents[1] - window.shape[1], 0)
        depth = minimum(depth, argument(latest) if latest.level == Level.HOST else latest)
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
