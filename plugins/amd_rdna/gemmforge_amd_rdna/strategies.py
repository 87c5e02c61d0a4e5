"""The wave32 chips' candidate strategies: tiles with their waves, and rules that derive every other choice."""

from collections.abc import Iterator
from typing import Any

from gemmforge.core.problem import VECTOR, Facts, Problem
from gemmforge.core.scaling import carried, promotion
from gemmforge.core.strategy import Route, Strategy, Wishes
from gemmforge.core.target import Atom, Target
from gemmforge_amd_common import narrow, small, vector
from gemmforge_amd_common.draft import LOOKAHEAD, Draft
from gemmforge_amd_common.edges import by_elements, staged_edge
from gemmforge_amd_common.isa import VGPR
from gemmforge_amd_rdna.banks import FIRST_BANK_SUMS
from gemmforge_amd_rdna.chips import wave_registers
from gemmforge_amd_rdna.tensor import Tensor, TensorOfCodes

# m, n, and bytes along k. With 256 registers a wave sums 64×64, so large tiles take many waves.
_STAGED_TILES = (
    (256, 256, 64),
    (256, 128, 64),
    (128, 256, 64),
    (128, 128, 64),
    (128, 64, 128),
    (64, 128, 128),
    (64, 64, 128),
    (32, 128, 128),
    (128, 32, 128),
    (32, 32, 256),
)
_TENSOR_TILES = (
    (384, 256, 128),
    (256, 384, 128),
    (256, 256, 128),
    (256, 128, 128),
    (128, 256, 128),
    (128, 128, 256),
    (128, 64, 256),
    (64, 128, 256),
    (64, 64, 256),
    (32, 128, 256),
    (128, 32, 256),
    (32, 32, 256),
)
_COMPACT_TILE = (32, 32, 64)
_WAVE_SIDE, _MOST_WAVES = 64, 16
_PROMOTED_SUMS = 256 * 128  # of a tile whose sums are promoted
_RING, _STAGES = 160 << 10, (3, 6)  # bytes of small tiles that cover memory's latency, in so few and so many stages
_GAP = 2 * VECTOR  # bytes, at most, after each row of a tensor load
_PREFETCH_LEAD = 3  # steps by which prefetches into L2 run ahead of the tensor loads


def strategies(target: Target, problem: Problem, facts: Facts, wishes: Wishes) -> Iterator[Strategy]:
    found = narrow.choose_atom(target, problem, wishes)
    if found is None:
        return
    atom, swap = found
    if atom.vector:
        yield from vector.strategies(problem, facts, atom, {"swap": swap, **wishes})
        return
    offered = [(Route.DIRECT if target.details.moves_tensors and facts.ordinary else Route.STAGED,) * 2]
    if "tile" in wishes or "edges" in wishes or any(carried(problem)):  # the mover may not serve these, or lack SGPRs
        offered.append((Route.STAGED, Route.STAGED))
    thin = [*small.tiles(target, problem, facts, atom, wishes), *narrow.doubled(problem, facts, atom, wishes)]
    for routes in [wishes["routes"]] if "routes" in wishes else dict.fromkeys(offered):
        listed = _STAGED_TILES if Route.STAGED in routes else _TENSOR_TILES
        tiles = narrow.tiles(problem, atom, [_COMPACT_TILE] if by_elements(facts, wishes) else listed)
        if promotion(problem):
            tiles = [tile for tile in tiles if tile[0] * tile[1] <= _PROMOTED_SUMS]
        elif atom.float_scales and Route.STAGED in routes:  # two workgroups then fit a unit, one for each half of LDS
            tiles = [tile for tile in tiles if tile[0] * tile[1] <= _PROMOTED_SUMS // 2]
        tiles = tiles[:1] if by_elements(facts, wishes) else tiles
        for own in (*({"tile": tile} for tile in tiles), *thin):
            fields = {"routes": routes, "swap": swap, **own, **wishes}
            yield from narrow.regroupings(problem, atom, _complete(target, problem, facts, atom, fields), wishes)


def _complete(target: Target, problem: Problem, facts: Facts, atom: Atom, fields: dict[str, Any]) -> Strategy:
    """Fills in the fields that are not given."""
    (m, n, _), routes, accumulators = fields["tile"], fields["routes"], 2 if promotion(problem) else 1
    staged = Route.STAGED in routes
    down, across = (4 if staged and side % (4 * _WAVE_SIDE) == 0 else 2 for side in (m, n))
    banked = not staged and m * n > down * across * atom.lanes * FIRST_BANK_SUMS  # sums then leave the first bank free
    promotes = accumulators > 1 or (atom.float_scales and not banked)
    while promotes and m * n >= down * across * _WAVE_SIDE**2 and down * across < _MOST_WAVES:  # for half the sums
        down, across = (2 * down, across) if down <= across else (down, 2 * across)
    draft = Draft(problem, facts, atom, fields, (down, across))
    deep = min(max(_RING // draft.slot_bytes, _STAGES[0]), _STAGES[1])
    stages = draft.ring(target, deep, gaps=(m + n) * _GAP // 2 * (not staged))
    # A chip with one bank of registers has room for several workgroups, and so hides one's epilogue behind another.
    resident = fields.setdefault("resident", int(not staged) if facts.ordinary else vector.COMPACT_RESIDENT)

    registers = wave_registers(target, draft.waves, resident)
    sums = accumulators * m * n // draft.threads * target.details.sum_bits(atom) // 32
    free = (registers if sums > FIRST_BANK_SUMS else min(registers, VGPR.count)) - sums
    room = min(VGPR.count, free) - draft.staging - LOOKAHEAD * (1 + atom.float_scales)
    if sums > registers - 2 * VGPR.count > 0:  # only the first bank is left, and more would leave no room to read ahead
        room = min(room, VGPR.count // 2)
    parts = draft.parts(room)
    # With banks to spare, all of A's stay and B's take turns, so that reads are spread over the whole step.
    halved = banked and parts > 1 and draft.carries(free - LOOKAHEAD, b_parts=2)

    def edge(name: str, route: Route) -> str:
        expanding = narrow.expanding(problem, atom, name)
        if route == Route.STAGED:
            return staged_edge(problem, facts, name, expanding)
        return (TensorOfCodes if expanding or problem.dtype(name).packing > 1 else Tensor).name

    crowded = any(each and each.zero for each in carried(problem))  # a prefetch's addresses would not fit the SGPRs
    return draft.strategy(
        parts,
        halved,
        lookahead=(0, 0 if staged or crowded or not facts.ordinary else stages - 1 + _PREFETCH_LEAD),
        unroll=stages * facts.ordinary,
        edges=tuple(map(edge, "abd", (*routes, Route.STAGED))),
    )
