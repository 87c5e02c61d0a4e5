"""Control flow and synchronization: branches, barriers, mbarriers, fences and the register pool."""

from collections.abc import Collection

import numpy as np

from .decode import Scope, instruction
from .ordering import Agent, line_of, stamp
from .parse import Address, Name
from .state import RANK_SHIFT, Step, Wait, Warps, Workgroup
from .values import LANES, WARP, Array, Fault, ones

_MOST_COUNTED = ones(20)  # arrivals or bytes, in one phase of an mbarrier
_CELLS = np.arange(4)  # of one


@instruction(r"bra(?:\.uni)?", Scope.WARP)
def _branch(target: int) -> Step:
    def step(warps: Warps) -> None:
        warps.next = target

    return step


@instruction("ret|exit", Scope.WARP)
def _exit() -> Step:
    def step(warps: Warps) -> Wait:
        warps.cluster.running.remove(warps)
        warps.workgroup.leave(warps.numbers)
        return lambda: False

    return step


class Barrier:
    """One use of a named barrier or of the cluster's. With no count, it takes every warp that has not exited."""

    def __init__(self, clock: Array, count: int | None, workgroups: Collection[Workgroup]) -> None:
        self.clock = np.zeros_like(clock)
        self.count, self._workgroups = count, workgroups
        self.arrived: set[int] = set()

    def complete(self) -> bool:
        if self.count is None:
            return all(workgroup.live <= self.arrived for workgroup in self._workgroups)
        return len(self.arrived) == self.count


def _arrive(
    warps: Warps, warp: int, barriers: dict[int, Barrier], number: int, count: int | None, scope: Collection[Workgroup]
) -> Barrier:
    barrier = barriers.get(number)
    if barrier is None or barrier.complete():
        barrier = barriers[number] = Barrier(warps.clocks.known[warp], count, scope)
    if barrier.count != count:
        raise Fault(f"warps disagree on how many threads barrier {number} takes")
    if warp in barrier.arrived:
        raise Fault(f"a warp arrives twice before barrier {number} completes")
    barrier.arrived.add(warp)
    return barrier


def _passing(warps: Warps, barriers: dict[int, Barrier]) -> Wait:
    """Waits until each warp's barrier is complete."""

    def passed() -> bool:
        if not all(barrier.complete() for barrier in barriers.values()):
            return False
        for warp, barrier in barriers.items():
            warps.clocks.acquire(warp, barrier.clock)
        return True

    return passed


@instruction(r"bar(?:rier)?(?:\.cta)?\.(sync|arrive)(?:\.aligned)?", Scope.WARP)
def _named_barrier(mode: str, name: Name, threads: Name | None = None) -> Step:
    def step(warps: Warps) -> Wait | None:
        workgroup, barriers = warps.workgroup, {}
        for warp, lane in zip(warps.numbers, warps.lanes[::WARP].tolist(), strict=True):
            number, count = warps.at(name, lane), None
            if number >= 16:
                raise Fault(f"there is no barrier {number}")
            if threads is not None:
                count, rest = divmod(warps.at(threads, lane), WARP)
                if rest or not count:
                    raise Fault("a barrier's thread count must be a positive multiple of 32")
            barriers[warp] = _arrive(warps, warp, workgroup.barriers, number, count, [workgroup])
            warps.clocks.release(warp, barriers[warp].clock)
        return _passing(warps, barriers) if mode == "sync" else None

    return step


@instruction(r"barrier\.cluster\.arrive(?:\.release|(\.relaxed))?(?:\.aligned)?", Scope.WARP)
def _cluster_arrive(relaxed: str) -> Step:
    def step(warps: Warps) -> None:
        cluster, clocks = warps.cluster, warps.clocks
        for warp in warps.numbers:
            if warp in cluster.arrivals:
                raise Fault("a warp arrives twice with no barrier.cluster.wait between")
            barrier = cluster.arrivals[warp] = _arrive(warps, warp, cluster.barriers, 0, None, cluster.workgroups)
            before = barrier.clock.copy()
            clocks.release(warp, barrier.clock)
            if relaxed:  # it orders none of the warp's earlier accesses (PTX ISA, barrier.cluster)
                for kind in map(clocks.agents, (Agent.THREADS, Agent.FENCED, Agent.SIGNALS)):
                    barrier.clock[kind] = before[kind]

    return step


@instruction(r"barrier\.cluster\.wait(?:\.acquire)?(?:\.aligned)?", Scope.WARP)
def _cluster_wait() -> Step:
    def step(warps: Warps) -> Wait:
        arrivals = warps.cluster.arrivals
        if not all(warp in arrivals for warp in warps.numbers):
            raise Fault("deadlock: a warp waits at the cluster's barrier without having arrived")
        return _passing(warps, {warp: arrivals.pop(warp) for warp in warps.numbers})

    return step


class MBarrier:
    """An mbarrier. As an agent, its time is the number of phases that it has completed."""

    def __init__(self, warps: Warps, warp: int, count: int) -> None:
        if not 1 <= count <= _MOST_COUNTED:
            raise Fault(f"an mbarrier cannot count {count} arrivals")
        clocks = warps.clocks
        self.agent = clocks.new_barrier()
        self.count = self.pending = count
        self.bytes = self.phase = 0
        self.gathered = np.zeros_like(clocks.known[warp])
        self.completed = self.gathered.copy()
        time = int(clocks.own[warp])
        self.initialized = stamp(warp, time, warps.line)
        self.released = stamp(clocks.agent(Agent.INITIALIZED, warp), time, warps.line)

    def update(self, arrivals: int, expected_bytes: int) -> None:
        self.pending -= arrivals
        self.bytes += expected_bytes
        if self.pending < 0 or abs(self.bytes) > _MOST_COUNTED:
            raise Fault("the mbarrier gets more arrivals or bytes than a phase can take")
        if not self.pending and not self.bytes:
            self.phase += 1
            self.pending = self.count
            self.gathered[self.agent] = self.phase
            self.completed = self.gathered.copy()


def mbarrier(warps: Warps, warp: int, workgroup: Workgroup, address: int) -> MBarrier:
    """The mbarrier at a shared address of `workgroup`, which `warp` must know to be initialized."""
    offset = workgroup.offsets(address, 8, 8)
    barrier = workgroup.mbarriers.get(offset)
    if barrier is None:
        raise Fault("no mbarrier is known to be initialized at this address")
    clocks = warps.clocks
    if not (
        clocks.covers(clocks.known[warp], barrier.initialized) or clocks.covers(clocks.known[warp], barrier.released)
    ):
        raise Fault(f"races with the mbarrier's initialization at line {line_of(barrier.initialized)}")
    for access in workgroup.shadow.written[workgroup.shadow.records(offset // 2 + _CELLS)].tolist():
        if access != barrier.initialized:
            raise Fault(f"the mbarrier was overwritten at line {line_of(access)}")
    return barrier


def address_at(warps: Warps, address: Address, lane: int) -> int:
    return warps.at(address.base, lane) + address.offset & ones(32)


@instruction(r"mbarrier\.init\.shared(?:::cta)?\.b64")
def _initialize(address: Address, count: Name) -> Step:
    def step(warps: Warps) -> None:
        workgroup = warps.workgroup
        for lane in warps.lanes.tolist():
            warp, offset = warps.warp_of(lane), workgroup.offsets(address_at(warps, address, lane), 8, 8)
            workgroup.shadow.write(np.array([[warp]]), offset // 2 + _CELLS[None], warps.line)
            workgroup.mbarriers[offset] = MBarrier(warps, warp, warps.at(count, lane))

    return step


@instruction(r"mbarrier\.inval\.shared(?:::cta)?\.b64")
def _invalidate(address: Address) -> Step:
    def step(warps: Warps) -> None:
        for lane in warps.lanes.tolist():
            place = address_at(warps, address, lane)
            mbarrier(warps, warps.warp_of(lane), warps.workgroup, place)
            del warps.workgroup.mbarriers[warps.workgroup.offsets(place, 8, 8)]

    return step


@instruction(r"mbarrier\.arrive(\.expect_tx)?(?:\.release)?(?:\.cta|\.cluster)?\.shared(?:::cta|(::cluster))?\.b64")
def _mbarrier_arrive(expects: str, remote: str, _state: Name, address: Address, amount: Name = 1) -> Step:
    def step(warps: Warps) -> None:
        for lane in warps.lanes.tolist():
            warp, place = warps.warp_of(lane), address_at(warps, address, lane)
            workgroup = warps.peer(place >> RANK_SHIFT, warp) if remote else warps.workgroup
            barrier = mbarrier(warps, warp, workgroup, place)
            warps.clocks.release(warp, barrier.gathered)
            barrier.update(*((1, warps.at(amount, lane)) if expects else (warps.at(amount, lane), 0)))

    return step


@instruction(r"mbarrier\.expect_tx(?:\.relaxed)?(?:\.cta|\.cluster)?\.shared(?:::cta)?\.b64")
def _expect(address: Address, amount: Name) -> Step:
    def step(warps: Warps) -> None:
        for lane in warps.lanes.tolist():
            barrier = mbarrier(warps, warps.warp_of(lane), warps.workgroup, address_at(warps, address, lane))
            barrier.update(0, warps.at(amount, lane))

    return step


@instruction(r"mbarrier\.try_wait\.parity(?:\.acquire)?(?:\.cta|\.cluster)?\.shared(?:::cta)?\.b64", Scope.WARP, True)
def _try_wait(result: Name, address: Address, parity: Name, _time_limit: Name = 0) -> Step:
    """Fails at once the first time, so that the retry loop is tested, and sleeps the second."""

    def step(warps: Warps) -> Wait | None:
        lanes, clocks = warps.lanes[::WARP].tolist(), warps.clocks
        wanted = [(address_at(warps, address, lane), warps.at(parity, lane)) for lane in lanes]
        if len(set(wanted)) > 1:
            warps.split(np.isin(np.arange(LANES) & -WARP, lanes[0]))
            return None
        place, odd = wanted[0]
        if odd > 1:
            raise Fault(f"a phase's parity is 0 or 1, not {odd}")
        barrier = [mbarrier(warps, warp, warps.workgroup, place) for warp in warps.numbers].pop()

        def ready() -> bool:
            return barrier.phase & 1 != odd

        warps.registers[result] = ready()
        if not ready():
            again, warps.failed_at = warps.failed_at == warps.next, warps.next
            return ready if again else None
        warps.failed_at = -1
        for warp in warps.numbers:
            if clocks.known[warp, barrier.agent] < barrier.phase - 1:
                raise Fault("the wait could pass two phases early: nothing orders it after the phase before")
            clocks.acquire(warp, barrier.completed)
        return None

    return step


@instruction(r"fence\.proxy\.async(?:\.shared::(?:cta|cluster))?")
def _proxy_fence() -> Step:
    def step(warps: Warps) -> None:
        for warp in warps.enabled():
            warps.clocks.proxy_fence(warp)

    return step


@instruction(r"fence\.mbarrier_init\.release\.cluster")
def _initialization_fence() -> Step:
    def step(warps: Warps) -> None:
        clocks = warps.clocks
        for warp in warps.enabled():
            clocks.known[warp, clocks.agents(Agent.INITIALIZED)] = clocks.known[warp, clocks.agents(Agent.THREADS)]
            clocks.own[warp] += 1

    return step


@instruction(r"griddepcontrol\.wait")
def _wait_for_previous_grid() -> Step:
    def step(warps: Warps) -> None:
        warps.clocks.known[warps.enabled(), warps.clocks.previous_grid] = 1

    return step


@instruction(r"griddepcontrol\.launch_dependents")
@instruction(r"bar\.warp\.sync", Scope.WARP)
def _no_effect(_members: Name = 0) -> Step:
    """Launches run one after the other here, and a warp's lanes in step."""
    return lambda warps: None


@instruction(r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32", Scope.WARPGROUP)
def _set_register_limit(direction: str, limit: int) -> Step:
    if limit % 8 or not 24 <= limit <= 256:
        raise Fault("a register limit is a multiple of 8 from 24 to 256")

    def step(warps: Warps) -> Wait:
        workgroup, warpgroup = warps.workgroup, warps.warpgroup
        more = limit - warpgroup.register_limit
        if more and (more > 0) != (direction == "inc"):
            raise Fault(f"the warpgroup has {warpgroup.register_limit} registers")

        def granted() -> bool:
            if more > workgroup.spare_registers:
                return False
            workgroup.spare_registers -= more
            warpgroup.register_limit = limit
            return True

        return granted

    return step
