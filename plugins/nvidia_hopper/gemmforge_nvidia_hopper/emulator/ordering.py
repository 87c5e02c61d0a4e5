"""Which operations of a cluster are known to precede which: vector clocks, and a shadow of shared memory.

Each warp has a clock that says how far it knows every agent to have come. Agents are the warps themselves and the
asynchronous units that work for them, so an asynchronous operation is in flight, for anyone, until a wait for it has
reached them through barriers. A conflict is found whichever order the warps happen to run in.

An access is remembered as a stamp: time, agent and line packed in an integer, with 0 for none.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from .values import Array, Fault

_BARRIERS = 128  # mbarriers that a workgroup may initialize
_TIME, _AGENT = 36, 24  # bit positions in a stamp


class Agent(IntEnum):
    """The agents that each warp has. The previous grid follows, then each mbarrier, whose time is its phase."""

    THREADS = 0  # loads and stores
    FENCED = 1  # the same, as far as fence.proxy.async has shown them to TMA and wgmma
    INITIALIZED = 2  # the same, as far as fence.mbarrier_init has released them
    SIGNALS = 3  # accesses to other workgroups
    BULK_STORES = 4
    WGMMA = 5  # of a warpgroup's first warp


def stamp(agent: Any, time: Any, line: int) -> Any:
    return time << _TIME | agent << _AGENT | line


def line_of(access: int) -> int:
    return int(access) & (1 << _AGENT) - 1


class Clocks:
    """The vector clocks of a cluster's warps."""

    def __init__(self, warps: int, workgroups: int) -> None:
        self.warps = warps
        self.previous_grid = len(Agent) * warps  # the agent that griddepcontrol.wait waits for
        self._agents = self.previous_grid + 1
        self.known = np.zeros((warps, self._agents + workgroups * _BARRIERS), np.int64)
        self.own = np.einsum("ii->i", self.known[:, :warps])  # a view of each warp's own time
        self.own[:] = 1
        self._seen_async = np.arange(self.known.shape[1])
        self._seen_async[:warps] += Agent.FENCED * warps

    def agent(self, kind: Agent, warp: Any) -> Any:
        return kind * self.warps + warp

    def agents(self, kind: Agent) -> slice:
        return slice(kind * self.warps, (kind + 1) * self.warps)

    def new_barrier(self) -> int:
        if self._agents == self.known.shape[1]:
            raise Fault(f"the emulator holds {_BARRIERS} mbarriers a workgroup")
        self._agents += 1
        return self._agents - 1

    def release(self, warp: int, into: Array) -> None:
        np.maximum(into, self.known[warp], out=into)
        self.own[warp] += 1

    def acquire(self, warp: int, clock: Array) -> None:
        known = self.known[warp]
        np.maximum(known, clock, out=known)

    def proxy_fence(self, warp: int) -> None:
        self.known[warp, self.agents(Agent.FENCED)] = self.known[warp, : self.warps]
        self.own[warp] += 1

    def covers(self, clock: Array, access: int) -> bool:
        return bool(access >> _TIME <= clock[access >> _AGENT & 0xFFF])

    def require(self, warps: Array, accesses: Array, writes: bool) -> None:
        """Each of `accesses` precedes what the warp beside it does now."""
        late = accesses >> _TIME > self.known[warps, accesses >> _AGENT & 0xFFF]
        if late.any():
            raise self._conflict(int(accesses[late][0]), writes)

    def require_async(self, clock: Array, accesses: Array) -> None:
        """The writes `accesses` precede, and are visible to, an asynchronous operation issued at `clock`."""
        distinct = accesses[:-1][accesses[:-1] != accesses[1:]]
        for access in {int(accesses[-1]), *distinct.tolist()}:
            if access >> _TIME > clock[self._seen_async[access >> _AGENT & 0xFFF]]:
                if self.covers(clock, access):
                    raise Fault(f"no fence.proxy.async follows the write at line {line_of(access)}")
                raise self._conflict(access, writes=True)

    def require_read(self, clock: Array, access: int) -> None:
        if not self.covers(clock, access):
            raise self._conflict(access, writes=False)

    def _conflict(self, access: int, writes: bool) -> Fault:
        kind, warp = divmod(access >> _AGENT & 0xFFF, self.warps)
        line = line_of(access)
        if kind == Agent.THREADS:
            verb = "write" if writes else "read"
            return Fault(f"races with the {verb} of shared memory at line {line} by warp {warp} of the cluster")
        if kind >= len(Agent):
            return Fault(f"the TMA load at line {line} may not have landed: its mbarrier was not waited on")
        reader = "wgmma" if kind == Agent.WGMMA else "TMA store"
        return Fault(f"overwrites shared memory that the {reader} at line {line} may still read")


class Shadow:
    """The last write to each 16-bit cell of one workgroup's shared memory, and each agent's last read of it.

    From the first access to a single byte on, each cell has two records.
    """

    def __init__(self, clocks: Clocks, cells: int) -> None:
        self._clocks, self._split = clocks, 1
        self.written = np.zeros(cells, np.int64)
        self._read: dict[int, Array] = {}  # by the first agent: four rows for a warpgroup's threads, else one
        self._last_async_read: dict[int, int] = {}

    def _reads(self, agent: int, rows: int) -> Array:
        if agent not in self._read:
            self._read[agent] = np.zeros((rows, len(self.written)), np.int64)
        return self._read[agent]

    def records(self, cells: Array, half: Array = None) -> Array:
        """The places in `written` of these rows of cells, or of one `half` of each."""
        if half is None:
            return cells if self._split == 1 else 2 * cells.repeat(2, axis=-1) + np.arange(2 * cells.shape[-1]) % 2
        if self._split == 1:
            self._split, self.written = 2, self.written.repeat(2)
            self._read = {agent: reads.repeat(2, axis=1) for agent, reads in self._read.items()}
        return 2 * cells + half

    def read(self, warps: Array, cells: Array, line: int, half: Array = None) -> bool:
        """Threads of `warps` (a column) read `cells` (a row each). Says whether all had been written."""
        cells = self.records(cells, half)
        before = self.written[cells]
        self._clocks.require(warps, before, writes=True)
        self._reads(int(warps[0, 0]) & ~3, 4)[warps & 3, cells] = stamp(warps, self._clocks.own[warps], line)
        return bool(before.all())

    def write(self, warps: Array, cells: Array, line: int, half: Array = None) -> None:
        clocks, cells = self._clocks, self.records(cells, half)
        clocks.require(warps, self.written[cells], writes=True)
        clock = clocks.known[warps[0, 0] : warps[-1, 0] + 1].min(axis=0)
        for reads in self._unsettled(clock):
            clocks.require(warps, reads.take(cells, axis=1).max(axis=2, keepdims=True), writes=False)
        self.written[cells] = mine = stamp(warps, clocks.own[warps], line)
        if (self.written[cells] != mine).any():
            raise Fault("two warps race to write the same shared memory")

    def read_async(self, clock: Array, chunks: Array | slice, agent: int, time: int, line: int) -> bool:
        """A wgmma or TMA store reads 16-byte `chunks`. Says whether all had been written."""
        chunk = 8 * self._split
        before = self.written.reshape(-1, chunk)[chunks].ravel()
        self._clocks.require_async(clock, before)
        self._reads(agent, 1).reshape(-1, chunk)[chunks] = self._last_async_read[agent] = stamp(agent, time, line)
        return bool(before.all())

    def write_async(self, clock: Array, chunks: Array | slice, access: int) -> None:
        written = self.written.reshape(-1, 8 * self._split)
        for reads in self._unsettled(clock):
            for latest in reads.reshape(len(reads), *written.shape)[:, chunks].max(axis=(1, 2)).tolist():
                self._clocks.require_read(clock, latest)
        self._clocks.require_async(clock, written[chunks].ravel())
        written[chunks] = access

    def _unsettled(self, clock: Array) -> list[Array]:
        last = self._last_async_read
        return [
            reads
            for agent, reads in self._read.items()
            if agent not in last or not self._clocks.covers(clock, last[agent])
        ]
