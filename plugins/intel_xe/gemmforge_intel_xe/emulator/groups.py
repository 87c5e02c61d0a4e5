"""What the threads of a workgroup share: its barrier and its local memory.

A thread's reads and its writes are separate agents of the race detector. A read is complete once its token's `.dst`
has been waited for; a write only once that of a later fence has. A barrier passes on what was complete at its signal.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmforge.emulation import Access, SharedMemory
from gemmforge.errors import CheckFailed

Array = NDArray[Any]
READS, WRITES = 0, 1


class Groups:
    def __init__(self, numbers: Array, threads: int, size: int) -> None:
        self.numbers, self.threads, count = numbers, threads, len(numbers)
        self._count, self._size, self._clock = count, size, 0
        self.signals, self.waits = np.zeros((2, count * threads), np.int32)
        self._barrier = np.zeros(count * threads, np.int32)
        self._promised = np.zeros((count * threads, 32, 2), np.int32)  # what waiting for each token completes
        self._complete = np.zeros((count * threads, 2), np.int32)
        self._published = np.zeros((2, count * threads, 2), np.int32)  # at the last two signals
        self._seen = np.zeros((count * threads, threads, 2), np.int32)

    @cached_property
    def memory(self) -> SharedMemory:
        return SharedMemory(self._count, self._size, 2 * self.threads, lambda agent: f"thread {agent // 2}")

    def access(self, ids: Array, kind: int, token: int) -> Access:
        self._clock += 1
        if kind == READS:
            self._promised[ids, token, READS] = self._clock
        group, thread = np.divmod(ids, self.threads)
        seen = self._seen[ids]
        seen[np.arange(len(ids)), thread] = self._clock  # a thread's own messages arrive in order
        return Access(group, 2 * thread + kind, self._clock, seen.reshape(len(ids), -1))

    def fence(self, ids: Array, token: int) -> None:
        self._promised[ids, token] = self._clock

    def complete(self, ids: Array, tokens: list[int]) -> None:
        if self._clock:
            promised = (
                self._promised[ids, tokens[0]] if len(tokens) == 1 else self._promised[ids][:, tokens].max(axis=1)
            )
            self._complete[ids] = np.maximum(self._complete[ids], promised)

    def signal(self, ids: Array, barrier: Array) -> None:
        if (self.signals[ids] != self.waits[ids]).any():
            raise CheckFailed("a thread signals the barrier again before it has waited")
        self._published[self.signals[ids] % 2, ids] = self._complete[ids]
        self.signals[ids] += 1
        self._barrier[ids] = barrier

    def released(self, ids: Array, barrier: int) -> Array:
        """Which of these threads may pass their `sync.bar`."""
        if ((self.signals[ids] == self.waits[ids]) | (self._barrier[ids] != barrier)).any():
            raise CheckFailed("a thread waits at a barrier that it has not signalled")
        slowest = self.signals.reshape(-1, self.threads).min(axis=1)
        passing: Array = slowest[ids // self.threads] > self.waits[ids]
        return passing

    def leave(self, ids: Array) -> None:
        self._seen[ids] = self._published.reshape(2, -1, self.threads, 2)[self.waits[ids] % 2, ids // self.threads]
        self.waits[ids] += 1

    def end(self, ids: Array) -> None:
        if (self.signals[ids] != self.waits[ids]).any():
            raise CheckFailed("a thread ends between a barrier's signal and its wait")
