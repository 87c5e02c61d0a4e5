"""The strategies that sm90 offers to the planner."""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs

from gemmforge.core.adapters import Interleave, Realign, Transpose
from gemmforge.core.problem import LINE, NOTHING, SECTOR, VECTOR, Batching, Facts, Problem
from gemmforge.core.scaling import carried, promotion
from gemmforge.core.splitting import stored_type
from gemmforge.core.strategy import AUTO, Lowering, Mode, Overlap, Route, Strategy, Wishes
from gemmforge.core.types import F32, I32, TF32, DType
from gemmforge_nvidia_hopper import scales
from gemmforge_nvidia_hopper.budget import (
    BARRIER,
    SPARE_REGISTERS,
    SharedMemory,
    Threads,
    burst,
    partial_sums,
    shared_limit,
)
from gemmforge_nvidia_hopper.expansion import FORMS
from gemmforge_nvidia_hopper.lane_loads import LaneCopies, LaneLoads
from gemmforge_nvidia_hopper.loads import Expand, Shift, Tma
from gemmforge_nvidia_hopper.target import ATOM_ROWS, PAIRS, SM90, WARPGROUP, atom_name, widths
from gemmforge_nvidia_hopper.wide_edges import Predicate, Rows

# The copy engine is slower on rows that start inside a sector, so both ways round misalignment come in that grain too.
_OWN = (Tma(), Expand(), Rows(), Shift(), Shift(SECTOR), Predicate())  # an adapter hands over to the first that accepts
EDGES = {edge.name: edge for edge in (*_OWN, Realign(), Transpose(), Interleave(), Interleave(SECTOR))}
EDGES |= {edge.name: edge for edge in (LaneLoads(), LaneCopies())}
MAX_STAGES = 8
# Along the atom's first axis: rows and waves; then the widths along its second.
TILES = {
    (64, 1): (8, 16, 32, 48, 64, 96, 128),
    (128, 2): (16, 32, 48, 64, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256),
    (192, 3): (128, 144, 160, 176, 192),
    (256, 2): (128, 144, 160, 176, 192),
}
# Promotion takes registers for partial sums, and the expansion of weights is worth more waves at any width.
PROMOTING_TILES = TILES | {(128, 2): TILES[128, 2][:-2], (192, 3): (64, 96, 112, 128), (256, 2): (64, 96, 112, 128)}
EXPANDING_TILES = {
    (64, 1): (8, 16, 32, 64, 128),
    (128, 2): (8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256),
    (192, 3): (8, 16, 32, 48, 64, 96, 128, 160),
    (256, 2): (8, 16, 32, 48, 64, 96, 128, 160),
}
FINE_WIDTHS = (24, 40, 56, 80, 112)  # of 64 rows. An SM draws a hundredth of memory's rate, so few may be left idle
DEEP, DEEP_ROWS = 128, 176  # a step, and the most rows of A and B for it: a small tile's step is mostly latency
AHEAD = 512  # of k: about what memory brings between two launches
SMALL = 144 * 128  # results in a tile that may serve few rows. Up to here, deferring its stores has not paid
SHARING_WIDTH = 96  # below it, memory sets the pace of quantized weights, and clusters do not help
SPLIT_WIDTHS = (8, 16, 32, 48, 64, 96, 128, 192, 256)  # fewer, as parts of K fill the chip whatever the tile


def candidates(problem: Problem, facts: Facts, wishes: Wishes) -> list[Strategy]:
    """Those that should fit the registers; failing any, all that were wished for, so that a refusal says why."""
    offered = list(_offered(problem, facts, wishes))
    return [each for each in offered if spare_registers(problem, each) >= _headroom(problem, each)] or offered


def spare_registers(problem: Problem, strategy: Strategy) -> int:
    """Of a consumer, beside its fragments."""
    (m, n, depth), threads = strategy.tile, Threads.of(strategy)
    lanes, width = strategy.waves[strategy.swap] * WARPGROUP, strategy.tile[not strategy.swap]
    if width * ATOM_ROWS // WARPGROUP + SPARE_REGISTERS >= threads.launch:  # ptxas fits each wgmma into these
        return -1
    atom, fragments = SM90.atom(strategy.atom), 0
    if Route.DIRECT in strategy.routes:
        narrow = (problem.a, problem.b)[strategy.swap].bits <= 8
        fragments = (
            2 * 4 * burst(strategy) if narrow else strategy.tile[strategy.swap] * depth * problem.a.size // 4 // lanes
        )
    if promotion(problem, atom.promote):
        fragments += partial_sums(atom) * (width // 2 + sum(count for count, _ in scales.promoted(problem, strategy)))
    return threads.consumer - m * n // lanes - fragments - SPARE_REGISTERS


def _headroom(problem: Problem, strategy: Strategy) -> int:
    """Shifted reads hold a second word for each, and C comes in many loads at once."""
    return 16 * ((Route.DIRECT in strategy.routes) + bool(problem.c))


def _fed(problem: Problem, order: int) -> tuple[DType, DType] | None:
    """The types of the atom's operands, if wgmma serves the problem this way round. Only the first can be expanded."""
    (first, second), scaled = (problem.a, problem.b)[::order], carried(problem)[::order]
    if scaled[1] or problem.accumulate != (I32 if second.integer else F32):
        return None
    if first == TF32 and promotion(problem):
        return None
    fed = (second, second) if (first, second) in FORMS else None if scaled[0] else (first, second)
    return fed if fed in PAIRS and not promotion(problem) % second.elements(32) else None


def _offered(problem: Problem, facts: Facts, wishes: Wishes) -> Iterator[Strategy]:
    if not all(8 <= each.bits <= 32 for each in (problem.d, problem.c, problem.bias) if each):
        return
    clusters = _wished(wishes, "cluster", [(1, 1), (2, 1), (1, 2)] if facts != NOTHING else [(1, 1)])
    streams = facts.ordinary and min(problem.a.bits, problem.b.bits) <= 8 and not wishes.keys() & {"split", "stream"}
    for swap in _wished(wishes, "swap", [False, True]):
        order = -1 if swap else 1
        if not (fed := _fed(problem, order)):
            continue
        expanding = fed[0] != (problem.a, problem.b)[swap]
        tiles = _tiles(problem, facts, wishes, order, expanding)
        if "swap" not in wishes and tiles[0][0][0] <= widths(fed[0])[-1] < tiles[0][0][1]:
            continue  # a wished tile that has an atom only the other way round
        choices = itertools.product(tiles, _ways(problem, facts, wishes, order, expanding), clusters)
        for ((rows, width, depth), waves), (route, edges), cluster in choices:
            if expanding and width < SHARING_WIDTH and cluster != clusters[0]:
                continue
            if "tile" not in wishes and fed[0].bytes(depth) > LINE and not expanding and "interleave" in "".join(edges):
                continue  # small tiles are for few rows, and bands of them would be mostly empty
            # The copy engine minds the matrix's ends itself, so only stores by the lanes gain from a clean body.
            mode = Mode.GENERAL if edges[2] == "tma" or not facts.ordinary else Mode.SPLIT
            strategy = Strategy(
                tile=(width, rows, depth) if swap else (rows, width, depth),
                waves=(1, waves) if swap else (waves, 1),
                atom=atom_name(*fed, width),
                swap=swap,
                lowering=Lowering.ROLES,
                routes=(Route.SHARED, route) if swap else (route, Route.SHARED),
                cluster=cluster,
                remainders=(mode, mode, Mode.GENERAL),
                edges=edges,
                lookahead=(0, -(-AHEAD // depth) * (_looks_ahead(problem, facts, edges) and rows * width <= SMALL)),
            )
            yield from _fitted(problem, facts, attrs.evolve(strategy, **wishes) if wishes else strategy, wishes)
            if streams and cluster == clusters[0] and "interleave" not in edges:
                yield from _fitted(problem, facts, attrs.evolve(strategy, stream=True, **wishes), wishes)
            if (
                facts != NOTHING
                and rows <= (192 if expanding else 128)
                and width in SPLIT_WIDTHS
                and edges[2] != "interleave"
                and not wishes.keys() & {"split"}
            ):
                shifted = (edges[0], edges[1], "shift")
                split = {"split": 0, "remainders": (Mode.GENERAL,) * 3, "edges": shifted, **wishes}
                yield from _fitted(problem, facts, attrs.evolve(strategy, **split), wishes)


def _looks_ahead(problem: Problem, facts: Facts, edges: tuple[str, str, str]) -> bool:
    mapped = problem.batching == Batching() and not {"lanes", "copies"} & {*edges}
    return mapped and facts != NOTHING and not problem.triangle


def _wished(wishes: Wishes, field: str, defaults: list[Any]) -> list[Any]:
    return [wishes[field]] if field in wishes else defaults


def _tiles(
    problem: Problem, facts: Facts, wishes: Wishes, order: int, expanding: bool
) -> list[tuple[tuple[int, int, int], int]]:
    if "tile" in wishes:
        rows, width = wishes["tile"][:2][::order]
        return [((rows, width, wishes["tile"][2]), 1 if rows == ATOM_ROWS else 3 if rows == 3 * ATOM_ROWS else 2)]
    first = (problem.a, problem.b)[::order][0]

    def depth(width: int) -> int:
        """A line of each row of the first operand, unless the second's tile would then leave too few stages."""
        return min(first.elements(LINE), 256 if width <= 32 else 128 if width <= 128 or not expanding else 64)

    promotes = promotion(problem) or (first.bits == 8 and not first.integer)
    tiles = EXPANDING_TILES if expanding else PROMOTING_TILES if promotes else TILES
    if facts == NOTHING:  # one will do, unless a long epilogue makes it spill
        tiles = {(128, 2): (128,) if problem.plain else (128, 64)}
    found = [((rows, width, depth(width)), waves) for (rows, waves), own in tiles.items() for width in own]
    if tiles is not TILES or problem.a.bits != 16:
        return found
    found += [((ATOM_ROWS, width, depth(width)), 1) for width in FINE_WIDTHS if problem.d.bits >= 16]
    return [*found, *(((*tile[:2], DEEP), waves) for tile, waves in found if sum(tile[:2]) <= DEEP_ROWS)]


def _ways(
    problem: Problem, facts: Facts, wishes: Wishes, order: int, expanding: bool
) -> Iterator[tuple[Route, tuple[str, str, str]]]:
    """The first operand's route, and the edge strategies that may go with it; the remainder driver refuses some."""
    mapped = not problem.batching.pointers
    aligned = {name: mapped and facts.alignment(problem, name) == VECTOR for name in "abd"}
    wanted = dict(zip("abd", wishes.get("edges", (AUTO,) * 3), strict=True))
    first, narrow = "ab"[::order][0], min(problem.a.bits, problem.b.bits) <= 8
    offered = {
        name: ["realign" if not aligned[name] else "expand" if expanding and name == first else "tma"] for name in "ab"
    }
    offered["d"] = ["shift"] if wishes.get("split", 1) != 1 else ["tma"] if aligned["d"] else ["shift", "interleave"]
    if not facts.ordinary:  # for rows that overlap
        offered = {name: list(dict.fromkeys([*offered[name], "shift" if name == "d" else "realign"])) for name in "abd"}
    outer = "ab"["mn".index(problem.dimensions("d")[0])]
    if not aligned[outer] and problem.dimensions(outer)[1] == "k":
        offered[outer] += ["interleave"] if narrow else ["interleave", "interleave32"]  # bytes have twice the classes
    if not (aligned["a"] and aligned["b"]):
        offered[first].append("shift" if narrow else "shift32")
    if expanding or promotion(problem):  # tiles stay on the blocks of their scales
        offered = {name: [each for each in names if each != "interleave"] for name, names in offered.items()}
    # wgmma reads all but 16-bit types only along k. Its first operand can turn on the way through registers; the second
    # has to before.
    across = [name for name in "ab" if problem.dtype(name).bits != 16 and problem.dimensions(name)[1] != "k"]
    for name in across:
        offered[name] = ["transpose", *offered[name] * (name == first)]
    boxed = "edges" not in wishes and all(problem.dimensions(name)[1] == "k" for name in "ab")
    for a, b, d in itertools.product(*(offered[name] if wanted[name] == AUTO else [wanted[name]] for name in "abd")):
        edge, (leading, following) = {"a": a, "b": b}[first], (a, b) if outer == "a" else (b, a)
        if boxed and leading.startswith("interleave") and following in ("tma", "realign"):
            continue  # its boxes cannot start where k then does, and such pairs would be two fifths of a survey
        direct = expanding or isinstance(EDGES.get(edge), Shift) or (first in across and edge != "transpose")
        yield Route.DIRECT if direct else Route.SHARED, (a, b, d)


def _fitted(problem: Problem, facts: Facts, strategy: Strategy, wishes: Wishes) -> Iterator[Strategy]:
    """Gives the ring the shared memory that staging leaves, and defers stores if the registers allow."""
    waves, (m, n, _) = strategy.waves[strategy.swap], strategy.tile
    size = stored_type(problem, strategy).size
    edges = {
        name: (EDGES[edge], facts.alignment(problem, name)) if isinstance(EDGES.get(edge), Shift) else (Tma(), VECTOR)
        for name, edge in zip("ab", strategy.edges, strict=False)
    }

    enough, stages, chunk = 4 if m * n > 128 * 128 else 5, -(1 << 30), 0
    for narrower in _wished(wishes, "chunk", [0, 256 // size, 128 // size]):
        if stages < enough and not (stages > 0 and narrower >= strategy.tile[not strategy.swap]):
            memory = SharedMemory.of(problem, attrs.evolve(strategy, stages=0, chunk=narrower), edges)
            room = min((shared_limit(strategy) - memory.bytes) // (memory.slot + 2 * BARRIER), MAX_STAGES)
            stages, chunk = (room, narrower) if room > stages else (stages, chunk)
    accumulator, spare = m * n // (waves * WARPGROUP), spare_registers(problem, strategy)
    # Stores inside the loop need more for their addresses, the more so if lanes make them, or load C as well.
    deferring = accumulator * size // 4 + (
        40 if strategy.edges[2] == "shift" or problem.c or any(problem.scaling) else 16
    )
    defers = facts.ordinary and strategy.resident and strategy.split == 1 and not strategy.stream and spare >= deferring
    defers = defers and (m * n > SMALL or "overlap" in wishes)
    for overlap in [Overlap.TURNS] if strategy.turns > 1 else (Overlap.NONE, Overlap.DEFERRED)[: 1 + bool(defers)]:
        yield attrs.evolve(strategy, stages=max(stages, 1), chunk=chunk, overlap=overlap)
