"""The planner: ranks a target's candidate strategies, and builds the first that nothing refuses."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs
import numpy as np

from gemmforge.core import ir, lanes, roles, skew, splitting, tiling
from gemmforge.core.body import Gemm
from gemmforge.core.cost import CostModel
from gemmforge.core.edges import Choice, choices
from gemmforge.core.expr import Expr, all_of, argument, bounded, wrap
from gemmforge.core.kernel import Backend, Function, Kernel
from gemmforge.core.launch import Entry
from gemmforge.core.problem import ALIGNED, NOTHING, UNALIGNED, Facts, Problem
from gemmforge.core.state import Pass, State
from gemmforge.core.strategy import AUTO, Lowering, Mode, Strategy, Wishes
from gemmforge.errors import Refusal

MAX_ATTEMPTS = 24  # candidates that are built, and refused, before the planner gives up
_LOWERINGS = {Lowering.ROLES: roles.lower, Lowering.SKEWED: skew.lower}
Built = TypeVar("Built")


class Candidate(NamedTuple):
    strategy: Strategy
    seconds: float  # modelled


@attrs.frozen
class Ranking:
    strategies: Sequence[Strategy]
    seconds: np.ndarray  # infinite for those that do not serve the shape
    refusals: Mapping[Strategy, str]

    def __iter__(self) -> Iterator[Candidate]:
        """Best first."""
        order = np.argsort(self.seconds, kind="stable")
        return (Candidate(self.strategies[i], float(self.seconds[i])) for i in order if np.isfinite(self.seconds[i]))

    @property
    def candidates(self) -> list[Candidate]:
        return list(self)


def rank(
    backend: Backend, problem: Problem, facts: Facts, wishes: Wishes | None = None, units: int | None = None
) -> Ranking:
    """The candidates for the problem's shape, on a device with this many compute units."""
    strategies, model, multiples, refusals = _survey(backend, problem.shapeless, facts, tuple((wishes or {}).items()))
    if model is None:
        return Ranking((), np.empty(0), refusals)
    serves = (np.array(problem.shape) % multiples == 0).all(axis=1)
    if not serves.any():
        refusals = dict.fromkeys(strategies, f"it ignores a remainder that {problem.shape} has")
    seconds = model.seconds(problem.shape, units or backend.target.units, problem.count)
    return Ranking(strategies, np.where(serves, seconds, np.inf), refusals)


@functools.lru_cache(maxsize=256)
def _survey(
    backend: Backend, problem: Problem, facts: Facts, wishes: tuple[tuple[str, Any], ...]
) -> tuple[list[Strategy], CostModel | None, np.ndarray, dict[Strategy, str]]:
    viable: dict[Strategy, Sequence[Choice]] = {}
    refusals = {}
    offered = list(backend.strategies(problem, facts, dict(wishes)))
    offered = splitting.variants(backend.target, problem, facts, offered, dict(wishes))
    for strategy in dict.fromkeys(attrs.evolve(each, **dict(wishes)) if wishes else each for each in offered):
        try:
            for a, b, d in _choices(backend, problem, facts, strategy):
                viable[attrs.evolve(strategy, edges=(a.name, b.name, d.name))] = (a, b, d)
        except Refusal as refusal:
            refusals[strategy] = str(refusal)
    multiples = [
        [size if mode == Mode.IGNORE else 1 for size, mode in zip(s.tile, s.remainders, strict=True)] for s in viable
    ]
    model = CostModel(backend.target, problem, list(viable.items())) if viable else None
    return list(viable), model, np.array(multiples), refusals


def _choices(
    backend: Backend, problem: Problem, facts: Facts, strategy: Strategy
) -> list[tuple[Choice, Choice, Choice]]:
    tiling.check(problem, backend.target.atom(strategy.atom), strategy)
    splitting.check(backend.target, problem, strategy)
    return choices(backend.edges, backend.target, problem, facts, strategy)


@functools.lru_cache(maxsize=4096)
def requirement(backend: Backend, problem: Problem, facts: Facts, strategy: Strategy) -> Expr:
    """What a ranked candidate's edge strategies ask of a call. The problem's shape does not matter."""
    state = State(backend.target, problem, facts, strategy)
    Gemm(state, _choices(backend, problem, facts, strategy)[0])
    return all_of(state.ledger.requirements)


def write(backend: Backend, problem: Problem, facts: Facts, strategy: Strategy) -> tuple[Entry, list[ir.Program]]:
    """An entry, as yet without launches, and its programs in the tile IR."""
    state = State(backend.target, problem, facts, strategy)
    if AUTO in strategy.edges:
        strategy = first_built(backend, problem, facts, attrs.asdict(strategy, recurse=False), lambda chosen: chosen)
        return write(backend, problem, facts, strategy)
    gemm = Gemm(state, _choices(backend, problem, facts, strategy)[0])
    _LOWERINGS[strategy.lowering](state, gemm)

    entry = "aligned" if facts == ALIGNED else "unaligned" if facts.ordinary else "general"
    name = f"gemm_{problem.a}_{problem.d}_{problem.layout}_{'x'.join(map(str, strategy.tile))}_{entry}"
    program = functools.partial(ir.Program, target=backend.target, problem=problem, facts=facts, strategy=strategy)
    ledger = state.ledger
    programs = [program(name, grid=gemm.walk.grid, body=state.block, operands=gemm.operands, scratch=ledger.scratch)]
    if ledger.preparations:
        programs.insert(0, program(f"{name}_prepare", **_prepare(state)))
    if gemm.layers:
        after = state.fork()
        gemm.with_epilogue(after, gemm.walk.tile(state.fork(), wrap(0)), gemm.layers.reduce)
        programs.append(program(f"{name}_reduce", grid=gemm.layers.grid, body=after.block))

    def launched(passes: list[Pass]) -> list[ir.Program]:
        return [program(f"{name}_{x.name}", grid=x.grid, body=x.body, threads=lanes.PASS_THREADS) for x in passes]

    programs = [*launched(ledger.before), *programs, *launched(ledger.after)]
    condition = facts.condition(problem) & all_of(dict.fromkeys(state.ledger.requirements))
    return Entry(entry, facts, strategy, condition, state.ledger.workspace, (), tuple(state.ledger.decisions)), programs


def _prepare(state: State) -> dict[str, Any]:
    """The grid and body of one launch that does all that has to precede the GEMM."""
    cases, end = [], wrap(0)
    for workgroups, work in state.ledger.preparations:
        index = bounded(ir.WORKGROUP - end, 0, ir.MAX_TILES)
        end = argument(bounded(end + workgroups, 0, ir.MAX_TILES))
        cases.append(
            (end > ir.WORKGROUP, functools.partial(lambda work, index, state: work(state, index), work, index))
        )
    body = state.fork(cases[-1][0])
    body.branch(cases)
    return {"grid": end, "body": body.block}


def _lower(backend: Backend, problem: Problem, facts: Facts, strategy: Strategy) -> tuple[Entry, list[Function]]:
    entry, programs = write(backend, problem, facts, strategy)
    functions = [backend.allocate(backend.select(program)) for program in programs]
    return attrs.evolve(entry, launches=tuple(function.launch for function in functions)), functions


def _assemble(backend: Backend, problem: Problem, parts: Sequence[tuple[Entry, list[Function]]]) -> Kernel:
    module = backend.assembler.assemble([function for _, functions in parts for function in functions])
    return Kernel(problem, backend.target.name, tuple(entry for entry, _ in parts), module)


def build_entry(backend: Backend, problem: Problem, facts: Facts, strategy: Strategy) -> Kernel:
    """A kernel with one entry. It depends on the problem's shape only through a remainder mode `known`."""
    return build_entries(backend, problem, [(facts, strategy)])


def build_entries(backend: Backend, problem: Problem, parts: Sequence[tuple[Facts, Strategy]]) -> Kernel:
    """A kernel with these entries, in this order."""
    return _assemble(backend, problem, [_lower(backend, problem, *part) for part in parts])


def first_built(
    backend: Backend, problem: Problem, facts: Facts, wishes: Wishes, build: Callable[[Strategy], Built]
) -> Built:
    """What `build` makes of the best candidate that it does not refuse."""
    ranking, reasons = rank(backend, problem, facts, wishes), []
    for candidate, _ in zip(ranking, range(MAX_ATTEMPTS), strict=False):
        try:
            return build(candidate.strategy)
        except Refusal as refusal:
            reasons.append(str(refusal))
    raise no_strategy(backend, problem, reasons or list(ranking.refusals.values()))


def no_strategy(backend: Backend, problem: Problem, reasons: Sequence[str]) -> Refusal:
    """The error for a problem whose candidates were all refused, with the commonest reason."""
    if reasons:
        return Refusal(f"no strategy serves this on {backend.target.name}: {Counter(reasons).most_common(1)[0][0]}")
    return backend.target.lacks(problem)


def build_kernel(backend: Backend, problem: Problem, wishes: Wishes | None = None) -> Kernel:
    """A kernel that is right for every call: an aligned entry, an unaligned one, and one that assumes nothing.

    The wishes bind the entry that a dense call of the problem's shape takes, and the other fast one if it can obey.
    """
    own = ALIGNED if Facts.of(problem, problem.dense_call()) == ALIGNED else UNALIGNED

    def build(verify: bool) -> Kernel:
        def part(facts: Facts, strategy: Strategy) -> tuple[Entry, list[Function]]:
            lowered = _lower(backend, problem, facts, strategy)
            if verify:
                _assemble(backend, problem, [lowered])
            return lowered

        def plan(facts: Facts, wishes: Wishes) -> tuple[Entry, list[Function]]:
            try:
                return first_built(backend, problem, facts, wishes, functools.partial(part, facts))
            except Refusal:
                if facts == own or not wishes:
                    raise
                return plan(facts, {})

        return _assemble(
            backend, problem, [plan(ALIGNED, wishes or {}), plan(UNALIGNED, wishes or {}), plan(NOTHING, {})]
        )

    try:
        return build(verify=False)
    except Refusal:  # if it was the assembler's, only assembling each entry alone tells whose fault it is
        return build(verify=True)
