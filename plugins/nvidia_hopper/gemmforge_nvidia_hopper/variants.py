"""How the strategies on offer change for batches, fused epilogues and teams."""

import itertools
from collections.abc import Iterator

import attrs

from gemmforge.core.problem import LINE, Batching, Facts, Problem
from gemmforge.core.strategy import Mode, Order, Overlap, Route, Strategy, Wishes
from gemmforge_nvidia_hopper import strategies
from gemmforge_nvidia_hopper.target import ATOM_ROWS

CROWD = 4  # workgroups on an SM, if each has a small tile of a stack: one's latencies then hide behind the others' work
SMALL_WIDTHS = (8, 16, 24, 32, 48, 64)
UNSTAGED_WIDTH = 32  # up to which results leave straight from the registers
STREAMED = ((128, 128), (128, 192), (128, 256))  # along the atom's axes
TURNED = ((128, 128), (128, 160), (128, 176), (128, 192))  # likewise


def candidates(problem: Problem, facts: Facts, wishes: Wishes) -> list[Strategy]:
    offered = _candidates(problem, facts, wishes)
    if problem.batching.groups and problem.a.bits == problem.b.bits == 16:
        unwanted = "overlap" not in wishes  # turns that skip atoms: one wave's short tile leaves the other waiting
        return [_for_groups(each) for each in offered if not (unwanted and each.turns > 1 and not each.swap)]
    return offered


def _for_groups(strategy: Strategy) -> Strategy:
    """A wave skips each atom past a group's end. The walk reads a group's B once, and in order if it has few rows."""
    band = ATOM_ROWS * strategy.waves[0]
    if strategy.tile[0] <= ATOM_ROWS:
        return attrs.evolve(strategy, walk=Order.LINEAR)
    return attrs.evolve(strategy, group=16, subtile=(0 if strategy.swap else band, 0))


def _candidates(problem: Problem, facts: Facts, wishes: Wishes) -> list[Strategy]:
    if wishes.get("overlap") == Overlap.TURNS:
        turned = list(_in_turns(problem, facts, wishes))  # promoted sums leave room for the least tile alone
        return [each for each in turned if strategies.spare_registers(problem, each) >= 0] or turned
    offered = strategies.candidates(problem, facts, wishes)
    if small := list(_small(problem, facts, wishes)):
        offered = small + [each for each in offered if each.split != 1 or not _is_small(each)]
    if problem.batching.dimensions and facts.ordinary and problem.a.bits == problem.b.bits == 16 and not wishes:
        offered += _tall(problem, facts)
        offered += _copied(problem, facts, offered)
    if problem.epilogue.gated and facts.ordinary and not wishes.keys() & {"tile", "waves"} and wishes.get("swap", True):
        offered += _skinny_pairs(problem, facts, wishes)
    if wishes.get("teams", 1) > 1 and not wishes.keys() & {"tile", "waves"}:  # a team is one warpgroup
        alone = {"tile": (ATOM_ROWS, ATOM_ROWS, min(problem.b.elements(LINE), 128)), "waves": (1, 1)}
        offered += strategies.candidates(problem, facts, {**alone, **wishes})
    # Deferring hides neither a function nor, in a batch's few steps, the stores.
    undeferred = problem.batching.dimensions or (problem.epilogue.steps and problem.a.bits == problem.b.bits == 16)
    if (undeferred or problem.d.bits < 16) and "overlap" not in wishes:
        offered = [each for each in offered if each.overlap == Overlap.NONE]
    if not problem.plain and facts.ordinary and not wishes.keys() & {"stream", "split"}:
        offered += _streamed(offered)
    if facts.ordinary and problem.a.bits == problem.b.bits == 16 and wishes.keys() <= {"swap", "edges", "cluster"}:
        offered += [each for each in _in_turns(problem, facts, wishes) if _gains_by_turns(problem, each)]
    return [with_scratch(problem, each) for each in offered] if wishes.get("teams", 1) > 1 else offered


def _in_turns(problem: Problem, facts: Facts, wishes: Wishes) -> Iterator[Strategy]:
    """Each of two waves has a tile of its own."""
    depth = min(problem.b.elements(LINE), 128)
    for swap in [wishes["swap"]] if "swap" in wishes else [False, True]:
        for tile in [wishes["tile"]] if "tile" in wishes else [(*each[:: -1 if swap else 1], depth) for each in TURNED]:
            own = {"tile": tile, "swap": swap, "waves": (1, 1), "overlap": Overlap.TURNS, "split": 1, "stream": False}
            yield from strategies.candidates(problem, facts, {**own, **wishes})


def _gains_by_turns(problem: Problem, strategy: Strategy) -> bool:
    """One wave alone leaves the matrix unit idle while it reads fragments, and a batch's odd rows are all stores."""
    return Route.DIRECT not in strategy.routes and not (problem.batching.dimensions and strategy.edges[2] == "shift")


def _tall(problem: Problem, facts: Facts) -> Iterator[Strategy]:
    """For the few columns of attention's second product."""
    for rows in (3 * ATOM_ROWS, 4 * ATOM_ROWS):
        own = {"tile": (rows, ATOM_ROWS, problem.a.elements(LINE)), "swap": False, "cluster": (1, 1), "split": 1}
        yield from strategies.candidates(problem, facts, own)


def _skinny_pairs(problem: Problem, facts: Facts, wishes: Wishes) -> Iterator[Strategy]:
    """For few rows: one wave takes 64 columns of each of a gated product's matrices, and so has both values."""
    for width in (8, 16, 32, 64):
        tile = (width, 2 * ATOM_ROWS, min(problem.b.elements(LINE), 128))
        yield from strategies.candidates(
            problem, facts, {"tile": tile, "swap": True, "waves": (1, 1), "split": 1, **wishes}
        )


def _streamed(offered: list[Strategy]) -> list[Strategy]:
    whole = (each for each in offered if each.split == 1 and each.overlap == Overlap.NONE and each.cluster == (1, 1))
    return [attrs.evolve(each, stream=True) for each in whole if each.tile[:2][:: -1 if each.swap else 1] in STREAMED]


def with_scratch(problem: Problem, strategy: Strategy) -> Strategy:
    """Takes from the ring what teams need to add up their sums."""
    m, n, depth = strategy.tile
    scratch = problem.accumulate.bytes(m * n * (strategy.teams - 1))
    slot = problem.a.bytes(m * depth) + problem.b.bytes(n * depth)
    return attrs.evolve(strategy, stages=max(strategy.stages - -(-scratch // slot), 1))


def _is_small(strategy: Strategy) -> bool:
    return strategy.tile[strategy.swap] == ATOM_ROWS and strategy.tile[not strategy.swap] in SMALL_WIDTHS


def _small(problem: Problem, facts: Facts, wishes: Wishes) -> Iterator[Strategy]:
    if problem.batching == Batching() or not facts.ordinary or wishes.keys() & {"tile", "resident"}:
        return
    if problem.a.bits != problem.b.bits or problem.a.bits < 8 or any(problem.scaling):
        return
    swaps = [False, True] if problem.batching.groups else [problem.layout[2] == "c"]  # lanes then hold pairs of D
    swaps = [wishes["swap"]] if "swap" in wishes else swaps
    for swap, width, size in itertools.product(swaps, SMALL_WIDTHS, (LINE // 2, LINE)):
        tile = (*(ATOM_ROWS, width)[:: -1 if swap else 1], problem.a.elements(size))
        more = {"tile": tile, "swap": swap, "resident": CROWD, "cluster": (1, 1), "split": 1, "walk": Order.LINEAR}
        for each in strategies.candidates(problem, facts, {**more, **wishes}):
            if each.overlap != Overlap.NONE:
                continue
            if each.edges[2] != "interleave" and width <= UNSTAGED_WIDTH and "edges" not in wishes:
                each = attrs.evolve(each, edges=(*each.edges[:2], "predicate"), remainders=(Mode.GENERAL,) * 3)
            if problem.batching.groups or "edges" in wishes or "realign" not in each.edges:
                yield each
            if "realign" in each.edges and "edges" not in wishes:  # a padded copy of tiny matrices is many times theirs
                yield _in_place(problem, facts, each)


def _in_place(problem: Problem, facts: Facts, strategy: Strategy) -> Strategy:
    """With the producer's lanes instead of a launch that realigns."""
    a, b = (
        edge if edge != "realign" else "copies" if _in_words(problem, facts, name) else "lanes"
        for name, edge in zip("ab", strategy.edges, strict=False)
    )
    return attrs.evolve(strategy, edges=(a, b, strategy.edges[2]))


def _in_words(problem: Problem, facts: Facts, name: str) -> bool:
    return problem.dtype(name).bits == 16 and facts.alignment(problem, name) >= 4


def _copied(problem: Problem, facts: Facts, offered: list[Strategy]) -> list[Strategy]:
    """The producer then keeps its registers, which leaves the consumers fewer."""
    whole = (each for each in offered if "realign" in each.edges and (each.split, each.cluster) == (1, (1, 1)))
    found = (_in_place(problem, facts, each) for each in whole)
    return [each for each in found if "lanes" not in each.edges and strategies.spare_registers(problem, each) >= 32]
