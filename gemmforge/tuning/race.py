"""One problem's candidates on one device: each is checked, and the right ones are timed. This runs in a child process.

The method is that of `gemmforge.bench.timing`, on nothing but `Device`: launches rotate over input sets larger together
than the last cache, candidates take turns in shuffled order, and the median counts.
"""

import contextlib
import itertools
import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.lib.array_utils import byte_bounds

from gemmforge import isolation, registry, verify
from gemmforge.core.expr import evaluate
from gemmforge.core.kernel import Kernel
from gemmforge.core.problem import Problem
from gemmforge.device import MOVING, PERIOD
from gemmforge.emulation.memory import poisoned
from gemmforge.errors import CheckFailed
from gemmforge.runtime import dispatch, manifest, winners
from gemmforge.verify.drawing import Arrays, written
from gemmforge.verify.guarded import bits, framed
from gemmforge.verify.ranges import widened
from gemmforge.verify.reference import Reference

MARGIN = 1.01  # by which a candidate has to beat the untuned choice
_ROOM = 512 << 20  # bytes of input sets: twice the largest last cache, an Instinct's Infinity Cache
_SAMPLE_SECONDS, _MOST_CALLS = 1e-3, 128  # a sample reaches one of them, so that its start and end hardly count
_ROUNDS = 5, 200
_LIMIT = 120  # seconds for one check or sample on a chip

Call = dict[str, Any]
Moving = tuple[Any, ...]  # a call's values of MOVING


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
        self.call["workspace"] = self.hold(device.allocate(workspace)) if workspace else 0

    def hold(self, address: int) -> int:
        self.cleanup.callback(self.device.free, address)
        return address

    def step(self, number: int) -> None:
        """From here on, a hang or a fault is this candidate's."""
        isolation.step(number, None if self.device.emulated else _LIMIT)

    def case(self, values: verify.Values) -> verify.Case:
        problem = self.race.problem
        count = (problem.count, 1, 1)[: problem.batching.dimensions + problem.batching.groups]
        case = verify.Case(problem, problem.shape, values=values, beta=0, count=count, others=verify.Placement.DENSE)
        single = (name for name in "ab" if problem.batching.pointers and self.call[problem.dimensions(name)[0]] == 1)
        aligned: dict[str, Any] = dict.fromkeys(single, verify.Placement.PADDED)  # as arrays of their own would be
        return attrs.evolve(case, **aligned).tempered()

    def strided(self, case: verify.Case, arrays: Arrays) -> Call:
        """The call, with the strides of the further arrays."""
        call = self.call | {"alpha": case.alpha, "a_rows": arrays["a"].shape[-2], "d_rows": arrays["d"].shape[-2]}
        for name, matrix in arrays.items():
            steps = zip(case.problem.batching.strides(name), matrix.view.shape[:-2], matrix.view.strides, strict=False)
            call |= {key: stride * (extent > 1) for key, extent, stride in steps if name not in ("a", "b", "c", "d")}
            if case.problem.epilogue.gated and name in ("bias", "b_scale", "b_zero"):  # in two halves, as B is
                axis = -1 if name == "bias" else -2
                call[f"{name}_gap"] = matrix.shape[axis] // 2 * matrix.view.strides[axis]
                if name != "bias":
                    call[f"ld{name}"] = max(matrix.view.strides[-2:]) // matrix.dtype.size
        return call

    def reach(self, name: str, starts: Sequence[int], view: np.ndarray) -> Sequence[int]:
        """What calls name copies of an array by: their addresses, or those of arrays of pointers to their matrices."""
        if not (self.race.problem.batching.pointers and name in ("a", "b", "d")):
            return starts
        table = np.add.outer(starts, np.arange(len(view) + -len(view) % (PERIOD // 8)) * view.strides[0])
        first = self.hold(self.device.upload(table))
        return range(first, first + table.nbytes, table.strides[0])

    def prepare(self, number: int, call: Call) -> Callable[[Iterable[Moving], int], None]:
        kernel = self.kernels[number]
        if number not in self.handles:
            self.handles[number] = self.device.load(kernel.module)
        launches = [self.device.prepare(self.handles[number], each, call) for each in kernel.entries[0].launches]

        def run(products: Iterable[Moving], stream: int) -> None:
            for moving, launch in itertools.product(products, launches):
                launch(moving, stream)

        return run

    def faults(self) -> dict[int, str]:
        """Runs each on the whole problem, with values whose sums are exact, into results with guard bands."""
        case, found = self.case(verify.Values.EXACT), {}
        arrays = verify.build(case)
        results = {name: arrays[name] for name in written(case, arrays)}
        call, reference = self.strided(case, arrays), Reference(case, arrays)
        for name in arrays.keys() - {*results, "c"}:  # C is not read, as beta is 0
            view = arrays[name].view
            (call[name],) = self.reach(name, [self.hold(self.device.upload(view))], view)
        blank = {name: each.frame.copy() for name, each in results.items()}
        before = {name: each.read() for name, each in results.items()}
        for number in self.kernels:
            self.step(number)
            for name, each in results.items():
                each.frame[...] = blank[name]
            with framed(self.device, list(results.values())) as device, contextlib.ExitStack() as cleanup:
                addresses = {name: device.upload(each.view, writable=True) for name, each in results.items()}
                for address in addresses.values():
                    cleanup.callback(device.free, address)
                call |= {name: self.reach(name, [at], results[name].view)[0] for name, at in addresses.items()}
                try:
                    self.prepare(number, call)([_moving(call)], 0)
                    for name, address in addresses.items():
                        device.download(address, results[name].view)
                except CheckFailed as finding:
                    found[number] = str(finding)
                    continue
            isolation.step(None)  # the host's comparison has no time limit
            if fault := _fault(reference, results, before):
                found[number] = fault
        isolation.step(None)
        return found

    def sets(self) -> tuple[Call, Iterator[Moving]]:
        """A call, and copies of its arrays in endless turns. Values are random, as a chip's clock depends on them."""
        case = self.case(verify.Values.RANDOM)
        arrays = verify.build(case)
        call, views = self.strided(case, arrays), {name: each.view for name, each in arrays.items() if name != "c"}
        pitches = {name: -(-int(np.ptp(byte_bounds(view))) // PERIOD) * PERIOD for name, view in views.items()}
        count, copies = max(2, -(-_ROOM // sum(pitches.values()))), {}
        for name, view in views.items():
            lead = view.ctypes.data % PERIOD
            block, strides = poisoned(lead + count * pitches[name]), (pitches[name], *view.strides)
            np.ndarray((count, *view.shape), view.dtype, block, lead, strides)[...] = view
            first = self.hold(self.device.upload(block, writable=True)) + lead
            copies[name] = self.reach(name, range(first, first + count * pitches[name], pitches[name]), view)
            call[name] = copies[name][0]
        turns = (turn % count for turn in itertools.count())
        return call, (_moving(call | {name: each[turn] for name, each in copies.items()}) for turn in turns)

    def time(self, numbers: Sequence[int], call: Call, sets: Iterator[Moving], seconds: float) -> dict[int, float]:
        """The median seconds of one product."""
        runs = {}

        def sample(number: int, count: int) -> float:
            self.step(number)
            if number not in runs:
                runs[number] = self.prepare(number, call)
            return self.device.time(lambda stream: runs[number](itertools.islice(sets, count), stream)) / count

        count = 1  # the same for all, so that all carry the same share of a sample's ends
        while sample(numbers[0], count) * count < _SAMPLE_SECONDS and count < _MOST_CALLS:
            count *= 2
        samples: dict[int, list[float]] = {number: [] for number in numbers}
        shuffler, end = random.Random(0), monotonic() + seconds * len(numbers)
        for done in range(_ROUNDS[1]):
            if done >= _ROUNDS[0] and monotonic() > end:
                break
            for number in shuffler.sample(numbers, len(numbers)):
                samples[number].append(sample(number, count))
        return {number: statistics.median(each[len(each) // 5 :]) for number, each in samples.items()}  # once warm

    def trusted(self, number: int, faults: dict[int, str]) -> bool:
        """Whether it passes the check that `matmul` will make before its first use."""
        isolation.step(number)
        try:
            dispatch.handle(self.device, self.kernels[number])
        except CheckFailed as failure:
            faults[number] = str(failure)
        return number not in faults


def _moving(call: Call) -> Moving:
    return tuple(call[name] for name in MOVING)


def _fault(reference: Reference, results: Arrays, before: Mapping[str, np.ndarray]) -> str | None:
    with np.errstate(all="ignore"):
        for name, allowed, where, _ in reference.expected():
            got = results[name].read()
            right = allowed.holds(widened(got, np.result_type(allowed.low.real, np.float32)))
            if wrong := np.count_nonzero(~np.where(where, right, bits(got) == bits(before[name]))):
                return f"{wrong} of {got.size} elements are wrong" + f" in {name}" * (name != "d")
    return "it writes outside the result" if any(each.trampled() is not None for each in results.values()) else None


def run(race: Race, numbers: Sequence[int]) -> dict[str, Any]:
    """`faults` and `seconds` by candidate; and if any were timed, the `final` seconds of the first and the winner."""
    with contextlib.ExitStack() as cleanup:
        track = _Track(race, {number: manifest.unpack(race.kernels[number]) for number in numbers}, cleanup)
        faults = track.faults()
        if track.device.emulated or not (right := [number for number in numbers if number not in faults]):
            return {"faults": faults}
        (call, sets), first = track.sets(), right[0]
        seconds = track.time(right, call, sets, race.seconds)
        faster = [number for number in sorted(right, key=seconds.__getitem__) if seconds[number] < seconds[first]]
        winner, final = next((number for number in faster if track.trusted(number, faults)), first), seconds
        if winner != first:  # the least of many noisy times flatters, so the two meet again
            final = track.time([first, winner], call, sets, 2 * race.seconds)
            winner = winner if final[winner] * MARGIN < final[first] else first
        isolation.step(None)
        return {"faults": faults, "seconds": seconds, "winner": winner, "final": (final[first], final[winner])}
