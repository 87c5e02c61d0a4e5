"""The jobs of a tuning run: kernels are built on every core, and problems are timed one at a time on each machine."""

import contextlib
import datetime
import fcntl
import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np

from gemmforge import isolation, registry
from gemmforge.core import planner
from gemmforge.core.problem import Facts, Problem
from gemmforge.errors import DeviceError, Refusal, RequestError, Unavailable
from gemmforge.jobs import Runner
from gemmforge.library import build as library
from gemmforge.library.family import Build
from gemmforge.runtime import cache, dispatch, stating, winners
from gemmforge.tuning import race


class Chip(NamedTuple):
    device: str
    arch: str
    units: int
    identity: str
    emulated: bool


def chip(name: str | None) -> Chip:
    device = registry.device(name)
    return Chip(device.name, registry.target(device.arch).name, device.units, device.identity, device.emulated)


def build_candidate(build: Build) -> dict[str, Any]:
    """A job. Its kernel stays in the cache for `matmul`."""
    backend = registry.backend(build.arch)
    return library.outcome(lambda: dispatch.entry_kernel(backend, build.problem, build.facts, build.strategy))


class _Field:
    """A problem's candidates, in the order in which `matmul` would try them."""

    def __init__(self, on: Chip, problem: Problem) -> None:
        self.backend, self.problem = registry.backend(on.arch), problem
        call = winners.timed_call(problem) | {"units": on.units}
        self.facts = Facts.of(problem, call)
        self.refusals: list[str] = []
        try:
            self.ranking = planner.rank(self.backend, problem, self.facts, None, on.units)
        except Refusal as refusal:
            self.ranking, self.refusals = planner.Ranking((), np.empty(0), {}), [str(refusal)]
        self.untried = dispatch.serving(self.backend, problem, self.facts, self.ranking, call)
        self.kernels: dict[str, dict[str, Any]] = {}  # by the key of its build
        self.findings: dict[str, str] = {}

    def wanted(self, count: int) -> dict[str, Build]:
        """What to build next, in order to have this many."""
        lacking = count - len(self.kernels) if len(self.refusals) < count + planner.MAX_ATTEMPTS else 0
        parts = [(self.problem, self.facts, strategy) for strategy in islice(self.untried, lacking)]
        chip = self.backend.target.name, self.backend.assembler.version
        return {repr((chip, dispatch.entry_key(*part))): Build(chip[0], *part) for part in parts}

    def learn(self, key: str, build: Build, data: dict[str, Any]) -> None:
        if "refusal" not in data:
            self.kernels[key] = data
            return
        self.refusals.append(data["refusal"])
        if data.get("finding"):
            self.findings[str(build.strategy)] = data["refusal"]

    def refusal(self) -> str:
        reasons = self.refusals or list(self.ranking.refusals.values())
        return str(planner.no_strategy(self.backend, self.problem, reasons))


def _build(fields: Sequence[_Field], count: int, runner: Runner) -> None:
    title = "kernels"
    while any((wanted := {field: field.wanted(count) for field in fields}).values()):
        jobs = {key: build for builds in wanted.values() for key, build in builds.items()}
        built = runner.run(
            title,
            build_candidate,
            jobs,
            sound=lambda data: "died" not in data,
            died=lambda _, error: {"refusal": str(error), "died": True},
        )
        for field, builds in wanted.items():
            for key, build in builds.items():
                field.learn(key, build, built[key])
        title = "kernels in place of others"


@contextlib.contextmanager
def _turn() -> Iterator[None]:
    """One lock for a machine's users and chips: two names may mean one chip, and all share the host and its clock."""
    path = Path(tempfile.gettempdir(), "gemmforge-timing.lock")
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o644)
    with path.open("r+b" if os.access(path, os.W_OK) else "rb") as lock:  # NFS locks only what is open for writing
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def time_problem(job: tuple[Chip, race.Race]) -> dict[str, Any]:
    """A job. A candidate that hangs or brings the device down is named, and the rest start again without it."""
    on, each = job
    faults, found = dict[int, str](), dict[str, Any]()
    with (
        contextlib.nullcontext() if on.emulated else _turn(),
        isolation.Child() if registry.is_installed() else isolation.InProcess() as child,
    ):
        if (here := child.call(chip, on.device)) != on:
            raise Unavailable(f"{on.device} is {on.identity} on one worker and {here.identity} on another")
        while not found and (numbers := [number for number in range(len(each.kernels)) if number not in faults]):
            try:
                found = child.call(race.run, each, numbers)
            except (isolation.Stopped, DeviceError, MemoryError) as error:
                if child.doing is None:
                    return {"error": str(error) or "the host is out of memory"}
                faults[child.doing] = str(error)
                child.stop()
    return _outcome(each, found, faults | found.get("faults", {}))


def _outcome(each: race.Race, found: dict[str, Any], faults: dict[int, str]) -> dict[str, Any]:
    strategies = [kernel["entries"][0]["strategy"] for kernel in each.kernels]
    times = {number: round(seconds * 1e6, 2) for number, seconds in found.get("seconds", {}).items()}
    outcome: dict[str, Any] = {
        "candidates": [
            {"strategy": strategy, "microseconds": times.get(number), "fault": faults.get(number)}
            for number, strategy in enumerate(strategies)
        ],
    }
    if "winner" in found:
        first, best = found["final"]
        outcome |= {"winner": strategies[found["winner"]], "microseconds": round(best * 1e6, 2)}
        outcome |= {"untuned_speed": None if 0 in faults else round(best / first, 3)}
        outcome |= {"measured": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")}
    return outcome


def as_multiplied(on: Chip, problem: Problem, with_c: bool) -> list[Problem]:
    """In the types to which `matmul` converts; and again, if it reads a one-wide matrix the other way."""
    if 0 in problem.shape:
        raise RequestError(f"{problem.shape} has no products to time")
    if not winners.tunable(problem):
        raise RequestError("tune takes no sums of operands: the planner chooses for those")
    if problem.epilogue.gated and (scaling := problem.scaling[1]) and problem.shape.n % (scaling.block[0] or 1):
        raise RequestError(f"a gate's halves of {problem.shape.n} columns are not whole blocks of B's scales")
    a, b = (not any(problem.scaling) and registry.target(on.arch).operand_types(problem)) or (problem.a, problem.b)
    letters, sizes = "", problem.shape._asdict()
    for name, letter, usual in zip("abd", problem.layout, "rcr", strict=True):
        rows, columns = (sizes[each] for each in problem.dimensions(name))
        letters += (
            letter if columns > 1 or problem.dtype(name).packing > 1 else "rc"[letter == "r"] if rows > 1 else usual
        )
    letters = f"r{letters[1]}r" if problem.batching.groups else letters
    c = (problem.c or stating.addend_type(problem)) if with_c and not problem.epilogue.gated else None
    return [attrs.evolve(problem, a=a, b=b, c=c, layout=layout) for layout in (problem.layout, letters)]


def tune(
    on: Chip, problems: Sequence[Problem], count: int, seconds: float, file: Path, runner: Runner
) -> dict[Problem, dict[str, Any]]:
    """Each problem's outcome, or its `error`. A winner goes into the file as soon as it is known."""
    fields = [_Field(on, problem) for problem in problems]
    _build(fields, count, runner)
    keys = {field: cache.digest(repr((on, field.problem, seconds, *field.kernels)).encode()) for field in fields}
    jobs = {
        keys[field]: (on, race.Race(on.device, field.problem, list(field.kernels.values()), seconds))
        for field in fields
        if field.kernels
    }

    def keep(key: str, outcome: dict[str, Any]) -> None:
        if "winner" in outcome:
            notes = {name: outcome[name] for name in ("microseconds", "untuned_speed", "measured")}
            notes |= {"device": on.identity}
            winners.append(file, winners.line(jobs[key][1].problem, on.arch, on.units, outcome["winner"], notes))

    found = runner.run(
        "problems",
        time_problem,
        jobs,
        keep=False,
        sound=lambda outcome: "error" not in outcome,
        died=lambda _, error: {"error": str(error)},
        arrived=keep,
        alone=not on.emulated,
    )
    outcomes = {}
    for field in fields:
        outcome = found.get(keys[field]) or {"error": field.refusal()}
        rejected = [{"strategy": x, "microseconds": None, "fault": fault} for x, fault in field.findings.items()]
        outcomes[field.problem] = outcome | {"candidates": outcome.get("candidates", []) + rejected}
    return outcomes
