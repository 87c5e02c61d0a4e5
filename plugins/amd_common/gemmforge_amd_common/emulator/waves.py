"""The state of a launch, and of the waves that run it in step."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
from attrs import define
from numpy.typing import NDArray

from gemmforge.emulation import Access, GlobalMemory, InFlight, Owners, SharedMemory
from gemmforge.errors import CheckFailed
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.instruction import Instruction
from gemmforge_amd_common.listing.operands import EXEC, SCALARS

Array = NDArray[Any]
Step = Callable[["Waves"], None]

POISON = 0x7FF7FFF7  # a NaN as f64, f32, f16 and bf16, and far from any buffer as an offset
ENDED = 2**31 - 1
QUEUES = {"lds": "", "load": "'s direct load", "async": "'s asynchronous load", "tensor": "'s tensor load"}
_COUNTERS = ("load", "store", "lds", "scalar", "async", "tensor")


def queues_into_lds(chip: Chip) -> tuple[str, ...]:
    """A wave's queues that reach LDS. They are not ordered with each other, so each is an agent of its own."""
    return ("lds", "load") if chip.cdna else ("lds", "async", "tensor") if chip.family == "cdna5" else ("lds",)


@define
class Residents:
    """The workgroups that run together."""

    chip: Chip
    memory: GlobalMemory
    owners: Owners
    shared: SharedMemory
    ids: Array  # (groups,)
    arrivals: Array  # (groups, waves): barriers signalled
    published: Array  # (2, groups, agents): what the waves had seen at the last even and odd barrier
    conflicts: dict[int, int] | None  # extra LDS cycles by instruction, if they are wanted


class Waves:
    """Waves that have taken the same path, so that one numpy call executes an instruction for all of them."""

    def __init__(self, residents: Residents, registers: int, start: int) -> None:
        self.residents, self.chip, self.at = residents, residents.chip, start
        self.group, self.index = np.indices(residents.arrivals.shape).reshape(2, -1)
        self.count = len(self.group)
        self.v = np.full((registers, self.count, self.chip.lanes), POISON, np.uint32)
        self.s = np.full((SCALARS, self.count, 1), POISON, np.uint32)
        self.scc: Array = np.ones((self.count, 1), bool)
        self.active: Array | None = None  # EXEC as booleans, or None if it is all ones
        self.seen = np.zeros((self.count, residents.published.shape[-1]), np.int32)
        self.queues: dict[str, InFlight[Instruction]] = {counter: InFlight() for counter in _COUNTERS}
        self.busy = 0  # the registers that loads in flight will write
        self.signals = self.barriers = self.branches = 0
        self._agents = queues_into_lds(self.chip)

    def select(self, chosen: Array) -> "Waves":
        """A copy of the chosen waves, to go their own way."""
        part = copy(self)
        part.group, part.index, part.seen = self.group[chosen], self.index[chosen], self.seen[chosen]
        part.v, part.s, part.scc = self.v.compress(chosen, axis=1), self.s.compress(chosen, axis=1), self.scc[chosen]
        part.count = len(part.group)
        part.queues = {counter: queue.fork() for counter, queue in self.queues.items()}
        part.refresh_active()
        return part

    def lanes_of(self, first: int) -> Array:
        """A lane mask in SGPRs, as booleans."""
        words = np.ascontiguousarray(self.s[first : first + self.chip.lanes // 32, :, 0].T)
        return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)

    def refresh_active(self) -> None:
        lanes = self.lanes_of(EXEC)
        self.active = None if np.count_nonzero(lanes) == lanes.size else lanes

    @property
    def workgroups(self) -> Array:
        found: Array = self.residents.ids[self.group]
        return found

    def need_all_lanes(self) -> None:
        if self.active is not None:
            raise CheckFailed("this needs EXEC to be all ones")

    def access(self, counter: str) -> Access:
        """The LDS access of the operation about to be issued on this counter."""
        queue = self.queues[counter]
        return Access(self.group, self._agent(counter), queue.completed + len(queue.pending) + 1, self.seen)

    def _agent(self, counter: str) -> Array:
        return self.index * len(self._agents) + self._agents.index(counter)

    def wait(self, waits: tuple[tuple[str, int], ...]) -> None:
        for counter, at_most in waits:
            # Scalar loads return in any order, and before gfx12 they share their counter with LDS.
            unordered = counter == "scalar" or (counter == "lds" and self.chip.generation < 12)
            if counter not in self.queues or (at_most and unordered and self.queues["scalar"].pending):
                continue
            if self.queues[counter].wait(at_most) and counter in self._agents:
                self.seen[np.arange(self.count), self._agent(counter)] = self.queues[counter].completed
        self.busy = 0
        for queue in self.queues.values():
            for operation in queue.pending:
                self.busy |= operation.writes

    def signal(self, ending: bool = False) -> None:
        """Arrives at the workgroup's barrier. A wave that ends has arrived at all that are to come."""
        if self.signals > self.barriers and not ending:
            raise CheckFailed("the barrier is signalled again before it was waited for")
        self.signals += 1
        np.maximum.at(self.residents.published[self.signals % 2], self.group, self.seen)
        self.residents.arrivals[self.group, self.index] = ENDED if ending else self.signals

    def released(self) -> Array:
        """Which of these waves the barrier lets through."""
        released: Array = self.residents.arrivals[self.group].min(axis=1) > self.barriers
        return released

    def pass_barrier(self) -> None:
        self.barriers += 1
        np.maximum(self.seen, self.residents.published[self.barriers % 2, self.group], out=self.seen)
