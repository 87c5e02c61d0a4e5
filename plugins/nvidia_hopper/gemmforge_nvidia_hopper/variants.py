"""How the strategies on offer change for batches, groups and teams."""

import itertools
from collections.abc import Iterator

import attrs

from gemmforge.core.problem import LINE, Facts, Problem
from gemmforge.core.strategy import Mode, Overlap, Strategy, Wishes
from gemmforge_nvidia_hopper import strategies
from gemmforge_nvidia_hopper.target import ATOM_ROWS

CROWD = 4  # workgroups on an SM, if each has a small tile of a batch: one's latencies then hide behind the others' work
SMALL_WIDTHS = (8, 16, 24, 32, 48, 64)
UNSTAGED_WIDTH = 32  # up to which unaligned results leave straight from the registers


def candidates(problem: Problem, facts: Facts, wishes: Wishes) -> list[Strategy]:
    offered = strategies.candidates(problem, facts, wishes)
    if small := list(_small(problem, facts, wishes)):
        offered = small + [each for each in offered if each.split != 1 or not _is_small(each)]
    if problem.batching.groups and facts.ordinary:
        # A group's last rows are stored by the lanes. With a clean body, that code stays out of the loop along K.
        offered = [attrs.evolve(each, remainders=(Mode.SPLIT, *each.remainders[1:])) for each in offered]
    return offered


def _is_small(strategy: Strategy) -> bool:
    return strategy.tile[strategy.swap] == ATOM_ROWS and strategy.tile[not strategy.swap] in SMALL_WIDTHS


def _small(problem: Problem, facts: Facts, wishes: Wishes) -> Iterator[Strategy]:
    if not (problem.batching.dimensions and facts.ordinary) or wishes.keys() & {"tile", "resident"}:
        return
    if problem.a.bits != problem.b.bits or problem.a.bits < 8 or any(problem.scaling):
        return
    swaps = [wishes["swap"]] if "swap" in wishes else [False, True]
    for swap, width, size in itertools.product(swaps, SMALL_WIDTHS, (LINE // 2, LINE)):
        tile = (*(ATOM_ROWS, width)[:: -1 if swap else 1], problem.a.elements(size))
        more = {"tile": tile, "swap": swap, "resident": CROWD, "cluster": (1, 1), "split": 1}
        for each in strategies.candidates(problem, facts, {**more, **wishes}):
            if each.overlap != Overlap.NONE:
                continue
            if each.edges[2] == "shift" and width <= UNSTAGED_WIDTH and "edges" not in wishes:
                each = attrs.evolve(each, edges=(*each.edges[:2], "predicate"), remainders=(Mode.GENERAL,) * 3)
            yield each
