"""The planner: ranks a target's candidate strategies, and builds the first that nothing refuses."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs
import numpy as np

from gemmforge.core import collector, ir, lanes, pooling, roles, skew, splitting, tiling
from gemmforge.core.body import Gemm
from gemmforge.core.cost import CostModel
from gemmforge.core.edges import Choice, choices
from gemmforge.core.expr import Expr, all_of, argument, bounded, substitute, unpromised, wrap
from gemmforge.core.kernel import Backend, Function, Kernel
from gemmforge.core.launch import Entry
from gemmforge.core.narrow import operand_passes, result_passes
from gemmforge.core.narrow.stacks import Bindings
from gemmforge.core.narrow.ways import Way, ways
from gemmforge.core.problem import ALIGNED, NOTHING, UNALIGNED, WORKSPACE, Facts, Problem
from gemmforge.core.state import State
from gemmforge.core.strategy import AUTO, Lowering, Mode, Strategy, Wishes
from gemmforge.core.target import Target
from gemmforge.errors import Refusal

MAX_ATTEMPTS = 24  # candidates that are built, and refused, before the planner turns to smaller ones
_LOWERINGS = {Lowering.ROLES: roles.lower, Lowering.SKEWED: skew.lower}
Built = TypeVar("Built")
Tried = TypeVar("Tried")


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


class Survey(NamedTuple):
    """All that ranking needs but the shape."""

    strategies: Sequence[Strategy]
    models: list[tuple[Way, CostModel]]  # each of the next so many strategies
    multiples: np.ndarray  # of which each strategy needs m, n and k to be
    refusals: Mapping[Strategy, str]


@functools.lru_cache(maxsize=256)
@collector.paused()
def survey(backend: Backend, problem: Problem, facts: Facts, wishes: tuple[tuple[str, Any], ...]) -> Survey:
    strategies: list[Strategy] = []
    refusals: dict[Strategy, str] = {}
    fields, models = dict(wishes), []
    for tier in ways(backend.target, problem, fields.pop("scales", (AUTO,) * 3)):
        for way in tier:
            if viable := _viable(backend, way, way.facts(facts), fields, refusals):
                strategies += viable
                models.append((way, CostModel(backend.target, way.inner, list(viable.items()))))
        if models:
            break
    multiples = [
        [size if mode == Mode.IGNORE else 1 for size, mode in zip(each.tile, each.remainders, strict=True)]
        for each in strategies
    ]
    return Survey(strategies, models, np.array(multiples), refusals)


def rank(
    backend: Backend,
    problem: Problem,
    facts: Facts,
    wishes: Wishes | None = None,
    units: int | None = None,
    surveyor: Callable[..., Survey] = survey,
) -> Ranking:
    """The candidates for the problem's shape, on a device with this many compute units."""
    strategies, models, multiples, refusals = surveyor(backend, problem.shapeless, facts, tuple((wishes or {}).items()))
    if not models:
        return Ranking((), np.empty(0), refusals)
    units, serves = units or backend.target.units, (np.array(problem.shape) % multiples == 0).all(axis=1)
    if not serves.any():
        refusals = dict.fromkeys(strategies, f"it ignores a remainder that {problem.shape} has")
    seconds = [
        model.seconds(problem.shape, units, problem.count) + way.seconds(backend.target, problem, units)
        for way, model in models
    ]
    return Ranking(strategies, np.where(serves, np.concatenate(seconds), np.inf), refusals)


def _viable(
    backend: Backend, way: Way, facts: Facts, wishes: Wishes, refusals: dict[Strategy, str]
) -> dict[Strategy, Sequence[Choice]]:
    viable: dict[Strategy, Sequence[Choice]] = {}
    problem, fixed = way.inner, {**wishes, **({} if way.sole else {"scales": way.names})}
    offered = list(backend.strategies(problem, facts, dict(wishes)))
    offered = splitting.variants(backend.target, problem, facts, offered, wishes)
    for strategy in dict.fromkeys(attrs.evolve(each, **fixed) if fixed else each for each in offered):
        try:
            for a, b, d in _choices(backend, problem, facts, strategy):
                edges = a.name, b.name, d.name
                viable[strategy if edges == strategy.edges else attrs.evolve(strategy, edges=edges)] = (a, b, d)
        except Refusal as refusal:
            refusals[strategy] = str(refusal)
    return viable


def _choices(
    backend: Backend, problem: Problem, facts: Facts, strategy: Strategy
) -> list[tuple[Choice, Choice, Choice]]:
    tiling.check(problem, backend.target.atom(strategy.atom), strategy)
    tiling.check_promotion(backend.target, problem, strategy)
    splitting.check(backend.target, problem, strategy)
    return choices(backend.edges, backend.target, problem, facts, strategy)


def way_of(target: Target, problem: Problem, strategy: Strategy) -> Way | None:
    """The way that a strategy names; None if it leaves that open."""
    for way in itertools.chain(*ways(target, problem.shapeless, strategy.scales)):
        if way.names == strategy.scales and (way.sole or way.accumulate == target.atom(strategy.atom).types[2]):
            return attrs.evolve(way, problem=problem)
    return None


def _begin(backend: Backend, way: Way, facts: Facts, strategy: Strategy) -> tuple[State, State, Gemm, Bindings]:
    """The states of the way's passes and of the GEMM between them, and what the call's names mean for the latter."""
    outer = State(backend.target, way.problem, facts, strategy)
    bindings: dict[str, Expr] = {}
    for name in "ab":
        if way.step(name).copy:
            bindings |= operand_passes.copy(outer, way, name)
        if way.summed(name):
            bindings |= operand_passes.sums(outer, way, name)
        if name in way.problem.output.totals:
            operand_passes.totals(outer, name)
    if dtype := way.step("d").copy:
        bindings |= result_passes.after_gemm(outer, dtype)
    if outer.ledger.workspace.constant != 0:
        bindings["workspace"] = WORKSPACE + outer.ledger.workspace
    state = State(backend.target, way.inner, way.facts(facts), strategy)
    return outer, state, Gemm(state, _choices(backend, way.inner, state.facts, strategy)[0], backend.finish), bindings


@functools.lru_cache(maxsize=4096)
def requirement(backend: Backend, problem: Problem, facts: Facts, strategy: Strategy) -> Expr:
    """What a ranked candidate's edge strategies ask of a call. The problem's shape does not matter."""
    way = way_of(backend.target, problem, strategy)
    assert way
    _, state, _, bindings = _begin(backend, way, facts, strategy)
    return _required(state, bindings)


def _required(state: State, bindings: Mapping[str, Expr]) -> Expr:
    """Of the call, by a GEMM whose names have these meanings. Calls that fail the entry's facts are asked too."""
    return unpromised(substitute(all_of(dict.fromkeys(state.ledger.requirements)), bindings))


def write(backend: Backend, problem: Problem, facts: Facts, strategy: Strategy) -> tuple[Entry, list[ir.Program]]:
    """An entry, as yet without launches, and its programs in the tile IR."""
    way = way_of(backend.target, problem, strategy)
    if way is None or AUTO in strategy.edges:
        strategy = first_built(backend, problem, facts, attrs.asdict(strategy, recurse=False), lambda chosen: chosen)
        return write(backend, problem, facts, strategy)
    outer, state, gemm, bindings = _begin(backend, way, facts, strategy)
    _LOWERINGS[strategy.lowering](state, gemm)

    entry = "aligned" if facts == ALIGNED else "unaligned" if facts.ordinary else "general"
    name = f"gemm_{problem.a}_{problem.d}_{problem.layout}_{'x'.join(map(str, strategy.tile))}_{entry}"
    program, ledger = functools.partial(_program, state, bindings=bindings), state.ledger
    programs = [program(name, grid=gemm.walk.grid, body=state.block, operands=gemm.operands, scratch=ledger.scratch)]
    if ledger.preparations:
        programs.insert(0, program(f"{name}_prepare", **_prepare(state)))
    if layers := gemm.finisher.layers:
        after = state.fork()
        gemm.finisher.with_epilogue(after, gemm.walk.tile(state.fork(), wrap(0)), layers.reduce)
        programs.append(program(f"{name}_reduce", grid=layers.grid, body=after.block))
    programs = _between_passes(state, name, programs, bindings=bindings)
    programs = _between_passes(outer, name, programs)

    condition = facts.condition(problem) & _required(state, bindings)
    workspace = outer.ledger.workspace + substitute(ledger.workspace, bindings)
    return Entry(
        entry, facts, strategy, condition, workspace, (), (*outer.ledger.decisions, *ledger.decisions)
    ), programs


def _program(state: State, name: str, **fields: Any) -> ir.Program:
    return ir.Program(name, state.target, state.problem, state.facts, state.strategy, **fields)


def _between_passes(state: State, name: str, programs: list[ir.Program], **fields: Any) -> list[ir.Program]:
    fields["threads"] = lanes.PASS_THREADS
    before, after = (
        [_program(state, f"{name}_{x.name}", grid=x.grid, body=x.body, scratch=x.scratch, **fields) for x in passes]
        for passes in (state.ledger.before, state.ledger.after)
    )
    return [*before, *programs, *after]


def write_passes(
    target: Target, problem: Problem, work: Callable[[State], None], facts: Facts = NOTHING, name: str = "passes"
) -> tuple[Entry, list[ir.Program]]:
    """As `write`, of the passes that `work` adds and no GEMM. The entry is only for calls of which the facts hold."""
    state = State(target, problem, facts, Strategy((1, 1, 1), (1, 1), target.atoms[0].name))
    work(state)
    ledger = state.ledger
    entry = Entry(name, facts, state.strategy, all_of(ledger.requirements), ledger.workspace, ())
    return entry, _between_passes(state, name, [])


def build_passes(
    backend: Backend, problem: Problem, work: Callable[[State], None], facts: Facts = NOTHING, name: str = "passes"
) -> Kernel:
    return _assemble(backend, problem, [_selected(backend, *write_passes(backend.target, problem, work, facts, name))])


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
    return _selected(backend, *write(backend, problem, facts, strategy))


def _selected(backend: Backend, entry: Entry, programs: list[ir.Program]) -> tuple[Entry, list[Function]]:
    functions = [backend.allocate(backend.select(program)) for program in programs]
    launches = (_rebound(function.launch, each.bindings) for function, each in zip(functions, programs, strict=True))
    return attrs.evolve(entry, launches=tuple(launches)), functions


def _rebound(value: Any, bindings: Mapping[str, Expr]) -> Any:
    """A launch, or a part of one, in the call's own names."""
    if isinstance(value, Expr):
        return substitute(value, bindings)
    if isinstance(value, tuple):
        return tuple(_rebound(each, bindings) for each in value)
    if not (bindings and attrs.has(type(value))):
        return value
    return type(value)(*_rebound(attrs.astuple(value, recurse=False), bindings))


def _assemble(backend: Backend, problem: Problem, parts: Sequence[tuple[Entry, list[Function]]]) -> Kernel:
    module = backend.assembler.assemble([function for _, functions in parts for function in functions])
    return Kernel(problem, backend.target.name, tuple(entry for entry, _ in parts), module)


def build_entry(backend: Backend, problem: Problem, facts: Facts, strategy: Strategy) -> Kernel:
    """A kernel with one entry. It depends on the problem's shape only through a remainder mode `known`."""
    return build_entries(backend, problem, [(facts, strategy)])


@collector.paused()
def build_entries(backend: Backend, problem: Problem, parts: Sequence[tuple[Facts, Strategy]]) -> Kernel:
    """A kernel with these entries, in this order."""
    return _assemble(backend, problem, [_lower(backend, problem, *part) for part in parts])


@collector.paused()
def lowered_entry(backend: Backend, problem: Problem, facts: Facts, strategy: Strategy) -> Callable[[], Kernel]:
    """`build_entry` up to the assembler. What it returns does the rest, in any thread."""
    return functools.partial(_assemble, backend, problem, [_lower(backend, problem, facts, strategy)])


def attempts(strategies: Iterable[Strategy]) -> Iterator[Strategy]:
    """Those worth building in turn. A way whose best few are all refused gives way to the others.

    Those few may all lack registers, so it still gets each later one whose waves hold half as many sums as any before.
    """
    tried: Counter[tuple[str, ...]] = Counter()
    least: dict[tuple[str, ...], float] = {}
    for strategy in strategies:
        way, sums = strategy.scales, math.prod(strategy.tile[:2]) / math.prod(strategy.waves)
        tried[way] += 1
        if tried[way] <= (MAX_ATTEMPTS if AUTO in way else MAX_ATTEMPTS // 3) or sums <= least[way] / 2:
            least[way] = min(sums, least.get(way, sums))
            yield strategy


def first_built(
    backend: Backend,
    problem: Problem,
    facts: Facts,
    wishes: Wishes,
    build: Callable[[Strategy], Built],
    ahead: Callable[[list[Strategy]], object] = lambda _: None,
) -> Built:
    """What `build` makes of the best candidate that it does not refuse. `ahead` is as in `pooling.foreseen`."""
    ranking = rank(backend, problem, facts, wishes)
    return first_accepted(
        pooling.foreseen(backend, attempts(each.strategy for each in ranking), ahead),
        build,
        lambda reasons: no_strategy(backend, problem, reasons or list(ranking.refusals.values())),
    )


def first_accepted(
    candidates: Iterable[Tried], build: Callable[[Tried], Built], failure: Callable[[list[str]], Refusal]
) -> Built:
    """What `build` makes of the first that it does not refuse. `failure` gets the reasons if it refuses them all."""
    reasons = []
    for each in candidates:
        try:
            return build(each)
        except Refusal as refusal:
            reasons.append(str(refusal))
    raise failure(reasons)


def no_strategy(backend: Backend, problem: Problem, reasons: Sequence[str]) -> Refusal:
    """The error for a problem whose candidates were all refused, with the commonest reason."""
    if reasons:
        return Refusal(f"no strategy serves this on {backend.target.name}: {Counter(reasons).most_common(1)[0][0]}")
    return backend.target.lacks(problem)


@collector.paused()
def build_kernel(backend: Backend, problem: Problem, wishes: Wishes | None = None) -> Kernel:
    """A kernel that is right for every call: an aligned entry, an unaligned one, and one that assumes nothing.

    The wishes bind the entry that a dense call of the problem's shape takes, and the other fast one if it can obey.
    """
    own = ALIGNED if Facts.of(problem, problem.dense_call()) == ALIGNED else UNALIGNED

    lower = functools.cache(functools.partial(_lower, backend, problem))

    def build(verify: bool) -> Kernel:
        def plan(facts: Facts, wishes: Wishes) -> tuple[Entry, list[Function]]:
            alone: dict[Strategy, Kernel | Refusal] = {}

            def assembling(strategy: Strategy) -> Callable[[], Kernel]:
                return functools.partial(_assemble, backend, problem, [lower(facts, strategy)])

            def ahead(batch: list[Strategy]) -> None:
                alone.update(pooling.outcomes(assembling, batch) if verify else {})

            def part(strategy: Strategy) -> tuple[Entry, list[Function]]:
                if verify and isinstance(outcome := alone.get(strategy) or assembling(strategy)(), Refusal):
                    raise outcome
                return lower(facts, strategy)

            try:
                return first_built(backend, problem, facts, wishes, part, ahead)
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
