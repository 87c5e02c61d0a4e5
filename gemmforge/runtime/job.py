"""From stacks of matrices that a kernel can read, to a job: an entry and the numbers to launch it with."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from gemmforge import registry
from gemmforge.core.expr import evaluate
from gemmforge.core.kernel import Kernel
from gemmforge.core.launch import BoundLaunch, Entry
from gemmforge.core.problem import MAX_DIMENSIONS, MAX_PITCH, MAX_SIZE, MAX_STRIDE, Problem, Shape
from gemmforge.core.scaling import WHOLE
from gemmforge.core.splitting import MAX_ITEMS
from gemmforge.device import MOVING, PERIOD, Device, Prepared
from gemmforge.errors import Refusal, RequestError
from gemmforge.runtime import dispatch, parts
from gemmforge.runtime.reading import Dimension, Reading, Views, merge
from gemmforge.runtime.request import inputs, shown

_ABSENT = {"c": 0, "bias": 0, "workspace": 0}
USUAL = MOVING.index("beta") + 1  # so many of MOVING every call has
_TILE = 32  # every target has a tile with sides of this or more, for any strides


@attrs.frozen
class Job:
    """Serves all operands that have the same shapes, strides, types and addresses modulo 16."""

    kernel: Kernel
    entry: Entry
    handle: Any  # of the kernel's module on the device
    call: Mapping[str, int]  # all but the addresses, alpha and beta
    workspace: int  # bytes
    loops: Sequence[Dimension]  # of the batch, beyond those of one launch
    _packed: dict[tuple[int, ...], list[Prepared]] = attrs.field(init=False, factory=dict, eq=False, repr=False)

    @classmethod
    def of(cls, device: Device, kernel: Kernel, call: Mapping[str, int]) -> "Job":
        """For a kernel that needs no choosing: one entry, whose condition and workspace depend on no address."""
        (entry,), call = kernel.entries, {"units": device.units, **call}
        return cls(kernel, entry, dispatch.handle(device, kernel), call, int(evaluate(entry.workspace, call)), ())

    def calls(self, addresses: Mapping[str, int], alpha: float, beta: float) -> Iterator[dict[str, Any]]:
        """One for each turn of the loops. `addresses` has each operand's, and the workspace's if there is one."""
        for index in itertools.product(*(range(each.extent) for each in self.loops)):
            call = {**_ABSENT, **addresses, **self.call, "alpha": alpha, "beta": beta}
            for turn, loop in zip(index, self.loops, strict=True):
                call |= {name: call[name] + turn * stride for name, stride in loop.strides.items()}
            yield call

    def launches(self, addresses: Mapping[str, int], alpha: float, beta: float) -> Iterator[BoundLaunch]:
        for call in self.calls(addresses, alpha, beta):
            yield from (bound for launch in self.entry.launches if (bound := launch.bind(call)).grid)

    def run(
        self, device: Device, addresses: Mapping[str, int], alpha: float, beta: float, stream: int
    ) -> list[Prepared]:
        """Queues its launches, which are packed once for all addresses that are alike, and returns the last turn's."""
        names, launches = MOVING[: max(USUAL, max(map(MOVING.index, addresses)) + 1)], []
        for call in self.calls(addresses, alpha, beta):
            residues = tuple([call[name] % PERIOD for name in addresses])
            if residues not in self._packed:
                self._packed[residues] = [device.prepare(self.handle, each, call) for each in self.entry.launches]
            moving, launches = tuple([call.get(name, 0) for name in names]), self._packed[residues]
            for launch in launches:
                launch(moving, stream)
        return launches


def _describe(
    problem: Problem, views: Views, reading: Reading, units: int
) -> tuple[Problem, dict[str, int], dict[str, int]]:
    """The problem with the views' layouts and shape; one product's call without addresses; and stand-ins for those."""
    letters = {name: views[name].best_layout(reading.letters(name, views)) for name in "abd"}
    letters |= {name: reading.letters(name, views)[0] for name in ("a_scale", "b_scale", "d_scale", "b_words")}
    for name, each, rows_first in zip(("a_scale", "b_scale"), problem.scaling, "cr", strict=True):
        if each and each.block[1] == WHOLE and rows_first in reading.letters(name, views):  # a plain vector
            letters[name] = rows_first
    m = views.get("scatter", views["d"].transposed()).shape[-1]
    shape = Shape(m, views["d"].shape[-1], views["a"].shape[-1])
    call = {**shape._asdict(), "units": units, "reads_c": int("c" in views), "ldc": 0}
    for name, view in views.items():
        if leader := reading.leader(name, view):
            call[f"ld{name}"] = pitch = view.readings()[letters[leader]]
            if (apart := view.dtype.bytes(pitch)) > MAX_PITCH:
                raise RequestError(f"rows of {shown(name)} are {apart} bytes apart; the limit is {MAX_PITCH}")
    scaling = tuple(
        each and attrs.evolve(each, layout="r" if letters[f"{name}_scale"] == usual else "c")
        for name, usual, each in zip("ab", "rc", problem.scaling, strict=True)
    )
    read = zip(inputs(views), problem.epilogue.inputs, strict=True)
    varying = tuple(attrs.evolve(each, along=reading.along(name, views[name])) for name, each in read)
    changes: dict[str, Any] = {"scaling": scaling, "epilogue": attrs.evolve(problem.epilogue, inputs=varying)}
    if (output := problem.output) and output.scaling:
        layout: Any = letters["d_scale"]
        changes["output"] = attrs.evolve(output, scaling=attrs.evolve(output.scaling, layout=layout))
    problem = attrs.evolve(problem, layout="".join(letters[name] for name in "abd"), shape=shape, **changes)
    return problem, call, _ABSENT | {name: view.alignment() for name, view in views.items()}


@attrs.frozen
class Order:
    """All that decides a job."""

    problem: Problem
    views: Views
    gaps: Mapping[str, int]
    reading: Reading
    wishes: Mapping[str, Any]
    kernel: Kernel | None

    def job(self, device: Device) -> Job:
        """With as much of the batch in one launch as the target, or the given kernel, takes."""
        if self.problem.batching.pointers:
            raise RequestError("this kernel was generated for lists of matrices of one shape, layout and type")
        dimensions = merge(self.views)
        fitting = [each for each in dimensions if max(each.strides.values()) <= MAX_STRIDE]
        stacks = "stacks" in registry.target(device.arch).operations
        room = self.kernel.problem.batching.dimensions if self.kernel else MAX_DIMENSIONS * stacks
        largest: list[Dimension] = []
        for each in sorted(fitting, key=lambda each: -each.extent):
            if len(largest) < room and each.extent * math.prod(other.extent for other in largest) <= MAX_SIZE:
                largest.append(each)
        launched = [each for each in dimensions if each in largest]
        if self.kernel:
            launched += [Dimension(1, {})] * (room - len(launched))
        try:
            return self.launching(device, launched, [each for each in dimensions if each not in largest])
        except Refusal:
            if not launched or self.wishes or "amax" in self.views:
                raise
        count, (m, n) = math.prod(each.extent for each in launched), self.views["d"].shape[-2:]
        if count * -(-m // _TILE) * -(-n // _TILE) > MAX_ITEMS:
            raise RequestError(f"{count} products are more than the {MAX_ITEMS} tiles of one launch: split the batch")
        return self.launching(device, [], dimensions)  # these types have no kernel for stacks

    def described(
        self, device: Device, launched: Sequence[Dimension]
    ) -> tuple[Problem, dict[str, int], dict[str, int]]:
        """The problem of one launch, its call without addresses, and its call with stand-ins for them."""
        problem, call, stand_ins = _describe(self.problem, self.views, self.reading, device.units)
        batching = attrs.evolve(problem.batching, dimensions=len(launched))
        count = self.views["b"].shape[0] if batching.groups else math.prod(each.extent for each in launched)
        problem = attrs.evolve(problem, batching=batching, count=count)
        call |= self._stacking(problem, launched)
        return problem, call, call | stand_ins

    def launching(self, device: Device, launched: Sequence[Dimension], loops: Sequence[Dimension]) -> Job:
        if loops and "amax" in self.views:
            raise RequestError("amax needs the whole batch in one launch, and this one takes several: split it")
        problem, call, whole = self.described(device, launched)
        try:
            kernel, entry = dispatch.choose(device, problem, whole, self.wishes, self.kernel)
        except Refusal:
            # A single row or column can be read either way, and a forced strategy may suit only the other.
            for name, letter in zip("ab", problem.layout, strict=False):
                if self.wishes and (other := "".join(self.reading.letters(name, self.views)).replace(letter, "")):
                    reading = self.reading._replace(layouts={**self.reading.layouts, name: other})
                    with contextlib.suppress(Refusal):
                        return attrs.evolve(self, reading=reading).launching(device, launched, loops)
            raise
        workspace = int(evaluate(entry.workspace, whole))
        return Job(kernel, entry, dispatch.handle(device, kernel), call, workspace, loops)

    def _stacking(self, problem: Problem, launched: Sequence[Dimension]) -> dict[str, int]:
        """The call's extents of the batch or the groups, and its distances between matrices."""
        views, call = self.views, dict.fromkeys(parts.distances(problem), 0)
        call |= {f"batch{number}": each.extent for number, each in enumerate(launched)}
        for name, view in views.items():
            if problem.batching.groups:
                strides = [view.strides[0] if 0 not in view.shape else 0]
            else:
                strides = [each.strides.get(name, 0) for each in launched]
            call |= dict(zip(problem.batching.strides(name), strides, strict=False))
            call |= {f"{name}_gap": self.gaps[name] if 0 not in view.shape else 0} if f"{name}_gap" in call else {}
        for name in parts.distances(problem):
            if call[name] > MAX_STRIDE:
                raise RequestError(f"matrices of {name[0]} are {call[name]} bytes apart; the limit is {MAX_STRIDE}")
        if problem.batching.groups:
            call |= {"groups": problem.count, "a_rows": views["a"].shape[0], "d_rows": views["d"].shape[0]}
        if problem.bias and problem.epilogue.gated:
            call["bias_spacing"] = max(views["bias"].strides[-1] // problem.bias.size, 1)
        return call
