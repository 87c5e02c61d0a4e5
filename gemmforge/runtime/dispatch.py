"""Finds the entry for a call: among those that are prepared, in memory or on disk, or by building it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from gemmforge import registry
from gemmforge.core import planner, pooling
from gemmforge.core.expr import evaluate
from gemmforge.core.kernel import Backend, Kernel
from gemmforge.core.launch import Entry
from gemmforge.core.planner import first_accepted, no_strategy
from gemmforge.core.problem import ALIGNED, NOTHING, UNALIGNED, Facts, Problem, Shape
from gemmforge.core.strategy import Mode, Strategy, Wishes
from gemmforge.device import Device
from gemmforge.errors import Refusal, RequestError
from gemmforge.runtime import cache, first_use, invariance, manifest, surveys, winners

Call = Mapping[str, int]

_lock = threading.RLock()  # over building and loading; finding what is there takes no lock
_built: dict[tuple[Any, ...], Kernel | str] = {}  # a str is the reason for a refusal
_handles: dict[tuple[str, bytes, str], Any] = {}
_on_trial: dict[tuple[str, bytes, str], Any] = {}
_prepared: dict[tuple[Any, ...], list[tuple[int, Kernel]]] = {}  # each kernel with the m that it was chosen for


def remembered(backend: Backend, key: tuple[Any, ...], build: Callable[[], Kernel]) -> Kernel:
    """The kernel, or its refusal raised again, from memory, from disk, or built and stored in both."""
    if (backend, *key) not in _built:
        with _lock:
            if (backend, *key) not in _built:
                _built[backend, *key] = _stored(backend, key, build)
    found = _built[backend, *key]
    if isinstance(found, str):
        raise Refusal(found)
    return found


def _text(backend: Backend, key: tuple[Any, ...]) -> str:
    return repr((cache.generator(), backend.assembler.version, backend.target.name, *key))


def _stored(backend: Backend, key: tuple[Any, ...], build: Callable[[], Kernel]) -> Kernel | str:
    if data := cache.read(text := _text(backend, key)):
        return data.get("refusal") or manifest.unpack(data)
    try:
        kernel = build()
    except Refusal as refusal:
        cache.write(text, {"refusal": str(refusal)})
        return str(refusal)
    cache.write(text, manifest.pack(kernel))
    return kernel


def _shapeless(problem: Problem) -> Problem:
    return attrs.evolve(problem, shape=Shape(0, 0, 0), count=1)


def entry_key(problem: Problem, facts: Facts, strategy: Strategy) -> tuple[Any, ...]:
    """The shape is no part of it, but for remainders that the entry holds as constants."""
    modes = zip(problem.shape, strategy.tile, strategy.remainders, strict=True)
    known = tuple(size % tile for size, tile, mode in modes if mode == Mode.KNOWN)
    return _shapeless(problem), facts, strategy, known


def entry_kernel(backend: Backend, problem: Problem, facts: Facts, strategy: Strategy) -> Kernel:
    """A kernel of one entry."""
    key = entry_key(problem, facts, strategy)
    return remembered(backend, key, lambda: planner.build_entry(backend, problem, facts, strategy))


def _known(backend: Backend, key: tuple[Any, ...]) -> bool:
    return (backend, *key) in _built or bool(cache.read(_text(backend, key)))


def _build_together(backend: Backend, entries: Iterable[tuple[Problem, Facts, Strategy]]) -> None:
    """For `entry_kernel` to find."""
    seen: dict[tuple[Any, ...], tuple[Problem, Facts, Strategy]] = {}

    def missing() -> Iterator[tuple[Any, ...]]:
        for entry in entries:
            if (key := entry_key(*entry)) not in seen and not _known(backend, key):
                seen[key] = entry
                yield key

    def built(outcome: Kernel | Refusal) -> Kernel:
        if isinstance(outcome, Refusal):
            raise outcome
        return outcome

    with _lock:
        found = pooling.outcomes(lambda key: planner.lowered_entry(backend, *seen[key]), missing())
        for key, outcome in found.items():
            _built[backend, *key] = _stored(backend, key, functools.partial(built, outcome))


def total_kernel(backend: Backend, problem: Problem, wishes: Wishes) -> Kernel:
    """A kernel for every call, which the assembler's checkers have passed."""

    def checked(key: tuple[Any, ...], build: Callable[[], Kernel]) -> Kernel:
        def built() -> Kernel:
            first_use.require_no_finding(kernel := build())
            return kernel

        return remembered(backend, (problem, *key), built)

    if not wishes and (winner := winners.find(backend.target.name, problem, backend.target.units, any_chip=True)):
        try:
            return checked((winner.facts, winner.strategy), lambda: _round_winner(backend, problem, winner))
        except Refusal as refusal:
            winner.passed_over(refusal)
    return checked((tuple(sorted(wishes.items())),), lambda: planner.build_kernel(backend, problem, wishes))


def _round_winner(backend: Backend, problem: Problem, winner: winners.Winner) -> Kernel:
    """The entry that was timed, in its place among the planner's own."""
    parts: dict[Facts, Strategy] = {}

    def add(facts: Facts, wishes: Wishes) -> None:
        def buildable(strategy: Strategy) -> Strategy:
            taken = (
                each.tile for other, each in parts.items() if other != ALIGNED and other.ordinary == facts.ordinary
            )
            if facts != ALIGNED and strategy.tile in taken:
                raise Refusal("its functions would have the names of the winner's")
            return entry_kernel(backend, problem, facts, strategy).entries[0].strategy

        if facts not in parts:
            parts[facts] = planner.first_built(backend, problem, facts, wishes, buildable)

    add(winner.facts, winner.wishes)
    for facts in (ALIGNED, UNALIGNED, NOTHING):
        add(facts, {})
    order = sorted(parts.items(), key=lambda part: (not part[0].ordinary, part[0] != ALIGNED))
    return planner.build_entries(backend, problem, order)


def _serving(kernel: Kernel, call: Call) -> Entry | None:
    return next((entry for entry in kernel.entries if evaluate(entry.condition, call)), None)


def _rank(device: Device, problem: Problem, call: Call, wishes: Wishes) -> tuple[Facts, planner.Ranking]:
    facts = Facts.of(problem, call) if call["k"] else NOTHING
    asked = (registry.backend(device.arch), problem, facts, wishes, device.units)
    invariant = problem.batch_invariant and call["k"]
    return facts, invariance.rank(*asked, entry_kernel) if invariant else planner.rank(*asked, surveys.survey)


def serving(
    backend: Backend, problem: Problem, facts: Facts, ranking: planner.Ranking, call: Call
) -> Iterator[Strategy]:
    """The ranked strategies whose edge strategies take this call, best first."""
    shapeless = _shapeless(problem)
    return (each for each, _ in ranking if evaluate(planner.requirement(backend, shapeless, facts, each), call))


def _attempts(
    device: Device, problem: Problem, call: Call, wishes: Wishes, wanted: Callable[[Strategy], bool]
) -> tuple[Facts, planner.Ranking, Iterator[Strategy]]:
    """As `_rank`, and the wanted strategies to build in turn for this call."""
    facts, ranking = _rank(device, problem, call, wishes)
    served = serving(registry.backend(device.arch), problem, facts, ranking, call)
    return facts, ranking, planner.attempts(filter(wanted, served))


def _build_best(
    device: Device, problem: Problem, call: Call, wishes: Wishes, wanted: Callable[[Strategy], bool] = lambda _: True
) -> Kernel:
    facts, ranking, strategies = _attempts(device, problem, call, wishes, wanted)
    backend = registry.backend(device.arch)

    def ahead(batch: list[Strategy]) -> None:
        if not _known(backend, entry_key(problem, facts, batch[0])):  # or an earlier build has been this way
            _build_together(backend, ((problem, facts, each) for each in batch))

    def failure(reasons: list[str]) -> Refusal:
        if reasons or not any(ranking):
            return no_strategy(backend, problem, reasons or list(ranking.refusals.values()))
        limits = "a limit of one launch, or its sizes and strides do not suit the strategy"
        return Refusal(f"no strategy takes this call of {problem.shape} on {backend.target.name}: it is past {limits}")

    build = functools.partial(entry_kernel, backend, problem, facts)
    return first_accepted(pooling.foreseen(backend, strategies, ahead), build, failure)


def _winner(device: Device, problem: Problem, call: Call) -> winners.Winner | None:
    """The tuning file's, if this call is aligned as the timed one was. An emulator stands for any chip of its kind."""
    winner = winners.find(registry.backend(device.arch).target.name, problem, device.units, device.emulated)
    return winner if winner and winner.facts == Facts.of(problem, call) else None


def _build_winner(device: Device, problem: Problem, call: Call) -> Kernel | None:
    if winner := _winner(device, problem, call):
        try:
            return _build_best(device, problem, call, winner.wishes)
        except Refusal as refusal:
            winner.passed_over(refusal)
    return None


def _weights_key(device: Device, problem: Problem, call: Call) -> tuple[Any, ...]:
    return device.name, attrs.evolve(problem, shape=problem.shape._replace(m=0)), call["b"], call["ldb"]


def _for_fewer_rows(strategy: Strategy) -> bool:
    return strategy.remainders[0] not in (Mode.IGNORE, Mode.KNOWN)


def build_ahead(device: Device, calls: Sequence[tuple[Problem, Call]]) -> None:
    """What `prepare` would build for these calls, side by side: the first choices, then the next of those refused."""
    backend = registry.backend(device.arch)

    def tries(problem: Problem, call: Call) -> Iterator[tuple[Problem, Facts, Strategy]]:
        facts, _, strategies = _attempts(device, problem, call, {}, _for_fewer_rows)
        for strategy in strategies:
            yield problem, facts, strategy
            with contextlib.suppress(Refusal):
                entry_kernel(backend, problem, facts, strategy)
                return

    def next_round() -> Iterator[tuple[Problem, Facts, Strategy]]:
        for _ in range(len(pending)):
            if entry := next(each := pending.pop(0), None):
                pending.append(each)
                yield entry

    pending = [tries(*each) for each in calls if pooling.pays(backend)]
    while pending:
        _build_together(backend, next_round())


def prepare(device: Device, problem: Problem, call: Call) -> None:
    """Builds and loads this call's entry, for `choose` to pick from in calls with such a B and no more rows."""
    kernel = _build_best(device, problem, call, {}, _for_fewer_rows)
    handle(device, kernel)
    for m, n, k in winners.shapes(kernel.arch):
        if m <= call["m"] and (n, k) == problem.shape[1:]:
            fewer = attrs.evolve(problem, shape=Shape(m, n, k))
            if tuned := _build_winner(device, fewer, {**call, "m": m}):
                handle(device, tuned)
    with _lock:
        key = _weights_key(device, problem, call)
        others = [item for item in _prepared.get(key, []) if item[0] != call["m"] or item[1] is not kernel]
        _prepared[key] = sorted([*others, (call["m"], kernel)], key=lambda item: item[0])


def _choose_prepared(device: Device, problem: Problem, call: Call) -> Kernel | None:
    ready = _prepared.get(_weights_key(device, problem, call), []) if _prepared else []
    if not ready or call["m"] > ready[-1][0]:
        return None
    facts, ranking = _rank(device, problem, call, {})
    places = {candidate.strategy: place for place, candidate in enumerate(ranking)}

    def demerit(item: tuple[int, Kernel]) -> tuple[bool, int, bool, int]:
        m, (entry,) = item[0], item[1].entries
        return entry.facts != facts, places.get(entry.strategy, len(places)), m < call["m"], abs(m - call["m"])

    return next((kernel for _, kernel in sorted(ready, key=demerit) if _serving(kernel, call)), None)


def choose(device: Device, problem: Problem, call: Call, wishes: Wishes, kernel: Kernel | None) -> tuple[Kernel, Entry]:
    """The call's entry, in `kernel` if one is given. Only the alignment of the call's addresses matters."""
    if kernel and problem.batch_invariant and not kernel.problem.batch_invariant:
        raise RequestError("a generated kernel's entries sum in different orders: for batch_invariant, call matmul")
    if kernel is None and not wishes:
        kernel = _build_winner(device, problem, call) or _choose_prepared(device, problem, call)
    kernel = kernel or _build_best(device, problem, call, wishes)
    if entry := _serving(kernel, call):
        return kernel, entry
    raise RequestError(f"this kernel has no entry for {problem.shape} with {Facts.of(problem, call)}")


def handle(device: Device, kernel: Kernel, check: bool = True) -> Any:
    """Loads a kernel once. On a chip whose target has only been emulated, it has to pass a check first."""
    key = (device.name, kernel.module.binary, kernel.module.assembly)
    if key in _handles:
        return _handles[key]
    with _lock:
        if key in _on_trial:  # by this thread, since it holds the lock
            return _on_trial[key]
        if key not in _handles:
            _on_trial[key] = loaded = device.load(kernel.module)
            try:
                if check and not device.emulated and registry.target(kernel.arch).evidence != "run":
                    first_use.check(device, kernel)
            finally:
                del _on_trial[key]
            _handles[key] = loaded
    return _handles[key]
