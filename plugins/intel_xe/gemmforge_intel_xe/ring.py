"""The route through SLM: the waves share the loading of a tile, and each then reads its image with block messages."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Integer, Level, wrap
from gemmforge.core.problem import VECTOR
from gemmforge.core.strategy import Route
from gemmforge.machine.program import Register
from gemmforge_intel_xe import messages
from gemmforge_intel_xe.chips import DEPTH
from gemmforge_intel_xe.code import BARRIER, GATEWAY, SHARED
from gemmforge_intel_xe.context import Context
from gemmforge_intel_xe.gather import Reach, pack
from gemmforge_intel_xe.isa import UNSIGNED, Message, Op, Region


class _Share(NamedTuple):
    """What each lane takes of a tile in one round: `words` from `word` on, of each of some lines."""

    lines: tuple[Expr, ...]
    word: Expr
    words: int
    exists: Expr


class Ring:
    def __init__(self, context: Context) -> None:
        self.context, self.code = context, context.code
        self.starts, self.slot_bytes = {}, 0
        for operand in context.program.operands:
            if operand.route == Route.STAGED:
                self.starts[operand.name] = self.slot_bytes
                self.slot_bytes += operand.shape[0] * operand.shape[1] * operand.matrix.dtype.bits // 8
        self.length = self.slot_bytes * context.program.strategy.stages
        self.total = self.length + context.program.scratch  # which lies behind the ring
        self.signals, self._staged = False, context.staged
        # Tokens: every access follows the last barrier, and the fence follows the writes.
        self._barrier, self._fence = context.code.program.token(), context.code.program.token()
        self.tokens = [self._barrier, self._fence]

    def staging(self, fragment: ir.Fragment, reach: Reach) -> Iterator[tuple[_Share, list[Region]]]:
        """Each round's share, and the registers of each of its lines."""
        assert fragment.operand
        for number, share in enumerate(self._shares(fragment.operand, fragment.shape[0])):
            length = reach.raw_words(share.words) * reach.word * self.context.lanes
            yield share, [self.context.registers((fragment, number, i), length) for i in range(len(share.lines))]

    def holding(self, fragment: ir.Fragment) -> list[tuple[Region, int]]:
        """The registers, and their lengths, of a fragment that is on its way to SLM; none for any other."""
        if fragment not in self._staged:
            return []
        reach = Reach(self.context, self._staged[fragment], self._staged[fragment].matrix)
        vector = reach.word * self.context.lanes
        rounds = self.staging(fragment, reach)
        return [(each, reach.raw_words(share.words) * vector) for share, lines in rounds for each in lines]

    def _shares(self, operand: ir.Operand, rows: int) -> Iterator[_Share]:
        context, spread = self.context, self.context.spreads[operand.axis]
        words, lanes = operand.shape[1] // spread.packed, context.lanes
        # Off k, a lane takes a word's worth of lines, so that it can turn them into words along k by itself.
        lines, length, deep = (rows, words, 1) if operand.k_major else (words, rows // spread.packed, spread.packed)
        count = (DEPTH if operand.k_major else VECTOR) // spread.word
        while count > 1 and (length % count or lines * length // count < context.waves * lanes):
            count //= 2
        across = length // count
        # Neighbouring lanes take this many lines, which makes their places in SLM neighbours too.
        down = (1 if spread.first else lanes) if operand.k_major else spread.words if spread.first else 1
        for done in range(0, lines * across, context.waves * lanes):
            number = done + context.wave * lanes + context.lane
            line = (number // (down * across) * down + number % down) % lines
            word = number // down % across * count
            yield _Share(tuple(line * deep + i for i in range(deep)), word, count, number < lines * across)

    def load(self, op: ir.Copy) -> None:
        assert isinstance(op.destination, ir.Fragment)
        self._staged[op.destination], reach = op.source, Reach(self.context, op.source, op.source.matrix)
        for share, registers in self.staging(op.destination, reach):
            for line, raw in zip(share.lines, registers, strict=True):
                reach.fetch(line, share.word, share.words, raw)

    def write(self, op: ir.Write) -> None:
        view, context = op.destination, self.context
        assert view.source
        spread, reach = context.spreads[view.operand.axis], Reach(context, view.source, view.source.matrix)
        for share, registers in self.staging(op.source, reach):
            data = self._turn(reach, share, registers)
            if view.operand.k_major:
                places = [(share.lines[0], share.word + i) for i in range(share.words)]
            else:
                word = share.lines[0] // spread.packed
                places = [(share.word * spread.packed + i, word) for i in range(share.words * spread.packed)]
            self._store(data, spread.word, [self._locate(view, *place) for place in places], share.exists)

    def _turn(self, reach: Reach, share: _Share, raws: list[Region]) -> Region:
        """Settles the lines, and transposes within each lane the squares that one word of each makes."""
        count = share.words
        if len(raws) == 2:
            return reach.interleave(share.lines, count, raws)
        lines = [reach.settle(line, count, raw) for line, raw in zip(share.lines, raws, strict=True)]
        if len(lines) == 1:
            return lines[0]
        grf, size = self.code.grf, 4 // len(lines)
        turned = self.code.registers(count * len(lines) * grf)
        for vector in range(count * len(lines)):
            word, place = divmod(vector, len(lines))
            column = [line.view(UNSIGNED[size], word * grf + place * size) for line in lines]
            pack(self.context, turned.view(skip=vector * grf), size, column)
        return turned

    def _locate(self, view: ir.View, row: Integer, word: Integer) -> Expr:
        """The address in SLM of a word of a view that has all the tile's columns."""
        spread = self.context.spreads[view.operand.axis]
        at = spread.image.locate(wrap(row) + view.origin[0], wrap(word) % spread.words)
        return self._image(view, wrap(word) // spread.words, at["wave"], at["half"]) + wrap(at["offset"]) * spread.word

    def _image(self, view: ir.View, depth: Integer, wave: Integer, half: Integer) -> Expr:
        spread = self.context.spreads[view.operand.axis]
        number = (wrap(depth) * spread.waves + wave) * (1 + spread.halved) + half * spread.halved
        start = view.slot.index * self.slot_bytes + self.starts[view.operand.name]
        return start + number * spread.atoms(spread.rows) * spread.atom_bytes

    def _store(self, data: Region, word: int, addresses: list[Expr], exists: Expr) -> None:
        """Vectors that follow each other in SLM go as a block, and words that do so in each lane as one message."""
        context, vector, done = self.context, word * self.context.lanes, 0
        while done < len(addresses):
            first = addresses[done]
            whole = (first - context.lane * word).level < Level.LANE and exists.level < Level.LANE
            step, count = vector if whole else word, 1
            most = messages.BLOCK_GRFS * self.code.grf // vector
            while 2 * count <= min(most, len(addresses) - done) and all(
                (addresses[done + i] - first).constant == i * step for i in range(count, 2 * count)
            ):
                count *= 2
            if whole:
                message, first = (
                    messages.block("slm", messages.STORE, count * vector, self.code.grf),
                    first - context.lane * word,
                )
            else:
                message = messages.scattered("slm", messages.STORE, word, count)
            send = self.send(message, first, not whole, None, data.view(skip=done * vector))
            ops = self.code.guarded(context.integers.compare(exists, context.lanes), [send])
            self.code.group(ops, SHARED, self.tokens)
            done += count

    def read(self, op: ir.Read) -> None:
        view, context = op.source, self.context
        spread, image = context.spreads[view.operand.axis], context.image(op.destination)
        depth = (view.origin[1] + view.skip) // spread.packed // spread.words
        start = self._image(view, depth, context.wave_along(view.operand.axis), context.wave % 2)
        start += spread.atoms(view.origin[0]) * spread.atom_bytes
        done, total = 0, context.image_bytes(op.destination)
        while done < total:
            length = min(1 << (total - done).bit_length() - 1, messages.BLOCK_GRFS * self.code.grf)
            message = messages.block("slm", messages.LOAD, length, self.code.grf)
            self.code.group([self.send(message, start + done, False, image.view(skip=done))], SHARED, [self._barrier])
            done += length

    def send(self, message: Message, at: Expr, lanes: bool, result: Region | None, data: Region | None = None) -> Op:
        code, integers = self.code, self.context.integers
        if code.chip.immediate_offsets and (base := at.split()[0]).lo >= 0 and at.split()[1] % 4 == 0:
            at, message = base, messages.displaced(message, at.split()[1])

        def make() -> Region:
            return integers.into(code.vector().view(stride=int(lanes)), at)

        # An address that does not move would still hold a whole GRF all round the loop.
        variables = at.variables if lanes or code.chip.immediate_offsets else at.variables | integers.moving
        return code.send(message, result, integers.shared((at, lanes, "slm"), variables, make), data)

    def fence(self) -> None:
        """The next signal waits for its result, by which time this thread's writes have landed."""
        send = self.code.send(messages.SHARED_FENCE, self._receipt(), self.context.header.view(stride=0))
        self.code.group([send], SHARED, [self._barrier], [self._fence]).effect = True

    def _receipt(self) -> Region:
        return self.context.registers("receipt", self.code.grf)

    def signal(self) -> None:
        def make() -> Region:
            header = self.code.registers(self.code.grf, "ub")
            self.code.fill(header, 32)
            threads = self.context.header.view("ub", 11, 0)
            return self.code.emit("mov", header.view(skip=10), threads, lanes=2).view(skip=-10, stride=0)

        self.signals, home = True, self._receipt().home
        receipt = home.units if self.total and isinstance(home, Register) else ()
        header = self.context.integers.shared("barrier", frozenset(), make)
        self.code.group([self.code.send(messages.SIGNAL, None, header)], GATEWAY, receipt, [self._barrier])

    def wait(self) -> None:
        self.code.group([Op("sync", 1, function="bar")], BARRIER, writes=[self._barrier])
