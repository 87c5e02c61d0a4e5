"""CDNA's candidate strategies: a list of tiles, and rules that derive every other choice from the tile."""

import math
from collections.abc import Iterator
from typing import Any

from gemmforge.core.problem import VECTOR, Facts, Problem
from gemmforge.core.strategy import Mode, Route, Strategy, Wishes
from gemmforge.core.target import Atom, Target
from gemmforge_amd_cdna.chips import REGISTERS, SIMDS
from gemmforge_amd_common.context import direct_load, transposing_read
from gemmforge_amd_common.isa import VGPR

_LARGE_TILES = ((320, 320, 64), (320, 288, 64), (288, 320, 64))  # these leave no registers for staging
_TILES = (
    (256, 256, 64),
    (256, 192, 64),
    (192, 256, 64),
    (256, 160, 64),
    (160, 256, 64),
    (256, 128, 64),
    (128, 256, 64),
    (128, 128, 64),
    (128, 64, 64),
    (64, 128, 64),
    (64, 64, 128),
    (32, 128, 128),
    (128, 32, 128),
    (32, 32, 128),
)
_COMPACT_TILE = (32, 32, 32)
_MOST_STAGES = 4
_LOOKAHEAD = 32  # VGPRs that addresses and the next fragments need beside the carried ones


def strategies(target: Target, problem: Problem, facts: Facts, wishes: Wishes) -> Iterator[Strategy]:
    types = (problem.a, problem.b, problem.accumulate)
    atoms = [atom for atom in target.atoms if atom.name == wishes.get("atom") or atom.types == types]
    if not atoms:
        return
    atom = next((atom for atom in atoms if atom.name == wishes.get("atom")), atoms[0])
    for routes in [wishes["routes"]] if "routes" in wishes else _routes(target, problem, facts):
        tiles = (*_TILES, *_LARGE_TILES * (Route.STAGED not in routes)) if facts.ordinary else (_COMPACT_TILE,)
        for tile in [wishes["tile"]] if "tile" in wishes else tiles:
            yield _complete(target, problem, facts, atom, {"tile": tile, "routes": routes, **wishes})


def _routes(target: Target, problem: Problem, facts: Facts) -> list[tuple[Route, ...]]:
    """Direct wherever the chip loads whole vectors into LDS; for unaligned rows that takes realigning them first."""

    def route(name: str, alignment: int) -> Route:
        load = direct_load(target, alignment)
        readable = problem.dimensions(name)[1] == "k" or transposing_read(target)
        return Route.DIRECT if facts.ordinary and readable and load and load.width == VECTOR else Route.STAGED

    as_they_are = tuple(route(name, facts.alignment(problem, name)) for name in "ab")
    return list(dict.fromkeys([as_they_are, tuple(route(name, VECTOR) for name in "ab")]))


def _complete(target: Target, problem: Problem, facts: Facts, atom: Atom, fields: dict[str, Any]) -> Strategy:
    """Fills in the fields that are not given."""
    (m, n, depth), routes = fields["tile"], fields["routes"]
    threads = atom.lanes * math.prod(fields.setdefault("waves", (2, 2)))
    sizes = [rows * depth * dtype.size for rows, dtype in ((m, problem.a), (n, problem.b))]
    wanted = _MOST_STAGES if Route.STAGED not in routes else 2 if facts.ordinary else 1
    stages = fields.setdefault(
        "stages", max(1, fields.get("prefetch", 0), min(wanted, target.shared_bytes // sum(sizes)))
    )
    fields.setdefault("prefetch", stages if facts.ordinary else 0)

    # The loop carries one step's fragments of B, and as many of A's as the registers allow.
    staging = sum(size for size, route in zip(sizes, routes, strict=True) if route == Route.STAGED) // threads // 4
    budget = wave_registers(threads // atom.lanes, fields.get("resident", 1))
    room = min(VGPR.count, budget - m * n // threads) - staging - sum(sizes) // threads // VECTOR - _LOOKAHEAD
    down, across = (rows // waves // atom.shape[0] for rows, waves in zip((m, n), fields["waves"], strict=True))
    parts = next((p for p in range(1, down) if down % p == 0 and (down // p + across) * VECTOR // 4 <= room), down)
    fields.setdefault("subtile", (m // parts if parts > 1 else 0, 0))

    def edge(name: str, route: Route | None) -> str:
        if not facts.ordinary:
            return "predicate"
        load = direct_load(target, facts.alignment(problem, name))
        return "realign" if route == Route.DIRECT and load is not direct_load(target, VECTOR) else "bounds"

    # Guards cost a store nothing if they never cut through a vector; otherwise inner tiles get a body without them.
    edges = Mode.SPLIT if facts.ordinary and facts.d < VECTOR else Mode.GENERAL
    defaults: dict[str, Any] = {
        "atom": atom.name,
        "swap": problem.dimensions("d")[1] == "n",  # a lane's results are neighbours along the first operand's rows
        "resident": int(facts.ordinary),
        "unroll": stages * (facts.ordinary and Route.DIRECT not in routes),
        "group": 4,
        "remainders": (edges, edges, Mode.SPLIT if facts.ordinary else Mode.GENERAL),
        "edges": tuple(map(edge, "abd", (*routes, None))),
    }
    return Strategy(**(defaults | fields))


def wave_registers(waves: int, resident: int) -> int:
    """The VGPRs and AGPRs that each wave may have, if `resident` workgroups are to share a compute unit."""
    return REGISTERS // -(-waves * max(resident, 1) // SIMDS) // 8 * 8
