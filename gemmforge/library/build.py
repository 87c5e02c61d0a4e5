"""From a workload to a library: sorts its calls into families, builds their kernels, and names what is not served."""

import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.kernel import Kernel
from gemmforge.core.problem import NOTHING, Problem
from gemmforge.core.strategy import Strategy
from gemmforge.errors import CheckFailed, Refusal, RequestError, Unavailable
from gemmforge.jobs import Runner
from gemmforge.library.family import Build, Family
from gemmforge.library.kinds import Kind, Settings, Use
from gemmforge.runtime import dispatch, first_use, manifest
from gemmforge.workloads import Call, Remark, Workload


@attrs.frozen
class Library:
    arch: str
    workload: Workload
    kinds: dict[Call, Kind]  # of the calls that it serves
    completed: dict[Call, Call]  # those calls, as they are served
    families: dict[Problem, Family]
    unserved: list[Remark]
    partly_served: list[Remark]

    @functools.cached_property
    def kernels(self) -> list[Kernel]:
        return [family.built[build] for family in self.families.values() for build in family.chosen]

    def first(self, family: Family) -> int:
        """Where the family's kernels start in `kernels`."""
        earlier = list(self.families)[: list(self.families).index(family.problem)]
        return sum(len(self.families[problem].chosen) for problem in earlier)


def build_kernel(build: Build) -> dict[str, Any]:
    """A job."""
    backend = registry.backend(build.arch)

    def buildable(strategy: Strategy) -> Strategy:
        return dispatch.entry_kernel(backend, build.problem, NOTHING, strategy).entries[0].strategy

    def built() -> Kernel:
        compact = planner.first_built(backend, build.problem, NOTHING, {}, buildable)
        return planner.build_entries(backend, build.problem, [(build.facts, build.strategy), (NOTHING, compact)])

    return outcome(built)


def outcome(build: Callable[[], Kernel]) -> dict[str, Any]:
    """As a job's result: the checked kernel, or else the `refusal`, which may be a checker's `finding`."""
    try:
        first_use.require_no_finding(kernel := build())
    except Unavailable:  # which says nothing of this kernel, and must not be remembered
        raise
    except RequestError as refusal:
        return {"refusal": str(refusal)}
    except CheckFailed as finding:
        return {"refusal": str(finding), "finding": True}
    return manifest.pack(kernel)


def _build_families(
    families: dict[Problem, Family], tolerance: float, runner: Runner, refuse: Callable[[Problem, Exception], None]
) -> None:
    """A refusal changes the choice, so this goes on until all that is chosen has been built."""
    for attempt in range(planner.MAX_ATTEMPTS + 1):
        wanted: dict[str, tuple[Family, Build]] = {}
        for family in list(families.values()):
            try:
                builds = family.choose(tolerance, only_built=attempt == planner.MAX_ATTEMPTS)
            except Refusal as refusal:
                refuse(families.pop(family.problem).problem, refusal)
            else:
                wanted |= {repr((family.backend.assembler.version, build)): (family, build) for build in builds}
        if not wanted:
            return
        jobs = {key: build for key, (_, build) in wanted.items()}
        for key, data in runner.run("kernels" + " in place of others" * bool(attempt), build_kernel, jobs).items():
            if data.get("finding"):
                warnings.warn(f"{data['refusal']}; another takes its place", RuntimeWarning, stacklevel=1)
            family, build = wanted[key]
            family.learn(build, data.get("refusal") or manifest.unpack(data))


def build(arch: str, workload: Workload, settings: Settings, runner: Runner) -> Library:
    """Every call is served, or has a remark, which also goes to the workload's `tell`."""
    backend, kinds, causes = registry.backend(arch), dict[Call, Kind](), dict[Call, Exception]()
    weights: dict[Problem, Counter[Use]] = defaultdict(Counter)
    completed = {call: settings.completed(call, backend.target) for call in workload.calls}
    for call, tally in workload.calls.items():
        try:
            kind = settings.kind(completed[call])
            weights[kind.problem][kind.use(completed[call])] += tally.calls * call.batch // completed[call].batch
            kinds[call] = kind
        except RequestError as error:
            causes[call] = error

    def refuse(problem: Problem, error: Exception) -> None:
        causes.update({call: error for call, kind in kinds.items() if kind.problem == problem})

    families = {}
    for problem, uses in weights.items():
        try:
            families[problem] = Family(backend, problem, uses, settings.wishes)
        except RequestError as error:
            refuse(problem, error)
    _build_families(families, settings.tolerance, runner, refuse)

    def remarks(texts: Iterable[tuple[Call, str]]) -> list[Remark]:
        found = sorted(Remark(*workload.calls[call].first, f"{call} {text}") for call, text in texts)
        for remark in found:
            workload.tell(remark)
        return found

    kinds = {call: kind for call, kind in kinds.items() if call not in causes}
    unserved = remarks((call, f"is not served: {cause}") for call, cause in causes.items())
    partly = remarks((x, f"is served without {'; without '.join(y)}") for x in kinds if (y := completed[x].without))
    return Library(backend.target.name, workload, kinds, completed, families, unserved, partly)
