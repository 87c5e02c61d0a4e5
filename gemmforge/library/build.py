"""From a workload to a library: sorts its calls into families, builds their kernels, and names what is not served."""

import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import attrs

from gemmforge import registry
from gemmforge.core import planner, types
from gemmforge.core.kernel import Kernel
from gemmforge.core.problem import NOTHING, Problem, Shape
from gemmforge.core.strategy import Strategy, Wishes
from gemmforge.errors import CheckFailed, Refusal, RequestError
from gemmforge.jobs import Runner
from gemmforge.library.family import Build, Family
from gemmforge.runtime import dispatch, first_use, manifest, options
from gemmforge.workloads import Call, Remark, Workload
from gemmforge.workloads.record import BLOCK_SCALES, MICROSCALED, ZERO_POINTS

_FLIP = str.maketrans("rc", "cr")
_EXCHANGE = str.maketrans("ab", "ba")


class Kind(NamedTuple):
    """Types, layout and bias as the caller states them.

    A kernel's bias runs along n. For one along m, it computes the transposes: D' = B' A'.
    """

    stated: Problem
    swapped: bool

    @property
    def problem(self) -> Problem:
        """Of its kernels."""
        if not self.swapped:
            return self.stated
        stated, (a, b, d) = self.stated, list(self.stated.layout.translate(_FLIP))
        conjugate = options.conjugated(stated.conjugate.translate(_EXCHANGE))
        return attrs.evolve(stated, a=stated.b, b=stated.a, layout=b + a + d, conjugate=conjugate)

    def shape(self, call: Call) -> Shape:
        return Shape(call.n, call.m, call.k) if self.swapped else Shape(call.m, call.n, call.k)

    def __str__(self) -> str:
        stated = self.stated
        words = [stated.a, *[stated.b] * (stated.b != stated.a), stated.d, stated.layout]
        if stated.bias:
            words += ["bias", "nm"[self.swapped], *[stated.bias] * (stated.bias != stated.d)]
        return "_".join(map(str, words)).upper()


@attrs.frozen
class Settings:
    accumulate: str | None = None
    epilogue: str | None = None  # added to the problems that have none
    conjugate: str | None = None
    wishes: Wishes = attrs.Factory(dict)
    tolerance: float = 0.03  # by which the weighted time may exceed that with a kernel for each problem

    def __attrs_post_init__(self) -> None:
        options.conjugated(self.conjugate)  # a wrong option is one error
        if not options.problem("bf16", epilogue=self.epilogue).plain:
            raise RequestError(f"a workload's only epilogue is bias, not {self.epilogue}: generate that kernel alone")

    def kind(self, call: Call) -> Kind:
        lacking = [f"{name} operands" for name in (call.a, call.b) if name in MICROSCALED]
        if lacking := lacking or [each for each in call.extras if each in (BLOCK_SCALES, ZERO_POINTS)]:
            raise Refusal(f"gemmforge has no kernels with {lacking[0]}")
        stated = options.problem(
            (call.a, call.b), call.d, self.accumulate, call.layout, epilogue=self.epilogue, conjugate=self.conjugate
        )
        bias = types.dtype(call.bias_type or call.d) if call.bias else stated.bias
        return Kind(attrs.evolve(stated, c=stated.d, bias=bias), call.bias == "m")


@attrs.frozen
class Library:
    arch: str
    workload: Workload
    kinds: dict[Call, Kind]  # of the calls that it serves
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

    try:
        compact = planner.first_built(backend, build.problem, NOTHING, {}, buildable)
        kernel = planner.build_entries(backend, build.problem, [(build.facts, build.strategy), (NOTHING, compact)])
        first_use.require_no_finding(kernel)
    except Refusal as refusal:
        return {"refusal": str(refusal)}
    except CheckFailed as failure:
        return {"refusal": str(failure), "finding": True}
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
    weights: dict[Problem, Counter[Shape]] = defaultdict(Counter)
    for call, tally in workload.calls.items():
        try:
            kind = settings.kind(call)
            weights[kind.problem][kind.shape(call)] += tally.calls * call.batch
            kinds[call] = kind
        except RequestError as error:
            causes[call] = error

    def refuse(problem: Problem, error: Exception) -> None:
        causes.update({call: error for call, kind in kinds.items() if kind.problem == problem})

    families = {}
    for problem, shapes in weights.items():
        try:
            families[problem] = Family(backend, problem, shapes, settings.wishes)
        except Refusal as error:
            refuse(problem, error)
    _build_families(families, settings.tolerance, runner, refuse)

    def remarks(texts: Iterable[tuple[Call, str]]) -> list[Remark]:
        found = sorted(Remark(*workload.calls[call].first, f"{call} {text}") for call, text in texts)
        for remark in found:
            workload.tell(remark)
        return found

    kinds = {call: kind for call, kind in kinds.items() if call not in causes}
    unserved = remarks((call, f"is not served: {cause}") for call, cause in causes.items())
    partly = remarks((call, f"is served without {' and '.join(call.extras)}") for call in kinds if call.extras)
    return Library(backend.target.name, workload, kinds, families, unserved, partly)
