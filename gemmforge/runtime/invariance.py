"""`batch_invariant`: every call with one n and k adds a row's products in one order.

That order is the one of the best strategy for a fixed, aligned call. Other calls may take any strategy that keeps it,
whatever their m, batch, layout of A and D, alignment and strides, and on a chip of any size.
"""

from typing import Any

import attrs
import numpy as np

from gemmforge.core import planner
from gemmforge.core.adapters import Interleave
from gemmforge.core.kernel import Backend
from gemmforge.core.problem import ALIGNED, Facts, Problem
from gemmforge.core.strategy import Mode, Strategy, Wishes
from gemmforge.errors import Refusal, RequestError

_ROWS = 1024  # of the fixed call
_WHOLE_K = {"split": 1, "teams": 1, "stream": False, "atomic": False}
# These only move data, or deal out rows and columns. Any other field, a new one too, counts as part of the order.
_FREE = {"waves", "routes", "stages", "prefetch", "lookahead", "warm", "unroll", "subtile", "cluster", "resident"}
_FREE |= {"walk", "group", "overlap", "chunk"}
_PARTLY_FREE = {"tile", "remainders", "edges", "atom", "swap"}


def _kept(strategy: Strategy) -> dict[str, Any]:
    return attrs.asdict(strategy, recurse=False, filter=lambda field, _: field.name not in _FREE | _PARTLY_FREE)


def _instruction(backend: Backend, problem: Problem, strategy: Strategy) -> tuple[Any, ...]:
    """An atom that reads shared memory comes in many widths, which sum alike. A complex product's terms have sides."""
    atom = backend.target.atom(strategy.atom)
    name = (atom.shape[2], atom.types[strategy.swap], atom.types[not strategy.swap]) if atom.reads_shared else atom.name
    return name, strategy.swap and problem.accumulate.complex


def _order(backend: Backend, problem: Problem, strategy: Strategy) -> tuple[Any, ...]:
    """All that decides it. K's remainder mode says whether its tail goes first, and interleaving moves its origin."""
    moved = any(isinstance(edge, Interleave) and edge.name in strategy.edges[:2] for edge in backend.edges)
    return _instruction(backend, problem, strategy), strategy.tile[2], strategy.remainders[2], moved, _kept(strategy)


def _model(backend: Backend, problem: Problem, wishes: Wishes) -> Strategy:
    """The fixed call's strategy. It is planned without all that may look different for one row."""
    a, b = problem.scaling
    fixed = Problem(
        **{name: getattr(problem, name) for name in ("a", "b", "d", "accumulate", "conjugate")},
        layout=f"r{problem.layout[1]}r",
        shape=problem.shape._replace(m=_ROWS),
        scaling=(a and attrs.evolve(a, layout="r"), b),
        batch_invariant=True,
    )
    asked = _WHOLE_K | {name: value for name, value in wishes.items() if name != "edges"}
    if not asked["split"] or asked["stream"] or asked["atomic"]:
        raise RequestError("batch_invariant cannot go with split=0, stream or atomic, whose sums depend on m")
    return planner.first_built(backend, fixed, ALIGNED, asked, lambda strategy: strategy)


def rank(backend: Backend, problem: Problem, facts: Facts, wishes: Wishes, units: int) -> planner.Ranking:
    """As `planner.rank`, of the strategies that keep the order."""
    model = _model(backend, problem, wishes)
    rankings = [planner.rank(backend, problem, facts, _WHOLE_K | dict(wishes), units)]

    def like(other: Strategy, modes: tuple[Mode, ...], *taken: str) -> planner.Ranking:
        """The other's rows and columns, in the model's order."""
        own = {"tile": (*other.tile[:2], model.tile[2]), "remainders": (*modes, model.remainders[2])}
        own |= {name: getattr(model, name) for name in taken}
        return planner.rank(backend, problem, facts, _kept(model) | own | dict(wishes), units)

    if best := next((each for each, _ in rankings[0]), None):
        alike = _instruction(backend, problem, best) == _instruction(backend, problem, model)
        rankings.append(like(best, best.remainders[:2], *() if alike else ("atom", "swap")))
    rankings.append(like(model, (Mode.GENERAL,) * 2, "atom", "swap", "waves"))
    order = _order(backend, problem, model)
    found = {each: time for ranking in rankings for each, time in ranking if _order(backend, problem, each) == order}
    if not found:
        why = next(iter(rankings[-1].refusals.values()), "they all move the origin of k")
        raise Refusal(
            f"no strategy on {backend.target.name} keeps batch_invariant's order of sums for this call: {why}"
        )
    return planner.Ranking(list(found), np.array([*found.values()]), {})
