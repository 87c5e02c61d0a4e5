"""Finds races in global memory. A launch's workgroups run in any order, so only atomics may meet there."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmforge.emulation.memory import Bytes, GlobalMemory

Integers = NDArray[np.integer[Any]]
_EVERYONE = -1  # as the workgroup that owns what atomics update


def _entries(addresses: Integers, *fields: Any) -> Integers:
    log = np.empty((1 + len(fields), len(addresses)), np.int64)
    for row, field in zip(log, (addresses, *fields), strict=True):
        row[:] = field
    return log


class Owners:
    """A log of one launch's accesses to what it may write. `at` names the instruction.

    Two waves may store one byte only in one workgroup, with a barrier in between: otherwise in-place `beta` breaks,
    even if both store one value. No workgroup may read or update what another stores, or read what atomics update.
    """

    def __init__(self, memory: GlobalMemory) -> None:
        self._memory = memory
        self._stores: list[Integers] = []
        self._loads: list[Integers] = []
        self._atomics: list[Integers] = []

    def order(self, count: int) -> Integers:
        """In which to run so many workgroups: shuffled, and differently in each of a device's launches."""
        return np.random.default_rng(self._memory.turn).permutation(count)

    def load(self, addresses: Integers, width: int, group: Any, at: int) -> Bytes:
        """As `GlobalMemory.gather`. `group` broadcasts to the addresses."""
        addresses = addresses.astype(np.int64, copy=False)
        if (shared := self._memory.writable(addresses, width)).any():
            self._loads.append(_entries(addresses[shared], width, np.broadcast_to(group, shared.shape)[shared], at))
        return self._memory.gather(addresses, width)

    def atomic(self, addresses: Integers, group: Any, at: int) -> None:
        """Logs updates of these words."""
        self._atomics.append(_entries(addresses, 4, group, at))

    def update(self, addresses: Integers, operation: np.ufunc, values: NDArray[Any], group: Any, at: int) -> None:
        """Combines a word at each address with its value, atomically, and logs that."""
        distinct, which = np.unique(addresses, return_inverse=True)
        words = self._memory.gather(distinct, 4).view(values.dtype).ravel()
        operation.at(words, which, values)
        self._memory.scatter(distinct, words)
        self.atomic(addresses, group, at)

    def record(self, addresses: Integers, width: int, group: Integers, wave: Integers, barriers: int, at: int) -> None:
        """Logs stores. `group` and `wave` have an entry for each address."""
        self._stores.append(_entries(addresses, width, group, barriers, wave, at))

    def clash(self) -> tuple[int, str] | None:
        """An instruction that races with another wave's, and the finding."""
        stores, loads, atomics = (
            np.concatenate(log, axis=1) if log else np.empty((6, 0), np.int64)
            for log in (self._stores, self._loads, self._atomics)
        )
        updated = _entries(atomics[0], 4, _EVERYONE)
        return (
            _stored_twice(stores)
            or _trespass(loads, "reads", stores)
            or _trespass(atomics, "updates", stores)
            or _trespass(loads, "reads", updated)
        )


def _trespass(accesses: Integers, verb: str, writes: Integers) -> tuple[int, str] | None:
    """Writes that overlap have one workgroup."""
    if not (accesses.size and writes.size):
        return None
    (address, width, group, at), (starts, widths, writers) = accesses, writes[:3, writes[0].argsort()]
    first = np.maximum.accumulate(starts + widths).searchsorted(address, "right")
    (met,) = np.nonzero(first < (stop := starts.searchsorted(address + width)))
    changes = np.append(0, np.cumsum(np.diff(writers) != 0))
    foreign = met[(writers[first[met]] != group[met]) | (changes[first[met]] != changes[stop[met] - 1])]
    if not foreign.size:
        return None
    one = foreign[0]
    other = next(each for each in writers[first[one] : stop[one]] if each != group[one])
    whose = "an atomic updates" if other == _EVERYONE else f"workgroup {other} stores"
    return int(at[one]), f"race: workgroup {group[one]} {verb} bytes at {address[one]:#x} that {whose} in this launch"


def _stored_twice(stores: Integers) -> tuple[int, str] | None:
    order = stores[0].argsort()
    starts, widths = stores[0, order], stores[1, order]
    if (starts[1:] >= (starts + widths)[:-1]).all():
        return None
    cell = np.gcd.reduce(stores[:2], axis=None)
    counts = stores[1] // cell
    stores = stores.repeat(counts, axis=1)
    stores[0] += cell * (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts))
    address, _, group, barriers, wave, at = stores[:, np.lexsort(stores[[3, 2, 0]])]
    unordered = (np.diff(group) != 0) | ((np.diff(barriers) == 0) & (np.diff(wave) != 0))
    clashes = np.flatnonzero((np.diff(address) == 0) & unordered)
    if not clashes.size:
        return None
    one, other = (f"wave {wave[n]} of workgroup {group[n]}" for n in (clashes[0], clashes[0] + 1))
    return int(at[clashes[0]]), f"race: {one} and {other} both store the byte at {address[clashes[0]]:#x}"
