"""Edge strategies: ways to reach a matrix whose ends or alignment do not suit the tile, and the choice among them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import attrs

from gemmforge.core import ir
from gemmforge.core.problem import Facts, Problem
from gemmforge.core.strategy import AUTO, Route, Strategy
from gemmforge.core.target import Target
from gemmforge.core.types import DType
from gemmforge.errors import Refusal

if TYPE_CHECKING:
    from gemmforge.core.state import State


@attrs.frozen
class Access:
    """What an edge strategy is asked to handle: loads of `a` or `b`, or stores of `d`."""

    target: Target
    problem: Problem
    strategy: Strategy
    name: str
    alignment: int  # bytes, of the start of each row of a tile
    ordinary: bool  # as in Facts
    scratch: bool = False  # the matrix is a copy in the workspace, so its rows do not overlap
    step: int = 1  # between the rows of one tile
    shifted: bool = False  # the other operand moves the origin of k to where its own rows are aligned

    @property
    def dtype(self) -> DType:
        return self.problem.dtype(self.name)

    @property
    def k_major(self) -> bool:
        return self.problem.dimensions(self.name)[1] == "k"

    @property
    def route(self) -> Route | None:
        return None if self.name == "d" else self.strategy.routes["ab".index(self.name)]

    @property
    def shape(self) -> tuple[int, int]:
        """Of one tile as it lies in memory: rows, and contiguous elements."""
        outer, inner = (self.strategy.tile["mnk".index(each)] for each in self.problem.dimensions(self.name))
        return outer, inner


class Overhead(NamedTuple):
    """What an edge strategy adds, for the cost model."""

    step: float = 0  # cycles in each step along K
    tile: float = 0  # cycles for each tile
    traffic: float = 1  # factor on the bytes that the matrix's tiles move to or from the cache
    passes: float = 0  # times that the whole matrix is read or written by a launch of its own


class EdgeStrategy:
    """Subclass this and return an instance from `gemmforge_edge_strategies`."""

    name: ClassVar[str]
    zero_fills: ClassVar[bool] = False  # whether loads past the matrix's end give zeros, so that K needs no mask

    def refusal(self, access: Access) -> str | None:
        """Why it cannot handle this access, or None if it can."""
        raise NotImplementedError

    def overhead(self, access: Access) -> Overhead:
        return Overhead()

    def select(self, selector: Any, op: Any) -> None:
        """Emits the instructions of a Copy or Store, through the target's own selector."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name


class Adapter(EdgeStrategy):
    """An edge strategy that emits nothing: it turns an access into an easier one, for the first other that takes it."""

    def adapt(self, access: Access) -> Access:
        raise NotImplementedError

    def rewrite(self, state: State, matrix: ir.Matrix) -> ir.Matrix:
        """The matrix that the GEMM reads instead."""
        return matrix


@attrs.frozen
class Choice:
    """How one matrix is reached: through `edge`, after `adapter` if there is one."""

    access: Access  # as `edge` sees it
    edge: EdgeStrategy
    adapter: Adapter | None = None

    @property
    def name(self) -> str:
        return (self.adapter or self.edge).name

    @property
    def overhead(self) -> Overhead:
        own = self.edge.overhead(self.access)
        if self.adapter is None:
            return own
        more = self.adapter.overhead(self.access)
        return Overhead(
            own.step + more.step, own.tile + more.tile, own.traffic * more.traffic, own.passes + more.passes
        )


def choices(
    edges: Sequence[EdgeStrategy], target: Target, problem: Problem, facts: Facts, strategy: Strategy
) -> list[tuple[Choice, Choice, Choice]]:
    """Every way to reach A, B and D that `strategy.edges` allows. Raises Refusal, with reasons, if there is none."""
    reasons: list[str] = []

    def finish(access: Access, edge: EdgeStrategy, adapter: Adapter | None = None) -> Iterator[Choice]:
        if reason := edge.refusal(access):
            reasons.append(f"{edge.name} cannot reach {access.name.upper()}: {reason}")
        elif not isinstance(edge, Adapter):
            yield Choice(access, edge, adapter)
        else:
            easier, others = edge.adapt(access), (each for each in edges if not isinstance(each, Adapter))
            yield from itertools.islice((found for each in others for found in finish(easier, each, edge)), 1)

    def options(name: str, **changes: Any) -> list[Choice]:
        wanted = strategy.edges["abd".index(name)]
        named = [edge for edge in edges if wanted in (AUTO, edge.name)]
        if not named:
            raise Refusal(f"{target.name} has no edge strategy {wanted!r}; it has {', '.join(e.name for e in edges)}")
        access = Access(target, problem, strategy, name, facts.alignment(problem, name), facts.ordinary, **changes)
        return [choice for edge in named for choice in finish(access, edge)]

    a, b, d = options("a"), options("b"), options("d")
    pairs = [(x, y) for x in a for y in b if x.access.step == y.access.step == 1]
    pairs += [(x, y) for x in a if x.access.step > 1 for y in options("b", shifted=True)]
    pairs += [(x, y) for y in b if y.access.step > 1 for x in options("a", shifted=True)]
    if not (pairs and d):
        raise Refusal("; ".join(dict.fromkeys(reasons)))
    return [(*pair, last) for pair in pairs for last in d]
