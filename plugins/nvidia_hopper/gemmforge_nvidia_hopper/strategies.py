"""The strategies that sm90 offers to the planner."""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs

from gemmforge.core.adapters import Interleave, Realign, Transpose
from gemmforge.core.problem import LINE, SECTOR, VECTOR, Facts, Problem
from gemmforge.core.splitting import stored_type
from gemmforge.core.strategy import AUTO, Lowering, Mode, Overlap, Route, Strategy, Wishes
from gemmforge.core.types import BF16, F16, F32, TF32
from gemmforge_nvidia_hopper.budget import BARRIER, SPARE_REGISTERS, SharedMemory, Threads, shared_limit
from gemmforge_nvidia_hopper.loads import Shift, Tma
from gemmforge_nvidia_hopper.target import ATOM_ROWS, WARPGROUP, atom_name
from gemmforge_nvidia_hopper.wide_edges import Predicate, Rows

# The copy engine is slower on rows that start inside a sector, so both ways round misalignment come in that grain too.
_OWN = (Tma(), Rows(), Shift(), Shift(SECTOR), Predicate())  # an adapter hands over to the first that accepts
EDGES = {edge.name: edge for edge in (*_OWN, Realign(), Transpose(), Interleave(), Interleave(SECTOR))}
MAX_STAGES = 8
# Along the atom's first axis: rows and waves; then the widths along its second.
TILES = {
    (64, 1): (8, 16, 32, 48, 64, 96, 128),
    (128, 2): (16, 32, 48, 64, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256),
    (192, 3): (128, 144, 160, 176, 192),
    (256, 2): (128, 144, 160, 176, 192),
}
SPLIT_WIDTHS = (8, 16, 32, 48, 64, 96, 128, 192, 256)  # fewer, as parts of K fill the chip whatever the tile


def candidates(problem: Problem, facts: Facts, wishes: Wishes) -> list[Strategy]:
    """Those that should fit the registers; failing any, all that were wished for, so that a refusal says why."""
    offered = list(_offered(problem, facts, wishes))
    return [each for each in offered if _spare_registers(problem, each) >= _headroom(problem, each)] or offered


def _spare_registers(problem: Problem, strategy: Strategy) -> int:
    """Of a consumer, beside its fragments."""
    (m, n, depth), threads = strategy.tile, Threads.of(strategy)
    lanes, width = strategy.waves[strategy.swap] * WARPGROUP, strategy.tile[not strategy.swap]
    if width * ATOM_ROWS // WARPGROUP + SPARE_REGISTERS >= threads.launch:  # ptxas fits each wgmma into these
        return -1
    fragments = strategy.tile[strategy.swap] * depth * problem.a.size // 4 * (Route.DIRECT in strategy.routes)
    return threads.consumer - (m * n + fragments) // lanes - SPARE_REGISTERS


def _headroom(problem: Problem, strategy: Strategy) -> int:
    """Shifted reads hold a second word for each, and C comes in many loads at once."""
    return 16 * ((Route.DIRECT in strategy.routes) + bool(problem.c))


def _offered(problem: Problem, facts: Facts, wishes: Wishes) -> Iterator[Strategy]:
    if problem.a != problem.b or problem.a not in (BF16, F16, TF32) or problem.accumulate != F32:
        return
    if not {problem.d, problem.c, problem.bias} <= {BF16, F16, F32, None}:
        return
    clusters = _wished(wishes, "cluster", [(1, 1), (2, 1), (1, 2)] if facts.ordinary else [(1, 1)])
    for swap in _wished(wishes, "swap", [False, True]):
        order = -1 if swap else 1
        tiles = _tiles(facts, wishes, order, problem.a.elements(LINE))
        choices = itertools.product(tiles, _ways(problem, facts, wishes, order), clusters)
        for ((rows, width, depth), waves), (route, edges), cluster in choices:
            # The copy engine minds the matrix's ends itself, so only stores by the lanes gain from a clean body.
            mode = Mode.GENERAL if edges[2] == "tma" or not facts.ordinary else Mode.SPLIT
            strategy = Strategy(
                tile=(width, rows, depth) if swap else (rows, width, depth),
                waves=(1, waves) if swap else (waves, 1),
                atom=atom_name(problem.a, width),
                swap=swap,
                lowering=Lowering.ROLES,
                routes=(Route.SHARED, route) if swap else (route, Route.SHARED),
                cluster=cluster,
                remainders=(mode, mode, Mode.GENERAL),
                edges=edges,
            )
            yield from _fitted(problem, facts, attrs.evolve(strategy, **wishes), wishes)
            if (
                facts.ordinary
                and rows <= 128
                and width in SPLIT_WIDTHS
                and edges[2] != "interleave"
                and not wishes.keys() & {"split"}
            ):
                shifted = (edges[0], edges[1], "shift")
                split = attrs.evolve(strategy, split=0, remainders=(Mode.GENERAL,) * 3, edges=shifted)
                yield from _fitted(problem, facts, attrs.evolve(split, **wishes), wishes)


def _wished(wishes: Wishes, field: str, defaults: list[Any]) -> list[Any]:
    return [wishes[field]] if field in wishes else defaults


def _tiles(facts: Facts, wishes: Wishes, order: int, depth: int) -> list[tuple[tuple[int, int, int], int]]:
    if "tile" in wishes:
        rows, width = wishes["tile"][:2][::order]
        return [((rows, width, wishes["tile"][2]), 1 if rows == ATOM_ROWS else 3 if rows == 3 * ATOM_ROWS else 2)]
    if not facts.ordinary:
        return [((128, 128, depth), 2)]
    return [((rows, width, depth), waves) for (rows, waves), widths in TILES.items() for width in widths]


def _ways(problem: Problem, facts: Facts, wishes: Wishes, order: int) -> Iterator[tuple[Route, tuple[str, str, str]]]:
    """The first operand's route, and the edge strategies that may go with it; the remainder driver refuses some."""
    aligned = {name: facts.ordinary and facts.alignment(problem, name) == VECTOR for name in "abd"}
    wanted = dict(zip("abd", wishes.get("edges", (AUTO,) * 3), strict=True))
    first = "ab"[::order][0]
    offered = {name: ["tma"] if aligned[name] else ["realign"] for name in "ab"}
    offered["d"] = ["shift"] if wishes.get("split", 1) != 1 else ["tma"] if aligned["d"] else ["shift", "interleave"]
    outer = "ab"["mn".index(problem.dimensions("d")[0])]
    if not aligned[outer] and problem.dimensions(outer)[1] == "k":
        offered[outer] += ["interleave", "interleave32"]
    if not (aligned["a"] and aligned["b"]):
        offered[first].append("shift32")
    # wgmma reads tf32 only along k. Its first operand can turn on the way through registers; the second has to before.
    across = [name for name in "ab" if problem.a == TF32 and problem.dimensions(name)[1] != "k"]
    for name in across:
        offered[name] = ["transpose", *offered[name] * (name == first)]
    for a, b, d in itertools.product(*(offered[name] if wanted[name] == AUTO else [wanted[name]] for name in "abd")):
        edge = {"a": a, "b": b}[first]
        direct = isinstance(EDGES.get(edge), Shift) or (first in across and edge != "transpose")
        yield Route.DIRECT if direct else Route.SHARED, (a, b, d)


def _fitted(problem: Problem, facts: Facts, strategy: Strategy, wishes: Wishes) -> Iterator[Strategy]:
    """Gives the ring the shared memory that staging leaves, and defers stores if the registers allow."""
    waves, (m, n, _) = strategy.waves[strategy.swap], strategy.tile
    size = stored_type(problem, strategy).size
    edges = {
        name: (EDGES[edge], facts.alignment(problem, name)) if isinstance(EDGES.get(edge), Shift) else (Tma(), VECTOR)
        for name, edge in zip("ab", strategy.edges, strict=False)
    }

    def stages(chunk: int) -> int:
        memory = SharedMemory.of(problem, attrs.evolve(strategy, stages=0, chunk=chunk), edges)
        return min((shared_limit(strategy) - memory.bytes) // (memory.slot + 2 * BARRIER), MAX_STAGES)

    chunks = _wished(wishes, "chunk", [0, 256 // size, 128 // size])
    chunk = max(chunks, key=lambda chunk: min(stages(chunk), 4 if m * n > 128 * 128 else 5))
    accumulator, spare = m * n // (waves * WARPGROUP), _spare_registers(problem, strategy)
    # Stores inside the loop need more for their addresses, the more so if lanes make them, or load C as well.
    deferring = accumulator * size // 4 + (40 if strategy.edges[2] == "shift" or problem.c else 16)
    defers = facts.ordinary and strategy.resident and strategy.split == 1 and spare >= deferring
    for overlap in (Overlap.NONE, Overlap.DEFERRED)[: 1 + bool(defers)]:
        yield attrs.evolve(strategy, stages=max(stages(chunk), 1), chunk=chunk, overlap=overlap)
