"""Runs an assembler that allocates, and so takes most of a build's time, for several entries at once."""

import itertools
import os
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
    from concurrent.futures import ThreadPoolExecutor

    found: dict[Key, Kernel | BaseException] = {}
    with ThreadPoolExecutor(cores()) as pool:
        started = {}
        for key in keys:
            try:
                started[key] = pool.submit(lower(key))
            except Exception as error:
                found[key] = error
        found |= {key: each.exception() or each.result() for key, each in started.items()}
    return {key: each for key, each in found.items() if isinstance(each, Kernel | Refusal)}


def foreseen(
    backend: Backend, strategies: Iterable[Strategy], build: Callable[[list[Strategy]], object]
) -> Iterator[Strategy]:
    """The same strategies, to try in turn. Once the first have been refused, `build` gets the next few beforehand."""
    rest = iter(strategies)
    yield from itertools.islice(rest, _SINGLY if pays(backend) else None)
    while batch := list(itertools.islice(rest, min(cores(), _FORESEEN))):
        build(batch)
        yield from batch
