"""Xe's candidate strategies: a list of tilings, and rules that derive every other choice from one."""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs

from gemmforge.core.problem import VECTOR, Facts, Problem
from gemmforge.core.strategy import AUTO, Mode, Route, Strategy, Wishes
from gemmforge.core.target import Atom, Target
from gemmforge_intel_xe.chips import ROWS, Chip

# Along the atom's first and second operand: the atoms of a wave, and the waves.
_WIDE = (
    ((8, 2), (4, 8)),
    ((4, 2), (4, 8)),
    ((4, 2), (4, 4)),
    ((2, 2), (4, 2)),
    ((2, 1), (1, 8)),
    ((2, 1), (8, 1)),
    ((2, 1), (4, 2)),
)
_NARROW = (((4, 4), (8, 8)), ((4, 4), (4, 8)), ((4, 2), (4, 8)), ((2, 2), (4, 4)), ((2, 1), (1, 16)), ((2, 1), (8, 2)))
_PLAIN = (((4, 2), (4, 8)), ((2, 2), (4, 4)), ((2, 1), (4, 2)))  # for atoms that are 64 instructions each
_COMPACT = (((1, 1), (4, 2)),)
_UNROLL = 4  # steps


def strategies(target: Target, problem: Problem, facts: Facts, wishes: Wishes) -> Iterator[Strategy]:
    chip: Chip = target.details
    natural = problem.dimensions("d")[1] == "m"  # lanes run along the second operand's rows, and best along D's lines
    turned = problem.dimensions("ab"[natural])[1] != "k" and chip.wide and facts.ordinary
    for swap in [wishes["swap"]] if "swap" in wishes else [natural, *[not natural] * turned]:
        types = (*(problem.a, problem.b)[:: -1 if swap else 1], problem.accumulate)
        atoms = [atom for atom in target.atoms if atom.name == wishes.get("atom")]
        for atom in (atoms or [atom for atom in target.atoms if atom.types == types])[:1]:
            tilings = _COMPACT if not facts.ordinary else _PLAIN if atom.vector else None
            for tiling, routes in itertools.product(tilings or (_WIDE if chip.wide else _NARROW), _routes(chip, facts)):
                fields = {"swap": swap, "routes": routes, **wishes}
                for strategy in _complete(target, facts, atom, tiling, fields):
                    if _unrolls(chip, problem, atom, strategy):
                        yield attrs.evolve(strategy, unroll=_UNROLL)
                    yield strategy


def _unrolls(chip: Chip, problem: Problem, atom: Atom, strategy: Strategy) -> bool:
    """Whether the steps of one trip could share every address, and differ only in their messages' offsets."""
    along_k = all(problem.dimensions(name)[1] == "k" for name in "ab")
    ring = strategy.routes == (Route.STAGED,) * 2 and strategy.prefetch == strategy.stages == 2
    return chip.immediate_offsets and along_k and ring and not atom.vector


def _routes(chip: Chip, facts: Facts) -> list[tuple[Route, ...]]:
    if not facts.ordinary:
        return [(Route.REGISTERS,) * 2]
    routes = (Route.REGISTERS, Route.STAGED)
    return list(itertools.product(routes, repeat=2)) if chip.wide else [(route,) * 2 for route in routes]


def _complete(
    target: Target, facts: Facts, atom: Atom, tiling: tuple[tuple[int, int], ...], fields: dict[str, Any]
) -> Iterator[Strategy]:
    """Fills in the fields that are not given."""
    chip: Chip = target.details
    order, routes = -1 if fields["swap"] else 1, fields["routes"]
    heights, (atoms, waves) = (ROWS, chip.lanes)[::order], (each[::order] for each in tiling)
    waves = fields.setdefault("waves", waves)
    m, n = (count * height * across for count, height, across in zip(atoms, heights, waves, strict=True))
    staged = Route.STAGED in routes
    deep = 2 if facts.ordinary and not atom.vector else 1
    fields.setdefault("tile", (m, n, atom.shape[2] * deep))
    clean = Mode.SPLIT if facts.ordinary and (facts.d < VECTOR or not chip.wide) else Mode.GENERAL
    defaults: dict[str, Any] = {
        "atom": atom.name,
        "lookahead": (3, 0) if facts.ordinary and chip.wide and Route.REGISTERS in routes else (0, 0),
        "edges": (AUTO if facts.ordinary else "masks",) * 3,
        "resident": 0,
        "group": 4,
        "remainders": (clean, clean, Mode.SPLIT if facts.ordinary else Mode.GENERAL),
    }
    # The first of these carries a step's last fragments round the loop; the next needs fewer registers.
    prefetches = (0,) if not facts.ordinary else (2, 1) if staged else (1,)
    for prefetch in [fields["prefetch"]] if "prefetch" in fields else prefetches:
        ring: dict[str, Any] = {"prefetch": prefetch, "stages": max(prefetch, 1 + (staged and facts.ordinary))}
        yield Strategy(**(defaults | ring | fields))
