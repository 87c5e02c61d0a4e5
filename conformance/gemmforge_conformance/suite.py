"""Crosses the kernels under test with the kinds of case, and runs one such check."""

import contextlib
import copy
import functools
import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

import gemmforge
from gemmforge import isolation, registry, verify
from gemmforge.core.kernel import Kernel, Module
from gemmforge.core.launch import BoundLaunch
from gemmforge.core.problem import Shape
from gemmforge.device import Device
from gemmforge.errors import CheckFailed, RequestError, Unavailable
from gemmforge.runtime import dispatch, options
from gemmforge.verify import Case
from gemmforge_conformance import chance, faults, gaps, memory, standalone
from gemmforge_conformance.plugin import Selection
from gemmforge_conformance.subjects import Declined, Subject, subjects

_SYNCHRONIZING = ("wait", "barrier", "nop")
MAX_RANDOM = 10_000_000
CHIP_SECONDS = 120.0  # for one product and its reference, unless the selection has a timeout


class Focus(NamedTuple):
    """Narrows a check to one of its products, at another shape."""

    number: int = 0  # counted from 1; 0 for all
    shape: Shape | None = None
    timeout: float = 0

    @classmethod
    def of(cls, selection: Selection) -> "Focus":
        if not 0 <= selection.timeout <= 1e6:
            raise RequestError(f"a timeout of {selection.timeout:g} s is not from 0 to a million")
        if not selection.product:
            return cls(timeout=selection.timeout)
        number, _, shape = selection.product.strip().partition(":")
        if not re.fullmatch("[0-9]{1,18}", number) or not int(number) or not shape:
            raise RequestError(f"product {selection.product!r} is not NUMBER:MxNxK, such as 2:17x3x40")
        return cls(int(number), options.parse_shape(shape), selection.timeout)


class Product(NamedTuple):
    number: int  # within its check; 0 if it cannot be run alone
    shape: Shape
    text: str


class ProductFailed(CheckFailed):
    """Its cause is the wrong result, or the driver's error."""

    product: Product


class Check(NamedTuple):
    group: str  # device and kernel
    kind: str
    trial: "_Trial"

    def run(self, focus: Focus | None = None, right: list[Case] | None = None) -> None:
        """Adds each product that passes to `right`."""
        focus = focus or Focus.of(self.trial.selection)
        trial = attrs.evolve(self.trial, focus=focus, right=[] if right is None else right)
        if self.kind in standalone.CHECKS:
            standalone.CHECKS[self.kind](trial.device, trial.selection)
        else:
            getattr(trial, self.kind.replace("-", "_"), functools.partial(trial.fault, self.kind))()

    @property
    def name(self) -> str:
        return f"{self.group}/{self.kind}"


@attrs.frozen
class _Trial:
    """One kernel on one device. Each public method is a kind of check."""

    device: Device
    subject: Subject
    selection: Selection
    focus: Focus = Focus()
    right: list[Case] = attrs.field(factory=list)

    @property
    def kernel(self) -> Kernel:
        return self.subject.kernel(self.device)

    def _draw(self, kind: str) -> random.Random:
        return random.Random(f"{self.selection.seed} {self.subject.name} {kind}")

    def _cases(self, kind: str) -> list[Case]:
        """For each entry. They depend on the seed and the names alone, so one check can be run again by itself."""
        kernel, make, draw = self.kernel, (faults.USUAL | faults.SLOW | faults.SPECIAL)[kind], self._draw(kind)
        full, walking = self.selection.full, "few-units" in self.subject.also and self.subject.required
        at = (faults.Setting(kernel.problem, each, self.device, full, draw, walking) for each in kernel.entries)
        return list(dict.fromkeys(case for setting in at for case in make(setting)))

    def _check(
        self, case: Case, device: Device, multiply: verify.Multiply | None = None, number: int = 0
    ) -> verify.Outcome:
        kernel, product = self.kernel, Product(number, case.shape, f"{device.name}, {case}")
        limit = self.focus.timeout or (isolation.PATIENCE if device.emulated else CHIP_SECONDS)

        def run() -> verify.Outcome:
            isolation.step(product, limit)
            dispatch.handle(device, kernel, check=False)  # the check before first use would fail in this one's place
            return _at_once(case, device, multiply or gemmforge.Kernel(kernel))

        try:
            outcome = run() if device.emulated else memory.with_room(case, run)
        except gemmforge.Error as error:
            about = "".join(f"\n{entry.name} entry: {entry.strategy}" for entry in kernel.entries) + self.subject.origin
            failure = ProductFailed(f"{product.text}: " * (product.text not in str(error)) + f"{error}{about}")
            failure.product = product
            raise failure from error
        finally:
            isolation.step(None)
        self.right.append(case)
        return outcome

    def _each(self, cases: Sequence[Case], device: Device, multiply: verify.Multiply | None = None) -> None:
        wanted, shape, _ = self.focus
        if wanted > len(cases):
            raise RequestError(f"this check has no product {wanted}, but {len(cases)}")
        if shape is None:
            for number, case in enumerate(cases, 1):
                self._check(case, device, multiply, number)
            return
        case = cases[wanted - 1]
        if shape != case.shape:
            case = attrs.evolve(case, shape=shape)
            if len(self.kernel.entries) == 1:
                case = attrs.evolve(case, shape=case.fitted(self.kernel.entries[0]).shape)
        self._check(case, device, multiply, wanted)

    def fault(self, kind: str) -> None:
        device = self.device
        if kind == "grid-limits" and device.emulated:
            device = _with(device, units=256)  # an emulator runs the resident workgroups together
        elif kind.endswith("few-units"):
            device = _with(device, units=2 * max(math.prod(entry.strategy.cluster) for entry in self.kernel.entries))
        self._each(self._cases(kind), device)

    def checkers(self) -> None:
        if findings := registry.backend(self.device.arch).assembler.check(self.kernel.module):
            raise CheckFailed("\n".join(findings[:10]) + self.subject.origin)

    def lazy(self) -> None:
        """`matmul` reaches the entry by itself, from the arrays and a strategy."""
        multiply = functools.partial(_unchecked, strategy=self.kernel.entries[0].strategy)
        self._each(self._cases("k-tail")[:1], self.device, multiply)

    def planned(self) -> None:
        """`matmul` with nothing but its arrays."""
        problem, more = attrs.evolve(self.kernel.problem, c=None), self.selection.full or not self.device.emulated
        shapes = [(67, 35, 129), (5, 6, 0), (0, 6, 7), *[(1, 1, 1), (1, 1000, 520), (520, 264, 72)] * more]
        if not problem.plain:  # each takes another kernel
            shapes = self._draw("planned").sample([(35, 128, 139), (1, 128, 264)], 1 + self.selection.full)
        cases = [Case(problem, shape, seed=self.selection.seed).tempered() for shape in shapes]
        self._each(cases, self.device, gemmforge.matmul if self.subject.whole else _unchecked)

    def replays(self) -> None:
        """Another call runs between each two launches, as from a second stream; then all run again, as in a graph."""
        other, kernel, queue = self._cases("beta-zero")[0], gemmforge.Kernel(self.kernel), list[Any]()

        def multiply(*operands: Any, device: Device, **keywords: Any) -> Any:
            def launch(*arguments: Any) -> None:
                if queue:
                    verify.check(other, self.device, kernel)
                queue.append(arguments)
                device.launch(*arguments)

            def download(*arguments: Any) -> None:
                while queue:
                    self.device.launch(*queue.pop(0))
                device.download(*arguments)

            return kernel(*operands, device=_with(device, launch=launch, download=download), **keywords)

        case = self._cases("parts" if self.subject.wishes[0] else "edges")[0]
        self._each([attrs.evolve(case, c=case.c or case.d)], self.device, multiply)

    def emulator_agrees(self) -> None:
        """Bit for bit, on exact cases."""
        emulator = registry.device(f"emulator:{self.device.arch}")
        draw = self._draw("emulator-agrees")
        kind = draw.choice(("edges", "nan-leak", "k-tail", "alignment", "beta-zero", "strides"))
        case = draw.choice(self._cases(kind))
        if self._check(case, self.device).bits != self._check(case, emulator).bits:
            raise CheckFailed(f"{self.device.name} and {emulator.name} give different bits for {case}")

    def mutants(self) -> None:
        """The aligned entry without its waits, its barriers or its hazard padding does not pass."""
        kernel, case = self.kernel, self._cases("edges")[0]
        check, functions = registry.backend(self.device.arch).assembler.check, kernel.entries[0].launches
        mutate = getattr(self.device, "mutants", _text_mutants)
        mutants = dict(mutate(kernel.module, [launch.function for launch in functions]))
        for lacking, module in mutants.items():
            with contextlib.suppress(CheckFailed):
                if not check(module):
                    verify.check(case, self.device, gemmforge.Kernel(attrs.evolve(kernel, module=module)))
                    raise AssertionError(f"nothing objects when the {lacking} are dropped")
        if not mutants:
            raise Declined(f"no instruction's name holds any of {_SYNCHRONIZING}")


def _text_mutants(module: Module, functions: list[str]) -> Iterator[tuple[str, Module]]:
    """What each lacks, and the mutant. An emulator that runs the binary has a method `mutants` in place of this."""
    for word in _SYNCHRONIZING:
        text, dropped = re.subn(rf"^[ \t]*(@\S+ )?\w[\w.:]*{word}.*$", "", module.assembly, flags=re.M)
        if dropped:
            yield f"{dropped} instructions with {word!r}", attrs.evolve(module, assembly=text)


def _with(device: Device, **changes: Any) -> Device:
    twin = copy.copy(device)
    vars(twin).update(changes)
    return twin


def _unchecked(*operands: Any, device: Device, **keywords: Any) -> Any:
    """`matmul` without the check before first use, which an emulator is spared."""
    return gemmforge.matmul(*operands, device=_with(device, emulated=True), **keywords)


def _at_once(case: Case, device: Device, multiply: verify.Multiply) -> verify.Outcome:
    """A batch or a list has to be one product: no function is launched twice in the last run."""
    launched: Counter[str] = Counter()

    def counted(*operands: Any, device: Device, **keywords: Any) -> Any:
        def launch(handle: Any, bound: BoundLaunch, stream: int = 0) -> None:
            launched[bound.launch.function] += 1
            device.launch(handle, bound, stream)

        launched.clear()
        return multiply(*operands, device=_with(device, launch=launch), **keywords)

    outcome = verify.check(case, device, counted if case.batch else multiply)
    if max(launched.values(), default=0) > 1:
        raise CheckFailed(f"its matrices were launched one by one: {dict(launched)}")
    return outcome


def _has_emulator(arch: str) -> bool:
    try:
        return registry.device(f"emulator:{arch}").emulated
    except Unavailable:
        return False


def checks(device: Device, subject: Subject, selection: Selection) -> list[Check]:
    trial = _Trial(_with(device, **memory.recycling(device)), subject, selection)
    group = f"{device.name}/{subject.name}"
    usual = ["checkers", *faults.USUAL]
    if selection.full or not device.emulated:
        usual += faults.SLOW
    if not device.emulated:
        usual += ["filling", *["emulator-agrees"] * (subject.repeatable and _has_emulator(device.arch))]
    if subject.combination:  # each of its choices meets these dear kinds in a kernel of its own
        usual = [kind for kind in usual if kind not in ("offsets", "emulator-agrees")]
    return [Check(group, kind, trial) for kind in dict.fromkeys((*(subject.only or usual), *subject.also))]


def select(selection: Selection) -> list[Check]:
    """A shard takes whole kernels."""
    share = selection.share()
    if not 0 <= selection.random <= MAX_RANDOM:
        raise RequestError(f"the number of random cases is from 1 to {MAX_RANDOM}, not {selection.random}")
    devices = selection.open()

    def own(device: Device) -> Iterator[Subject]:
        if selection.random:
            return chance.subjects(device, -(-selection.random // len(devices)), selection.seed)
        return subjects(device, selection.full, selection.seed)

    groups = [checks(device, subject, selection) for device in devices for subject in own(device)]
    matching = [[check for check in group if gaps.holds(check.name, selection.case)] for group in groups]
    if groups and not any(matching):
        kinds = ", ".join(dict.fromkeys(check.kind for group in groups for check in group))
        example = groups[0][0].name
        raise RequestError(f"no case's name holds {selection.case!r}; names look like {example}, and end in {kinds}")
    return [check for group in list(filter(None, matching))[share] for check in group]
