"""`batch_invariant`: every call with one n and k adds a row's products in one order.

That order is chosen on a few fixed, aligned calls. Any other call may take any strategy that keeps it, whatever its m,
batch, layout of A and D, alignment and strides, and on a chip of any size.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from gemmforge.core import planner
from gemmforge.core.adapters import Interleave
from gemmforge.core.epilogue import Epilogue, compose
from gemmforge.core.kernel import Backend
from gemmforge.core.problem import ALIGNED, Facts, Problem
from gemmforge.core.strategy import AUTO, Mode, Strategy, Wishes
from gemmforge.errors import Refusal, RequestError

Build = Callable[[Backend, Problem, Facts, Strategy], object]  # raises Refusal

_ROWS = (16, 256, 4096)  # of the fixed calls
_WHOLE_K = {"split": 1, "teams": 1, "stream": False, "atomic": False}
# These only move data, or deal out rows and columns. Any other field, a new one too, counts as part of the order:
# the atom and `swap` as well, since no vendor says that two instructions, or two sides of one, round alike.
_FREE = {"waves", "routes", "stages", "prefetch", "lookahead", "warm", "unroll", "subtile", "cluster", "resident"}
_FREE |= {"walk", "group", "overlap", "chunk"}
_PARTLY_FREE = {"tile", "remainders", "edges", "scales"}
_KEPT = [name for name in attrs.fields_dict(Strategy) if name not in _FREE | _PARTLY_FREE]


@functools.lru_cache(maxsize=1 << 14)
def _order(backend: Backend, strategy: Strategy) -> tuple[Any, ...]:
    """All that decides it. K's remainder mode says whether its tail goes first, and interleaving moves its origin."""
    moved = any(isinstance(edge, Interleave) and edge.name in strategy.edges[:2] for edge in backend.edges)
    ways = tuple("plain" if each == AUTO else each for each in strategy.scales[:2])  # D's does not touch the sums
    return strategy.tile[2], strategy.remainders[2], moved, ways, *(getattr(strategy, name) for name in _KEPT)


@functools.lru_cache(maxsize=1024)
def _model(backend: Backend, problem: Problem, wishes: tuple[tuple[str, Any], ...], build: Build) -> Strategy:
    """A strategy in the order whose best times on the fixed calls have the least product, of those that build."""
    best: dict[tuple[Any, ...], dict[int, planner.Candidate]] = {}
    for m in _ROWS:
        ranking = planner.rank(backend, attrs.evolve(problem, shape=problem.shape._replace(m=m)), ALIGNED, dict(wishes))
        for each in ranking:
            best.setdefault(_order(backend, each.strategy), {}).setdefault(m, each)
    if not best:
        raise planner.no_strategy(backend, problem, list(ranking.refusals.values()))
    # A small tile can be made shallower, and a large one has no room to be made deeper.
    depth = next((each.tile[2] for each, _ in ranking), math.inf)
    shallow = (times for order, times in best.items() if order[0] <= depth)
    orders = sorted(shallow, key=lambda each: (-len(each), math.prod(seconds for _, seconds in each.values())))

    def buildable(times: dict[int, planner.Candidate]) -> Strategy:
        strategy = times[rows := min(times)].strategy
        build(backend, attrs.evolve(problem, shape=problem.shape._replace(m=rows)), ALIGNED, strategy)
        return strategy

    return planner.first_accepted(orders, buildable, functools.partial(planner.no_strategy, backend, problem))


def _fixed(problem: Problem) -> Problem:
    """Without all that may look different for one row."""
    a, b = problem.scaling
    fixed = Problem(
        **{name: getattr(problem, name) for name in ("a", "b", "d", "accumulate", "conjugate")},
        layout=f"r{problem.layout[1]}r",
        shape=problem.shape._replace(m=1),
        scaling=(a and attrs.evolve(a, layout="r"), b),
        batch_invariant=True,
    )
    if problem.epilogue.gated:  # whose two halves need a wider tile
        return attrs.evolve(fixed, epilogue=Epilogue.record(compose(gated=True), fixed.scale, gated=True))
    return fixed


def rank(backend: Backend, problem: Problem, facts: Facts, wishes: Wishes, units: int, build: Build) -> planner.Ranking:
    """As `planner.rank`, of the strategies that keep the order."""
    asked = _WHOLE_K | dict(wishes)
    if not asked["split"] or asked["stream"] or asked["atomic"]:
        raise RequestError("batch_invariant cannot go with split=0, stream or atomic, whose sums depend on m")
    model = _model(backend, _fixed(problem), tuple(item for item in asked.items() if item[0] != "edges"), build)
    kept = {name: getattr(model, name) for name in _KEPT} | {"scales": (*model.scales[:2], AUTO)}

    def ranked(**fields: Any) -> planner.Ranking:
        return planner.rank(backend, problem, facts, fields | dict(wishes), units)

    def like(other: Strategy, modes: tuple[Mode, ...]) -> planner.Ranking:
        """The other's rows and columns, in the model's order."""
        tile = (*other.tile[:2], model.tile[2])
        return ranked(**kept, tile=tile, waves=other.waves, remainders=(*modes, model.remainders[2]))

    rankings = [ranked(**_WHOLE_K, swap=model.swap)]
    spans = backend.target.atom(model.atom).asynchronous  # such an atom is as wide as its tile, and fits no other
    fitting = (each for each, _ in rankings[0] if each.atom == model.atom or not spans)
    if best := min(fitting, key=lambda each: each.tile[2] < model.tile[2], default=None):
        rankings.append(like(best, best.remainders[:2]))
    rankings.append(like(model, (Mode.GENERAL,) * 2))
    order = _order(backend, model)
    found = {each: time for ranking in rankings for each, time in ranking if _order(backend, each) == order}
    if not found:
        why = next(iter(rankings[-1].refusals.values()), "they all move the origin of k")
        raise Refusal(f"no strategy on {backend.target.name} keeps batch_invariant's order for this call: {why}")
    return planner.Ranking(list(found), np.array([*found.values()]), {})
