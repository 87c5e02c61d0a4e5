"""The strategies that sm90 offers to the planner."""

import itertools
from collections.abc import Iterator

import attrs

from gemmforge.core.problem import VECTOR, Facts, Problem
from gemmforge.core.strategy import AUTO, Lowering, Mode, Overlap, Route, Strategy, Wishes
from gemmforge.core.types import BF16, F16, F32
from gemmforge_nvidia_hopper.budget import BARRIER, REGISTERS, SPARE_REGISTERS, SharedMemory
from gemmforge_nvidia_hopper.loads import Shift, Tma
from gemmforge_nvidia_hopper.target import ATOM_ROWS, SM90, WARPGROUP, atom_name

DEPTH = 64
MAX_STAGES = 8
# Along the atom's first axis: rows and waves; then the widths along its second.
TILES = {
    (64, 1): (8, 16, 32, 48, 64, 96, 128),
    (128, 2): (16, 32, 48, 64, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256),
    (256, 2): (128, 144, 160, 176, 192),
}


def candidates(problem: Problem, facts: Facts, wishes: Wishes) -> Iterator[Strategy]:
    if problem.a != problem.b or problem.a not in (BF16, F16) or problem.accumulate != F32:
        return
    if not {problem.d, problem.c, problem.bias} <= {BF16, F16, F32, None}:
        return
    for swap in _wished(wishes, "swap", [False, True]):
        order = -1 if swap else 1
        for (rows, width, depth), waves in _tiles(facts, wishes, order):
            for route, edges in _ways(problem, facts, wishes, order):
                for cluster in _wished(wishes, "cluster", [(1, 1), (2, 1), (1, 2)] if facts.ordinary else [(1, 1)]):
                    strategy = Strategy(
                        tile=(*(rows, width)[::order], depth),  # type: ignore[arg-type]
                        waves=(waves, 1)[::order],  # type: ignore[arg-type]
                        atom=atom_name(problem.a, width),
                        swap=swap,
                        lowering=Lowering.ROLES,
                        routes=(route, Route.SHARED)[::order],  # type: ignore[arg-type]
                        cluster=cluster,
                        remainders=(Mode.GENERAL,) * 3
                        if edges[2] == "tma" or not facts.ordinary
                        else (Mode.SPLIT, Mode.SPLIT, Mode.GENERAL),
                        edges=edges,
                    )
                    yield from _fitted(problem, facts, attrs.evolve(strategy, **wishes), wishes)


def _wished(wishes: Wishes, field: str, defaults: list) -> list:  # type: ignore[type-arg]
    return [wishes[field]] if field in wishes else defaults


def _tiles(facts: Facts, wishes: Wishes, order: int) -> list[tuple[tuple[int, int, int], int]]:
    if "tile" in wishes:
        rows, width = wishes["tile"][:2][::order]
        return [((rows, width, wishes["tile"][2]), 1 if rows == ATOM_ROWS else 3 if rows == 3 * ATOM_ROWS else 2)]
    if not facts.ordinary:
        return [((128, 128, DEPTH), 2)]
    return [((rows, width, DEPTH), waves) for (rows, waves), widths in TILES.items() for width in widths]


def _ways(problem: Problem, facts: Facts, wishes: Wishes, order: int) -> Iterator[tuple[Route, tuple[str, str, str]]]:
    """The first operand's route, and the edge strategies that go with it."""
    aligned = {name: facts.ordinary and facts.alignment(problem, name) == VECTOR for name in "abd"}
    wanted = dict(zip("abd", wishes.get("edges", (AUTO,) * 3), strict=True))
    first, second = "ab"[::order]
    offered = {
        first: ["tma"] if aligned[first] else ["realign", "shift", "interleave"],
        second: ["tma"] if aligned[second] else ["realign", "interleave"],
        "d": ["tma" if aligned["d"] else "shift"],
    }
    for a, b, d in itertools.product(*(offered[name] if wanted[name] == AUTO else [wanted[name]] for name in "abd")):
        edges = {"a": a, "b": b}
        if (
            edges[second] == "interleave"
            and edges[first] == "tma" == offered[first][0]
            and problem.dimensions(first)[1] == "k"
        ):
            edges[first] = "shift"  # its steps along k follow the other operand's
        # Interleaving along D's contiguous axis would scatter the stores.
        if edges["ab"["mn".index(problem.dimensions("d")[1])]] != "interleave":
            yield Route.DIRECT if edges[first] == "shift" else Route.SHARED, (edges["a"], edges["b"], d)


def _fitted(problem: Problem, facts: Facts, strategy: Strategy, wishes: Wishes) -> Iterator[Strategy]:
    """Gives the ring the shared memory that staging leaves, and defers stores if the registers allow."""
    waves, (m, n, depth) = strategy.waves[strategy.swap], strategy.tile
    edges = {
        name: (Shift(), facts.alignment(problem, name)) if edge == "shift" else (Tma(), VECTOR)
        for name, edge in zip("ab", strategy.edges, strict=False)
    }

    def stages(chunk: int) -> int:
        memory = SharedMemory.of(problem, attrs.evolve(strategy, stages=0, chunk=chunk), edges)
        return min((SM90.shared_bytes - memory.bytes) // (memory.slot + 2 * BARRIER), MAX_STAGES)

    chunks = _wished(wishes, "chunk", [0, 256 // problem.d.size, 128 // problem.d.size])
    chunk = max(chunks, key=lambda chunk: min(stages(chunk), 4 if m * n > 128 * 128 else 5))
    fragments = strategy.tile[strategy.swap] * depth * problem.a.size * (Route.DIRECT in strategy.routes)
    words = (m * n * (4 + problem.d.size) + fragments) // 4 // (waves * WARPGROUP)
    fits = facts.ordinary and strategy.resident and words + SPARE_REGISTERS + 8 <= REGISTERS.get(waves, (0, 0))[1]
    for overlap in (Overlap.NONE, Overlap.DEFERRED)[: 1 + bool(fits)]:
        yield attrs.evolve(strategy, stages=max(stages(chunk), 1), chunk=chunk, overlap=overlap)
