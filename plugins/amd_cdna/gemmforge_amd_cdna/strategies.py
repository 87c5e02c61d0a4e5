"""CDNA's candidate strategies: a list of tiles, and rules that derive every other choice from the tile."""

import math
from collections.abc import Iterator
from typing import Any

import attrs

from gemmforge.core.problem import VECTOR, Facts, Problem
from gemmforge.core.scaling import promotion
from gemmforge.core.strategy import Route, Strategy, Wishes
from gemmforge.core.target import Atom, Target
from gemmforge_amd_cdna.atoms import SIMDS
from gemmforge_amd_cdna.chips import REGISTERS
from gemmforge_amd_common import narrow, small, vector
from gemmforge_amd_common.context import direct_load, transposing_read
from gemmforge_amd_common.draft import LOOKAHEAD, Draft
from gemmforge_amd_common.edges import by_elements, staged_edge
from gemmforge_amd_common.isa import VGPR

# m, n, and bytes along k.
_LARGE_TILES = ((320, 320, 128), (320, 288, 128), (288, 320, 128))  # these leave no registers for staging
_TILES = (
    (256, 256, 128),
    (256, 192, 128),
    (192, 256, 128),
    (256, 160, 128),
    (160, 256, 128),
    (256, 128, 128),
    (128, 256, 128),
    (128, 128, 128),
    (128, 64, 128),
    (64, 128, 128),
    (64, 64, 256),
    (32, 128, 256),
    (128, 32, 256),
    (32, 32, 256),
)
_COMPACT_DEPTH = 32
_MOST_SUMS = 256 * 256 * 32  # bits of a tile that is not large
_PROMOTED_SUMS = 128 * 128  # that four waves can promote
_RELINED_SUMS = 256 * 256  # smaller tiles go with products that are too small to repay a copy
_MOST_STAGES = 4


def strategies(target: Target, problem: Problem, facts: Facts, wishes: Wishes) -> Iterator[Strategy]:
    found = narrow.choose_atom(target, problem, wishes)
    if found is None:
        return
    atom, wishes = found[0], {"swap": found[1], **wishes}
    if atom.vector:
        yield from vector.strategies(problem, facts, atom, wishes)
        return
    most_sums = _MOST_SUMS // atom.types[2].bits // (2 if promotion(problem) else 1)
    offered = _routes(target, problem, facts, atom)
    offered += [(Route.STAGED, Route.STAGED)] * ("edges" in wishes)  # which loads into LDS may not serve
    doubled = list(narrow.doubled(problem, facts, atom, wishes))
    thin = [*small.tiles(target, problem, facts, atom, wishes), *doubled]
    for routes in [wishes["routes"]] if "routes" in wishes else offered:
        listed = [tile for tile in _TILES if tile[0] * tile[1] <= most_sums]
        plain = not (promotion(problem) or atom.scale_block) and {problem.a, problem.b} == {*atom.types[:2]}
        listed += _LARGE_TILES * (Route.STAGED not in routes and plain and problem.a.bits <= 16)
        tiles = narrow.tiles(problem, atom, listed)
        compact = (2 * atom.shape[0], 2 * atom.shape[1], max(_COMPACT_DEPTH, atom.shape[2] * atom.burst))
        tiles = [wishes["tile"]] if "tile" in wishes else [compact] if by_elements(facts, wishes) else tiles
        for fields in (*({"tile": tile} for tile in tiles), *thin):
            own = narrow.deepest(target, atom, fields["tile"][2] // fields.get("teams", 1), wishes)
            strategy = _complete(target, problem, facts, own, {"routes": routes, **fields, **wishes})
            if fields in doubled and "unroll" not in wishes:  # spares the vector unit addresses, if the SGPRs allow
                yield attrs.evolve(strategy, unroll=strategy.stages)
            yield from narrow.regroupings(problem, own, strategy, wishes)
            if plain and "edges" not in wishes and math.prod(fields["tile"][:2]) >= _RELINED_SUMS:
                yield _relined(problem, strategy)


def _relined(problem: Problem, strategy: Strategy) -> Strategy:
    """The same with the operands whose rows are short, since they run along k, first copied to rows on cache lines."""
    a, b = (
        "reline" if (edge, route, problem.dimensions(name)[1]) == ("bounds", Route.DIRECT, "k") else edge
        for name, edge, route in zip("ab", strategy.edges, strategy.routes, strict=False)
    )
    return attrs.evolve(strategy, edges=(a, b, strategy.edges[2]))


def _routes(target: Target, problem: Problem, facts: Facts, atom: Atom) -> list[tuple[Route, ...]]:
    """Direct wherever the chip loads whole vectors into LDS; for unaligned rows that takes realigning them first."""

    def route(name: str, alignment: int) -> Route:
        load = direct_load(target, alignment)
        readable = problem.dimensions(name)[1] == "k" or transposing_read(target, atom, problem.dtype(name))
        return Route.DIRECT if facts.ordinary and readable and load and load.width == VECTOR else Route.STAGED

    as_they_are = tuple(route(name, facts.alignment(problem, name)) for name in "ab")
    return list(dict.fromkeys([as_they_are, tuple(route(name, VECTOR) for name in "ab")]))


def _complete(target: Target, problem: Problem, facts: Facts, atom: Atom, fields: dict[str, Any]) -> Strategy:
    """Fills in the fields that are not given."""
    (m, n, depth), routes, accumulators = fields["tile"], fields["routes"], 2 if promotion(problem) else 1
    # Promotion computes on the sums, so they stay in VGPRs; and one wave multiplies while another promotes.
    promotes = accumulators > 1 or atom.float_scales
    usual = (2, 2) if not promotes or m * n <= _PROMOTED_SUMS else (4, 2) if m >= n else (2, 4)
    draft = Draft(problem, facts, atom, fields, usual)
    stages = draft.ring(target, _MOST_STAGES)

    budget = wave_registers(draft.waves, fields.get("resident", 1))
    budget = min(budget, VGPR.count) if promotes else budget
    sums = accumulators * m * n * atom.types[2].size // 4 // draft.threads
    room = min(VGPR.count, budget - sums) - draft.staging - draft.slot_bytes // draft.threads // VECTOR - LOOKAHEAD
    # A step that is one fragment deep is multiplied in halves, or all its reads would bunch at the loop's end.
    shallow = depth == atom.shape[2] * atom.burst * fields.get("teams", 1)

    def edge(name: str, route: Route | None) -> str:
        if route != Route.DIRECT or not facts.ordinary:
            return staged_edge(problem, facts, name, narrow.expanding(problem, atom, name))
        load = direct_load(target, facts.alignment(problem, name))
        return "realign" if load is not direct_load(target, VECTOR) else "bounds"

    return draft.strategy(
        draft.parts(room),
        halved=shallow and facts.ordinary and draft.carries(room, b_parts=2),
        resident=1 if facts.ordinary else vector.COMPACT_RESIDENT,
        unroll=stages * (facts.ordinary and (Route.DIRECT not in routes or atom.float_scales)),
        edges=tuple(map(edge, "abd", (*routes, None))),
    )


def wave_registers(waves: int, resident: int) -> int:
    """The VGPRs and AGPRs that each wave may have, if `resident` workgroups are to share a compute unit."""
    return REGISTERS // -(-waves * max(resident, 1) // SIMDS) // 8 * 8
