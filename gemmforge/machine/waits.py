"""Inserts counted waits, with the counts taken from the final instruction stream.

The pass follows what each counter has in flight: results, by physical unit, and groups of memory operations, by
series and age. For each it knows the fewest operations that any path has issued since, which is the count to wait for.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from gemmforge.machine.program import Block, Counter, Instruction, Program

_Key = int | tuple[str, int]  # a unit, or a series and how many commits have passed
_OLDEST_GROUP = 16
_UNORDERED = ("unordered", 0)


class _Flight:
    """What one counter has in flight. An operation is known by its number in the order of issue and its cycle."""

    def __init__(self, younger: Mapping[_Key, int]) -> None:
        self.issued = 0
        self.pending = {key: (-count, 0) for key, count in younger.items()}

    def younger(self, counter: Counter) -> dict[_Key, int]:
        return {key: min(self.issued - number, counter.limit) for key, (number, _) in self.pending.items()}

    def count_for(self, instruction: Instruction, counter: Counter, clock: int) -> int | None:
        """The value that the counter must fall to before `instruction`, if any."""
        pending, pipe = self.pending, instruction.pipe
        ordered = _UNORDERED not in pending
        keys: list[_Key] = [unit for unit in instruction.reads if unit in pending]
        if not (pipe.counter is counter and pipe.in_order and ordered and counter.writes_in_order):
            keys += [unit for unit in instruction.writes if unit in pending]
        for series, newest in instruction.awaits:
            keys += [key for key in pending if isinstance(key, tuple) and key[0] == series and key[1] >= newest]
        if not keys:
            return None
        if not ordered:
            return 0
        if counter.settles is not None:  # covering what has surely arrived costs nothing, and saves later waits
            keys += [key for key, (_, cycle) in pending.items() if cycle + counter.settles <= clock]
        return min(self.issued - max(pending[key][0] for key in keys), counter.limit - 1)

    def wait(self, count: int) -> None:
        self.pending = {key: when for key, when in self.pending.items() if self.issued - when[0] < count}

    def issue(self, instruction: Instruction, clock: int) -> None:
        self.issued += 1
        keys: list[_Key] = list(instruction.writes)
        if instruction.joins:
            keys.append((instruction.joins, 0))
        if not instruction.pipe.in_order:
            keys.append(_UNORDERED)
        self.pending.update(dict.fromkeys(keys, (self.issued, clock)))

    def commit(self, series: str) -> None:
        for age in reversed(range(_OLDEST_GROUP)):
            if (series, age) in self.pending:
                self.pending[series, age + 1] = self.pending.pop((series, age))


_State = dict[Counter, dict[_Key, int]]


def insert_waits(program: Program, make_wait: Callable[[Mapping[Counter, int]], Instruction]) -> None:
    """Puts `make_wait(counts)` before each instruction that needs something still in flight. Runs after allocation."""
    successors = program.successors()
    entering: dict[Block, _State] = {block: {} for block in program.blocks}
    waited: dict[Block, list[Instruction]] = {}
    stale = set(program.blocks)
    while stale:
        block = next(block for block in program.blocks if block in stale)
        stale.remove(block)
        waited[block], leaving = _walk(block, entering[block], make_wait)
        stale.update(successor for successor in successors[block] if _merge(entering[successor], leaving))
    for block, instructions in waited.items():
        block.instructions = instructions


def _merge(state: _State, other: _State) -> bool:
    changed = False
    for counter, younger in other.items():
        known = state.setdefault(counter, {})
        for key, count in younger.items():
            if count < known.get(key, count + 1):
                known[key] = count
                changed = True
    return changed


def _walk(
    block: Block, state: _State, make_wait: Callable[[Mapping[Counter, int]], Instruction]
) -> tuple[list[Instruction], _State]:
    flights = {counter: _Flight(younger) for counter, younger in state.items()}
    result = []
    clock = 0
    for instruction in block:
        counts = {}
        for counter, flight in flights.items():
            if flight.pending and (count := flight.count_for(instruction, counter, clock)) is not None:
                counts[counter] = count
                flight.wait(count)
        if counts:
            result.append(make_wait(counts))
        if instruction is not block.branch:
            result.append(instruction)
        pipe = instruction.pipe
        if pipe.counter:
            if pipe.counter not in flights:
                flights[pipe.counter] = _Flight({})
            flights[pipe.counter].issue(instruction, clock)
        if instruction.commits:
            for flight in flights.values():
                flight.commit(instruction.commits)
        clock += pipe.interval if pipe.matrix else 0
    return result, {counter: flight.younger(counter) for counter, flight in flights.items()}
