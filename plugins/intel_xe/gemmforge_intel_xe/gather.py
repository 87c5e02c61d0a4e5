"""Loads with an address for each lane, right at any alignment and stride.

A *line* is a row or column as it lies in memory. A lane that would leave the matrix reads the nearest place inside it
instead, so no lane is switched off: surplus rows are never stored, and K's tail is masked afterwards.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Integer, Level, all_of, argument, bounded, linear, maximum, minimum, opaque, wrap
from gemmforge.core.problem import VECTOR
from gemmforge.core.tiling import MAX_TILE
from gemmforge_intel_xe import messages
from gemmforge_intel_xe.chips import word_bytes
from gemmforge_intel_xe.code import GLOBAL
from gemmforge_intel_xe.context import Context
from gemmforge_intel_xe.isa import CHOOSE, UNSIGNED, Op, Region

LINE = 64  # bytes of a cache line
PAGE = 1 << 16


class Reach:
    """The addresses of a window's elements in one matrix. `along_k` is the axis that can lie wholly past the end."""

    def __init__(self, context: Context, window: ir.Window, matrix: ir.Matrix, along_k: int | None = 1) -> None:
        valid, depth = window.valid[1], window.shape[1]
        if along_k and valid is not None and valid.divisor % depth == 0 and valid.variables & context.integers.moving:
            # A whole step or none. In the loop there is a last whole step, and to load that again is harmless.
            moving, ahead = (window.origin[1] // depth).split()
            step = minimum(moving, matrix.extents[1] // depth - 1 - ahead) + ahead
            step = bounded(step, 0, step.hi)
            window = attrs.evolve(window, origin=(window.origin[0], step * depth), valid=(window.valid[0], None))
        self.context, self.window, self.matrix = context, window, matrix
        self.inner, self.outer = matrix.contiguous, 1 - matrix.contiguous
        self.bits, self.word = matrix.dtype.bits, word_bytes(matrix.dtype)
        # Where elements share one in memory, their distance from the window's first does not tell which.
        self.origin = (0, 0) if matrix.block == (1, 1) else window.origin
        self.start = matrix.address + matrix.locate(*window.origin) - matrix.locate(*self.origin)
        self.last: list[Expr | None] = []  # the last index inside the matrix, along each axis that needs clamping
        conditions = []
        for axis, (valid, size) in enumerate(zip(window.valid, window.shape, strict=True)):
            vanishes = valid is not None and (axis == along_k or window.step[axis] > 1 or window.origin[axis].lo < 0)
            if valid is not None and vanishes:
                conditions.append(valid > 0)
            if valid is None or (vanishes and valid.divisor % size == 0):
                self.last.append(None)
            else:
                last = minimum(valid, size) - 1
                self.last.append(maximum(last, 0) if vanishes else bounded(last, -MAX_TILE, size - 1))
        self.enabled = all_of(conditions)

    def clamp(self, axis: int, index: Integer) -> Expr:
        last, origin = self.last[axis], self.window.origin[axis]
        index = wrap(index) if last is None else minimum(index, last)
        return maximum(index, -origin) if origin.lo < 0 else index

    def line(self, index: Integer) -> Expr:
        """Bytes from the window's start to that of one of its lines."""
        position = [wrap(0), wrap(0)]
        position[self.outer] = self.clamp(self.outer, index) * self.window.step[self.outer]
        return self.matrix.locate(*position)

    def misalignment(self, index: Integer) -> Expr:
        return (self.start + self.line(index)) % 4

    @property
    def alignment(self) -> int:
        """Bytes, of the start of every line of the window."""
        return math.gcd(VECTOR, self.start.divisor, self.matrix.alignment)

    def raw_words(self, count: int) -> int:
        """How many vectors `fetch` fills for `count` words: unaligned ones straddle one dword more."""
        return count + (self.alignment < 4)

    def fetch(self, index: Integer, word: Integer, count: int, into: Region) -> None:
        """Loads, for each lane, the aligned words that hold `count` words of a line from `word` on: a vector each."""
        back, first, last = self.misalignment(index), wrap(word) * self.word, self.last[self.inner]
        most = 32 // self.word if last is None else max(self.alignment // self.word, 1)
        width = math.gcd(count, most)
        pieces = [(first + done * self.word, width, done) for done in range(0, count, width)]
        if self.alignment < 4:
            pieces.append((first + (count * 4 - 1 + back) // 4 * 4, 1, count))
        sends = []
        for offset, words, done in pieces:
            if last is not None:
                grain = words * self.word
                offset = minimum(offset, (last * self.bits // 8 + back) // grain * grain)
            vector = into.view(skip=done * self.word * self.context.lanes)
            sends.append(self._send(self.line(index) - back + offset, self.word, words, vector))
        self._issue(sends)

    def settle(self, index: Integer, count: int, raw: Region, into: Region | None = None) -> Region:
        """The words themselves, from what `fetch` loaded: each is the top of one dword and the bottom of the next."""
        if self.alignment >= 4:
            return raw
        code, shift = self.context.code, self.context.integers.register(self.misalignment(index) * 8)
        mixed, into = self._rotated(index, count, raw), into or code.registers(count * code.grf)
        for at, width in self._pairs(count):
            code.emit("ror", into.view("ud", at), mixed.view(skip=at), self._over(shift, width), lanes=width)
        return into

    def interleave(self, lines: Sequence[Expr], count: int, raws: Sequence[Region]) -> Region:
        """From what `fetch` loaded of two lines of 16-bit elements, a vector for each element: a half from each line.

        The rotation that settles a word writes it twice, once with its halves exchanged. One choice makes two vectors.
        """
        context, code, width = self.context, self.context.code, 2 * self.context.lanes

        def shifts(bits: Expr, place: int) -> Region:
            both = code.registers(2 * code.grf)
            for half in (0, 1):
                context.integers.into(both.view(skip=half * code.grf), bits + 16 * (half ^ place))
            return both

        sources = []
        for place, (line, raw) in enumerate(zip(lines, raws, strict=True)):
            bits = self.misalignment(line) * 8
            by = context.integers.shared((bits, place, "turns"), bits.variables, functools.partial(shifts, bits, place))
            sources.append((raw.view("ud") if self.alignment >= 4 else self._rotated(line, count, raw), by))
        turned, low = code.registers(2 * count * code.grf, "ud"), context.integers.register(0xFFFF).view("ud")
        for at in range(0, count * code.grf, code.grf):
            pair = [
                code.emit(
                    "ror", code.registers(2 * code.grf, "ud"), self._over(x.view(skip=at), width), by, lanes=width
                )
                for x, by in sources
            ]
            code.group([Op("bfn", width, turned.view(skip=2 * at), (low, *pair), function=CHOOSE)])
        return turned

    def _rotated(self, index: Integer, count: int, raw: Region) -> Region:
        """Each word, but rotated left by its line's misalignment."""
        code, integers, bits = self.context.code, self.context.integers, self.misalignment(index) * 8

        def high_bits() -> Region:
            width, ones = 2 * self.context.lanes, integers.register(-1).view("ud")
            shift = self._over(integers.register(bits), width)
            if not shift.stride:
                return code.compute("shl", ones, shift, type="ud")
            return code.emit("shl", code.registers(2 * code.grf, "ud"), ones, shift, lanes=width)

        mask = integers.shared((bits, "high bits"), bits.variables, high_bits)
        mixed = code.registers(count * code.grf, "ud")
        for at, width in self._pairs(count):
            sources = (mask, raw.view("ud", at), raw.view("ud", at + code.grf))
            code.group([Op("bfn", width, mixed.view(skip=at), sources, function=CHOOSE)])
        return mixed

    def _pairs(self, count: int) -> list[tuple[int, int]]:
        """The offset and the lanes of each instruction that covers up to two of so many vectors."""
        return [
            (done * self.context.chip.grf, self.context.lanes * min(2, count - done)) for done in range(0, count, 2)
        ]

    def _over(self, vector: Region, width: int) -> Region:
        """Repeated, for an instruction with so many lanes."""
        return vector._replace(period=self.context.lanes * bool(vector.stride and width > self.context.lanes))

    def words(self, index: Integer, word: Integer, count: int, into: Region) -> None:
        aligned = self.alignment >= 4
        raw = into if aligned else self.context.code.registers(self.raw_words(count) * self.context.chip.grf)
        self.fetch(index, word, count, raw)
        self.settle(index, count, raw, into)

    def elements(self, row: Integer, column: Integer, into: Region | None = None) -> Region:
        """One element for each lane, at the bottom of its word."""
        position = (
            self.origin[axis] + self.clamp(axis, index) * self.window.step[axis]
            for axis, index in enumerate((row, column))
        )
        into = into or self.context.code.vector(UNSIGNED[self.word])
        self._issue([self._send(self.matrix.locate(*position), self.bits // 8, 1, into)])
        return into

    def prefetch(self, cache: int) -> None:
        """The workgroup's lanes take a cache line each."""
        context, lines, length = self.context, self.window.shape[self.outer], self.window.shape[self.inner]
        step = 8 * LINE // self.bits
        across = -(-length // step)
        for done in range(0, lines * across, context.waves * context.lanes):
            number = done + context.wave * context.lanes + context.lane
            byte = self.clamp(self.inner, number % across * step) * self.bits // 8
            address = context.integers.address(self.start + opaque(self.line(number // across % lines) + byte), True)
            send = context.code.send(messages.scattered("ugm", messages.LOAD, 1, cache=cache), None, address)
            issue(context, [send], self.enabled & (number < lines * across))

    def _send(self, offset: Expr, size: int, count: int, into: Region) -> Op:
        """A block load where the lanes' addresses run on, and a scattered one otherwise."""
        context, code = self.context, self.context.code
        if size >= 4 and count == 1 and (base := offset - context.lane * size).level < Level.LANE:
            message = messages.block("ugm", messages.LOAD, size * context.lanes, code.grf)
            return code.send(message, into, context.integers.address(self.start + base, False))
        # Messages whose lanes lie alike share one vector of addresses, which saves holding one each round the loop.
        uniform = linear(0, {term: each for term, each in offset.terms()[1].items() if term.level < Level.LANE})
        if size >= 4 > self.alignment:  # each line has a misalignment of its own, so no two lie alike
            uniform = wrap(0)
        lanes, constant = (offset - uniform).split()
        message, (start, near) = messages.scattered("ugm", messages.LOAD, size, count), self.start.split()
        if code.chip.immediate_offsets and near % 4 == 0 and 0 < near <= messages.MOST_OFFSET:
            message = messages.displaced(message, near)  # so the steps of an unrolled loop share their addresses
        else:
            start = self.start
        address = context.integers.address(start + opaque(lanes) + constant * (uniform.op == "const"), True)
        address = address if uniform.op == "const" else context.integers.advance(address, uniform + constant)
        return code.send(message, into, address)

    def _issue(self, sends: Sequence[Op]) -> None:
        issue(self.context, sends, self.enabled)


def issue(context: Context, sends: Sequence[Op], condition: Expr) -> None:
    """Sends messages to global memory for the lanes that meet a condition."""
    comparison = context.integers.compare(condition, context.lanes)
    for ops in [sends] if comparison else [[send] for send in sends]:
        context.code.group(context.code.guarded(comparison, ops), GLOBAL)


def pack(context: Context, into: Region, size: int, elements: Sequence[Region]) -> None:
    """Fills a vector of dwords with elements of `size` bytes, lowest first."""
    for place, element in enumerate(elements):
        context.code.emit("mov", into.view(UNSIGNED[size], place * size, 4 // size), element)


def load_fragment(context: Context, op: ir.Copy) -> None:
    """Fills a fragment's image straight from global memory."""
    assert isinstance(op.destination, ir.Fragment)
    axis, lanes, image = op.operand.axis, context.lanes, context.image(op.destination)
    spread, reach = context.spreads[axis], Reach(context, op.source, op.source.matrix)
    count = spread.words if op.operand.k_major and not spread.first else 1
    for offset in range(0, context.image_bytes(op.destination) // spread.word, lanes * count):
        (row, word), into = context.place(axis, offset + context.lane), image.view(skip=offset * spread.word)
        if op.operand.k_major:
            reach.words(row, word, count, into)
        elif spread.packed == 1:
            reach.elements(row, word, into)
        else:
            parts = [reach.elements(row, word * spread.packed + place) for place in range(spread.packed)]
            pack(context, into, spread.bits // 8, [part.view(UNSIGNED[spread.bits // 8]) for part in parts])


def transfer(context: Context, op: ir.Transfer) -> None:
    """Each lane moves aligned vectors of the destination."""
    source, target, code = op.source, op.destination, context.code
    reach = Reach(context, source, source.matrix, None)
    count, step = VECTOR // reach.word, 8 * VECTOR // reach.bits
    across = source.shape[1] // step
    for done in range(0, source.shape[0] * across, context.waves * context.lanes):
        number = done + context.wave * context.lanes + context.lane
        row, vector, data = number // across, number % across, code.registers(VECTOR * context.lanes)
        reach.words(row, vector * count, count, data)
        start = target.matrix.address + target.matrix.locate(*target.origin)
        address = context.integers.address(start + opaque(target.matrix.locate(row, vector * step)), True)
        message = messages.scattered("ugm", messages.STORE, reach.word, count)
        issue(context, [code.send(message, None, address, data)], target.inside(row, vector * step))


def warm(context: Context, op: ir.Warm) -> None:
    """Each lane of the grid touches the start of one line, a page or more from the next lane's."""
    matrix, threads = op.matrix, context.waves * context.lanes
    lines, length = matrix.extents[1 - matrix.contiguous], matrix.extents[matrix.contiguous]
    apart = argument(maximum(PAGE // maximum(matrix.pitch * matrix.dtype.bits // 8, 1), 1))
    number = minimum(ir.WORKGROUP, (1 << 14) // threads) * threads + context.wave * context.lanes + context.lane
    line = number * apart
    address = matrix.address + matrix.locate(*(line, 0)[:: 1 if matrix.contiguous else -1])
    message = messages.scattered("ugm", messages.LOAD, 1, cache=3)
    send = context.code.send(message, None, context.integers.address(address, True))
    issue(context, [send], (line < lines) & (length > 0))
