"""Asynchronous operations, which land as late as their waits allow."""

from collections import deque
from typing import Generic, TypeVar

from gemmforge.errors import CheckFailed

Operation = TypeVar("Operation")


class InFlight(Generic[Operation]):
    """A queue of operations that complete in order. They are numbered from 1, as `Access.time` wants them.

    >>> loads = InFlight()
    >>> loads.issue("a"), loads.issue("b"), loads.issue("c")
    (1, 2, 3)
    >>> loads.wait(1), loads.completed
    (['a', 'b'], 2)
    """

    def __init__(self) -> None:
        self.pending: deque[Operation] = deque()
        self.completed = 0

    def issue(self, operation: Operation) -> int:
        """Queues the operation and returns its number."""
        self.pending.append(operation)
        return self.completed + len(self.pending)

    def fork(self) -> "InFlight[Operation]":
        """A copy, for waves that go their own way from here."""
        twin = InFlight[Operation]()
        twin.pending, twin.completed = self.pending.copy(), self.completed
        return twin

    def wait(self, at_most: int) -> list[Operation]:
        """Leaves the newest `at_most` operations in flight and returns the others, oldest first, to be landed."""
        landed = [self.pending.popleft() for _ in range(len(self.pending) - at_most)]
        self.completed += len(landed)
        return landed


def at_line(number: int, text: str, finding: object) -> CheckFailed:
    """The finding, with the line of the program that caused it."""
    return CheckFailed(f"line {number} `{text}`: {finding}")
