"""The remainder driver: writes a piece of work once for each case of how much of its tile lies inside the matrix."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gemmforge.core.expr import Expr, Integer, all_of, equal, wrap
from gemmforge.core.problem import K, M, N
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
_SPLITTING = (Mode.SPLIT, Mode.HALVING)


def drive(state: State, dimensions: Sequence[Dimension], work: Callable[..., None]) -> None:
    """Calls work(state, *extents) on a branch for each case that the dimensions' modes tell apart.

    Dimensions that split do so jointly: one body is clean in all of them, and the others serve every edge and corner.
    """
    edges = [_edge_cases(state, dimension) for dimension in dimensions]
    combinations = list(itertools.product(*edges))
    splits = [state.strategy.remainders[dimension.axis] in _SPLITTING for dimension in dimensions]
    if any(splits):
        cleans = (
            [_clean(state, each)] if split else cases
            for each, split, cases in zip(dimensions, splits, edges, strict=True)
        )
        combinations = [*itertools.product(*cleans), *combinations]

    def write(cases: tuple[Case, ...], state: State) -> None:
        work(state, *(extent for _, extent in cases))

    state.branch([(all_of(when for when, _ in cases), functools.partial(write, cases)) for cases in combinations])


def clean(state: State, dimensions: Sequence[Dimension]) -> Expr:
    """That the tile is whole along each of these dimensions that splits."""
    return all_of(_clean(state, each)[0] for each in dimensions if state.strategy.remainders[each.axis] in _SPLITTING)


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
