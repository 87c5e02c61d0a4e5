"""Plays the waves of one compute unit against each other, in the order of time.

A wave issues in order, as soon as its operands, its counters and the units that it needs allow. Among waves that could
issue in one cycle, the higher priority goes first, and then the one that has waited longest.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import chain, cycle

from attrs import Factory, define

from gemmforge_amd_common.cycles.timing import SIMDS, Timing
from gemmforge_amd_common.cycles.trace import Event, Path
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.instruction import Unit

_WARM_UP, _MEASURED = 4, 8  # trips, or as many more as make up the cycles below
_SETTLING = 8  # memory latencies
_AWAITED = {"lds": "waiting for LDS", "scalar": "waiting for scalar loads"}

Limit = tuple[float, str]  # a cycle before which an instruction cannot issue, and why


@define
class _Queue:
    """A unit that serves requests in order, and holds only so many."""

    depth: int = 0
    ends: deque[float] = Factory(lambda self: deque([0.0] * self.depth, self.depth), takes_self=True)
    free: float = 0

    def serve(self, now: float, cycles: float) -> float:
        self.free = max(self.free, now) + cycles
        return self.free


@define
class _Banks(_Queue):
    landing: float = 0  # cycles owed to loads into LDS, which take the idle ones and every other busy one

    def serve(self, now: float, cycles: float) -> float:
        self.landing = max(self.landing - max(now - self.free, 0), 0)
        yielded = min(self.landing, cycles)
        self.landing -= yielded
        return super().serve(now, cycles + yielded)


@define
class _Cache(_Queue):
    fetches: deque[tuple[float, float]] = Factory(deque)  # when each ends, and its bytes
    held: float = 0

    def room_for(self, size: float, capacity: float, now: int) -> float:
        while self.fetches and self.fetches[0][0] <= now:
            self.held -= self.fetches.popleft()[1]
        return self.fetches[0][0] if self.fetches and self.held + size > capacity else 0


@define
class _Simd:
    cache: _Cache
    requests: _Queue  # the port to LDS, which a pair shares
    results: _Queue
    ports: dict[Unit, int] = Factory(lambda: defaultdict(int))  # when each kind of instruction can issue again
    vector: int = 0
    matrix: range = range(0)  # the cycles of the last matrix instruction
    window: str = ""
    multiplied: int = 0  # until when


@define(eq=False)
class _Wave:
    events: Iterator[Event | None]  # None ends a trip
    simd: _Simd
    banks: _Banks
    group: list["_Wave"]
    event: Event
    flights: dict[str, deque[float]] = Factory(lambda: defaultdict(lambda: deque(maxlen=64)))
    ready: dict[tuple[str, int], int] = Factory(dict)  # by register
    computed: int = 0  # when its vector results are all written
    arrivals: list[int] = Factory(list)  # at barriers
    parked: bool = False
    priority: int = 0
    clock: int = 0
    since: int = 0
    history: list[tuple[int, str]] = Factory(list)  # since it last multiplied: until when it did what
    trips: list[int] = Factory(list)  # when each ended


class ComputeUnit:
    """`multiplier` is the unit whose idle cycles are explained."""

    def __init__(
        self, chip: Chip, timing: Timing, paths: list[Path], workgroups: int, multiplier: Unit, whole: bool
    ) -> None:
        """Unless `whole`, a workgroup keeps to one half of the unit."""
        self.chip, self.timing, self.multiplier = chip, timing, multiplier
        self.idle: Counter[str] = Counter()
        self.mover = _Queue()
        caches = [_Cache(timing.memory_queue) for _ in range(timing.halves)]
        banks = [_Banks() for _ in range(timing.halves)]
        ports = [(_Queue(timing.lds_queue), _Queue()) for _ in range(SIMDS // 2)]
        simds = [_Simd(caches[n // 2 % timing.halves], *ports[n // 2]) for n in range(SIMDS)]
        self.waves: list[_Wave] = []
        for number in range(workgroups):
            group: list[_Wave] = []
            for index, path in enumerate(paths):
                place = len(self.waves) + index if whole else 2 * number + (number // 2 * len(paths) + index) % 2
                events = chain(path.before, cycle(chain.from_iterable((*trip, None) for trip in path.trips[1:])))
                first = next(events)
                assert first
                group.append(_Wave(events, simds[place % SIMDS], banks[number % timing.halves], group, first))
            self.waves += group
        self.agenda = [(0, 0, 0, index) for index in range(len(self.waves))]

    def cycles_a_trip(self) -> float:
        """In which every wave makes one trip, once the loop has settled."""
        settling = _SETTLING * self.timing.memory_latency
        start = self._run(_WARM_UP, settling)
        self.idle.clear()
        self._run(_MEASURED, start + settling)
        ends = [[end for end in wave.trips if end >= start] for wave in self.waves]
        ends = [each[1 - len(each) % 2 :] for each in ends]  # trips alternate, so an even number of them
        rate = sum((len(each) - 1) / (each[-1] - each[0]) for each in ends if len(each) > 1)
        return round(len(ends) / rate, 2)

    def _run(self, trips: int, until: int) -> int:
        left = trips * len(self.waves)
        while True:
            now, _, _, index = heappop(self.agenda)
            wave = self.waves[index]
            then, cause = max(self._limits(wave, now))
            if then == math.inf:
                wave.parked = True
                continue
            if then > now:
                wave.clock = math.ceil(then)
            else:
                cause = self._issue(wave, now)
                wave.since = wave.clock = now + wave.event.cost.issue
                while (event := next(wave.events)) is None:
                    wave.trips.append(now)
                    left -= 1
                wave.event = event
            wave.history.append((wave.clock, cause))
            heappush(self.agenda, (wave.clock, -wave.priority, wave.since, index))
            if left <= 0 and now >= until:
                return now

    def _limits(self, wave: _Wave, now: int) -> Iterator[Limit]:
        event, simd, timing = wave.event, wave.simd, self.timing
        instruction, unit = event.instruction, event.instruction.unit
        yield simd.ports[unit], "issuing other instructions"
        if now in simd.matrix:
            slot = (now - simd.matrix.start) // timing.slot
            if unit is Unit.MATRIX:
                yield simd.matrix.stop, "dependences"
            elif simd.window[min(slot, len(simd.window) - 1)] not in event.cost.beside:
                following = simd.matrix.start + (slot + 1) * timing.slot
                yield simd.matrix.stop if slot >= len(simd.window) else following, "issuing other instructions"
        if unit is Unit.CONTROL:
            yield from self._waits(wave)
            return
        for each in instruction.inputs:
            if each.size:
                last = each.first + each.size - 1
                yield max(wave.ready.get((each.kind, at), 0) for at in (each.first, last)), "dependences"
        if unit in (Unit.VALU, Unit.MATRIX):
            yield simd.vector, "vector instructions"
        elif unit is Unit.LDS:
            yield simd.requests.ends[0], "LDS queue full"
        elif unit is Unit.VMEM and instruction.counter != "tensor":
            yield simd.cache.ends[0], "memory queue full"
            yield simd.cache.room_for(event.missed, timing.in_flight, now), "too many lines in flight"

    def _waits(self, wave: _Wave) -> Iterator[Limit]:
        instruction = wave.event.instruction
        for counter, count in instruction.waits:
            if len(flight := wave.flights[counter]) > count:
                yield flight[-count - 1], _AWAITED.get(counter, "waiting for memory")
        if "va_vdst" in instruction.drained:
            yield wave.computed, "dependences"
        if instruction.name == "s_barrier_wait" and (number := len(wave.arrivals)):
            last = max(each.arrivals[number - 1] if len(each.arrivals) >= number else math.inf for each in wave.group)
            yield last + self.timing.barrier, "barriers"

    def _issue(self, wave: _Wave, now: int) -> str:
        """Returns what the wave is doing until its next instruction."""
        event, simd, timing = wave.event, wave.simd, self.timing
        instruction, cost, unit = event.instruction, event.cost, event.instruction.unit
        if unit is self.multiplier and cost.multiply_adds:
            for until, cause in wave.history:
                if until > simd.multiplied:
                    self.idle[cause] += until - simd.multiplied
                    simd.multiplied = until
            simd.multiplied, wave.history = now + cost.busy, []
        if unit is Unit.CONTROL:
            self._control(wave, now)
            return "branches" if instruction.target else "issuing other instructions"
        simd.ports[unit] = now + timing.slot
        if unit is Unit.MATRIX:
            simd.matrix, simd.window = range(now, now + cost.busy), cost.window
        elif unit is Unit.VALU:
            simd.vector = now + cost.busy
        if cost.latency:
            wave.computed = max(wave.computed, now + cost.latency * bool(cost.busy))
            for each in instruction.outputs:
                wave.ready |= {(each.kind, each.first + more): now + cost.latency for more in range(each.size)}
        elif unit in (Unit.LDS, Unit.VMEM, Unit.SMEM):
            done, flight = self._access(wave, now), wave.flights[instruction.counter]
            flight.append(max(done, flight[-1]) if flight else done)
        return "vector instructions" if unit is Unit.VALU else "issuing other instructions"

    def _control(self, wave: _Wave, now: int) -> None:
        instruction = wave.event.instruction
        if instruction.name == "s_setprio":
            wave.priority = int(instruction.inputs[0].value)
        elif instruction.name == "s_barrier_signal":
            wave.arrivals.append(now)
            for other in wave.group:
                if other.parked:
                    other.parked = False
                    heappush(self.agenda, (now, -other.priority, other.since, self.waves.index(other)))

    def _access(self, wave: _Wave, now: int) -> float:
        """Returns when it is done."""
        event, simd, timing = wave.event, wave.simd, self.timing
        instruction = event.instruction
        if instruction.unit is Unit.SMEM:
            return now + timing.lds_latency
        if instruction.unit is Unit.LDS:
            sent, returned = (
                sum(each.size for each in side) * 4 * self.chip.lanes / timing.lds_port
                for side in (instruction.inputs, instruction.outputs)
            )
            # The stages overlap: each starts with the one before it, and ends no sooner.
            done = max(arrived := simd.requests.serve(now, sent), wave.banks.serve(now, event.banks))
            done = max(done, simd.results.serve(now, returned) if returned else arrived)
            simd.requests.ends.append(done)
            return done + timing.lds_latency
        wave.banks.landing += event.banks
        if instruction.counter == "tensor":
            return self.mover.serve(now, event.addressing) + timing.memory_latency
        cache = simd.cache
        cache.ends.append(served := cache.serve(now, event.addressing))
        cache.fetches.append((served + timing.memory_latency, event.missed))
        cache.held += event.missed
        return served + timing.memory_latency
