"""Poisoned shared memory that finds races, with vector clocks.

An *agent* is whatever accesses memory in order: a wave, its queue of asynchronous copies, a copy engine. It numbers
its accesses from 1. What a wave *has seen* is, for each agent of its workgroup, the highest number that it knows to be
complete. The emulator keeps those clocks: a wait raises the entry of the queue waited for, and a barrier gives each
wave the element-wise maximum of what the arriving waves had seen. Two agents that touch one byte, one of them writing,
race unless the later has seen the earlier. So a source stays in use until its reader's wait, and a copy lands as late
as its wait allows, whatever order the emulator runs the waves in.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmforge.emulation.memory import POISON, Bytes
from gemmforge.errors import CheckFailed

Integers = NDArray[np.integer[Any]]


class Access(NamedTuple):
    """Who makes an access; each row stands for one wave (or engine), which has one row of offsets."""

    group: Integers  # (rows,): the workgroup
    agent: Integers  # (rows,): the agent within it
    time: int  # the number that the agent gives this access
    seen: Integers  # (rows, agents)


class SharedMemory:
    """The shared memories of `groups` workgroups, each of `size` bytes."""

    def __init__(self, groups: int, size: int, agents: int, name: Callable[[int], str] = "wave {}".format) -> None:
        self.size, self._name = size, name
        self._pitch = -(-size // 16) * 16
        self.data = np.full(groups * self._pitch, POISON, np.uint8)
        self._cell = 16  # bytes that share a record; it shrinks when an access needs it to
        cells = self.data.size // self._cell
        self._writer: Integers = np.zeros(cells, np.int16)
        self._written: Integers = np.zeros(cells, np.int32)
        self._read: Integers = np.zeros((cells, agents), np.int32)

    def read(self, access: Access, offsets: Integers, width: int, active: NDArray[np.bool_] | None = None) -> Bytes:
        """Reads `width` bytes at `offsets` (rows × lanes) into rows × lanes × width; inactive lanes get poison."""
        rows, addresses, cells = self._locate(access, offsets, width, active)
        self._order_after_writes(access, rows, cells, "reads")
        self._read[cells, access.agent[rows]] = access.time
        data = self._items(width)[addresses].view(np.uint8)
        if active is None:
            return data.reshape(*offsets.shape, width)
        result = np.full((*offsets.shape, width), POISON, np.uint8)
        result[active] = data.reshape(-1, width)
        return result

    def write(
        self, access: Access, offsets: Integers, data: NDArray[Any], active: NDArray[np.bool_] | None = None
    ) -> None:
        """Writes an equal share of `data`, of any type, at each of `offsets` (rows × lanes)."""
        width = data.nbytes // offsets.size
        rows, addresses, cells = self._locate(access, offsets, width, active)
        self._order_after_writes(access, rows, cells, "overwrites")
        seen = access.seen.copy()
        seen[np.arange(len(seen)), access.agent] = np.iinfo(np.int32).max
        unseen = self._read.take(cells, axis=0) > seen[rows]
        if np.count_nonzero(unseen):
            other = np.broadcast_to(np.arange(seen.shape[1]), unseen.shape)[unseen][0]
            raise self._race(access, rows, cells, unseen.sum(axis=-1) > 0, "overwrites", int(other), "read")
        agent = access.agent[rows]
        self._writer[cells], self._written[cells] = agent, access.time
        lost = self._writer[cells] != agent
        if np.count_nonzero(lost):
            raise self._race(access, rows, cells, lost, "overwrites", int(self._writer[cells][lost][0]), "write")
        items = np.ascontiguousarray(data).ravel().view(f"V{width}")
        self._items(width)[addresses] = items if active is None else items[active.ravel()]

    def _items(self, width: int) -> NDArray[np.void]:
        return np.ndarray((max(self.data.size - width + 1, 0),), f"V{width}", self.data, strides=(1,))

    def _locate(
        self, access: Access, offsets: Integers, width: int, active: NDArray[np.bool_] | None
    ) -> tuple[Integers, Integers, Integers]:
        """For each active lane: its row (as a column), its place in `data`, and the records that it covers."""
        if active is None:
            rows, offsets = np.arange(len(offsets)).repeat(offsets.shape[1]), offsets.ravel()
        else:
            rows, offsets = active.nonzero()[0], offsets[active]
        outside = (offsets > self.size - width) | (offsets < 0)
        if np.count_nonzero(outside):
            raise CheckFailed(f"{width} bytes at {offsets[outside][0]} are beyond {self.size} bytes of shared memory")
        bits = int(np.bitwise_or.reduce(offsets)) | width | self._cell
        if (cell := bits & -bits) < self._cell:
            records = (each.repeat(self._cell // cell, axis=0) for each in (self._writer, self._written, self._read))
            self._writer, self._written, self._read = records
            self._cell = cell
        addresses = (access.group * self._pitch)[rows] + offsets
        cells = (addresses >> (cell.bit_length() - 1))[:, None]
        return rows[:, None], addresses, cells if width == cell else cells + np.arange(width // cell)

    def _order_after_writes(self, access: Access, rows: Integers, cells: Integers, verb: str) -> None:
        writer = self._writer[cells]
        unseen = self._written[cells] > access.seen[rows, writer]
        if np.count_nonzero(unseen) and (unseen := unseen & (writer != access.agent[rows])).any():
            raise self._race(access, rows, cells, unseen, verb, int(writer[unseen][0]), "write")

    def _race(
        self, access: Access, rows: Integers, cells: Integers, bad: NDArray[np.bool_], verb: str, other: int, what: str
    ) -> CheckFailed:
        lane, part = np.argwhere(bad)[0]
        return CheckFailed(
            f"race: {self._name(int(access.agent[rows[lane, 0]]))} {verb} byte "
            f"{cells[lane, part] * self._cell % self._pitch} of shared memory, "
            f"and no wait and barrier order that after the {what} by {self._name(other)}"
        )
