"""Derives the software scoreboard from the final instruction stream: the hardware tracks no register hazard itself.

Sets of registers are integers with a bit for each byte. In-order pipes are waited for by distance, sends and DPAS by
token. What may be pending at the start of a block is the union over the ways into it.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gemmforge.machine.program import Block
from gemmforge_intel_xe import messages
from gemmforge_intel_xe.chips import LARGE_FILE, Chip
from gemmforge_intel_xe.isa import CONTROL, DRAIN, MATRIX, Immediate, Op, Region, Waits

_SAFE_AFTER = {"F": 11, "I": 11, "L": 15, "M": 19}  # later instructions of the same pipe
_FARTHEST = 7
_FLAGS = 4  # the lowest bits of a set
_SHARED = 1 << _FLAGS  # stands for the reads and fences of SLM, which a barrier's signal waits for
_FIRST_BYTE = 8
_FEW_RESULTS = 2  # from SLM, that a product waits for though it does not need them


class _Use(NamedTuple):
    reads: int = 0
    writes: int = 0

    def __or__(self, other: _Use) -> _Use:
        return _Use(self.reads | other.reads, self.writes | other.writes)


class _Pending(NamedTuple):
    pipes: Mapping[str, tuple[_Use, ...]]  # newest first
    tokens: Mapping[int, _Use]

    def __or__(self, other: _Pending) -> _Pending:
        pipes = {
            pipe: tuple(x | y for x, y in itertools.zip_longest(uses, other.pipes[pipe], fillvalue=_Use()))
            for pipe, uses in self.pipes.items()
        }
        tokens = {t: self.tokens.get(t, _Use()) | other.tokens.get(t, _Use()) for t in {*self.tokens, *other.tokens}}
        return _Pending(pipes, tokens)


class _Step(NamedTuple):
    """One instruction, or a run of DPAS that issues as one."""

    ops: Sequence[Op]
    use: _Use
    pipe: str | None
    token: int | None


class _Pools(NamedTuple):
    systolic: set[int]
    near: set[int]  # of SLM and the gateway
    far: set[int]  # of global memory


class _Tokens:
    """Taking a token waits for its last holder, so quick and slow instructions draw from separate pools.

    A run of DPAS takes the token of the last run on the same sums, which it has to wait for anyway.
    """

    def __init__(self, count: int, busiest: Sequence[Op]) -> None:
        """The sends' tokens are shared out as the block with the most products needs them."""
        units = Counter(op.message.unit == "ugm" for op in busiest if op.message)
        spare = count - count // 4
        far = min(max(units[True], spare - units[False], 2), spare - 1 - 3 * (units[False] > 1))
        near = count - far
        self.systolic = itertools.cycle(range(count // 4))
        self.math = itertools.cycle(range(count // 4))  # which seldom runs beside products
        self.near, self.far = itertools.cycle(range(count // 4, near)), itertools.cycle(range(near, count))
        self.of_sends = range(count // 4, count)
        self.pools = _Pools({*range(count // 4)}, {*range(count // 4, near)}, {*range(near, count)})
        self.sums: dict[int, int] = {}

    def take(self, op: Op) -> int:
        if op.message:
            return next(self.far if op.message.unit == "ugm" else self.near)
        if op.name == "math":
            return next(self.math)
        if op.destination.offset not in self.sums:
            self.sums[op.destination.offset] = next(self.systolic)
        return self.sums[op.destination.offset]


def annotate(
    groups: Mapping[Block, Sequence[Sequence[Op]]], successors: Mapping[Block, Sequence[Block]], chip: Chip, grfs: int
) -> dict[Block, list[Op]]:
    """The instructions of each block with their tokens and waits, and the syncs for waits that do not fit them."""
    blocks = ([op for ops in each for op in ops] for each in groups.values())
    busiest = max(blocks, key=lambda ops: (sum(op.name in (*MATRIX, "mad", "dp4a") for op in ops), len(ops)))
    tokens = _Tokens(chip.tokens[grfs == LARGE_FILE], busiest)
    steps = {block: [s for ops in each for s in _steps(ops, chip, tokens)] for block, each in groups.items()}
    late = set(tokens.of_sends if chip.late_reads else ())
    first = next(iter(steps))
    entering, stale, done = {first: _Pending(dict.fromkeys(_SAFE_AFTER, ()), {})}, {first}, {}
    while stale:
        block = next(block for block in steps if block in stale)
        stale.remove(block)
        done[block], leaving = _walk(steps[block], entering[block], chip, late, tokens.pools)
        for successor in successors[block]:
            merged = entering[successor] | leaving if successor in entering else leaving
            if merged != entering.get(successor):
                entering[successor] = merged
                stale.add(successor)
    return {block: done.get(block, []) for block in steps}


def _steps(ops: Sequence[Op], chip: Chip, tokens: _Tokens) -> Iterator[_Step]:
    if ops[0].name in MATRIX:
        chain = [*(op._replace(options=("Atomic",)) for op in ops[:-1]), ops[-1]]
        yield _Step(chain, functools.reduce(_Use.__or__, (_use(op, chip) for op in ops)), None, tokens.take(ops[0]))
        return
    for op in ops:
        yield _Step([op], _use(op, chip), _pipe(op, chip), tokens.take(op) if _out_of_order(op, chip) else None)


def _out_of_order(op: Op, chip: Chip) -> bool:
    return op.name in ("send", *MATRIX) or (op.name == "math" and not chip.wide)


def _pipe(op: Op, chip: Chip) -> str | None:
    if _out_of_order(op, chip) or op.name in ("jmpi", "sync"):
        return None
    type = op.destination.type
    return "M" if op.name == "math" else "L" if type == "df" else "F" if type in ("f", "hf", "bf") else "I"


def _use(op: Op, chip: Chip) -> _Use:
    masks = [
        (1 << length) - 1 << _FIRST_BYTE + each.offset if isinstance(each, Region) and each.home == "r" else 0
        for each, length in zip((op.destination, *op.sources), op.extents(chip.grf), strict=False)
    ]
    reads, writes = functools.reduce(int.__or__, masks[1:], 0), masks[0]
    if op.flag is not None:
        reads, writes = (reads | 1 << op.flag, writes) if op.predicated else (reads, writes | 1 << op.flag)
    return _Use(reads | _SHARED * (op.message == messages.SIGNAL), writes)


def _walk(
    steps: Sequence[_Step], state: _Pending, chip: Chip, late: set[int], pools: _Pools
) -> tuple[list[Op], _Pending]:
    pipes, tokens = dict(state.pipes), dict(state.tokens)
    result: list[Op] = []
    runs, bursts = 0, dict.fromkeys(tokens, -1)  # of DPAS: so far, and before each token was taken
    for number, (ops, use, own, token) in enumerate(steps):
        head, touched = ops[0], use.reads | use.writes
        # Within a pipe only a read waits, and a write to part of a word, since that reads the word's other byte.
        near = touched if head.destination.size == 1 else use.reads
        distances = {}
        for pipe, uses in pipes.items():
            for distance, earlier in enumerate(uses, 1):
                if earlier.writes & near if pipe == own else earlier.writes & touched or earlier.reads & use.writes:
                    distances[pipe] = min(distance, _FARTHEST)
                    break
        if CONTROL in (head.destination, result[-1].destination if result else None):
            distances = dict.fromkeys(pipes, 1)

        landed = {t for t, earlier in tokens.items() if earlier.writes & touched}
        read = {t for t, earlier in tokens.items() if earlier.reads & use.writes} - landed
        if read and head.message and head.message.unit == "ugm" and use.writes:
            # A load into fragments needs a sync of its own, which may as well serve the next product, if not its own.
            product = next((each.use for each in steps[number:] if each.ops[0].name in MATRIX), _Use())
            if not product.reads & use.writes and any(tokens[t].writes & product.writes for t in read):
                landed |= {t for t, earlier in tokens.items() if earlier.writes & product.reads}
                read -= landed
        if (landed or read) and len(_place(ops, distances, landed, read, token, chip)[0]) > len(ops):
            landed |= _also_landed(head, landed, tokens, bursts, pools)
            units = [pool for pool in pools[1:] if pool & read - late]
            read = (read | {t for pool in units for t in pool & tokens.keys() if tokens[t].reads}) - landed
        landed, read = landed | (read & late), read - late
        if token in tokens and (head.predicated or len(ops) > 1):  # other instructions wait as they take a token
            landed.add(token)
            read.discard(token)

        if head == DRAIN:
            landed = set(tokens)

        written, wait = _place(ops, distances, landed, read, token, chip)
        result += [op for op in written if op.function != DRAIN.function]
        if len(written) > len(ops) and len(result) > len(written):
            _absorb(result, len(result) - len(written), chip)
        for pipe in pipes if wait.pipe == "A" else distances:
            pipes[pipe] = pipes[pipe][: wait.distance - 1]
        for each in landed:
            del tokens[each]
        for each in read:
            tokens[each] = _Use(0, tokens[each].writes)
        if own:
            pipes[own] = (use._replace(reads=use.reads >> _FLAGS << _FLAGS), *pipes[own])[: _SAFE_AFTER[own]]
        elif token is not None:
            shared = bool(head.message and head.message.unit == "slm" and use.writes)
            tokens[token] = _Use(use.reads >> _FIRST_BYTE << _FIRST_BYTE, use.writes | _SHARED * shared)
            runs = bursts[token] = runs + (head.name in MATRIX)
    return result, _Pending(pipes, tokens)


def _also_landed(
    head: Op, landed: set[int], tokens: Mapping[int, _Use], bursts: Mapping[int, int], pools: _Pools
) -> set[int]:
    """What a sync that is needed anyway may as well wait for, since it ends no later, or hardly."""
    if head.name not in MATRIX:  # one of the last trip's loads stands for all
        old = {t for t in pools.far & tokens.keys() if bursts[t] < 0 and tokens[t].writes}
        return old if old & landed and not head.message else set()
    if not landed & pools.near:
        return set()
    # SLM answers in order, and a run of DPAS ends soon after it has read its sources.
    burst = max(bursts[t] for t in landed & pools.near)
    more = {t for t in pools.near & tokens.keys() - landed if bursts[t] <= burst}
    if sum(bool(tokens[t].writes) for t in more) > _FEW_RESULTS:
        return set()
    return more | {t for t in pools.systolic & tokens.keys() if not tokens[t].reads}


def _absorb(ops: list[Op], at: int, chip: Chip) -> None:
    """Moves the wait of a sync.nop back onto the arithmetic instruction before it, if that has room."""
    before, sync = ops[at - 1 : at + 1]
    if sync.function != "nop" or sync.waits.distance or not _pipe(before, chip) or before.waits.token is not None:
        return
    if not before.waits.distance:
        ops[at - 1 : at + 1] = [before._replace(waits=sync.waits)]
    elif chip.wide and sync.waits.mode == "dst":
        ops[at - 1 : at + 1] = [before._replace(waits=sync.waits._replace(pipe="A", distance=before.waits.distance))]


def _place(
    ops: Sequence[Op], distances: Mapping[str, int], landed: set[int], read: set[int], token: int | None, chip: Chip
) -> tuple[list[Op], Waits]:
    """The step with its waits, behind syncs for those that its first instruction cannot hold; and the distance used."""
    head, *rest = ops
    if not (distances or landed or read or rest) and token is None:
        return [head._replace(waits=Waits())], Waits()
    wait = (
        Waits(next(iter(distances)) if len(distances) == 1 else "A", min(distances.values())) if distances else Waits()
    )
    own, syncs = wait, []
    groups = {"dst": sorted(landed), "src": sorted(read)}
    if token is not None and not rest:
        if head.name == "math" and wait.pipe == "F":  # beside a token, a distance counts in the sources' pipe
            own = wait._replace(pipe="")
        elif not head.message and distances:
            own, syncs = Waits(), [Op("sync", 1, function="nop", waits=wait)]
        elif distances and not (chip.wide and wait.pipe in "FI"):
            own = wait = wait._replace(pipe="A")
        own = own._replace(token=token)
    elif head != DRAIN and (head.name in MATRIX or not distances):
        if distances:
            own, syncs = Waits(), [Op("sync", 1, function="nop", waits=wait)]
        mode = min((mode for mode in groups if groups[mode]), key=lambda mode: len(groups[mode]), default="")
        if mode and not head.message and (len(groups[mode]) == 1 or not all(groups.values())):
            own = Waits(token=groups[mode].pop(), mode=mode)
    elif chip.wide and len(landed) == 1 and _pipe(head, chip):
        wait = wait._replace(pipe="A")
        own = wait._replace(token=groups["dst"].pop(), mode="dst")
    for mode, each in groups.items():
        if len(each) == 1:
            syncs.append(Op("sync", 1, function="nop", waits=Waits(token=each[0], mode=mode)))
        elif each:
            mask = Immediate(sum(1 << t for t in each), "ud")
            syncs.append(Op("sync", 1, sources=(mask,), function="allwr" if mode == "dst" else "allrd"))
    if len(syncs) > 1 and syncs[0].waits.distance and syncs[-1].function != "nop":
        syncs[-1] = syncs[-1]._replace(waits=syncs.pop(0).waits)
    if rest:
        rest[-1] = rest[-1]._replace(waits=Waits(token=token))
    return [*syncs, head._replace(waits=own), *rest], wait
