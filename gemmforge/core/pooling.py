"""Runs an assembler that allocates, and so takes most of a build's time, for several entries at once."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from gemmforge.core.kernel import Backend, Kernel
from gemmforge.core.strategy import Strategy
from gemmforge.errors import Refusal

_SINGLY = 2  # candidates: few builds need a third, and most of those need many more
_FORESEEN = 4  # at a time, as generating one takes about a quarter as long as assembling it
Key = TypeVar("Key")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def pays(backend: Backend) -> bool:
    return getattr(backend.assembler, "allocates", False) and cores() > 1


def outcomes(lower: Callable[[Key], Callable[[], Kernel]], keys: Iterable[Key]) -> dict[Key, Kernel | Refusal]:
    """`lower` runs in this thread, and the assembling that it returns in another.

    A key that meets another error is left out: it may never be needed, and if it is, its own build raises that again.
    """
    found: dict[Key, Kernel | Refusal] = {}
    # No executor: it would work off its queue after Ctrl-C, and cannot be imported once the main thread has ended.
    threads, other_cores = [], threading.Semaphore(cores() - 1)

    @contextlib.contextmanager
    def attempt(key: Key) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, Refusal):
                found[key] = error

    def assemble(key: Key, work: Callable[[], Kernel]) -> None:
        try:
            with attempt(key):
                found[key] = work()
        finally:
            other_cores.release()

    try:
        for key in keys:
            with attempt(key):
                thread = threading.Thread(target=assemble, args=(key, lower(key)))
                thread.start()
                threads.append(thread)
                other_cores.acquire()
    finally:
        for thread in threads:
            thread.join()
    return found


def foreseen(
    backend: Backend, strategies: Iterable[Strategy], build: Callable[[list[Strategy]], object]
) -> Iterator[Strategy]:
    """The same strategies, to try in turn. Once the first have been refused, `build` gets the next few beforehand."""
    rest = iter(strategies)
    yield from itertools.islice(rest, _SINGLY if pays(backend) else None)
    while batch := list(itertools.islice(rest, min(cores(), _FORESEEN))):
        build(batch)
        yield from batch
