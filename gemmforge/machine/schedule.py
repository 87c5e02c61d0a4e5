"""Orders each block so that other instructions issue in the shadows of its matrix instructions.

The matrix instructions keep their order and set the clock. Every other instruction gets a deadline from its users.
After each matrix instruction, the ready ones with the earliest deadlines fill its shadow, as far as their pipes'
rates and the register limit allow; what a matrix instruction still lacks when its turn comes is issued at once.
"""

from collections import Counter
from collections.abc import Sequence

from gemmforge.machine.liveness import live_out
from gemmforge.machine.program import File, Instruction, Pipe, Program

_STEP = 16  # cycles by which the clock moves on while nothing can issue
_NOTICE = 64  # cycles before its deadline at which an instruction becomes urgent


def schedule(program: Program, file: File, limit: int) -> None:
    """Reorders the blocks that hold matrix instructions, moving nothing early past `limit` live registers of `file`."""
    weights = [int(owner.files[:1] == (file,)) for owner in program.owners]
    for block, live in live_out(program).items():
        if any(instruction.pipe.matrix for instruction in block.instructions):
            live.update(block.branch.reads if block.branch else ())
            block.instructions = _Scheduler(block.instructions, live, weights, limit).run()


def dependences(instructions: Sequence[Instruction]) -> list[dict[int, int]]:
    """For each instruction, the earlier ones that it must follow, and by how many cycles."""
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = {}
    last: dict[str, int] = {}
    found = []
    for index, instruction in enumerate(instructions):
        before: dict[int, int] = {}
        pipe = instruction.pipe
        if pipe.queued or pipe.matrix:
            if pipe.name in last:
                before[last[pipe.name]] = instructions[last[pipe.name]].pipe.interval
            last[pipe.name] = index
        for unit in instruction.writes:
            for other in readers.pop(unit, ()):
                # Only a wait can show that an asynchronous reader of memory has finished.
                earlier = instructions[other]
                before.setdefault(other, earlier.pipe.latency if instruction.awaits and earlier.joins else 0)
            if unit in writer:
                before.setdefault(writer[unit], 0)
        for unit in instruction.reads:
            if unit in writer:
                source = instructions[writer[unit]].pipe
                before[writer[unit]] = pipe.interval if source is pipe and pipe.matrix else source.latency
            readers.setdefault(unit, []).append(index)
        for unit in instruction.writes:
            writer[unit] = index
        before.pop(index, None)
        found.append(before)
    return found


class _Pressure:
    """Counts the live registers of one file while a block is issued in any legal order."""

    def __init__(self, instructions: Sequence[Instruction], live: set[int], weights: Sequence[int]) -> None:
        # A value is one write of a unit, held as a one-element list of its readers yet to issue.
        values = {unit: [1] for unit in live if weights[unit]}
        self.born = [0] * len(instructions)
        self.read: list[list[list[int]]] = [[] for _ in instructions]
        for index in reversed(range(len(instructions))):
            self.born[index] = sum(values.pop(unit, None) is not None for unit in instructions[index].writes)
            for unit in instructions[index].reads:
                if weights[unit]:
                    value = values.setdefault(unit, [0])
                    value[0] += 1
                    self.read[index].append(value)
        self.live = len(values)

    def growth(self, index: int) -> int:
        return self.born[index] - sum(value[0] == 1 for value in self.read[index])

    def issue(self, index: int) -> None:
        self.live += self.born[index]
        for value in self.read[index]:
            value[0] -= 1
            self.live -= not value[0]


class _Scheduler:
    def __init__(self, instructions: list[Instruction], live: set[int], weights: Sequence[int], limit: int) -> None:
        self.instructions = instructions
        self.limit = limit
        self.pressure = _Pressure(instructions, live, weights)
        self.before = dependences(instructions)
        self.after: list[list[tuple[int, int]]] = [[] for _ in instructions]
        for index, before in enumerate(self.before):
            for other, delay in before.items():
                self.after[other].append((index, delay))
        self.spine = [index for index, instruction in enumerate(instructions) if instruction.pipe.matrix]
        self.deadline = self._deadlines()
        self.missing = [len(before) for before in self.before]
        self.earliest = [0] * len(instructions)
        self.ready = {i for i, count in enumerate(self.missing) if not count and not instructions[i].pipe.matrix}
        self.order: dict[int, None] = {}
        self.rested: dict[str, int] = {}  # the cycle from which a pipe takes what is not urgent
        self.spacing = self._spacings()
        self.clock = self.shadow = 0  # now, and when the last matrix instruction issued

    def _spacings(self) -> dict[Pipe, int]:
        """What is not urgent runs at half its pipe's rate at most. What is spread must still arrive before the next
        trip takes it, at that rate from its start or, if there is a lazy barrier, midway.
        """
        counts = Counter(instruction.pipe for instruction in self.instructions)
        span = sum(self.instructions[index].pipe.interval for index in self.spine)
        midway, spacings = any(pipe.lazy for pipe in counts), {}
        for pipe, count in counts.items():
            early = pipe.latency // 2 if midway else max(pipe.latency - count * 2 * pipe.interval, 0)
            spacings[pipe] = max(2 * pipe.interval, pipe.spread * (span - early) // count) - pipe.issue
        return spacings

    def _deadlines(self) -> list[int]:
        fixed, end = {}, 0
        for index in self.spine:
            fixed[index] = end
            end += self.instructions[index].pipe.interval
        deadline = [end] * len(self.instructions)
        for index in reversed(range(len(self.instructions))):
            issue = self.instructions[index].pipe.issue
            users = (deadline[user] - max(delay, issue) for user, delay in self.after[index])
            deadline[index] = fixed[index] if index in fixed else min(users, default=end)
        return deadline

    def run(self) -> list[Instruction]:
        for index in self.spine:
            self._force(index)
            pipe = self.instructions[index].pipe
            end = self.clock - pipe.issue + pipe.interval
            progress = self.deadline[index] + pipe.interval
            while self.clock < end and (filler := self._filler(progress, end)) is not None:
                self._issue(filler)
            self.clock = max(self.clock, end)
        for index in range(len(self.instructions)):
            if index not in self.order:
                self._issue(index)
        return [self.instructions[index] for index in self.order]

    def _filler(self, progress: int, end: int) -> int | None:
        """The most urgent instruction that can issue in the shadow that lasts until `end`."""
        crowded = False
        for index in sorted(self.ready, key=lambda index: (self.deadline[index], index)):
            pipe = self.instructions[index].pipe
            start = self._start(pipe)
            if self.earliest[index] > (start if pipe.counter else end - pipe.issue):
                continue
            urgent = self.deadline[index] <= progress + _NOTICE
            if not urgent and (pipe.lazy or start < self.rested.get(pipe.name, 0)):
                continue
            growth = self.pressure.growth(index)
            if growth <= 0 or (not crowded and self.pressure.live + growth <= self.limit):
                return index
            crowded = True  # what is less urgent must not take the registers that this one waits for
        return None

    def _start(self, pipe: Pipe) -> int:
        return max(self.clock, self.shadow + pipe.lead)

    def _force(self, index: int) -> None:
        needed, pending = {index}, [index]
        while pending:
            for other in self.before[pending.pop()]:
                if other not in self.order and other not in needed:
                    needed.add(other)
                    pending.append(other)
        for other in sorted(needed):
            if self.earliest[other] > self.clock + _NOTICE:
                self._fill(self.deadline[index] + self.earliest[other] - self.clock, self.earliest[other], other)
            if other not in self.order:
                self._issue(other)

    def _fill(self, progress: int, end: int, stalled: int) -> None:
        """Uses the time until `end`, for which an instruction has to wait anyway."""
        self.ready.discard(stalled)
        while self.clock < end:
            if (filler := self._filler(progress, self.clock + _STEP)) is None:
                self.clock += _STEP
            else:
                self._issue(filler)

    def _issue(self, index: int) -> None:
        self.order[index] = None
        self.ready.discard(index)
        self.pressure.issue(index)
        pipe = self.instructions[index].pipe
        self.clock = self._start(pipe)
        if pipe.matrix:
            self.shadow = self.clock
        for user, delay in self.after[index]:
            self.earliest[user] = max(self.earliest[user], self.clock + delay)
            self.missing[user] -= 1
            if not self.missing[user] and not self.instructions[user].pipe.matrix:
                self.ready.add(user)
        self.rested[pipe.name] = self.clock + self.spacing[pipe]
        self.clock += pipe.issue
