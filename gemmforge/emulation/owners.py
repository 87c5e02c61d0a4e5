"""Finds bytes of global memory that two waves store, which breaks in-place `beta` even when both store one value."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer[Any]]


class Owners:
    """A log of one launch's stores. Two waves may store one byte only in one workgroup, with a barrier in between."""

    def __init__(self) -> None:
        self._stores: list[Integers] = []

    def record(self, addresses: Integers, width: int, group: Integers, wave: Integers, barriers: int, at: int) -> None:
        """`group` and `wave` have an entry for each address; `at` names the instruction."""
        log = np.empty((6, len(addresses)), np.int64)
        log[0], log[1], log[2], log[3], log[4], log[5] = addresses, width, group, barriers, wave, at
        self._stores.append(log)

    def clash(self) -> tuple[int, str] | None:
        """An instruction that stores what another wave stores too, and the finding."""
        if not self._stores:
            return None
        stores = np.concatenate(self._stores, axis=1)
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
