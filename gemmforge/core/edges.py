"""Edge strategies: ways to reach a matrix whose ends or alignment do not suit the tile, and the choice among them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Integer
from gemmforge.core.problem import VECTOR, Facts, Problem
from gemmforge.core.scaling import Scaling, carried
from gemmforge.core.splitting import stored_type
from gemmforge.core.strategy import AUTO, Route, Strategy
from gemmforge.core.target import Atom, Target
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
    grain: int = 0  # bytes: tiles start back at a multiple of this along the contiguous dimension; 0 if they stay
    moved: str = ""  # the dimensions along which another matrix's grain has tiles start anywhere
    pulled: bool = False  # the matrix has a `pull`, so that a partial vector is to be loaded from further back

    @property
    def shifted(self) -> bool:
        """Whether this matrix's contiguous dimension is one of those."""
        return self.problem.dimensions(self.name)[1] in self.moved

    @property
    def atom(self) -> Atom:
        return self.target.atom(self.strategy.atom)

    @property
    def dtype(self) -> DType:
        return stored_type(self.problem, self.strategy) if self.name == "d" else self.problem.dtype(self.name)

    @property
    def scaling(self) -> Scaling | None:
        """The scales and zero points that have to travel with this operand, and be applied on its way to the atom."""
        return None if self.name == "d" else carried(self.problem)["ab".index(self.name)]

    @property
    def fed(self) -> DType:
        """The type in which the atom takes this operand."""
        return self.atom.types["ab".index(self.name) ^ self.strategy.swap]

    @property
    def expanding(self) -> bool:
        return self.name != "d" and (self.scaling is not None or self.fed != self.dtype)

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
    traffic: float = 1  # factor on the time that the matrix's tiles take to or from the cache
    off_line: float = 0  # added to that factor if the rows of a dense matrix are not whole cache lines,
    off_sector: float = 0  # and this too if they are not whole sectors
    latency: float = 0  # cycles added to the least that a step takes
    reads: float = 1  # factor on the time that reading its tiles from shared memory takes
    passes: float = 0  # times that the whole matrix is read or written by a launch of its own


class EdgeStrategy:
    """Subclass this and return an instance from `gemmforge_edge_strategies`."""

    name: str
    zero_fills: ClassVar[bool] = False  # whether loads past the matrix's end give zeros, so that K needs no mask
    pulls: ClassVar[bool] = False  # whether its loads obey a matrix's `pull`
    halves: ClassVar[bool] = False  # whether a Copy may be given half the rows of a tile
    expands: ClassVar[bool] = False  # whether it is asked about accesses that are `expanding`

    def refusal(self, access: Access) -> str | None:
        """Why it cannot handle this access, or None if it can."""
        raise NotImplementedError

    def overhead(self, access: Access) -> Overhead:
        return Overhead()

    def requirement(self, matrix: ir.Matrix) -> Integer:
        """What a call must meet beyond the entry's facts, in its sizes and pitches. Other calls take another entry."""
        return 1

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
    unadapted: EdgeStrategy | None = None  # for D's tiles that an adapter leaves unaligned

    @property
    def name(self) -> str:
        return (self.adapter or self.edge).name

    def __str__(self) -> str:
        return " then ".join(each.name for each in (self.adapter, self.edge) if each)

    @property
    def overhead(self) -> Overhead:
        own = self.edge.overhead(self.access)
        if self.adapter is None:
            return own
        more = zip(own, self.adapter.overhead(self.access), Overhead(), strict=True)
        return Overhead(*(first + second - neutral for first, second, neutral in more))


def _refusal(edge: EdgeStrategy, access: Access) -> str | None:
    if access.pulled and not edge.pulls:
        return "it cannot move a vector back"
    if not edge.expands and access.expanding:
        return f"it does not expand {'scaled ' * bool(access.scaling)}{access.dtype} to {access.fed}"
    return edge.refusal(access)


def choices(
    edges: Sequence[EdgeStrategy], target: Target, problem: Problem, facts: Facts, strategy: Strategy
) -> list[tuple[Choice, Choice, Choice]]:
    """Every way to reach A, B and D that `strategy.edges` allows. Raises Refusal, with reasons, if there is none."""
    reasons: dict[str, str] = {}  # each with its matrix
    reached: set[str] = set()

    def finish(access: Access, edge: EdgeStrategy) -> Iterator[Choice]:
        if reason := _refusal(edge, access):
            reasons[f"{edge.name} cannot reach {access.name.upper()}: {reason}"] = access.name
        elif not isinstance(edge, Adapter):
            yield Choice(access, edge)
        elif adapted := first(edge.adapt(access)):
            if access.name != "d":
                yield attrs.evolve(adapted, adapter=edge)
            elif unadapted := first(attrs.evolve(access, step=adapted.access.step, moved="mn")):
                yield attrs.evolve(adapted, adapter=edge, unadapted=unadapted.edge)

    def first(access: Access) -> Choice | None:
        return next((found for each in edges if not isinstance(each, Adapter) for found in finish(access, each)), None)

    @functools.cache
    def options(name: str, step: int = 1, moved: str = "") -> list[Choice]:
        """`moved` has the dimensions along which other matrices move the tiles."""
        wanted = strategy.edges["abd".index(name)]
        named = [edge for edge in edges if wanted in (AUTO, edge.name)]
        if not named:
            raise Refusal(f"{target.name} has no edge strategy {wanted!r}; it has {', '.join(e.name for e in edges)}")
        # The address of a part's sums depends on the tile, as no ordinary matrix's does.
        sums = name == "d" and strategy.split != 1
        alignment, ordinary = (VECTOR, False) if sums else (facts.alignment(problem, name), facts.ordinary)
        access = Access(target, problem, strategy, name, alignment, ordinary, step=step, moved=moved)
        ways = [choice for edge in named for choice in finish(access, edge)]
        reached.update(choice.access.name for choice in ways)
        return ways

    def operands(d: Access) -> Iterator[tuple[Choice, Choice]]:
        """Only the operand along D's rows can move the origin of k, and the other then follows it."""
        outer, inner = tuple(problem.dimensions("d"))
        steps, moved = {"a": 1, "b": 1, "ab"["mn".index(outer)]: d.step}, inner if d.grain else ""
        for leader in ("", "ab"["mn".index(outer)]):
            if leader and not any(choice.access.grain for choice in options(leader, steps[leader], moved)):
                continue
            each = (options(name, steps[name], moved + "k" * (leader not in ("", name))) for name in "ab")
            for a, b in itertools.product(*each):
                if (bool(a.access.grain), bool(b.access.grain)) == (leader == "a", leader == "b"):
                    yield a, b

    found = [(*pair, d) for d in options("d") for pair in operands(d.access)]
    if not found:
        causes = [reason for reason, name in reasons.items() if name not in reached]
        raise Refusal("; ".join(causes or reasons) or "only one matrix can move the tiles along each dimension")
    return found
