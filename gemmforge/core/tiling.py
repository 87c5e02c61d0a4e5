"""How a strategy's waves and atoms cover a tile: the rules that it must obey, and the layouts that follow."""

from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import Problem
from gemmforge.core.scaling import carried, promotion
from gemmforge.core.strategy import Route, Strategy, Wishes
from gemmforge.core.target import Atom, Target
from gemmforge.core.types import E5M2, F16, DType
from gemmforge.errors import Refusal

MAX_TILE = 1024
MAX_PROMOTIONS = 4  # in one step: each has code of its own, which keeps its scales' addresses in registers


def underflows(codes: DType, fed: DType, scaled: bool) -> bool:
    """Whether values of an ordinary size may be subnormal once they are expanded to the type `fed`."""
    return fed == F16 and (scaled or codes == E5M2)


def takes(atom: Atom, problem: Problem, swap: bool) -> bool:
    """Whether the atom multiplies the problem's operands, as they are or after an edge strategy has expanded them."""
    operands = zip(atom.types[1::-1] if swap else atom.types[:2], (problem.a, problem.b), carried(problem), strict=True)
    return atom.types[2] == problem.accumulate and all(
        fed.holds(codes)
        and not (atom.flushes and underflows(codes, fed, bool(scaling and scaling.scale)))
        and (scaling is None or scaling.feeds(codes, fed, atom.scale_block, atom.float_scales))
        for fed, codes, scaling in operands
    )


def best_atom(
    target: Target, problem: Problem, wishes: Wishes, swap: bool, fed: tuple[DType, DType] | None = None
) -> tuple[Atom, bool] | None:
    """The atom that the wishes name or else the fastest, and whether B is its first operand; `swap` is preferred.

    It takes A and B in the types `fed`, or else in their own.
    """
    named = [target.atom(wishes["atom"])] if "atom" in wishes else []
    fitting = [
        (atom, order)
        for order in ([wishes["swap"]] if "swap" in wishes else (swap, not swap))
        for atom in named or target.atoms
        if atom.types == (*(fed or (problem.a, problem.b))[:: -1 if order else 1], problem.accumulate)
        and takes(atom, problem, order)
    ]
    unfit = (named[0], swap) if named else None  # for `check` to say why
    return max(fitting, key=lambda each: (each[0].rate, not each[0].vector, not each[0].scale_block), default=unfit)


def atom_shape(atom: Atom, strategy: Strategy) -> tuple[int, int, int]:
    """Along m, n and k."""
    first, second, depth = atom.shape
    return (second, first, depth) if strategy.swap else atom.shape


def granules(atom: Atom, strategy: Strategy) -> tuple[int, int, int]:
    """What the waves cover with one atom each."""
    m, n, k = atom_shape(atom, strategy)
    return m * strategy.waves[0], n * strategy.waves[1], k * atom.burst


def fragment_rows(strategy: Strategy) -> tuple[int, int]:
    return strategy.subtile[0] or strategy.tile[0], strategy.subtile[1] or strategy.tile[1]


def check(problem: Problem, atom: Atom, strategy: Strategy) -> None:
    """Refuses a strategy whose parts do not fit each other or the problem."""
    order = -1 if strategy.swap else 1
    if not takes(atom, problem, strategy.swap):
        raise Refusal(f"{atom.name} does not multiply {problem.a} by {problem.b} into {problem.accumulate}")
    if max(strategy.tile) > MAX_TILE:
        raise Refusal(f"a tile has at most {MAX_TILE} elements along each dimension")
    parts = (*fragment_rows(strategy), strategy.tile[2])
    for name, size, part, granule in zip("mnk", strategy.tile, parts, granules(atom, strategy), strict=True):
        if size % part or part % granule:
            raise Refusal(f"the tile's {size} along {name} is not made of whole subtiles of whole atoms ({granule})")
    for name, route, layout in zip("AB", strategy.routes, (atom.first, atom.second)[::order], strict=True):
        if not (atom.reads_shared if route == Route.SHARED else layout):
            raise Refusal(f"{atom.name} cannot take {name} by the route {route}")


def check_promotion(target: Target, problem: Problem, strategy: Strategy) -> None:
    """Refuses a strategy whose steps do not fit the blocks of k after which the core scales the sums."""
    atom, depth = target.atom(strategy.atom), strategy.tile[2]
    period, granule = promotion(problem, atom.promote), granules(atom, strategy)[2]
    if target.promotes or not period:
        return
    if max(period, depth) % min(period, depth) or period % granule:
        raise Refusal(f"steps of {depth} and atoms of {granule} do not fit blocks of {period} along k")
    if depth > MAX_PROMOTIONS * period:
        raise Refusal(f"a step of {depth} along k has more than {MAX_PROMOTIONS} blocks of {period}")
    if strategy.teams > 1 or (problem.accumulate.integer and (strategy.split != 1 or strategy.stream)):
        raise Refusal("sums that are scaled block by block stay in one team, and integer ones in one workgroup")


def accumulator_layout(atom: Atom, strategy: Strategy) -> Layout:
    """Over (wave, lane, register). Registers count through an atom, then atoms along n, then along m."""
    layout = atom.accumulator.transposed() if strategy.swap else atom.accumulator
    layout = layout.repeat("wave", strategy.waves[0], ROW).repeat("wave", strategy.waves[1], COLUMN)
    for axis in (COLUMN, ROW):
        layout = layout.repeat("register", strategy.tile[axis] // layout.shape[axis], axis)
    return layout


def fragment_layout(atom: Atom, strategy: Strategy, axis: int, shape: tuple[int, int]) -> Layout:
    """Of part of A (axis 0) or B (axis 1). Registers count through an atom, then atoms along k, then along rows."""
    layout = (atom.first, atom.second)[axis ^ strategy.swap]
    assert layout is not None
    for each, waves in enumerate(strategy.waves):
        layout = layout.repeat("wave", waves, ROW if each == axis else None)
    for each in (COLUMN, ROW):
        layout = layout.repeat("register", shape[each] // layout.shape[each], each)
    return layout
