"""Xe's candidate strategies: a list of tilings, and rules that derive every other choice from one."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from gemmforge.core.problem import Batching, Facts, Problem
from gemmforge.core.remainders import usual_modes
from gemmforge.core.scaling import carried, promotion
from gemmforge.core.strategy import AUTO, Route, Strategy, Wishes
from gemmforge.core.target import Atom, Target
from gemmforge.core.tiling import takes
from gemmforge_intel_xe.chips import BURSTS, DEPTH, ROWS, Chip, opcode


class _Tiling(NamedTuple):
    """Along the atom's first and second operand."""

    atoms: tuple[int, int]  # of a wave
    waves: tuple[int, int]
    teams: int = 1


def _tilings(*rows: Any) -> tuple[_Tiling, ...]:
    return tuple(_Tiling(*row) for row in rows)


_WIDE = _tilings(
    ((8, 2), (4, 8)),
    ((4, 2), (4, 8)),
    ((4, 2), (4, 4)),
    ((2, 2), (4, 2)),
    ((2, 1), (1, 8)),
    ((2, 1), (8, 1)),
    ((2, 1), (4, 2)),
)
_NARROW = _tilings(
    ((4, 4), (8, 8)), ((4, 4), (4, 8)), ((4, 2), (4, 8)), ((2, 2), (4, 4)), ((2, 1), (1, 16)), ((2, 1), (8, 2))
)
_PLAIN = _tilings(((4, 2), (4, 8)), ((2, 2), (4, 4)), ((2, 1), (4, 2)))  # for atoms that are 64 instructions each
_EXPANDING = _tilings(((4, 2), (4, 8)), ((4, 1), (2, 8)), ((4, 1), (1, 8)), ((2, 1), (1, 8)))
_COMPACT = _tilings(((1, 1), (4, 2)))
# For few rows, teams fill an Xe-core with threads that each have loads of their own in flight. 64 columns, then 128.
_SKINNY = _tilings(
    ((1, 1), (1, 4), 8), ((2, 1), (1, 4), 8), ((1, 1), (1, 8), 4), ((2, 1), (1, 8), 4), ((4, 1), (1, 8), 4)
)
# For batches and groups of small matrices: many such workgroups share an Xe-core.
_SMALL = _tilings(((1, 1), (1, 1)), ((2, 1), (1, 1)), ((2, 1), (2, 2)))
_MOST_PROMOTED = 8  # atoms of a wave that has two fragments of sums
_DEEPEST = 8  # atoms in a step of such a wave
_UNROLL = 4  # steps


def strategies(target: Target, problem: Problem, facts: Facts, wishes: Wishes) -> Iterator[Strategy]:
    chip: Chip = target.details
    for swap in [wishes["swap"]] if "swap" in wishes else _swaps(chip, problem, facts):
        for atom, tiling in _candidates(target, problem, facts, wishes, swap):
            for routes in _routes(chip, problem, facts, atom, swap):
                fields = {"swap": swap, "routes": routes, **wishes}
                for strategy in _complete(chip, problem, facts, atom, tiling, fields):
                    if _unrolls(chip, problem, atom, strategy):
                        yield attrs.evolve(strategy, unroll=_UNROLL)
                    yield strategy


def _swaps(chip: Chip, problem: Problem, facts: Facts) -> list[bool]:
    """Lanes run along the second operand's rows, and best along D's lines. Codes that it expands are the second."""
    if problem.a.bits != problem.b.bits:
        return [problem.a.bits < problem.b.bits]
    natural = problem.dimensions("d")[1] == "m"
    turned = problem.dimensions("ab"[natural])[1] != "k" and chip.wide and facts.ordinary
    return [natural, *[not natural] * turned]


def _candidates(
    target: Target, problem: Problem, facts: Facts, wishes: Wishes, swap: bool
) -> Iterator[tuple[Atom, _Tiling]]:
    wide, (first, second) = target.details.wide, (problem.a, problem.b)[:: -1 if swap else 1]
    expands = first.bits != second.bits
    atoms = [each for each in target.atoms if each.name == wishes.get("atom")] or [
        each
        for each in target.atoms
        if each.types[:2] == (first, first if expands else second)
        and takes(each, problem, swap)
        and not (opcode(each) == "dpasw" and wishes.get("waves", (0, 0))[not swap] % 2)
        and not carried(problem)[swap]
        and (not expands or each.shape[2] * each.burst * second.bits == 8 * DEPTH)
    ]
    free = facts.ordinary and not wishes.keys() & {"tile", "waves"}

    def across(tilings: Sequence[_Tiling]) -> tuple[_Tiling, ...]:
        """With as many columns on a chip that has half the lanes, and whole pairs of its fused threads."""
        return tuple(x if wide else x._replace(waves=(x.waves[0], 2 * x.waves[1])) for x in tilings)

    for atom in atoms[:1]:
        usual = _PLAIN if atom.vector else _EXPANDING if expands else _WIDE if wide else _NARROW
        tilings = (usual if facts.ordinary else _COMPACT) + across(_SMALL) * (free and problem.batching != Batching())
        yield from ((atom, x) for x in tilings if not promotion(problem) or x.atoms[0] * x.atoms[1] <= _MOST_PROMOTED)
        if free and not promotion(problem):
            # In a burst, a team takes whole cache lines of each row.
            own = next((each for each in atoms if each.burst == BURSTS[0]), atom)
            yield from ((own, x) for x in across(_SKINNY))


def _unrolls(chip: Chip, problem: Problem, atom: Atom, strategy: Strategy) -> bool:
    """Whether the steps of one trip could share every address, and differ only in their messages' offsets."""
    along_k = all(problem.dimensions(name)[1] == "k" for name in "ab")
    ring = strategy.routes == (Route.STAGED,) * 2 and strategy.prefetch == strategy.stages == 2
    return chip.immediate_offsets and along_k and ring and not atom.vector and atom.burst == strategy.teams == 1


def _routes(chip: Chip, problem: Problem, facts: Facts, atom: Atom, swap: bool) -> list[tuple[Route, ...]]:
    if not facts.ordinary:
        return [(Route.REGISTERS,) * 2]
    routes = (Route.REGISTERS, Route.STAGED)
    if atom.burst > 1:  # few waves share the second operand, so it goes through SLM only to be turned
        seconds = routes[: 1 + (problem.dimensions("ba"[swap])[1] != "k")]
        return [pair[:: -1 if swap else 1] for pair in itertools.product(routes, seconds)]
    return list(itertools.product(routes, repeat=2)) if chip.wide else [(route,) * 2 for route in routes]


def _complete(
    chip: Chip, problem: Problem, facts: Facts, atom: Atom, tiling: _Tiling, fields: dict[str, Any]
) -> Iterator[Strategy]:
    """Fills in the fields that are not given."""
    order, routes = -1 if fields["swap"] else 1, fields["routes"]
    heights, atoms = (ROWS, chip.lanes)[::order], list(tiling.atoms[::order])
    waves, teams = fields.setdefault("waves", tiling.waves[::order]), fields.setdefault("teams", tiling.teams)
    if problem.epilogue.gated:  # a wave has an atom of each half
        atoms[1] = max(atoms[1], 2)
    m, n = (count * height * across for count, height, across in zip(atoms, heights, waves, strict=True))
    staged = Route.STAGED in routes
    deep = atom.burst if atom.burst > 1 else 2 if facts.ordinary and not atom.vector else 1
    depth = atom.shape[2] * deep * teams
    if facts.ordinary and (period := promotion(problem)):  # the sums are scaled at least once in a step
        depth = math.gcd(period, atom.shape[2] * (_DEEPEST >> staged))
    n = fields.setdefault("tile", (m, n, depth))[1]
    if (
        problem.epilogue.gated
        and (routes[1] == Route.REGISTERS or atom.burst > 1)
        and not n % (2 * heights[1] * waves[1])
    ):
        fields.setdefault("subtile", (0, n // 2))
    prefetches = facts.ordinary and Route.REGISTERS in routes and (chip.wide or atom.burst > 1)
    defaults: dict[str, Any] = {
        "atom": atom.name,
        "lookahead": (prefetches * (3 if teams == 1 else 2), 0),
        "edges": (AUTO if facts.ordinary else "masks",) * 3,
        "resident": int(fields.get("stream", False)),
        "group": 4,
        "remainders": usual_modes(facts, free_guards=chip.wide),
    }
    # The first of these carries a step's last fragments round the loop; the next needs fewer registers.
    ahead = (0,) if not facts.ordinary else (int(staged),) if atom.burst > 1 else (2, 1) if staged else (1,)
    for prefetch in [fields["prefetch"]] if "prefetch" in fields else ahead:
        ring: dict[str, Any] = {"prefetch": prefetch, "stages": max(prefetch, 1 + (staged and facts.ordinary))}
        yield Strategy(**(defaults | ring | fields))
