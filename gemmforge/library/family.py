"""The problems that can share kernels, their candidates' modelled times, and which kernel each size prefers."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gemmforge.core import planner
from gemmforge.core.expr import Expr, evaluate
from gemmforge.core.kernel import Backend, Kernel
from gemmforge.core.problem import ALIGNED, UNALIGNED, VECTOR, Facts, Problem, Shape
from gemmforge.core.strategy import Mode, Strategy, Wishes
from gemmforge.errors import Refusal
from gemmforge.library.cover import cover
from gemmforge.library.kinds import Use
from gemmforge.runtime import winners

# The dispatcher's cells: a size belongs to the first bound that it does not exceed, or else to the last.
BOUNDS = (*[tuple(16 << step for step in range(11))] * 2, (128, 512, 2048, 8192))
BATCH_BOUNDS = (4, 64, 1024)


class Build(NamedTuple):
    """A kernel of one fast entry, and one that assumes nothing."""

    arch: str
    problem: Problem
    facts: Facts
    strategy: Strategy


def _class(problem: Problem, use: Use) -> Facts | None:
    """Which matrices of the call have aligned rows; None if only the compact entry serves it."""
    facts = Facts.of(problem, use.call(problem))
    a, b, d = (alignment if alignment == VECTOR else 1 for alignment in (facts.a, facts.b, facts.d))
    return Facts(a, b, d, ordinary=True) if facts.ordinary else None


def _implies(facts: Facts | None, other: Facts) -> bool:
    return facts is not None and facts.a >= other.a and facts.b >= other.b and facts.d >= other.d


class Family:
    """The uses of one kind of kernel. Large shapes, aligned and not, are served too, with no weight."""

    def __init__(self, backend: Backend, problem: Problem, weights: Mapping[Use, int], wishes: Wishes) -> None:
        self.backend, self.problem, self.built = backend, problem, dict[Build, Kernel]()
        large = Use(problem.shape), Use(Shape(*(size - 1 for size in problem.shape)))
        self._rows = {use: row for row, use in enumerate(dict.fromkeys((*large, *weights)))}
        self._weights = np.array([weights.get(use, 0) for use in self._rows], float)
        self._calls = [use.call(problem) | {"units": backend.target.units} for use in self._rows]
        self._reasons: list[str] = []
        self._vetted: set[int] = set()
        classes = [_class(problem, use) for use in self._rows]
        self._wishes = dict.fromkeys(filter(None, [ALIGNED, UNALIGNED, *classes]), wishes)
        rankings = {facts: self._rank(facts, large[0]) for facts in self._wishes}
        if not any(ranking.strategies for ranking in rankings.values()):
            raise planner.no_strategy(backend, problem, list(rankings[ALIGNED].refusals.values()))
        self._wishes |= {facts: {} for facts, ranking in rankings.items() if not ranking.strategies}

        self._candidates: list[tuple[Facts, int | None, Strategy]] = []  # with its place in the facts' ranking
        blocks = []
        for facts in self._wishes:
            strategies = self._rank(facts, large[0]).strategies
            self._candidates += [(facts, index, strategy) for index, strategy in enumerate(strategies)]
            blocks.append(block := np.full((len(self._rows), len(strategies)), np.inf, np.float32))
            for use, row in self._rows.items():
                if _implies(classes[row], facts):
                    block[row] = self._rank(facts, use).seconds
        self._seconds = np.hstack(blocks)
        self._columns: dict[Build, int] = {}
        self.chosen: list[Build] = []
        self._winners: dict[int, tuple[int, winners.Winner]] = {}  # by row, with its column
        for use in () if wishes else weights:
            winner = winners.find(backend.target.name, use.problem(problem), backend.target.units, any_chip=True)
            if winner and (not use.strides or winner.facts == Facts.of(problem, use.call(problem))):
                self._pin(use, winner)

    def _pin(self, use: Use, winner: winners.Winner) -> None:
        """A winner that is none of the candidates becomes one, for the shapes that it has won."""
        ranking = planner.rank(self.backend, use.problem(self.problem), winner.facts, winner.wishes)
        if (best := next(iter(ranking), None)) is None:
            winner.passed_over(planner.no_strategy(self.backend, self.problem, list(ranking.refusals.values())))
            return
        same = (i for i, each in enumerate(self._candidates) if each[::2] == (winner.facts, best.strategy))
        if (column := next(same, len(self._candidates))) == len(self._candidates):
            self._candidates.append((winner.facts, None, best.strategy))
            self._seconds = np.pad(self._seconds, ((0, 0), (0, 1)), constant_values=np.inf)
        self._seconds[self._rows[use], column] = best.seconds
        self._winners[self._rows[use]] = column, winner

    def _allowed(self, row: int) -> np.ndarray:
        """A row's times. What was measured outranks the model, so a winner that can be built is its only candidate."""
        times: np.ndarray = self._seconds[row]
        if row in self._winners and np.isfinite(times[column := self._winners[row][0]]):
            return np.where(np.arange(len(times)) == column, times, np.inf)
        return times

    def _rank(self, facts: Facts, use: Use) -> planner.Ranking:
        return planner.rank(self.backend, use.problem(self.problem), facts, self._wishes[facts])

    def _restrict(self, column: int, condition: Expr) -> None:
        for row in np.flatnonzero(np.isfinite(self._seconds[:, column])):
            if not evaluate(condition, self._calls[row]):
                self._seconds[row, column] = np.inf

    def _cover(self, tolerance: float) -> list[int]:
        """An edge strategy may ask for a least pitch, which is far quicker to ask it than to learn from a kernel."""
        while True:
            columns = cover(np.array([*map(self._allowed, self._rows.values())]), self._weights, tolerance)
            if not (new := set(columns) - self._vetted):
                return columns
            self._vetted |= new
            for column in new:
                facts, _, strategy = self._candidates[column]
                with contextlib.suppress(Refusal):  # which its build will report
                    self._restrict(column, planner.requirement(self.backend, self.problem.shapeless, facts, strategy))

    def choose(self, tolerance: float, only_built: bool = False) -> list[Build]:
        """Chooses anew, and returns what has yet to be built."""
        if only_built:
            self._seconds[:, ~np.isin(range(len(self._candidates)), [self._columns[x] for x in self.built])] = np.inf
        self.chosen = []
        for column in self._cover(tolerance):
            facts, _, strategy = self._candidates[column]
            heaviest = list(self._rows)[(np.isfinite(self._seconds[:, column]) * (self._weights + 1)).argmax()]
            sized = {Mode.KNOWN, Mode.IGNORE} & {*strategy.remainders}
            problem = heaviest.problem(self.problem) if sized else self.problem
            known = (build for build in self.built if self._columns[build] == column)
            self.chosen.append(next(known, Build(self.backend.target.name, problem, facts, strategy)))
            self._columns[self.chosen[-1]] = column
        if not self.chosen:
            raise planner.no_strategy(self.backend, self.problem, self._reasons)
        return [build for build in self.chosen if build not in self.built]

    def learn(self, build: Build, outcome: Kernel | str) -> None:
        """Takes a kernel, whose fast entry may ask more of a call than its facts, or the reason for its refusal."""
        if isinstance(outcome, str):
            self._seconds[:, self._columns[build]] = np.inf
            self._reasons.append(outcome)
            for pinned, winner in self._winners.values():
                if pinned == self._columns[build]:
                    winner.passed_over(outcome)
            return
        self.built[build] = outcome
        self._restrict(self._columns[build], outcome.entries[0].condition)

    def serving(self, use: Use) -> tuple[int, float | None, float | None]:
        """For a listed use: which of `chosen`, its modelled time there, and that of its best candidate.

        There are no times for a call that only the compact entry serves.
        """
        row = self._allowed(self._rows[use])
        times = row[[self._columns[build] for build in self.chosen]]
        return (
            (int(times.argmin()), float(times.min()), float(row.min())) if np.isfinite(times.min()) else (0, None, None)
        )

    def orders(self) -> Iterator[tuple[int, ...]]:
        """For each cell of BOUNDS, and first of BATCH_BOUNDS if it has batches: `chosen` from fastest to slowest."""
        batches = [bound // 2 for bound in BATCH_BOUNDS] if self.problem.batching.dimensions else [1]
        for batch, *bounds in itertools.product(batches, *BOUNDS):
            sizes = {name: bound * 3 // 4 for name, bound in zip("mnk", bounds, strict=True)}
            rankings = {}
            for facts in {build.facts for build in self.chosen} & self._wishes.keys():
                odd = {self.problem.dimensions(matrix)[1] for matrix in "abd" if getattr(facts, matrix) < VECTOR}
                shape = Shape(*(size - (name in odd) for name, size in sizes.items()))
                rankings[facts] = self._rank(facts, Use(shape, batch))
            places = (self._candidates[self._columns[build]] for build in self.chosen)
            times = [np.inf if index is None else rankings[facts].seconds[index] for facts, index, _ in places]
            yield tuple(np.argsort(times, kind="stable").tolist())
