"""One problem's candidates on one device: each is checked, and the right ones are timed. This runs in a child process.

The method is that of `gemmforge.bench.timing`, on nothing but `Device`: launches rotate over input sets larger together
than the last cache, candidates take turns in shuffled order, and the median counts. The clock is the host's, round a
queue of launches and the wait for their end.
"""

import contextlib
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmforge import isolation, registry, verify
from gemmforge.core.expr import evaluate
from gemmforge.core.kernel import Kernel
from gemmforge.core.problem import Problem
from gemmforge.device import MOVING, Device
from gemmforge.errors import CheckFailed
from gemmforge.runtime import dispatch, manifest, parts, winners
from gemmforge.verify.drawing import Arrays, written
from gemmforge.verify.guarded import framed
from gemmforge.verify.ranges import widened
from gemmforge.verify.reference import Reference

MARGIN = 1.01  # by which a candidate has to beat the untuned choice
_HOST_BOUND = 1.2  # a product that takes less than this many times its launches' host time has not been timed
_SAMPLE_SECONDS = 5e-3  # at least, so that the wait at its end does not count
_MOST_SETS, _MOST_CALLS = 256, 4096
_ROUNDS = 5, 200
_QUEUED = 16  # products, to time the host alone: no driver's queue is full with them
_LIMIT = 120  # seconds for one check or sample on a chip

Call = dict[str, Any]


class Race(NamedTuple):
    device: str
    problem: Problem
    kernels: Sequence[dict[str, Any]]  # packed, of one entry each, in the planner's order
    seconds: float  # of timing, for each


class _Track:
    """Holds device memory for as long as `cleanup` does. Candidates go by their numbers."""

    def __init__(self, race: Race, kernels: Mapping[int, Kernel], cleanup: contextlib.ExitStack) -> None:
        self.race, self.kernels, self.cleanup = race, kernels, cleanup
        self.device = device = registry.device(race.device)
        self.handles: dict[int, Any] = {}
        self.call: Call = dict.fromkeys(MOVING, 0) | winners.timed_call(race.problem)
        self.call |= {"units": device.units, "alpha": 1.0, "beta": 0.0}
        workspace = max(int(evaluate(each.entries[0].workspace, self.call)) for each in kernels.values())
        self.call["workspace"] = self.hold(device, device.allocate(workspace)) if workspace else 0
        self.flag = np.zeros(1, np.uint8)
        self.flag_at = self.hold(device, device.upload(self.flag, writable=True))

    def hold(self, device: Device, address: int) -> int:
        self.cleanup.callback(device.free, address)
        return address

    def wait(self) -> None:
        self.device.download(self.flag_at, self.flag)

    def step(self, number: int) -> None:
        """From here on, a hang or a fault is this candidate's."""
        isolation.step(number, None if self.device.emulated else _LIMIT)

    def case(self, values: verify.Values) -> verify.Case:
        problem = self.race.problem
        count = (problem.count, 1, 1)[: problem.batching.dimensions]
        case = verify.Case(problem, problem.shape, values=values, beta=0, count=count, others=verify.Placement.DENSE)
        return case.tempered()

    def upload(self, case: verify.Case, arrays: Arrays, names: Iterable[str]) -> Call:
        """These arrays' addresses, with the strides of the further ones. C is not read, as beta is 0."""
        results = written(case, arrays)
        call: Call = {"alpha": case.alpha}
        for name, matrix in arrays.items():
            steps = zip(case.problem.batching.strides(name), matrix.view.shape[:-2], matrix.view.strides, strict=False)
            call |= {key: stride * (extent > 1) for key, extent, stride in steps if name not in ("a", "b", "c", "d")}
        for name in set(names) - {"c"}:
            call[name] = self.hold(self.device, self.device.upload(arrays[name].view, name in results))
        return call

    def prepare(self, number: int, call: Call) -> Callable[[], None]:
        kernel, moving = self.kernels[number], tuple(call[name] for name in MOVING)
        if number not in self.handles:
            self.handles[number] = self.device.load(kernel.module)
        launches = [self.device.prepare(self.handles[number], each, call) for each in kernel.entries[0].launches]

        def run() -> None:
            for launch in launches:
                launch(moving, 0)

        return run

    def faults(self) -> dict[int, str]:
        """Runs each on the whole problem, with values whose sums are exact, into results with guard bands."""
        case, found = self.case(verify.Values.EXACT), {}
        arrays = verify.build(case)
        results = {name: arrays[name] for name in written(case, arrays)}
        call, reference = self.call | self.upload(case, arrays, arrays.keys() - results), Reference(case, arrays)
        blank = {name: each.frame.copy() for name, each in results.items()}
        for number in self.kernels:
            self.step(number)
            for name, each in results.items():
                each.frame[...] = blank[name]
            with framed(self.device, list(results.values())) as device, contextlib.ExitStack() as cleanup:
                addresses = {name: device.upload(each.view, writable=True) for name, each in results.items()}
                for address in addresses.values():
                    cleanup.callback(device.free, address)
                try:
                    self.prepare(number, call | addresses)()
                    for name, address in addresses.items():
                        device.download(address, results[name].view)
                except CheckFailed as finding:
                    found[number] = str(finding)
                    continue
            isolation.step(None)  # the host's comparison has no time limit
            if fault := _fault(reference, results):
                found[number] = fault
        isolation.step(None)
        return found

    def sets(self) -> list[Call]:
        """Of random values, since a chip's clock depends on what it multiplies."""
        case = self.case(verify.Values.RANDOM)
        arrays = verify.build(case)
        room = 2 * registry.target(self.device.arch).costs.cache_bytes
        count = min(max(2, math.ceil(room / sum(arrays[name].view.nbytes for name in "abd"))), _MOST_SETS)
        return [self.call | self.upload(case, arrays, arrays) for _ in range(count)]

    def time(self, numbers: Sequence[int], sets: Sequence[Call], seconds: float) -> dict[int, float]:
        """The median seconds of one product."""
        runs: dict[int, list[Any]] = {}
        turns = itertools.cycle(range(len(sets)))

        def sample(number: int, count: int) -> float:
            self.step(number)
            queue = [runs[number][turn] for turn in itertools.islice(turns, count)]
            start = time.perf_counter()
            for run in queue:
                run()
            self.wait()
            return time.perf_counter() - start

        for number in numbers:
            self.step(number)
            runs[number] = [self.prepare(number, call) for call in sets]
            sample(number, 1)
        count = 1  # the same for all, so that all carry the same share of the wait
        while (took := sample(numbers[0], count)) < _SAMPLE_SECONDS and count < _MOST_CALLS:
            count *= 2
        rounds, shuffler = min(max(round(seconds / took), _ROUNDS[0]), _ROUNDS[1]), random.Random(0)
        samples: dict[int, list[float]] = {number: [] for number in numbers}
        for _ in range(rounds + rounds // 5 + 1):  # the first ones warm the chip
            for number in shuffler.sample(numbers, len(numbers)):
                samples[number].append(sample(number, count))
        return {number: statistics.median(each[-rounds:]) / count for number, each in samples.items()}

    def launching(self, number: int, call: Call) -> float:
        """The host's seconds for queueing a product. It is cut to one tile, as a device may work while it queues."""
        entry = self.kernels[number].entries[0]
        sizes = zip("mnk", entry.strategy.tile, strict=True)
        corner = call | {name: (call[name] - 1) % tile + 1 for name, tile in sizes}
        corner |= dict.fromkeys(parts.counts(self.race.problem), 1)
        if not evaluate(entry.condition, corner):
            return 0
        self.step(number)
        run, samples = self.prepare(number, corner), []
        for _ in range(_ROUNDS[0]):
            start = time.perf_counter()
            for _ in range(_QUEUED):
                run()
            samples.append((time.perf_counter() - start) / _QUEUED)
            self.wait()
        return statistics.median(samples)

    def trusted(self, number: int, faults: dict[int, str]) -> bool:
        """Whether it passes the check that `matmul` will make before its first use."""
        isolation.step(number)
        try:
            dispatch.handle(self.device, self.kernels[number])
        except CheckFailed as failure:
            faults[number] = str(failure)
        return number not in faults


def _fault(reference: Reference, results: Arrays) -> str | None:
    with np.errstate(all="ignore"):
        for name, allowed, _, _ in reference.expected():
            got = widened(results[name].read(), np.result_type(allowed.low.real, np.float32))
            if wrong := np.count_nonzero(~allowed.holds(got)):
                return f"{wrong} of {got.size} elements are wrong" + f" in {name}" * (name != "d")
    return "it writes outside the result" if any(each.trampled() is not None for each in results.values()) else None


def run(race: Race, numbers: Sequence[int]) -> dict[str, Any]:
    """`faults` and `seconds` by candidate; and if any were timed, the `final` seconds of the first and the winner."""
    with contextlib.ExitStack() as cleanup:
        track = _Track(race, {number: manifest.unpack(race.kernels[number]) for number in numbers}, cleanup)
        faults = track.faults()
        if track.device.emulated or not (right := [number for number in numbers if number not in faults]):
            return {"faults": faults}
        sets, first = track.sets(), right[0]
        seconds = track.time(right, sets, race.seconds)
        if seconds[first] < _HOST_BOUND * track.launching(first, sets[0]):
            return {"faults": faults, "host_bound": True}
        faster = [number for number in sorted(right, key=seconds.__getitem__) if seconds[number] < seconds[first]]
        winner, final = next((number for number in faster if track.trusted(number, faults)), first), seconds
        if winner != first:  # the least of many noisy times flatters, so the two meet again
            final = track.time([first, winner], sets, 2 * race.seconds)
            winner = winner if final[winner] * MARGIN < final[first] else first
        isolation.step(None)
        return {"faults": faults, "seconds": seconds, "winner": winner, "final": (final[first], final[winner])}
