"""The remainder driver: writes a piece of work once for each case of how much of its tile lies inside the matrix.

For a tile of 64 in granules of 16, of which r remain before the matrix's end, each mode has these cases:

| mode | the first that holds is taken |
|---|---|
| ignore | all 64 |
| general | 64, of which r are valid |
| known, 20 | r ≥ 64: all 64; else 32, of which 20 are valid |
| split | r ≥ 64: all 64; else 64, of which r are valid |
| halving | r ≥ 64: all 64; r > 32: 64, r > 16: 32, else 16, each with r valid |
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gemmforge.core.expr import Expr, Integer, all_of, equal, wrap
from gemmforge.core.problem import VECTOR, Facts, K, M, N
from gemmforge.core.state import State
from gemmforge.core.strategy import Mode


class Extent(NamedTuple):
    """Work on the first `size` of the tile. Of those, `valid` are inside the matrix; None says all."""

    size: int
    valid: Expr | None = None


class Dimension(NamedTuple):
    axis: int  # 0, 1, 2 for M, N, K
    remaining: Expr  # from the tile's start to the matrix's end
    granule: int  # work comes in multiples of this
    origin: Integer = 0  # a tile that starts before the matrix is not clean either
    size: int = 0  # of the tile, if that is not the strategy's


Case = tuple[Integer, Extent]


def usual_modes(facts: Facts, free_guards: bool = True) -> tuple[Mode, Mode, Mode]:
    """For a plugin's strategies. An entry for any strides is compact, and the others get a loop without guards.

    With `free_guards`, a guard costs a store nothing unless it cuts through a vector. Inner tiles skip costly ones.
    """
    if not facts.ordinary:
        return Mode.GENERAL, Mode.GENERAL, Mode.GENERAL
    edges = Mode.GENERAL if free_guards and facts.d >= VECTOR else Mode.SPLIT
    return edges, edges, Mode.SPLIT


def drive(state: State, dimensions: Sequence[Dimension], work: Callable[..., None]) -> None:
    """Calls work(state, *extents) on a branch for each case that the dimensions' modes tell apart.

    Dimensions that split do so jointly: one body is clean in all of them, and the others serve every edge and corner.
    """
    edges = [_edge_cases(state, each) for each in dimensions]
    inner = [
        [_clean(state, each)] if _splits(state, each) else own for each, own in zip(dimensions, edges, strict=True)
    ]
    combinations = list(itertools.product(*edges))
    if any(_splits(state, each) for each in dimensions):
        combinations = [*itertools.product(*inner), *combinations]

    def write(cases: tuple[Case, ...], state: State) -> None:
        work(state, *(extent for _, extent in cases))

    state.branch([(all_of(when for when, _ in cases), functools.partial(write, cases)) for cases in combinations])


def clean(state: State, dimensions: Sequence[Dimension]) -> Expr:
    """That the tile is whole along each of these dimensions that splits."""
    return all_of(_clean(state, each)[0] for each in dimensions if _splits(state, each))


def guarded(state: State, dimension: Dimension) -> Extent:
    """The one extent that serves every tile, for work that is not worth a branch."""
    size = _size(state, dimension)
    return Extent(size) if remainder(state, dimension.axis) == 0 else Extent(size, dimension.remaining)


def remainder(state: State, axis: int) -> int | None:
    """The dimension's size modulo the tile's, if its mode has this entry serve only one."""
    mode, size = state.strategy.remainders[axis], state.strategy.tile[axis]
    state.decide(f"{'MNK'[axis]} remainder: {mode}")
    if mode not in (Mode.IGNORE, Mode.KNOWN):
        return None
    rest = state.problem.shape[axis] % size if mode == Mode.KNOWN else 0
    state.require(equal((M, N, K)[axis] % size, rest))
    return rest


def _splits(state: State, dimension: Dimension) -> bool:
    return state.strategy.remainders[dimension.axis] in (Mode.SPLIT, Mode.HALVING)


def _size(state: State, dimension: Dimension) -> int:
    return dimension.size or state.strategy.tile[dimension.axis]


def _clean(state: State, dimension: Dimension) -> Case:
    size = _size(state, dimension)
    return (dimension.remaining >= size) & (wrap(dimension.origin) >= 0), Extent(size)


def _edge_cases(state: State, dimension: Dimension) -> list[Case]:
    """Cases that together serve any tile; the first whose condition holds is taken."""
    size, granule = _size(state, dimension), dimension.granule
    if rest := remainder(state, dimension.axis):
        return [_clean(state, dimension), (1, Extent(-(-rest // granule) * granule, wrap(rest)))]
    if state.strategy.remainders[dimension.axis] != Mode.HALVING:
        return [(1, guarded(state, dimension))]
    smaller = [granule << power for power in reversed(range((size // granule - 1).bit_length()))]
    bodies = zip([size, *smaller], [*smaller, None], strict=True)
    return [
        (1 if below is None else dimension.remaining > below, Extent(own, dimension.remaining)) for own, below in bodies
    ]
