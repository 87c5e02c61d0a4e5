"""The state of a running launch: the grid, its clusters, their workgroups and the warps of those."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import Factory, define, field

from gemmforge.emulation import GlobalMemory, InFlight, Owners

from .ordering import Agent, Clocks, Shadow, line_of, stamp
from .parse import Name
from .values import LANES, POISON, POISON_WORD, WARP, Array, Fault, Value, choose, uniform

if TYPE_CHECKING:
    from .synchronization import Barrier, MBarrier

# A shared address is the workgroup's rank in its cluster, above an offset; the driver keeps the first KiB.
RANK_SHIFT = 24
SHARED_START = 1024

Wait = Callable[[], bool]
"""Says whether blocked warps may go on."""
Step = Callable[["Warps"], Wait | None]
"""A decoded instruction."""


@define
class Grid:
    """What all workgroups of a launch share."""

    memory: GlobalMemory
    parameters: Mapping[int, Any]  # by address: the bits of a scalar, or a tensor map
    overlapped: bool
    halves: bool  # whether the kernel rounds anything to 16-bit floats
    poisoned_at: int = 0  # the last line that read something never written
    owners: Owners = field(default=Factory(lambda grid: Owners(grid.memory), takes_self=True))


class Cluster:
    def __init__(self, grid: Grid, number: int, size: int, threads: int, shared_bytes: int) -> None:
        self.grid = grid
        warps = -(-threads // LANES) * 4
        self.clocks = Clocks(size * warps, size)
        self.workgroups = [
            Workgroup(self, number * size + rank, rank, rank * warps, threads // WARP, shared_bytes)
            for rank in range(size)
        ]
        self.barriers: dict[int, Barrier] = {}
        self.arrivals: dict[int, Barrier] = {}  # what each warp's next barrier.cluster.wait waits for
        self.running: list[Warps] = []


class Workgroup:
    def __init__(
        self, cluster: Cluster, number: int, rank: int, first_warp: int, warps: int, shared_bytes: int
    ) -> None:
        self.cluster, self.rank, self.number = cluster, rank, number
        self.warps = range(first_warp, first_warp + warps)
        self.live = set(self.warps)
        self.shared_bytes = shared_bytes
        self.cells = np.full(-(-shared_bytes // 16) * 8, POISON, np.uint16)
        self.shadow = Shadow(cluster.clocks, len(self.cells))
        self.barriers: dict[int, Barrier] = {}
        self.mbarriers: dict[int, MBarrier] = {}
        self.spare_registers = 0  # for one thread of a warpgroup
        self.unfinished: dict[int, tuple[int, str]] = {}  # by agent: the last access that must precede the exit

    def outlast(self, agent: int, time: int, line: int, what: str) -> None:
        if not self.live:
            raise Fault(f"workgroup {self.rank} of the cluster has exited")
        self.unfinished[agent] = stamp(agent, time, line), what

    def leave(self, warps: list[int]) -> None:
        self.live.difference_update(warps)
        if not self.live:
            clocks = self.cluster.clocks
            clock = clocks.known[self.warps.start : self.warps.stop].max(axis=0)
            for access, what in self.unfinished.values():
                if not clocks.covers(clock, access):
                    raise Fault(f"the workgroup exits while the {what} at line {line_of(access)} may be under way")

    def offsets(self, addresses: Value, width: int, alignment: int) -> Value:
        """Where in this workgroup's shared memory `addresses` point."""
        offsets = (addresses - (self.rank << RANK_SHIFT) - SHARED_START) & 0xFFFF_FFFF
        if uniform(offsets):
            last = bits = offsets
        else:
            last, bits = int(offsets.max()), int(np.bitwise_or.reduce(offsets, axis=None))
        if last + width > self.shared_bytes:
            raise Fault(f"{width} bytes at {last} are outside the workgroup's {self.shared_bytes} of shared memory")
        if bits % alignment:
            raise Fault(f"a shared address is not aligned to {alignment} bytes")
        return offsets


class Warpgroup:
    """What four warps have in common, even while they branch apart."""

    def __init__(self, workgroup: Workgroup, first_warp: int, registers: int) -> None:
        self.workgroup, self.first_warp = workgroup, first_warp
        self.register_limit = registers
        self.arrived: Warps | None = None  # the warps that wait for the others at a warpgroup-wide instruction
        self.groups: InFlight[set[Name]] = InFlight()  # the registers of each committed wgmma group
        self.uncommitted: set[Name] = set()
        self.busy: set[Name] = set()
        self.accumulators: dict[tuple[Name, ...], Array] = {}  # in flight, as matrices
        self.touched: set[Name] | None = None  # since the last wgmma.fence; None before the first
        self.stores: dict[int, InFlight[int]] = defaultdict(InFlight)  # by lane: each bulk group's last store
        self.unread: dict[int, list[int]] = defaultdict(list)  # by lane: the stores that no wait has covered
        self.stores_issued = 0


class Registers(dict[Name, Value]):
    """Values by name. An immediate stands for itself, and a register that was never written holds poison."""

    __slots__ = ("warps",)
    warps: Warps

    def __missing__(self, name: Name) -> Value:
        if isinstance(name, int):
            self[name] = name
            return name
        if name[0] == "!" or "." in name:
            raise Fault(f"unknown operand {name}")
        self.warps.grid.poisoned_at = self.warps.line
        return POISON_WORD


class Warps:
    """The warps of one warpgroup that are at the same instruction, and run as one."""

    def __init__(self, warpgroup: Warpgroup, present: Array, registers: Mapping[Name, Value]) -> None:
        self.warpgroup, self.workgroup = warpgroup, warpgroup.workgroup
        self.cluster = self.workgroup.cluster
        self.grid, self.clocks = self.cluster.grid, self.cluster.clocks
        self.registers = Registers(registers)
        self.registers.warps = self
        self.next = 0  # an index into the program
        self.line = 0
        self.wait: Wait | None = None
        self.failed_at = -1  # the try_wait that has just failed
        self._hold(present)
        self.cluster.running.append(self)

    def _hold(self, present: Array) -> None:
        self.present = present  # a flag for each of the warpgroup's lanes
        self.lanes: Array = np.flatnonzero(present)  # those that run the current instruction
        self.numbers: list[int] = self.warp_of(self.lanes[::WARP]).tolist()

    def warp_of(self, lanes: Value) -> Value:
        return self.warpgroup.first_warp + (lanes >> 5)

    def enabled(self) -> list[int]:
        """The warps in which some lane runs the current instruction."""
        if len(self.lanes) == WARP * len(self.numbers):
            return self.numbers
        return sorted(set(self.warp_of(self.lanes).tolist()))

    def each(self, name: Name) -> Array:
        """The register in each enabled lane."""
        value = self.registers[name]
        return np.full(len(self.lanes), value, np.uint64) if uniform(value) else value[self.lanes]

    def at(self, name: Name, lane: int) -> int:
        value = self.registers[name]
        return int(value if uniform(value) else value[lane])

    def same(self, name: Name) -> int:
        """The register, which all enabled lanes must agree on."""
        value = self.collapse(self.registers[name])
        if not uniform(value):
            raise Fault(f"{name} differs between threads")
        return int(value)

    def collapse(self, value: Value) -> Value:
        """The value as one integer if the enabled lanes agree, which makes all that follows from it cheap."""
        if uniform(value):
            return value
        lanes = self.lanes
        first = value[lanes[0]]
        return first.item() if first == value[lanes[-1]] and (value[lanes] == first).all() else value

    def assign(self, names: tuple[Name, ...], rows: Array) -> None:
        """Gives each register a row of values, one for each enabled lane."""
        if len(self.lanes) == LANES:
            values = rows.astype(np.uint64, order="C")
        else:
            values = np.zeros((len(names), LANES), np.uint64)
            values[:, self.lanes] = rows
        self.registers.update(zip(names, values, strict=True))

    def split(self, chosen: Array) -> None:
        """Sends the warps with `chosen` lanes, and the others, through the current instruction apart."""
        by_warp = chosen.reshape(-1, WARP)
        if (by_warp != by_warp[:, :1]).any():
            raise Fault("the lanes of a warp diverge")
        self.next -= 1
        Warps(self.warpgroup, self.present & ~chosen, self.registers).next = self.next
        self._hold(chosen)

    def absorb(self, other: Warps) -> None:
        mine, theirs = self.registers, other.registers
        for name, value in theirs.items():
            own = mine.setdefault(name, value)  # a register that only some warps wrote is not poisoned in the rest
            if own is not value and not (uniform(own) and uniform(value) and own == value):
                mine[name] = choose(other.present, value, own)
        self._hold(self.present | other.present)
        self.cluster.running.remove(other)

    def clock(self) -> Array:
        """What all of these warps know."""
        return self.clocks.known[self.numbers].min(axis=0)

    def peer(self, rank: int, warp: int) -> Workgroup:
        """The workgroup of that rank, which `warp` is about to access."""
        if rank == self.workgroup.rank:
            return self.workgroup
        if rank >= len(self.cluster.workgroups):
            raise Fault(f"the cluster has no workgroup {rank}")
        agent = self.clocks.agent(Agent.SIGNALS, warp)
        self.clocks.known[warp, agent] += 1
        peer = self.cluster.workgroups[rank]
        peer.outlast(agent, int(self.clocks.known[warp, agent]), self.line, "peer's access")
        return peer

    def global_memory(self) -> GlobalMemory:
        if self.grid.overlapped and not self.clocks.known[self.enabled(), self.clocks.previous_grid].all():
            raise Fault("global memory is accessed before griddepcontrol.wait, in an overlapped launch")
        return self.grid.memory

    def load_global(self, addresses: Array, width: int) -> Array:
        self.global_memory()
        return self.grid.owners.load(addresses, width, self.workgroup.number, self.line)

    def _shows_poison(self, rows: Array, element_bytes: int) -> bool:
        """Half a word of it is a NaN among 16-bit floats, but an ordinary value among integers and 8-bit codes."""
        if rows.itemsize == 2 and self.grid.halves and element_bytes > 1:
            cells = element_bytes // 2
            return bool((rows[:, cells - 1 :: cells] == POISON).any())
        return rows[0].nbytes % 4 == 0 and bool((np.ascontiguousarray(rows).view(np.uint32) == POISON_WORD).any())

    def store_global(self, addresses: Array, rows: Array, element_bytes: int, owners: Array) -> None:
        """Writes a row at each address. No other of the `owners` may, barrier or not."""
        if self.grid.poisoned_at and self._shows_poison(rows, element_bytes):
            raise Fault(f"stores poison: line {self.grid.poisoned_at} is the last to use what was never written")
        self.global_memory().scatter(addresses, rows)
        self.grid.owners.record(addresses, rows[0].nbytes, np.array(self.workgroup.number), owners, 0, self.line)
