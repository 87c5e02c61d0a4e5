"""2D block messages, whose hardware knows a surface's bounds: it loads zeros outside it, and stores nothing there.

A surface starts on 64 bytes, and its width lies between 64 bytes and its pitch. A matrix need do neither, so each
message gets a surface of its own, which starts just before the block and ends with the matrix or the pitch.
"""

from __future__ import annotations

import math

from gemmforge.core import ir
from gemmforge.core.expr import (
    Expr,
    Integer,
    Level,
    ceil_div,
    maximum,
    minimum,
    next_power_of_two,
    round_up,
    select,
    wrap,
)
from gemmforge_intel_xe import messages
from gemmforge_intel_xe.chips import DEPTH, ROWS
from gemmforge_intel_xe.code import GLOBAL
from gemmforge_intel_xe.context import Context
from gemmforge_intel_xe.isa import Message, Region

WIDEST, TALLEST = 64, 32  # bytes and lines of a message
LEAST_PITCH, MOST_PITCH, MOST_LINES = 2 * WIDEST, 1 << 24, 1 << 24
_OFFSETS = 256  # immediate offsets in lines stay below this


class Surface:
    """A window's matrix, as the messages see it. `size` is the bytes of their elements."""

    def __init__(self, context: Context, window: ir.Window, size: int) -> None:
        self.context, self.window, self.size = context, window, size
        matrix = window.matrix
        self.inner, self.outer, self.bits = matrix.contiguous, 1 - matrix.contiguous, matrix.dtype.bits
        origin, step, lines = window.origin[self.outer], window.step[self.outer], matrix.extents[self.outer]
        skipped = minimum(origin % step, lines - 1) if step > 1 else wrap(0)
        pitch = matrix.locate(*(1, 0)[:: 1 if self.inner else -1])
        self.address, self.pitch = matrix.address + pitch * skipped, pitch * step
        self.top, self.lines = origin // step, ceil_div(lines - skipped, step)
        if lines.level > Level.HOST:  # a tile without steps still prefetches
            self.lines = maximum(self.lines, 1)

    def send(
        self, message: Message, line: Integer, column: Integer, shape: tuple[int, int, int], registers: Region | None
    ) -> None:
        """Moves the blocks at this place in the window; `shape` is their width in elements, height and number."""
        context, window, immediate = self.context, self.window, self.context.chip.immediate_offsets
        byte, across = ((window.origin[self.inner] + column) * self.bits // 8).split()
        y, down = (self.top + line).split()
        near_x, near_y = (across % WIDEST, down % _OFFSETS) if immediate else (0, 0)
        byte, y = byte + across - near_x, y + down - near_y

        guarded = window.valid[self.inner] is not None
        anchor = wrap(0) if registers is None else byte  # a prefetch may miss a row's last bytes, and so need not move
        into = (self.address + anchor) % WIDEST
        width = wrap(LEAST_PITCH)
        if guarded:
            length = round_up(ceil_div(window.matrix.extents[self.inner] * self.bits, 8), 4)
            width = minimum(maximum(length - anchor, -2 * WIDEST), MOST_PITCH) + into
            back = select(width < WIDEST, WIDEST, 0)
            into, width = into + back, minimum(maximum(width + back, WIDEST), self.pitch)
        x = (byte - anchor + into) // self.size
        blocks = shape[0] - 1 | shape[1] - 1 << 8 | shape[2] - 1 << 16
        fields = (self.address + anchor - into, width - 1, self.lines - 1, self.pitch - 1, x, y, wrap(blocks))

        message = messages.displaced(message, near_x // self.size, near_y)
        result, data = (None, registers) if message.data else (registers, None)
        send = context.code.send(message, result, self._payload(fields), data)
        context.code.group([send], GLOBAL, [context.order] if result else [])

    def _payload(self, fields: tuple[Expr, ...]) -> Region:
        """Made before the loop along K, which then advances or rewrites the fields that move."""
        code, integers, loop = self.context.code, self.context.integers, self.context.loop
        still, strides, moving = dict(enumerate(fields)), {}, {}
        for place, field in enumerate(fields):
            if field.variables.isdisjoint(integers.moving):
                continue
            stride = field.terms()[1].get(loop.variable, 0) if loop else 0
            if loop and (rest := field - loop.variable * stride).variables.isdisjoint(integers.moving):
                still[place], strides[place] = rest + (loop.start - loop.step) * stride, loop.step * stride
            else:
                still[place], moving[place] = wrap(0), field

        def at(payload: Region, place: int) -> Region:
            return payload.view("d", 4 * place + 4) if place else payload.view("q")

        def make() -> Region:
            payload = code.registers(code.grf).view(stride=0)
            for place, field in still.items():
                integers.into(at(payload, place), field)
            return payload

        def move() -> Region:
            kept = payload._replace(keeps=True)
            for place, stride in strides.items():
                code.emit("add", at(kept, place), at(payload, place), integers.word(stride))
            for place, field in moving.items():
                integers.into(at(kept, place), field)
            return payload

        variables = frozenset().union(*(each.variables for each in still.values()))
        payload = integers.shared((fields, loop is None, "payload"), variables, make)
        return integers.shared((fields, "moved"), variables | integers.moving, move)


def load_fragment(context: Context, op: ir.Copy) -> None:
    assert isinstance(op.destination, ir.Fragment)
    axis, image, grf = op.operand.axis, context.image(op.destination), context.chip.grf
    spread, k_major = context.spreads[axis], op.operand.k_major
    depth, most = op.source.shape[1], 1
    if k_major and spread.first:
        size, order, most = spread.word, 0, TALLEST // ROWS
    elif k_major or spread.first:
        size, order = spread.word, messages.TRANSPOSED
    else:
        size, order = spread.bits // 8, messages.VNNI * (spread.packed > 1)
        most = WIDEST // (size * spread.height)
    atoms, surface = math.gcd(spread.together, most), Surface(context, op.source, size)
    message = messages.block_2d(messages.LOAD_2D, size, order, atoms * spread.atom_bytes // grf)
    for atom in range(0, spread.atoms(op.source.shape[0]), atoms):
        row, into = spread.row(context.wave_along(axis), atom), image.view(skip=atom * spread.atom_bytes)
        if k_major:
            surface.send(message, row, 0, (DEPTH // size, atoms * spread.height, 1), into)
        else:
            surface.send(message, 0, row, (spread.height, depth, atoms), into)


def prefetch(context: Context, op: ir.Prefetch, cache: int) -> None:
    """The waves take equal blocks of whole cache lines."""
    surface = Surface(context, op.source, 1)
    lines, length = op.source.shape[surface.outer], op.source.shape[surface.inner] * surface.bits // 8
    width, across = min(length, WIDEST), -(-length // WIDEST)
    height = min(next_power_of_two(-(-lines * across // context.waves)), TALLEST)
    down, message = -(-lines // height), messages.block_2d(messages.LOAD_2D, 1, 0, 0, cache)
    for done in range(0, across * down, context.waves):
        number = done + context.wave
        line, byte = number // across % down * height, number % across * width
        surface.send(message, line, byte * 8 // surface.bits, (width, height, 1), None)
